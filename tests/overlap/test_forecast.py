"""The coordinator's choices under `overlap`: the forecast's shares, and the step of `auto`."""

import pytest
from torch import nn

from localsgd.simulation import Simulation, simulate
from localsgd_server.learning.learner import Memory
from support.problems import digits_problem


def test_auto_keeps_a_sites_own_part_of_the_forecast_within_the_models_step():
    problem = digits_problem(momentum=0.9, lr=0.05)
    run = Simulation(problem, algorithm="auto", local_steps=10, overlap=True)
    records, shares = [], []
    for _ in range(12):
        records.append(run.step().record)
        shares.append(run._learner.plan.forecast.change)
    lengths = [sum(c.weight * c.update_norm**2 for c in each.clients) ** 0.5 for each in records]
    for last in range(1, 11):
        step = records[last].outer_lr * records[last].update_norm
        due = min(0.5, 0.33 * step / max(lengths[last - 1 : last + 1]))
        assert shares[last + 1] == pytest.approx(due, rel=1e-3)
    assert min(shares) < 0.25


def test_auto_keeps_its_pace_when_top_k_delays_the_step_further():
    problem = digits_problem(
        lambda: nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    )
    terms = {"algorithm": "auto", "compression": "top-k", "local_steps": 10}
    overlapped = simulate(problem, rounds=20, overlap=True, **terms)
    assert overlapped.metrics["loss"] < simulate(problem, rounds=14, **terms).metrics["loss"]


def test_the_decisions_of_auto_name_the_step_that_the_model_takes():
    terms = {"algorithm": "auto", "local_steps": 5, "rounds": 8, "overlap": True}
    records = [point.record for point in simulate(digits_problem(lr=0.01), **terms).points]
    told = [each for each in records if "the model takes" in (each.decision or "")]
    assert told
    for each in told:
        assert f"{each.outer_lr:.0%} of the average update, with momentum 0.6" in each.decision
        assert each.outer_momentum == 0.6


def test_an_earlier_checkpoints_forecaster_still_loads():
    saved = {"boldness": 0.25, "rise": 0.125, "drift": 2.0, "alike": 0.1, "takes_sgd": True}
    forecaster = Memory.model_validate({"forecaster": saved}).forecaster
    assert (forecaster.boldness, forecaster.drift, forecaster.shared) == (0.25, 2.0, 1.0)
