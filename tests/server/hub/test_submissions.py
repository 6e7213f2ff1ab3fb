"""What may be queued, and how the commands say so."""

import json
import time
from contextlib import closing

import numpy as np
import pytest

import localsgd
from harness import ServerThread
from localsgd.cli import make_app
from localsgd_common.hub import Submission
from localsgd_server.federation.access_folder import AccessFolder
from localsgd_server.hub import submissions
from localsgd_server.storage.queue import Queue

HOSTILE = [
    "../x",
    "a/b",
    "a\\b",
    "..",
    "-rf",
    "--dir",
    "",
    "a b",
    "$(id)",
    "a\n",
    "a\0",
    "x" * 65,
    "a.",
]


@pytest.fixture
def command(stopped_hub, capsys):
    def command(name, *arguments):
        app = make_app(name)
        app([name, "--dir", str(stopped_hub.directory), *arguments], result_action="return_value")
        return capsys.readouterr().out

    return command


def test_a_sweep_has_each_combination_and_keeps_the_other_values(stopped_hub, command):
    flags = [
        "--sweep",
        "local-steps=5,auto",
        "--sweep",
        'config.lr=1e-3,"a,b"',
        "--config",
        "wd=.2",
    ]
    assert "Queued s-1 to s-4, for alice, bob." in command(
        "submit", "--name", "s", "--sites", "bob,alice", *flags
    )
    assert [json.loads(line)["settings"] for line in command("runs", "--json").splitlines()] == [
        {"local_steps": steps, "config": {"wd": 0.2, "lr": lr}}
        for steps in (5, "auto")
        for lr in (0.001, "a,b")
    ]
    assert command("cancel", "s-2") == "Cancelled s-2.\n"
    assert command("runs", "s").splitlines()[2].split()[:2] == ["s-2", "cancelled"]
    with pytest.raises(localsgd.RunFailedError, match="s-2 did not finish"):
        command("runs", "s-2", "--watch")


@pytest.mark.parametrize("values", ["a,b,", 'a,"b,c"', "[1,2],none"])
def test_values_that_cannot_be_told_apart_are_refused(command, values):
    with pytest.raises(localsgd.SettingsError, match="cannot tell the values"):
        command("submit", "--name", "s", "--sweep", f"config.x={values}")


def test_python_may_sweep_over_arrays_and_ranges(stopped_hub):
    sweep = {"config.lr": np.array([0.5, 0.25]), "seed": range(1)}
    runs = stopped_hub.submit("s", sweep=sweep, rounds=np.int64(3))
    assert [run.varied for run in runs] == [{"config.lr": lr, "seed": 0} for lr in (0.5, 0.25)]


def test_hostile_names_never_become_paths(stopped_hub):
    stopped_hub.submit("sound")
    before = sorted(stopped_hub.directory.parent.rglob("*"))
    with closing(Queue(stopped_hub.directory)) as queue:
        for name in HOSTILE:
            attempts = [{"name": name}, {"init_from": name}, {"init_from": f"sound:{name}"}]
            attempts += [{"site_task": name}, {"settings": {"init": name}}] * bool(name)
            for fields in attempts:
                submission = Submission(**{"name": "x"} | fields)
                with pytest.raises(localsgd.SettingsError):
                    submissions.submit(queue, submission, stopped_hub.directory / "files")
    assert sorted(stopped_hub.directory.parent.rglob("*")) == before


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"name": "FIRST"}, "the name FIRST is taken"),
        ({"name": "s"}, "the name s is taken"),
        ({"name": "t", "sweep": {"seed": [1, 2]}}, "the name t-2 is taken"),
        ({"sweep": {"lr": [1]}}, "a value of `config` is `config.lr`"),
        ({"sweep": {"config": [{"lr": 1}]}}, "one by one"),
        ({"sweep": {"config.lr": [1e-3, 0.1, 0.001]}}, "0.001 for `config.lr` more than once"),
        ({"sweep": {"config.adam.lr": [1]}, "config": {"adam": {"lr": 2}}}, "into a table"),
        ({"sweep": {"local_steps": [1, 2]}, "local_epochs": 1}, "no effect while `local_epochs`"),
        ({"sweep": {"seed": []}}, "no values for `seed`"),
        ({"sweep": {"seed": range(40), "rounds": range(40)}}, "1,600 runs"),
        ({"sweep": {"min_clients": [2, 4]}}, r"with min_clients = 4: `min_clients` \(4\)"),
        ({"sweep": {"config.lr": [float("nan")]}}, "config"),
        ({"sites": ["dave"]}, "dave has no valid invite"),
        ({"sites": "alice"}, "`sites`: input should be a valid list"),
        ({"clients": 4}, "it has 3 sites"),
        ({"sites": ["bob"], "required": "alice"}, "not among its sites"),
        ({"learning_rate": 0.1}, "is for the built-in models"),
        ({"listen": ":1"}, "the hub's own setting"),
        ({"runds": 3}, "did you mean `rounds`"),
        ({"evaluate": True}, "without `init`"),
        ({"evaluate": True, "init_from": "first", "rounds": 3}, "takes no `rounds`"),
        ({"init_from": "frist"}, "did you mean first"),
        ({"init_from": "s"}, "one run's NAME"),
        ({"init": "absent.safetensors"}, "cannot copy absent"),
        ({"name": "first", "resume": True}, "first is queued already"),
    ],
)
def test_what_could_never_run_is_refused_whole(stopped_hub, given, message):
    for name, sweep in [("first", {}), ("s", {"seed": [1]}), ("t-2", {})]:
        stopped_hub.submit(name, sweep=sweep, private="head.*")
    with pytest.raises(localsgd.Error, match=message):
        stopped_hub.submit(**{"name": "x"} | given)
    assert len(localsgd.runs(stopped_hub.directory)) == 3


def test_a_hub_and_a_run_never_share_a_folder(stopped_hub, tmp_path):
    stopped_hub.submit("first")
    with pytest.raises(localsgd.StorageError, match="is a hub"):
        ServerThread(stopped_hub.directory).start()
    ServerThread(tmp_path / "run").start().stop()
    with pytest.raises(localsgd.StorageError, match="--invites-from"):
        localsgd.submit(tmp_path / "run", "x")
    with pytest.raises(localsgd.StorageError, match="holds no hub"):
        localsgd.submit(tmp_path / "typo", "x")


def test_an_invite_expires_when_it_says(stopped_hub, command, tmp_path, monkeypatch):
    for name, expires in [("day", "1d"), ("date", "2999-01-31")]:
        out = ["--out", str(tmp_path / name), "--expires", expires]
        assert "It works until" in command("invite", name, *out)
    for expires in ("2001-01-01", "soon", "0h", "9" * 20 + "d"):
        with pytest.raises(localsgd.SettingsError, match="`expires`"):
            command("invite", "x", "--out", str(tmp_path / "x"), "--expires", expires)
    now = time.time()
    with closing(AccessFolder(stopped_hub.directory)) as access:
        for hours, expected in [(23, {"day", "date"}), (25, {"date"})]:
            monkeypatch.setattr(time, "time", lambda hours=hours: now + 3600 * hours)
            assert {"day", "date"}.intersection(access.invited()) == expected
    assert "Wrote" in command("invite", "day", "--out", str(tmp_path / "day"))
