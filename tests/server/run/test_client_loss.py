"""Clients that die, stick, leave, come late or start again."""

import signal
import threading

import pytest
import torch

from harness import PATIENCE, ServerThread, wait_for
from localsgd_protos import training_pb2 as pb
from localsgd_server.federation.invites import revoke_invite
from localsgd_server.storage import models
from support.raw_client import CHUNK_BYTES, play
from support.sites import Site, final_model, state_of


def names_in(record):
    return [client.name for client in record.clients]


def test_a_lost_client_is_waited_for_once_and_named_in_the_history(begin):
    server, (alice, bob, carol) = begin(grace=0.2)
    carol.drop()
    assert (play([alice, bob], [1, 3]) == 2).all()
    assert (play([alice, bob], [1, 3]) == 4).all()
    wait_for(lambda: len(server.rounds()) == 2)
    assert [record.missing for record in server.rounds()] == [["carol"], []]
    assert [event.client for event in server.events("lost")] == ["carol"]

    carol.join()
    play([alice, bob], [1, 3])
    assert carol.take().plan.round == 4 and (carol.model == 6).all()


def test_a_client_that_is_back_within_its_grace_counts(begin):
    server, (alice, bob, carol) = begin(grace=PATIENCE)
    alice.move(1), bob.move(2)
    carol.drop()
    wait_for(lambda: state_of(server, "carol") == "lost")
    carol.join(ticket=carol.start.ticket, holds=carol.start.version, stepping=True).expect("wanted")
    assert (play([carol], [6]) == 3).all()


def test_an_update_counts_even_if_its_sender_then_dies(begin):
    server, (alice, bob, carol) = begin(grace=0.1)
    carol.move(6)
    wait_for(lambda: state_of(server, "carol") == "reported")
    carol.drop()
    wait_for(lambda: server.events("lost"))
    assert (play([alice, bob], [1, 2]) == 3).all()


def test_below_the_quorum_the_run_waits_and_says_for_whom(begin):
    server, (alice, bob, carol) = begin(grace=0.1)
    alice.move(1)
    bob.drop(), carol.drop()
    expected = "round 1 needs 2 updates and has 1: waiting for bob, carol"
    wait_for(lambda: server.status()["reason"] == expected and len(server.events("lost")) == 2)
    assert server.status()["state"] == "waiting"
    carol.join().take()
    assert (play([carol], [3]) == 2).all()


def test_another_client_supplies_the_weights_if_the_first_dies(tmp_path, raw):
    with ServerThread(tmp_path / "run", min_clients=1, grace=0.1) as server:
        alice, bob = raw(server, "alice").join(), raw(server, "bob").join()
        assert alice.take().plan.task == pb.Plan.SEND_WEIGHTS
        alice.drop()
        assert bob.take().plan.task == pb.Plan.SEND_WEIGHTS
        bob.answer([5] * 8)
        assert bob.take().plan.round == 1 and (bob.model == 5).all()


def test_a_sampled_client_that_dies_is_replaced(begin):
    server, members = begin(4, clients_per_round=2, grace=0.1)
    wait_for(lambda: server.status()["reason"].startswith("round 1"))
    first, second = (each for each in members if state_of(server, each.name) != "idle")
    first.take(), first.move(1), second.drop()
    wait_for(lambda: server.events("lost"))
    others = [each for each in members if each not in (first, second)]
    (third,) = wait_for(lambda: [each for each in others if state_of(server, each.name) != "idle"])
    third.take(), third.move(3)
    (record,) = wait_for(server.rounds)
    assert names_in(record) == sorted([first.name, third.name])
    assert record.missing == [second.name]


def test_a_stuck_client_meets_the_deadline_and_counts_again_once_it_moves(tmp_path):
    settings = {"clients": 2, "min_clients": 1, "rounds": 10**6, "round_timeout": 0.3}
    with ServerThread(tmp_path / "run", local_steps=2, **settings) as server:
        alice, bob = Site(server, "alice"), Site(server, "bob", hold_at=1).held()
        stuck_in = server.status()["round"] + 1
        wait_for(lambda: server.status()["round"] > stuck_in + 1)
        assert state_of(server, "bob") == "late"
        assert ["bob"] in [record.missing for record in server.rounds()]
        alone = len(server.rounds())
        bob.release()
        wait_for(lambda: any("bob" in names_in(record) for record in server.rounds()[alone:]))
        assert "stale" in server.events("rejected")[0].message
        server.call(lambda view: view.stop())
        final_model(server, [alice, bob])


