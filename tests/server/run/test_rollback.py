"""Going back: by itself when the model blows up, and when an operator asks."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from harness import ServerThread, cli, wait_for
from localsgd_common.errors import StorageError
from localsgd_server.learning.learner import CustomParts
from localsgd_server.storage.checkpoints import Checkpoints
from localsgd_server.storage.models import round_of
from localsgd_server.storage.rollback import roll_back
from localsgd_server.storage.stored_status import read_status
from support.sites import Site, final_model
from support.six_classes import finish, squared_loss, start_sites, true_accuracy

NAMES = ("alice", "bob", "carol")


def paused(server):
    return (status := server.status())["state"] == "paused" and status


@pytest.mark.parametrize("rate", [3.0, 1e3], ids=["slowly", "at once"])
def test_a_model_that_blows_up_goes_back_and_stays_paused_until_it_is_put_right(tmp_path, rate):
    optimizers = []

    def raise_rate(x, optimizer):
        optimizers.append(optimizer)
        optimizer.param_groups[0]["lr"] = rate

    settings = {"clients": 3, "rounds": 40, "local_steps": 2, "algorithm": "scaffold"}
    with ServerThread(tmp_path / "run", **settings) as server:
        sites = start_sites(server, {"loss": squared_loss, "faults": {21: raise_rate}})
        status = wait_for(lambda: paused(server))
        assert "blew up" in status["reason"] and 15 <= status["round"] <= 20
        assert not (server.directory / "model.safetensors").exists()
        assert [record.round for record in server.rounds()][-1] == status["round"]
        server.stop()
        assert "blew up" in read_status(server.directory).reason
        assert server.start().status()["reason"] == status["reason"]
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.05
        server.call(lambda view: view.resume())
        assert finish(server, sites)["reason"] == "trained for 40 rounds"
    assert true_accuracy(server.model()) > 0.75


def test_stopping_after_a_blow_up_gives_the_sound_model_and_says_why(tmp_path):
    with ServerThread(tmp_path / "run", clients=3, rounds=60, outer_lr=40) as server:
        sites = [Site(server, name) for name in NAMES]
        round = wait_for(lambda: paused(server))["round"]
        server.call(lambda view: view.stop())
        assert final_model(server, sites).abs().max() < 100
        assert f"round {round}, since a later one blew up" in server.status()["reason"]


def test_a_blow_up_in_the_last_round_is_no_finish(tmp_path):
    class Leap(torch.optim.SGD):
        def step(self):
            state = self.state[weights := self.param_groups[0]["params"][0]]
            state["steps"] = state.get("steps", 0) + 1
            weights.data.sub_(weights.grad, alpha=1e9 if state["steps"] == 8 else 1)

    with ServerThread(tmp_path / "run", parts=CustomParts(outer=Leap), rounds=8) as server:
        [Site(server, name) for name in NAMES[:2]]
        assert "outer step" in wait_for(lambda: paused(server))["reason"]
        server.call(lambda view: view.stop())
        server.wait()


def test_an_outer_optimizer_that_yields_nan_is_never_checkpointed(tmp_path):
    parts = CustomParts(outer=lambda parameters: torch.optim.SGD(parameters, lr=float("nan")))
    with ServerThread(tmp_path / "run", parts=parts) as server:
        sites = [Site(server, name) for name in NAMES[:2]]
        assert "not finite" in wait_for(lambda: paused(server))["reason"]
        assert Checkpoints(server.directory).rounds() == [0]
        server.call(lambda view: view.stop())
        assert final_model(server, sites).isfinite().all()


def train(server, **options):
    return final_model(server, [Site(server, name, noise=0, **options) for name in NAMES])


@pytest.mark.parametrize("settings", [{"algorithm": "fedyogi"}, {"algorithm": "diloco"}], ids=str)
def test_after_a_rollback_the_outer_optimizer_retraces_its_steps(tmp_path, settings):
    with ServerThread(tmp_path / "run", clients=3, rounds=24, local_steps=2, **settings) as server:
        expected = train(server)
        with pytest.raises(StorageError, match="stop it first"):
            roll_back(server.directory, 12)
        server.stop()
        assert roll_back(server.directory, 12) == (24, 10)
        status = read_status(server.directory)
        assert (status.state, status.round, status.rollbacks) == ("paused", 10, 1)
        assert not (server.directory / "model.safetensors").exists()
        assert torch.equal(train(server.start()), expected)


@pytest.mark.parametrize("algorithm", ["scaffold", "scaffnew"])
def test_control_variates_still_lead_to_the_optimum_when_live_sites_go_back(tmp_path, algorithm):
    with ServerThread(tmp_path / "run", clients=3, rounds=70, algorithm=algorithm) as server:
        sites = [Site(server, name, noise=0, hold_at=9).held for name in NAMES]
        sites = [held() for held in sites]
        server.stop()
        assert roll_back(server.directory, 3)[1] == 0
        server.start()
        final = final_model(server, [site.release() for site in sites])
    dice = [torch.Generator().manual_seed(ord(name[0])) for name in NAMES]
    centres = np.array([torch.randn(8, generator=each).numpy() for each in dice])
    optimum = np.average(centres, axis=0, weights=1 + abs(centres) / 4)
    np.testing.assert_allclose(final, optimum, atol=1e-5)


def test_the_commands_take_the_latest_kept_round(tmp_path):
    with ServerThread(tmp_path / "five", clients=3, rounds=5) as server:
        expected = train(server)
    with ServerThread(tmp_path / "run", clients=3, rounds=20) as server:
        train(server)
    out = tmp_path / "out.safetensors"
    assert (
        "after round 5"
        in cli("export", "--dir", server.directory, "--round", 7, "--out", out).stdout
    )
    assert torch.equal(load_file(out)["w"], expected)
    assert (
        "from round 20 to round 5"
        in cli("rollback", "--dir", server.directory, "--round", 7).stdout
    )
    assert roll_back(server.directory, 7) == (5, 5)
    with pytest.raises(StorageError, match="holds no run"):
        roll_back(tmp_path / "nowhere", 1)
    assert not (tmp_path / "nowhere").exists()


def test_a_rollback_past_the_best_model_brings_back_the_one_before(tmp_path):
    def scored(server, scores):
        calls = iter(scores)
        evaluate = lambda _: {"accuracy": next(calls)}  # noqa: E731
        final_model(server, [Site(server, "alice", evaluate=evaluate)])

    with ServerThread(tmp_path / "run", clients=1, rounds=48, evaluate_every=12) as server:
        scored(server, [0.9, 0.5, 0.5, 0.91])
        server.stop()
        roll_back(server.directory, 46)
        scored(server.start(), [0.6])
        assert (
            server.status()["best_round"] == 12 == round_of(server.directory / "best.safetensors")
        )


def test_the_kept_rounds_thin_out_on_bounded_disk(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for round in range(1001):
        checkpoints.save(round, {"round": round}, [max(0, round - 2), min(round, 333)], series=6)
    kept = checkpoints.rounds()
    assert len(list(checkpoints.folder.iterdir())) <= 12
    assert {0, 333, 998, 999, 1000} <= set(kept)
    assert all(checkpoints.latest(round) == (round, {"round": round}) for round in kept)
    for age in (20, 100, 300):
        assert any(age / 3 <= 1000 - round <= 3 * age for round in kept), kept
