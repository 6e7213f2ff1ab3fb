"""What a coordinator says and does when it is started again."""

import sqlite3
from contextlib import closing

import pytest
import torch

from harness import ServerThread, wait_for
from localsgd_common.errors import SettingsError
from localsgd_common.settings import Settings
from localsgd_common.settings.algorithms import ALGORITHMS
from localsgd_common.settings.fields import GROUPS, Lifetime, lifetime
from localsgd_server.learning.learner import CustomParts
from localsgd_server.storage.history import History
from localsgd_server.transport.service import TrainingService
from support.raw_client import play
from support.sites import Site, final_model

NAMES = ("alice", "bob", "carol")


def train(server, **options):
    return final_model(server, [Site(server, name, **options) for name in NAMES])


def test_a_pause_the_roster_and_the_traffic_survive(begin):
    server, members = begin(3, grace=0.1)
    play(members, [1, 1, 1])
    members.pop().drop()
    play(members, [1, 1])
    server.call(lambda view: view.pause())
    before = server.status()
    server.stop()
    after = server.start().status()
    assert (after["state"], after["reason"]) == ("paused", "paused by the operator")
    for key in ("name", "examples", "last_round", "rounds_missed", "bytes_up", "bytes_down"):
        assert [each[key] for each in after["clients"]] == [each[key] for each in before["clients"]]
    for member in members:
        member.drop()
        member.join().take()
        member.move(1)
    wait_for(lambda: [each["state"] for each in server.status()["clients"]][:2] == ["reported"] * 2)
    assert server.status()["round"] == 2
    server.call(lambda view: view.resume())
    assert members[0].take().plan.round == 4


def contents(directory):
    with closing(History(directory)) as history:
        dump = list(history.database.iterdump())
    return dump, {path: path.read_bytes() for path in directory.rglob("*.safetensors")}


def test_a_start_that_will_train_nothing_says_so_and_stores_nothing(tmp_path, caplog):
    with ServerThread(tmp_path / "run", clients=3, rounds=3) as server:
        train(server, evaluate=lambda _: {"loss": 1.0})
        shown = server.status()
    before = contents(server.directory)
    with ServerThread(server.directory, local_steps=7) as again:
        assert again.wait() and again.status() == shown
    assert "nothing is trained and the new `local_steps` is not stored" in caplog.text
    assert contents(server.directory) == before


def test_more_rounds_after_a_stop_for_patience_are_trained(tmp_path):
    flat = {"evaluate": lambda _: {"loss": 1.0}}
    with ServerThread(tmp_path / "run", clients=3, patience=2, evaluate_every=1) as server:
        train(server, **flat)
        stopped_at = server.status()["round"]
        server.stop()
        train(server.start(rounds=200), **flat)
        assert server.status()["round"] >= stopped_at + 2


def test_an_extension_that_is_cut_short_leaves_no_stale_result(tmp_path):
    with ServerThread(tmp_path / "run", clients=3, rounds=2) as server:
        first = train(server)
        server.stop()
        server.start(rounds=9)
        sites = [Site(server, name, hold_at=4) for name in NAMES]
        sites[0].held()
        server.stop()
        assert not (server.directory / "model.safetensors").exists()
        assert torch.equal(server.model("former-model.safetensors")["w"], first)
        final_model(server.start(), [site.release() for site in sites])


@pytest.mark.parametrize("setting", [{"learning_rate": 0.1}, {"batch_size": 8}], ids=str)
def test_a_setting_that_only_built_in_models_read_is_refused_without_them(tmp_path, setting):
    with pytest.raises(SettingsError, match=f"--config {next(iter(setting))}="):
        ServerThread(tmp_path / "run", **setting).start()
    assert not (tmp_path / "run").exists()


def test_a_function_for_aggregate_meets_the_same_check_as_a_median(tmp_path):
    parts = CustomParts(aggregate=lambda changes, _: changes[0])
    with pytest.raises(SettingsError, match="your own `aggregate` cannot protect scaffold"):
        ServerThread(tmp_path / "run", parts=parts, algorithm="scaffold").start()


def test_a_background_task_that_raises_is_reported_and_started_again(tmp_path, monkeypatch):
    expel, calls = TrainingService.expel_revoked, []

    async def faulty(service):
        calls.append(service)
        await expel(service) if calls[1:] else 1 / 0

    monkeypatch.setattr(TrainingService, "expel_revoked", faulty)
    with ServerThread(tmp_path / "run") as server:
        wait_for(lambda: len(calls) == 2)
        assert "expelling revoked sites failed" in server.events("control")[0].message


