from support import run_cli

from pathgcn.trainer.run import Run


def test_info_and_evaluate_print_json(store, run):
    expected = {"nodes": 1500, "features": 12, "classes": 3, "graphs": 1, "shards": 5}
    assert expected.items() <= run_cli("info", store, "--verify", "--json").items()
    description = run_cli("info", run, "--verify", "--json")
    evaluation = run_cli("evaluate", run, "--json")
    assert description["finished"] and description["test"] == evaluation["test"]
    assert evaluation["metric"] == "accuracy"
    assert "no store or run" in run_cli("info", store / "absent", fails=True)


def test_report_is_self_contained(run, tmp_path):
    run_cli("report", run, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count('src="data:image/svg+xml') == page.count("src=") == 4 and "href" not in page
    assert f"{Run(run).read_record().result['test']:.4f}" in page
