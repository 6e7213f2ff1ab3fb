"""Global BatchNorm beside the other features, each against a run without that feature."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from harness import ServerThread, in_thread, results
from localsgd.simulation import Problem, Simulation, simulate
from support import federation
from support.federation import Learner, assert_same, settings_for, take_part

SETTINGS = settings_for("auto")


class Normalised(Learner):
    def make_model(self):
        return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))


def model_after(folder, site, names=("alice", "bob"), **settings):
    with ServerThread(folder, **SETTINGS | {"clients": len(names)} | settings) as server:
        results([in_thread(site, server, Normalised(name)) for name in names])
        server.wait()
    return server.model()


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["with_lightning", "with_trainer"])
def test_a_trainer_ends_where_the_plain_loop_does(tmp_path, trainer):
    from support import trainers

    def site(server, learner):
        if learner.name == "alice":
            return take_part(server, learner)
        return getattr(trainers, trainer)(server.address, learner, tmp_path)

    assert_same(model_after(tmp_path / "run", site), model_after(tmp_path / "plain", take_part))


def test_secure_sums_and_a_restart_of_the_coordinator_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setitem(federation.SIZES, "caroline", 16)
    names = list(federation.SIZES)

    def restarting(server, learner):
        def restart(model):
            if learner.name == "bob" and learner.calls == 0:
                learner.calls += 1
                server.stop()
                server.start()

        take_part(server, learner, on_model=restart)

    secret = model_after(tmp_path / "secret", restarting, names, secure_aggregation=True)
    assert_same(secret, model_after(tmp_path / "plain", take_part, names), 1e-6)


def test_the_guard_keeps_a_late_site_whose_rows_lie_far_from_the_others():
    dice = torch.Generator().manual_seed(0)
    parts = [torch.randn(64, 2, generator=dice) + 300 * (site == 0) for site in range(20)]
    problem = Problem(
        model=lambda: nn.BatchNorm1d(2),
        loss=functional.mse_loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01),
        clients=[(part, part - part.mean(0)) for part in parts],
    )
    run = Simulation(problem, batch_norm="global", local_steps=10, rounds=15)
    for round in range(15):
        run.step(absent=[0] if round < 3 else [])
    assert not run.result.left_out
    variance = torch.cat(parts).var(0)
    torch.testing.assert_close(run.result.model.running_var, variance, rtol=0.05, atol=0)


def test_the_statistics_settle_when_one_site_trains_in_each_round():
    dice = torch.Generator().manual_seed(0)
    parts = [torch.randn(256, 2, generator=dice) + site - 2 for site in range(5)]
    problem = Problem(
        model=lambda: nn.BatchNorm1d(2),
        loss=functional.mse_loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01),
        clients=[(part, part) for part in parts],
        evaluate=lambda model: {"off": model.running_mean.abs().max()},
    )
    result = simulate(problem, batch_norm="global", clients_per_round=1, local_steps=4, rounds=60)
    assert max(point.metrics["off"] for point in result.points[20:]) < 0.7  # Sites lie 2 from it.


def test_a_short_run_of_samples_leaves_the_initial_statistics_behind():
    dice = torch.Generator().manual_seed(0)
    parts = [torch.randn(256, 2, generator=dice) / 20 + 1 for _ in range(10)]
    problem = Problem(
        model=lambda: nn.BatchNorm1d(2),
        loss=functional.mse_loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01),
        clients=[(part, part) for part in parts],
    )
    layer = simulate(problem, algorithm="auto", clients_per_round=2, local_steps=20, rounds=6).model
    variance, mean = torch.var_mean(torch.cat(parts), 0)
    torch.testing.assert_close(layer.running_mean, mean, rtol=0, atol=0.02)
    torch.testing.assert_close(layer.running_var, variance, rtol=0.3, atol=0)
