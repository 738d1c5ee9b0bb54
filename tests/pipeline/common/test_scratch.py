import numpy as np

from pathgcn.pipeline.common.scratch import StageWriter, run_stage


def test_appended_offsets_exceed_32_bits(tmp_path):
    writer = StageWriter(tmp_path)
    for _ in range(3):
        writer.append_offsets("indptr", np.array([0, 2**31 - 1], np.int32))
    assert writer.read("indptr").tolist() == [step * (2**31 - 1) for step in range(4)]


def test_a_stage_runs_again_only_if_its_output_is_corrupt(tmp_path):
    def write_values(writer, result):
        writer.append("values", np.arange(3))
        return result

    assert run_stage(tmp_path, write_values, "first").result == "first"
    assert run_stage(tmp_path, write_values, "second").result == "first"
    (tmp_path / "values").write_bytes(bytes(24))
    output = run_stage(tmp_path, write_values, "third")
    assert (output.result, output["values"].tolist()) == ("third", [0, 1, 2])
