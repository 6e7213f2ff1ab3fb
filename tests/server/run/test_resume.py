"""A coordinator that is stopped, killed or started again with other settings."""

import signal
import subprocess
import sys

import pytest
import torch

from harness import ROOT, ServerThread, wait_for
from localsgd_common.errors import RunFailedError, SettingsError, StorageError
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.learner import CustomParts
from support.sites import Site, final_model, state_of

NAMES = ("alice", "bob", "carol")


def undisturbed(tmp_path, **settings):
    with ServerThread(tmp_path / "undisturbed", **settings) as server:
        return final_model(server, [Site(server, name, values=5000) for name in NAMES])


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "fedprox", "compression": "bf16"},
        {"algorithm": "scaffnew"},
        {"algorithm": "scaffold", "compression": "int4", "outer": "momentum"},
        {"algorithm": "fedyogi", "aggregate": "clipped-mean"},
        {"algorithm": "diloco", "compression": "top-k"},
        {"algorithm": "auto"},
    ],
    ids=lambda settings: "-".join(settings.values()),
)
def test_a_restart_in_each_round_changes_no_bit_and_repeats_no_step(tmp_path, settings):
    settings = settings | {"clients": 3, "rounds": 4, "local_steps": 3}
    with ServerThread(tmp_path / "run", **settings) as server:
        # At each restart two clients have answered, and the third is still stepping.
        sites = [Site(server, name, values=5000) for name in NAMES[:2]]
        slow = Site(server, "carol", values=5000, hold_at=0)
        for round in range(4):
            slow.held()
            wait_for(lambda: state_of(server, "alice") == state_of(server, "bob") == "reported")
            server.stop()
            server.start()
            slow.release(hold_at=round + 1)
        final = final_model(server, [*sites, slow])
    assert torch.equal(final, undisturbed(tmp_path, **settings))
    assert all(site.steps == dict.fromkeys(range(4), 3) for site in [*sites, slow])


def test_a_kill_at_each_point_of_a_save_changes_no_bit(forks):
    from paced_run import PacedRun
    from support.dying_coordinator import coordinator_that_dies

    settings = {"rounds": 2, "algorithm": "scaffold", "outer": "adam", "compression": "int8"}
    settings |= {"clients": 3, "clients_per_round": 2}
    reference = PacedRun(forks, settings, name="undisturbed")
    reference.start()
    expected = reference.finish()

    run, lives = PacedRun(forks, settings), forks.folder / "lives"
    lives.touch()
    for name in run.names:
        run.start_client(name)
    status = -signal.SIGKILL
    while status == -signal.SIGKILL:
        forks.start("coordinator", coordinator_that_dies, run.directory, run.settings, lives)
        status = forks.reap("coordinator")
    assert status == 0
    assert run.finish() == expected
    assert len(lives.read_text().splitlines()) == 13


@pytest.mark.parametrize("victim", ["coordinator", "clients"])
def test_a_short_spell_of_chaos(victim):
    import random

    import chaos

    disturb = chaos.kill_coordinators if victim == "coordinator" else chaos.disturb_clients
    counts = disturb("diloco-top-k" if victim == "coordinator" else "scaffnew", 6, random.Random(0))
    assert counts.total() - counts["rounds"] - counts["with a client missing"] == 6


def test_a_short_spell_of_rollbacks():
    import random

    import chaos

    assert chaos.roll_back_at_random("auto", 3, random.Random(0))["rollbacks"] == 1


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("victim", ["coordinator", "clients", "rollbacks"])
def test_chaos_in_every_case(victim):
    script = ROOT / "benchmarks" / "chaos.py"
    subprocess.run([sys.executable, script, victim, "--faults", "30"], check=True)


def test_an_extended_run_equals_one_that_was_long_from_the_start(tmp_path):
    def train(server):
        return final_model(server, [Site(server, name, noise=0) for name in NAMES])

    settings = {"clients": 3, "local_steps": 2, "algorithm": "fedavgm"}
    with ServerThread(tmp_path / "long", rounds=6, **settings) as server:
        expected = train(server)
    with ServerThread(tmp_path / "run", rounds=3, **settings) as server:
        halfway = train(server)
        server.stop()
        assert server.start().wait()
        assert torch.equal(Site(server, "dave").done.result(60), halfway)
        server.stop()
        assert server.start(rounds=6).status()["state"] == "waiting"
        assert torch.equal(train(server), expected)
        assert [record.round for record in server.rounds()] == [1, 2, 3, 4, 5, 6]


