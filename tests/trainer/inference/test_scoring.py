from support import TINY_MODEL

from pathgcn.trainer import evaluate, train
from pathgcn.trainer.run import Run


def test_large_graph_is_validated_on_sample(store, tmp_path, monkeypatch):
    monkeypatch.setattr("pathgcn.trainer.resolve._MAX_EXACT_VALIDATION_NODES", 100)
    result = train(store, tmp_path, **TINY_MODEL | {"epochs": 40})
    assert Run(tmp_path).read_record().settings.validation == "sample"
    assert result["test"] > 0.78 and result["valid"] == evaluate(tmp_path)["valid"]
