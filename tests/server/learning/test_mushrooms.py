"""The talk's results on its own data. The expected values were computed apart from the product."""

import math
from dataclasses import replace

import pytest
import torch

from harness import shared_data
from localsgd.file_options import FileOptions
from localsgd.simulation import Simulation, simulate
from localsgd.simulation.talk import Logistic

CLIENTS, HETEROGENEITY = 12, 6.4625e-4


@pytest.fixture(scope="module")
def task():
    return Logistic.from_source(FileOptions().read(shared_data("libsvm/mushrooms.gz")), CLIENTS)


def row_gradients(task):
    """Return each client's gradients at the optimum, one for each of its rows."""
    wrong = torch.sigmoid(-task.signs * (task.inputs @ task.optimum))
    rows = task.penalty * task.optimum - task.inputs * (task.signs * wrong)[:, None]
    return rows.view(CLIENTS, -1, rows.shape[1])


def test_the_problem_is_the_talks(task):
    assert task.smoothness == pytest.approx(2.586214, abs=1e-6)
    assert task.value(task.optimum) == pytest.approx(0.0262157874, abs=1e-10)
    spread = row_gradients(task).mean(1).square().sum(1).mean()
    assert spread == pytest.approx(HETEROGENEITY, rel=1e-4)


@pytest.mark.parametrize(
    ("period", "plateau"),
    [
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(2, 1.5e-6), (4, 1.4e-5)]),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(8, 7.4e-5), (16, 3.2e-4)]),
        (32, 1.2e-3),
    ],
)
def test_local_gd_stalls_where_the_talk_says(task, period, plateau):
    # Outer momentum has the same fixed point, and finds it in a tenth of the steps.
    momentum = 1 - 0.025 * math.sqrt(period)
    settings = {"local_steps": period, "rounds": round(900 / math.sqrt(period))}
    outer = {"outer": "nesterov", "outer_momentum": momentum, "evaluate_every": 0}
    result = simulate(task.problem(), **settings, **outer)
    assert result.metrics["gap"] == pytest.approx(plateau, rel=0.1)


@pytest.mark.slow
def test_scaffnew_reaches_the_optimum_and_measures_heterogeneity(task):
    result = simulate(
        task.problem(), algorithm="scaffnew", local_steps=300, rounds=70, stop_at=1e-6
    )
    last = result.points[-1]
    assert last.metrics["gap"] <= 1e-6
    assert last.record.heterogeneity == pytest.approx(HETEROGENEITY, rel=0.05)


# From zero, the bounds are above the first gap. From the optimum, only the terms in σ are left.
STARTS = pytest.mark.parametrize("start", [0.0, 1.0], ids=["from zero", "from the optimum"])


def gap_of_the_average(task, problem, period, rounds, start):
    """Average the models at the rounds' starts: the simulator shows none between them."""
    run = Simulation(problem, local_steps=period, evaluate_every=0)
    run.result.model.weight.data[0] = start * task.optimum
    total = torch.zeros_like(task.optimum)
    for _ in range(rounds):
        total += run.result.model.weight.detach()[0]
        run.step()
    return task.value(total / rounds) - task.value(task.optimum)


@STARTS
@pytest.mark.parametrize("period", [pytest.param(2, marks=pytest.mark.slow), 8])
def test_the_bound_for_local_gd_holds(task, period, start):
    shards = task.inputs.view(CLIENTS, -1, len(task.optimum))
    curvature = torch.linalg.eigvalsh(shards.mT @ shards / shards.shape[1]).max() / 4
    smoothness, steps = float(curvature) + task.penalty, 2400
    rate, distance = 1 / (4 * smoothness * period), (1 - start) * float(task.optimum.square().sum())
    bound = 2 * distance / (rate * steps) + 24 * rate**2 * HETEROGENEITY * period**2 * smoothness
    assert (
        0
        < gap_of_the_average(task, task.problem(rate), period, steps // period, start)
        <= min(bound, 0.75 * math.log(2))
    )


@STARTS
def test_the_bound_for_local_sgd_holds(task, start):
    smoothness = float(task.inputs.square().sum(1).max()) / 4 + task.penalty
    steps, period = 2400, 12
    assert period <= math.sqrt(steps / CLIENTS)
    noise, distance = (
        row_gradients(task).square().sum(2).mean(),
        (1 - start) * task.optimum.square().sum(),
    )
    root = math.sqrt(CLIENTS * steps)
    bound = (32 * smoothness * distance + 5 * noise / (2 * smoothness)) / root
    bound += noise * CLIENTS * (period - 1) ** 2 / (4 * smoothness * steps)
    problem = replace(task.problem(math.sqrt(CLIENTS / steps) / (8 * smoothness)), batch_size=1)
    assert (
        0
        < gap_of_the_average(task, problem, period, steps // period, start)
        <= min(bound, 0.75 * math.log(2))
    )