def test_a_stop_by_the_operator_outlives_a_restart(begin):
    server, (alice,) = begin(1)
    server.call(lambda view: view.stop())
    assert alice.take().plan.task == pb.Plan.FINISH
    server.stop()
    server.start()
    alice.drop()
    assert alice.join().take().plan.task == pb.Plan.FINISH

    server.stop()
    server.start(rounds=50)
    alice.drop()
    assert alice.join().take().plan.task != pb.Plan.FINISH


def test_local_steps_cannot_be_changed_while_the_clock_sets_them(tmp_path):
    server = ServerThread(tmp_path / "run", round_seconds=1)
    with server, pytest.raises(SettingsError, match="`round_seconds`"):
        server.call(lambda view: view.change({"local_steps": 5}))


def test_a_pause_during_the_last_commit_does_not_hold_the_end(begin, monkeypatch):
    server, (alice,) = begin(1, rounds=1)
    view = server.served.view
    save = view.coordinator.folder.checkpoints.save

    def pause_and_save(*arguments):
        with pytest.raises(SettingsError, match="training has ended"):
            view.pause()
        save(*arguments)

    monkeypatch.setattr(view.coordinator.folder.checkpoints, "save", pause_and_save)
    alice.move(1)
    assert alice.take().plan.task == pb.Plan.FINISH
    alice.answer()
    assert server.wait()


@pytest.mark.parametrize(
    "change",
    [
        {"algorithm": "scaffold"}, {"compression": "int8"}, {"weighting": "equal"}, {"seed": 1},
        {"outer": "adam"}, {"private": "head.*"}, {"rounds": 1},
    ],
    ids=lambda change: next(iter(change)),
)  # fmt: skip
def test_a_setting_that_would_corrupt_the_run_is_refused_by_name(tmp_path, change):
    with ServerThread(tmp_path / "run", clients=1, rounds=2) as server:
        final_model(server, [Site(server, "alice")])
    with pytest.raises(SettingsError, match=f"`{next(iter(change))}`"):
        ServerThread(server.directory, **change).start()
    with ServerThread(server.directory, grace=1) as again:
        assert again.wait() and again.status()["rounds"] == 2


def test_a_misspelt_metric_fails_the_run_and_can_be_corrected(tmp_path):
    def train(server):
        return final_model(server, [Site(server, "alice", evaluate=lambda _: {"loss": 1.0})])

    with ServerThread(tmp_path / "run", clients=1, rounds=4, evaluate_every=2) as server:
        server.stop()
        with pytest.raises(RunFailedError, match="`metric` is `los`"):
            train(server.start(metric="los"))
        server.stop()
        train(server.start(metric="loss"))
        server.stop()
        with pytest.raises(SettingsError, match="`metric`"):
            server.start(metric="accuracy")


def test_a_run_with_its_own_aggregate_is_not_resumed_without_it(tmp_path):
    parts = CustomParts(aggregate=lambda changes, _: changes[0])
    with ServerThread(tmp_path / "run", parts=parts, clients=1, rounds=1) as server:
        final_model(server, [Site(server, "alice")])
    with pytest.raises(SettingsError, match="with its own `aggregate`"):
        ServerThread(server.directory).start()


def test_two_coordinators_cannot_share_a_folder(tmp_path):
    with ServerThread(tmp_path / "run", clients=1, rounds=2) as server:
        with pytest.raises(StorageError, match="another coordinator is using"):
            ServerThread(server.directory).start()
        final_model(server, [Site(server, "alice")])


def test_a_client_does_not_carry_its_update_into_another_run(tmp_path):
    with ServerThread(tmp_path / "run", clients=1) as server:
        site = Site(server, "alice", hold_at=1).held()
    with ServerThread(tmp_path / "other", **server.settings) as other:
        with pytest.raises(RunFailedError, match="a different run"):
            site.release().done.result(60)
        assert other.status()["round"] == 0
