import csv
import io
import json
import shutil
import subprocess
import sys
import warnings
from xml.etree import ElementTree

import matplotlib
import pytest

from harness import ROOT
from localsgd.commands.compare import compare
from localsgd.commands.status import status
from localsgd_common.errors import RunFailedError, SettingsError, StorageError
from localsgd_common.hub import StandingSite
from localsgd_common.status import Evaluation
from localsgd_server.web.serve import serve_hub_http
from support.fake_hub import FakeHub
from support.fake_run import serving


@pytest.fixture
def hub(tmp_path):
    hub = FakeHub(tmp_path / "hub")
    for name, lr, scores in [("lr-1", 0.1, [0.5, 0.7]), ("lr-2", 0.3, [0.9, 0.6])]:
        settings = {"config": {"lr": lr, "width": 8}, "http": f"{name}:80"}
        hub.play(name, scores, settings, sweep="lr")
    return hub


@pytest.fixture
def output(hub, capsys):
    def output(*names, **options):
        hub.store()
        compare(*names, **{"dir": hub.directory} | options)
        return capsys.readouterr().out

    return output


@pytest.fixture
def compared(output):
    """The runs by name, in their order."""
    return lambda *names, **options: {
        run["name"]: run for run in json.loads(output(*names, json=True, **options))["runs"]
    }


def caveats(run):
    return [caveat["text"] for caveat in run["caveats"]]


def test_the_table_has_what_differs_and_the_best_run_first(output):
    assert output().splitlines() == [
        "run   config.lr  state     rounds done  best accuracy   final accuracy  final train/loss"
        "  time   traffic",
        "lr-2  0.3        finished  20           0.9 (round 10)  0.6             0.5472          "
        "  7.0 s  9.0 kB",
        "lr-1  0.1        finished  20           0.7 (round 20)  0.7             0.5472          "
        "  7.0 s  9.0 kB",
        "",
        "Ranked by accuracy; higher is better.",
    ]


def test_runs_are_named_by_sweep_name_or_folder(hub, compared):
    hub.play("other", [0.8], state="cancelled")
    hub.add("later", settings={"rounds": 7})
    assert list(compared()) == ["lr-2", "other", "lr-1", "later"]
    assert list(compared("lr", "lr-1")) == ["lr-2", "lr-1"]
    folder = str(hub.folder("other"))
    assert [run["state"] for run in compared(folder, f"{folder}/.", dir=None).values()] == [
        "cancelled"
    ]
    with pytest.raises(SettingsError, match="no run or sweep called"):
        compared("../lr-1")
    with pytest.raises(SettingsError, match="give it as --dir"):
        compared(str(hub.directory), dir=None)
    with pytest.raises(StorageError, match="holds no run"):
        compared("lr-1", dir=None)
    with pytest.raises(SettingsError, match="they have accuracy, train/loss"):
        compared(metric="acuracy")


def test_a_score_without_the_hardest_site_does_not_win(hub, compared):
    easy = {"alice": 0.99, "bob": 0.99}
    hub.play("small", [0.99], names=list(easy), sites=["alice", "bob", "carol"])
    hub.play("dropout", [0.8, easy])
    runs = compared()
    assert list(runs) == ["lr-2", "dropout", "lr-1", "small"]
    assert caveats(runs["small"]) == [
        "it went without carol throughout",
        "it was scored without carol",
    ]
    assert (runs["dropout"]["best"]["value"], runs["dropout"]["final"]["value"]) == (0.8, 0.99)
    assert caveats(runs["dropout"]) == ["unlike its best, its final score was taken without carol"]


def test_whatever_makes_a_run_unlike_the_others_is_said(hub, compared):
    hub.play("failed", [0.95, None], state="failed")
    hub.play("by-loss", [0.1], metric="loss")
    hub.play("downwards", [0.1], {"metric_mode": "min"})
    hub.play("damaged", [0.5])
    (hub.folder("damaged") / "history.db").write_bytes(b"no database" * 500)
    run = hub.play("steered", [0.5], state="running")
    run.train(2, config={"lr": 1}, clients=run.record(1).clients[:2])
    run.current.clients[0].examples = 5
    run.save()
    runs = compared()
    run.history.close()
    assert caveats(runs["failed"]) == ["it went wrong"]
    assert runs["failed"]["final"]["value"] is None
    assert caveats(runs["by-loss"]) == ["it has no accuracy"]
    assert caveats(runs["downwards"]) == ["it took a lower accuracy as better"]
    assert "its history cannot be read" in caveats(runs["damaged"])[0]
    assert caveats(runs["steered"]) == [
        "the coordinator is not running; start it again to resume",
        "`config` changed during the run; the last values are shown",
        "it went without carol in 2 of 12 rounds",
        "alice had another number of examples",
    ]
    assert not runs["lr-1"]["caveats"]


