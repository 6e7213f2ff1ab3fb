"""Simulated clients with differential privacy, and what `auto` and the guard make of them."""

import csv
from dataclasses import replace

import pytest
import torch
from torch import nn

import localsgd
from localsgd import Privacy
from localsgd.cli import make_app
from localsgd.simulation import Simulation
from manual.pages import block


def problem(shift=0.0, width=200, scale=1.0):
    """A regression whose clients' targets differ by `shift`. Unused inputs add only noise."""
    dice, clients = torch.Generator().manual_seed(0), []
    for client in range(6):
        x = nn.functional.pad(torch.randn(400, 2, generator=dice), (0, width))
        clients.append((x, scale * (x[:, :1] + shift * (-1) ** client)))
    return localsgd.Problem(
        model=lambda: nn.Linear(2 + width, 1),
        loss=nn.functional.mse_loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.05),
        clients=clients,
        evaluate=lambda model: {"error": (model.weight[0, 0] - scale).abs()},
    )


def simulate(problem, privacy, **settings):
    settings = {"rounds": 6, "local_steps": 8, "algorithm": "local-sgd"} | settings
    return localsgd.simulate(problem, privacy=privacy, **settings)


def test_a_smaller_budget_means_more_noise_and_the_seed_repeats_a_simulation():
    tight, again, loose = (simulate(problem(), Privacy(each), rounds=2) for each in (0.5, 0.5, 8))
    assert torch.equal(tight.model.weight, again.model.weight)
    assert tight.points[-1].record.noise > 10 * loose.points[-1].record.noise
    assert list(tight.epsilon.values()) == pytest.approx([0.5] * 6, rel=1e-3)


def test_the_drift_that_is_shown_is_that_of_the_data_whatever_the_noise():
    def drift(shift, epsilon):
        points = simulate(problem(shift, width=5000), Privacy(epsilon), rounds=2).points
        return points[0].record.drift, points[0].record.noise

    (quiet, little), (noisy, much), (alike, _) = drift(3, 900), drift(3, 1), drift(0, 1)
    assert much > 3 * noisy > 3 * little
    assert noisy == pytest.approx(quiet, rel=0.5) and alike < noisy / 2


def test_the_noise_of_a_momentum_that_auto_has_dropped_does_not_hide_the_drift():
    def with_momentum(model):
        return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    noisy = replace(problem(shift=3, width=5000), optimizer=with_momentum)
    # Under a robust aggregate no correction changes the drift.
    settings = {"algorithm": "auto", "aggregate": "clipped-mean", "rounds": 3, "local_steps": 3}
    first, *later = (point.record for point in simulate(noisy, Privacy(2), **settings).points)
    for record in later:
        assert record.noise == pytest.approx(first.noise, rel=0.01)
        assert record.drift == pytest.approx(first.drift, rel=0.5)


@pytest.mark.parametrize(
    "budgets", [[0.2, *[None] * 5], [0.2, *[20] * 5], [None, *[20] * 5]], ids=str
)
def test_the_guard_leaves_out_nobody_for_having_more_noise_or_less_clipping(budgets):
    scale = 1 if budgets[0] else 100
    privacy = [each and Privacy(each) for each in budgets]
    result = simulate(problem(scale=scale), privacy, algorithm="auto", rounds=4)
    assert not result.left_out and not result.failure


def test_the_guard_still_finds_a_wild_update_among_private_ones():
    run = Simulation(problem(), privacy=[None] * 3 + [Privacy(1)] * 3, rounds=4)
    for wild in ({}, {}, {0: 1e5}):
        run.step(wild=wild)
    assert [each.client for each in run.result.left_out] == [0]


def test_the_manuals_command_compares_budgets(tmp_path):
    words = [*block("docs/privacy.md", "sh", "--epsilon").split()[1:], f"--out={tmp_path}"]
    make_app("simulate")(words, result_action="return_value")
    runs = list(csv.DictReader((tmp_path / "summary.csv").read_text("utf-8").splitlines()))
    assert [round(float(run["spent ε"] or 0), 2) for run in runs] == [1, 8, 0]
    tight, loose, plain = (float(run["accuracy"]) for run in runs)
    assert tight < loose < plain
