from support import ROOT

from pathgcn.pipeline.common.storage import Directory
from pathgcn.pipeline.store.manifest import MANIFEST, Manifest


def test_format_1_manifest_round_trips_byte_for_byte(tmp_path):
    fixture = Directory(ROOT / "tests/fixtures/format-1/store")
    Directory(tmp_path).write_record(MANIFEST, fixture.read_struct(MANIFEST, Manifest))
    assert (tmp_path / MANIFEST).read_bytes() == fixture.read(MANIFEST)