def test_a_score_at_another_task_does_not_win(hub, compared):
    hub.play("target", [0.99], {"target": "easy"})
    hub.play("task", [0.98], site_task="easy")
    runs = compared()
    assert list(runs) == ["lr-2", "lr-1", "target", "task"]
    assert caveats(runs["task"]) == ["it was scored under another `site_task`"]


def test_a_setting_that_had_no_effect_is_pointed_out(hub, compared):
    hub.play("typo", [0.5, 0.7], {"config": {"lr": 0.1, "width": 8, "wdith": 16}})
    assert "than lr-1, but exactly the same scores" in caveats(compared()["typo"])[0]


def test_the_default_is_the_hub_of_the_other_commands(hub, compared, monkeypatch):
    monkeypatch.chdir(hub.directory.parent)
    assert list(compared(dir=None)) == list(compared("lr", dir=None)) == ["lr-2", "lr-1"]


def test_a_logged_loss_is_never_set_against_a_held_out_one(hub, compared):
    hub.play("a", [3.0, 1.0, 2.0], metric="loss")
    hub.play("b", [2.0], metric="loss")
    runs = compared(metric="loss")
    assert [run["best"] and run["best"]["value"] for run in runs.values()] == [1, 2, None, None]
    assert next(iter(compared(metric="train/loss"))) == "a"


def test_a_run_that_only_evaluates_has_round_0(hub, compared, tmp_path):
    hub.add("check", rounds=0)
    run = hub.begin("check")
    scores = {"accuracy": 0.8}
    clients = dict.fromkeys(run.names, scores)
    run.history.add_evaluation(Evaluation(round=0, metrics=scores, clients=clients, worst={}))
    hub.end()
    runs = compared(plot=tmp_path / "curves.png")
    assert list(runs) == ["lr-2", "check", "lr-1"]
    assert runs["check"]["best"] == {"value": 0.8, "round": 0, "sites": run.names}
    assert caveats(runs["check"]) == ["it only evaluated its first model"]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_users_text_stays_text(hub, output, tmp_path):
    hostile = "=1+$\\x{$\x1b[2J"
    hub.play("_odd", [{"alice": 0.2}], {"config": {"lr": hostile, "width": -8}})
    assert "\x1b" not in output()
    row = list(csv.DictReader(io.StringIO(output(csv=True))))[-1]
    assert (row["settings.config.lr"], row["settings.config.width"]) == (f"'{hostile}", "-8")
    assert (row["best"], row["caveats"]) == ("0.2", "it was scored without bob, carol")
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(action="error"):
        output(plot=tmp_path / "curves.svg")
    texts = list(ElementTree.parse(tmp_path / "curves.svg").getroot().itertext())
    assert "_odd  lr==1+$\\x{$\\x1b[2J, width=-8  (other sites)" in texts
    assert "A ring marks a value that lacks a site." in texts


def test_a_folder_of_0_1_0_opens_and_torch_is_not_imported(hub, tmp_path):
    old = shutil.copytree(ROOT / "tests/fixtures/0.1.0/run", tmp_path / "old")
    script = (
        "import sys, localsgd.cli\ntry: localsgd.cli.main()\nfinally: print('torch' in sys.modules)"
    )
    arguments = ["compare", old, hub.folder("lr-1"), "--json", "--plot", tmp_path / "curves.pdf"]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, check=True
    )
    printed, has_torch = done.stdout.splitlines()
    comparison = json.loads(printed)
    assert has_torch == b"False"
    assert {"algorithm", "outer", "rounds"} <= set(comparison["differing"])
    run = comparison["runs"][1]
    assert (run["state"], run["round"], run["bytes"]) == ("finished", 4, 240 * 3 + 192)


def test_status_shows_a_hub_and_its_open_run(hub, capsys):
    hub.standing.append(StandingSite(name="carol", activity="failed", reason="it\ncrashed"))
    hub.play("open", [0.5], state="running").save()
    hub.set("open", round=10)
    hub.add("later")
    with serving(hub, serve=serve_hub_http) as url:
        status(url)
        lines = capsys.readouterr().out.splitlines()
        assert lines[:4] == [
            "hub runs: 1 queued, 1 running, 2 finished",
            "hub sites: 2 idle, 1 failed",
            "  carol: failed: it\\ncrashed",
            "running: open | round 10/10",
        ]
        assert lines[5].split() == ["state", "training"]
        status(f"{url}/runs/later")
        assert "it waits for its turn" in capsys.readouterr().out
        hub.store()
        status(dir=hub.directory)
        assert capsys.readouterr().out.startswith("the hub is not running")
        hub.end()
        hub.cancel("later")
        status(url, watch=True, json=True)
        assert json.loads(capsys.readouterr().out)["runs"]["cancelled"] == 1
        with pytest.raises(RunFailedError, match="cancelled"):
            status(f"{url}/runs/later", watch=True)