def test_the_update_of_a_client_that_is_revoked_in_mid_round_does_not_count(tmp_path):
    with ServerThread(tmp_path / "run", min_clients=1, rounds=1, insecure=False) as server:
        alice, _ = Site(server, "alice", hold_at=0), Site(server, "mallory")
        wait_for(lambda: state_of(server, "mallory") == "reported")
        revoke_invite(server.directory, "mallory")
        wait_for(lambda: server.events("left"))
        final_model(server, [alice.release()])
        assert names_in(server.rounds()[0]) == ["alice"]


def test_clients_may_leave_and_join_late(tmp_path):
    with ServerThread(tmp_path / "run", min_clients=1, rounds=6, grace=10**6) as server:
        alice, bob = Site(server, "alice", hold_at=3), Site(server, "bob", hold_at=1)
        bob.leave()
        alice.held()
        carol = Site(server, "carol")
        wait_for(lambda: state_of(server, "carol"))
        final_model(server, [alice.release(), carol])
        assert list(map(names_in, server.rounds())) == [
            ["alice", "bob"], *[["alice"]] * 3, *[["alice", "carol"]] * 2
        ]  # fmt: skip
        assert [event.client for event in server.events("left")] == ["bob"]


@pytest.mark.parametrize(
    ("settings", "momentum"),
    [
        ({}, 0.9),
        ({"algorithm": "scaffnew"}, 0),
        ({"algorithm": "scaffold", "compression": "top-k"}, 0.5),
    ],
)
def test_a_client_that_restarts_with_its_state_dir_changes_no_bit(tmp_path, settings, momentum):
    def train(folder, restart, state_dir=None):
        with ServerThread(tmp_path / folder, rounds=6, local_steps=3, **settings) as server:
            options = {"values": 5000, "momentum": momentum, "noise": 0, "state_dir": state_dir}
            alice = Site(server, "alice", **options)
            if restart:
                Site(server, "bob", hold_at=3, **options).leave()
            return final_model(server, [alice, Site(server, "bob", **options)])

    expected = train("undisturbed", restart=False)
    assert torch.equal(train("with", restart=True, state_dir=tmp_path / "state"), expected)
    assert not torch.equal(train("without", restart=True), expected)


def test_a_client_that_returns_during_the_last_write_gets_the_model(begin, monkeypatch):
    writing, written, write = threading.Event(), threading.Event(), models.write_model

    def slow_write(*arguments):
        writing.set()
        written.wait(PATIENCE)
        write(*arguments)

    monkeypatch.setattr(models, "write_model", slow_write)
    _, (alice, bob, carol) = begin(rounds=1, grace=0.1)
    carol.drop()
    play([alice, bob], [1, 3])
    alice.answer(), bob.answer()
    assert writing.wait(PATIENCE)
    carol.join()
    written.set()
    assert carol.take().plan.task == pb.Plan.FINISH and (carol.model == 2).all()
    assert carol.expect("end").cause == pb.End.FINISHED


def test_a_client_that_reconnects_during_a_save_is_told_to_go_once(begin, monkeypatch):
    server, (alice,) = begin(1, values=CHUNK_BYTES // 2, grace=PATIENCE)
    saved, checkpoints = (
        threading.Event(),
        server.call(lambda view: view.coordinator.folder.checkpoints),
    )
    save = checkpoints.save
    monkeypatch.setattr(checkpoints, "save", lambda *a: (saved.wait(PATIENCE), save(*a)))
    alice.move(1)
    alice.expect("start")
    alice.drop()
    alice.join()
    saved.set()
    assert alice.take().plan.round == 2
    assert (play([alice], [1]) == 2).all()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_either_side_cleanly(forks, number):
    from paced_run import PacedRun

    run = PacedRun(forks, {"clients": 2, "rounds": 6, "grace": 10**6})
    run.pace.allowed.value = 1
    run.start()
    run.reach(2)
    assert forks.kill("coordinator", number) == 0
    assert "stopped after round 2; the same command resumes" in forks.log("coordinator")
    run.start_coordinator()
    run.pace.allowed.value = 3
    run.reach(4)

    assert forks.kill("bob", number) == (143 if number == signal.SIGTERM else 1)
    forks.wait_until(lambda: "bob: left the run" in forks.log("coordinator"))
    run.start_client("bob")
    run.finish()
    assert "Traceback" not in forks.log("coordinator")