def test_a_deleted_history_is_noticed_and_written_back_while_the_round_is_open(begin):
    server, members = begin(2)
    play(members, [1, 1])
    wait_for(server.rounds)
    (server.directory / "history.db").unlink()
    wait_for((server.directory / "history.db").exists)
    assert "was deleted" in wait_for(lambda: server.events("storage"))[0].message
    with closing(sqlite3.connect(server.directory / "history.db")) as database:
        assert database.execute("SELECT count(*) FROM rounds").fetchone() == (1,)


def test_a_history_that_is_older_than_the_model_is_named(begin, tmp_path):
    server, members = begin(2)
    play(members, [1, 1])
    wait_for(server.rounds)
    with closing(History(server.directory)) as history:
        history.database.execute("VACUUM INTO ?", [str(tmp_path / "old.db")])
    for _ in range(4):
        play(members, [1, 1])
    server.stop()
    (tmp_path / "old.db").replace(server.directory / "history.db")
    assert "lacks rounds 2 to 4" in server.start().events("storage")[0].message


def names_in(record):
    return [client.name for client in record.clients]


def steps_in(record):
    return {client.steps for client in record.clients}


# One restart each, in this order. The function says whether the change shows in the next round.
CHANGES = [
    ({"local_steps": 5, "config": {"a": 1}}, lambda r: steps_in(r) == {5} and r.config == {"a": 1}),
    ({"aggregate": "median", "proximal": 0.5}, lambda r: r.correction != "control"),
    ({"aggregate": "trimmed-mean", "trim": 0.3, "evaluate_every": 1}, None),
    ({"aggregate": "clipped-mean", "clip": 1e-3}, lambda r: r.update_norm < 1.01e-3),
    ({"aggregate": "mean", "guard": False, "keep_rounds": 1}, None),
    ({"outer_lr": 0.005, "guard": True}, lambda r: r.outer_lr <= 0.025),
    ({"outer_momentum": 0.5}, lambda r: r.outer_momentum == 0.5),
    ({"clients_per_round": 2, "required": "carol"}, lambda r: names_in(r)[1:] == ["carol"]),
    ({"clients_per_round": None, "min_clients": 3, "clients": 3}, lambda r: len(r.clients) == 3),
    ({"local_steps": "auto", "round_timeout": 99, "grace": 9}, lambda r: steps_in(r) == {10}),
    ({"local_steps": 4, "round_seconds": 0.01, "max_weight": 0.9}, None),
    ({"round_seconds": None, "patience": 99, "stop_at": -1}, lambda r: steps_in(r) == {4}),
    ({"rounds": 30, "max_model_mb": 5, "batch_norm": "global", "overlap": True}, None),
]
REFUSED = {
    "aggregate": {"scaffold", "scaffnew"},
    "outer_momentum": {"local-sgd", "fedprox", "scaffnew", "scaffold", "fednova", "auto"},
}


def test_the_changes_cover_every_setting_that_may_change():
    remembered = {name for name in Settings.model_fields if lifetime(name) is Lifetime.REMEMBERED}
    elsewhere = {*GROUPS["No-code runs"], "local_epochs"}
    assert remembered - elsewhere == {name for change, _ in CHANGES for name in change}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_setting_that_may_change_does_so_under_live_sites(tmp_path, algorithm):
    with ServerThread(tmp_path / "run", clients=3, algorithm=algorithm) as server:
        options = {"hold_at": 2, "evaluate": lambda model: {"loss": model["w"].square().sum()}}
        sites = [Site(server, name, **options) for name in NAMES]
        for change, shows in CHANGES:
            wait_for(lambda: any(site.holding or site.done.done() for site in sites))
            server.stop()
            round, settings = server.rounds()[-1].round, dict(server.settings)
            refused = any(algorithm in REFUSED.get(key, ()) for key in change)
            if refused and change.get("aggregate") != "mean":
                with pytest.raises(SettingsError, match=r"aggregate|outer_momentum"):
                    server.start(**change)
                server.settings = settings
                server.start()
                continue
            for site in sites:
                site.hold_at = round + 1
                if site.holding:
                    site.release(hold_at=round + 1)
            server.start(**change)
            record = wait_for(lambda round=round: server.rounds()[round:])[0]
            assert not (record.missing or record.rejected), change
            assert shows is None or shows(record), change
        for site in sites:
            site.let_go()
        assert final_model(server, sites).isfinite().all()
        assert server.status()["reason"] == "trained for 30 rounds"
