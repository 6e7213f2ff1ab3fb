"""`overlap` rests when its delay makes a stable run swing."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from localsgd.simulation import Problem, simulate
from localsgd_server.learning import forecast
from support.overlapping import STEPS, Site, coordinator, finish
from support.problems import softmax_problem, weights


def overshooting_problem():
    """Least squares on which a round of ten steps with momentum ends beyond the optimum."""
    dice = torch.Generator().manual_seed(0)
    rows, truth = torch.randn(3, 200, 10, generator=dice), torch.randn(10, 1, generator=dice)
    targets = rows @ truth + 0.5 * torch.randn(3, 200, 1, generator=dice)
    return Problem(
        model=lambda: nn.Linear(10, 1, bias=False),
        loss=nn.functional.mse_loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.03, momentum=0.9),
        clients=list(zip(rows, targets, strict=True)),
        evaluate=lambda model: {"error": (model.weight.T - truth).norm() / truth.norm()},
    )


def rests(records):
    return [each.round for each in records if "`overlap` rests" in (each.decision or "")]


def test_a_run_that_the_delay_would_blow_up_ends_at_the_optimum(monkeypatch):
    terms = {"local_steps": 10, "rounds": 36, "overlap": True}
    result = simulate(overshooting_problem(), **terms)
    assert rests(point.record for point in result.points)
    assert not result.failure and result.metrics["error"] < 0.1
    monkeypatch.setattr(forecast, "RUNAWAY", 1e30)
    assert simulate(overshooting_problem(), **terms).failure


def test_a_rate_that_falls_and_rises_again_does_not_hide_a_swing():
    def restarts(optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 50, eta_min=0.015)

    problem = replace(overshooting_problem(), scheduler=restarts)
    result = simulate(problem, local_steps=10, rounds=50, overlap=True)
    assert not result.failure and result.metrics["error"] < 0.1


def test_longer_changes_under_a_warm_up_are_no_swing():
    def warm_up(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.3 ** min(step - 30, 0))

    problem = replace(softmax_problem(), scheduler=warm_up)
    result = simulate(problem, local_steps=STEPS, rounds=12, overlap=True)
    records = [point.record for point in result.points]
    assert records[7].update_norm > 10 * records[0].update_norm and not rests(records)


@pytest.mark.parametrize("settings", [{}, {"algorithm": "scaffnew", "secure_aggregation": True}])
def test_real_sites_rest_and_go_on_as_simulated_ones_do(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(forecast, "RUNAWAY", 0.5)  # So any round that is not resting trips it.
    with coordinator(tmp_path, rounds=12, **settings) as server:
        sites = [Site(server, index) for index in range(4)]
        final = finish(server, sites)
    result = simulate(softmax_problem(), local_steps=STEPS, rounds=12, overlap=True, **settings)
    assert rests(server.rounds()) == rests(point.record for point in result.points) == [1, 10]
    np.testing.assert_allclose(final, weights(result), atol=1e-7)
    assert all(site.steps == list(range(12 * STEPS)) for site in sites)
