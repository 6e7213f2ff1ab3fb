"""The manual's commands that compare runs, and its recipe for MLflow."""

import csv
from pathlib import Path

import pytest

from manual.pages import block
from manual.shell import Shell
from support.fake_hub import FakeHub
from support.fake_run import loss_of


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub = FakeHub(Path("HUB"))
    hub.play("lr-1", [0.5, 0.0], {"config": {"lr": 0.1}}, sweep="lr", metric="auc@5")
    hub.play("lr-2", [0.9, None], {"config": {"lr": 0.3}}, "failed", sweep="lr", metric="auc@5")
    hub.add("lr-3", sweep="lr")
    hub.store()
    return hub


@pytest.mark.slow
def test_the_commands(hub, capfd):
    Path("first-run").symlink_to(hub.folder("lr-1"))
    Path("second-run").symlink_to(hub.folder("lr-2"))
    Shell().run(block("docs/monitoring.md", "sh", "localsgd compare"))
    lines = capfd.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[1:4]] == ["lr-2", "lr-1", "lr-3"]
    assert [row["run"] for row in csv.DictReader(lines[-3:])] == ["second-run", "first-run"]
    assert Path("curves.png").stat().st_size


@pytest.mark.slow
def test_the_recipe_for_mlflow(hub, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').absolute()}")
    Path("to_mlflow.py").write_text(block("docs/monitoring.md", "python", "mlflow"))
    Shell().run("python to_mlflow.py --dir HUB lr-1; python to_mlflow.py --dir HUB")

    from mlflow import MlflowClient

    client = MlflowClient()
    copies = client.search_runs([client.get_experiment_by_name("localsgd").experiment_id])
    first, second = sorted(copies, key=lambda copy: copy.info.run_name)

    def curve(copy, name):
        return {each.step: each.value for each in client.get_metric_history(copy.info.run_id, name)}

    assert (first.data.params["config.lr"], first.data.params["algorithm"]) == ("0.1", "local-sgd")
    assert curve(first, "auc_5") == {10: 0.5, 20: 0.0}
    assert curve(second, "train/loss") == {round: loss_of(round) for round in range(1, 21)}
    assert (second.data.tags["state"], second.data.tags["caveats"]) == ("failed", "it went wrong")
