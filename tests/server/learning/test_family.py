"""Each algorithm against its paper, and the optimum that the corrected ones must reach."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from localsgd.simulation import Simulation, simulate
from localsgd_common.errors import SettingsError
from localsgd_common.settings import parse_settings
from localsgd_common.settings.choice import choose_algorithm
from support import reference
from support.problems import RATE, SITES, softmax_problem, weights

H = 7
OPTIMUM = SITES.optimum()
# The papers count a penalty as part of the gradient, whereas the optimizer's weight decay comes
# after the correction. Both have the same optimum, but not the same first rounds.
UNPENALISED = replace(SITES, penalty=0.0)
REFERENCES = {
    "local-sgd": ({}, reference.local_sgd),
    "fedavg": ({}, reference.local_sgd),
    "fedprox": ({"proximal": 0.5}, partial(reference.fedprox, mu=0.5)),
    "scaffnew": ({}, reference.scaffnew),
    "scaffold": ({}, reference.scaffold),
    "fedavgm": ({}, reference.fedavgm),
    "fedadam": ({}, partial(reference.fedopt, yogi=False)),
    "fedyogi": ({}, partial(reference.fedopt, yogi=True)),
    "diloco": ({}, reference.diloco),
}


def assert_follows(run, expected):
    for _ in range(5):
        run.step()
        np.testing.assert_allclose(weights(run.result), next(expected), rtol=0, atol=1e-12)


def distance(result, optimum=OPTIMUM):
    return np.linalg.norm(weights(result) - optimum)


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("weighting", ["examples", "equal"])
@pytest.mark.parametrize("algorithm", REFERENCES)
def test_five_rounds_match_the_paper(algorithm, weighting, batched):
    settings, expected = REFERENCES[algorithm]
    settings = settings | {"algorithm": algorithm, "local_steps": H, "weighting": weighting}
    shares = UNPENALISED.shares if weighting == "examples" else np.full(4, 0.25)
    run = Simulation(softmax_problem(UNPENALISED), batched=batched, **settings)
    assert_follows(run, expected(UNPENALISED, shares, RATE, H))


@pytest.mark.parametrize("algorithm", ["fednova", "local-sgd"])
def test_a_timed_round_follows_fednova(algorithm):
    run = Simulation(
        softmax_problem(UNPENALISED, speeds=[1, 5, 2, 1]), algorithm=algorithm, round_seconds=3
    )
    assert_follows(
        run, reference.fednova(UNPENALISED, UNPENALISED.shares, RATE, np.array([3, 15, 6, 3]))
    )


@pytest.mark.parametrize("algorithm", ["scaffold", "scaffnew"])
def test_a_correction_composes_with_outer_momentum(algorithm):
    outer = {"outer": "momentum", "outer_momentum": 0.5}
    run = Simulation(softmax_problem(UNPENALISED), algorithm=algorithm, local_steps=H, **outer)
    assert_follows(run, reference.scaffold(UNPENALISED, UNPENALISED.shares, RATE, H, momentum=0.5))


def test_auto_does_what_its_records_say():
    result = simulate(softmax_problem(UNPENALISED), algorithm="auto", local_steps=H, rounds=8)
    records = [point.record for point in result.points]
    choices = [(r.correction_strength, r.outer_lr) for r in records]
    assert len(set(choices)) > 2
    *_, expected = reference.auto(UNPENALISED, UNPENALISED.shares, RATE, H, choices)
    np.testing.assert_allclose(weights(result), expected, rtol=0, atol=1e-10)


def test_local_sgd_stalls_away_from_the_optimum():
    assert distance(simulate(softmax_problem(), local_steps=4, rounds=110)) > 0.05


@pytest.mark.parametrize("algorithm", ["scaffnew", "scaffold", "auto"])
@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {}),
        ({}, {"clients_per_round": 2}),
        ({"lr": 0.15, "momentum": 0.5}, {}),
        ({"speeds": [1, 4, 2, 1]}, {"round_seconds": 2}),
    ],
    ids=["plain", "sampled", "momentum", "timed"],
)
def test_corrections_reach_the_optimum(algorithm, options, settings):
    problem = softmax_problem(**options)
    result = simulate(problem, algorithm=algorithm, local_steps=4, rounds=110, **settings)
    assert distance(result) < 1e-4


def test_a_correction_takes_adam_to_the_optimum():
    problem = softmax_problem(optimizer=torch.optim.Adam, lr=0.01)
    plain, corrected = (
        distance(simulate(problem, algorithm=name, local_steps=10, rounds=80))
        for name in ("local-sgd", "scaffold")
    )
    assert corrected < 1e-3 < 0.05 < plain


@pytest.mark.parametrize("algorithm", ["scaffnew", "scaffold", "auto"])
@pytest.mark.parametrize("sample", [None, 3])
def test_the_optimum_survives_missed_rounds_and_lost_state(algorithm, sample):
    settings = {"local_steps": 4, "rounds": 1000, "clients_per_round": sample, "min_clients": 2}
    run = Simulation(softmax_problem(), algorithm=algorithm, **settings)
    random = np.random.default_rng(0)
    for _ in range(25):
        if random.random() < 0.3:
            run.restart(random.integers(4))
        run.step(absent=random.permutation(4)[: random.integers(3)].tolist())
    assert any(point.record.missing for point in run.result.points)
    for _ in range(90):
        run.step()
    assert distance(run.result) < 1e-4


@pytest.mark.parametrize("algorithm", ["scaffnew", "scaffold"])
def test_a_client_that_leaves_for_good_stops_counting(algorithm):
    run = Simulation(softmax_problem(), algorithm=algorithm, local_steps=4)
    for round in range(80):
        run.step(absent=[3] if round >= 10 else [])
    assert distance(run.result, SITES.optimum(np.array([20, 20, 35, 0]) / 75)) < 1e-4


def test_diagnostics_match_their_definitions():
    run = Simulation(softmax_problem(speeds=[1, 2, 1, 1]), local_steps=H, round_cost=30)
    record, changes = run.step().record, np.array(SITES.changes(SITES.start, RATE, H))
    average = reference.mean(SITES.shares, changes)
    drift = SITES.shares @ ((changes - average) ** 2).sum((1, 2))
    assert record.drift == pytest.approx(drift)
    assert record.heterogeneity == pytest.approx(drift / (RATE * H) ** 2)
    assert record.heterogeneity_biased
    cosines = [np.vdot(c, average) / np.linalg.norm(c) / np.linalg.norm(average) for c in changes]
    assert [client.alignment for client in record.clients] == pytest.approx(cosines)
    fast = record.clients[1]
    assert (fast.compute_seconds, fast.transfer_seconds, fast.wait_seconds) == (3.5, 30, 3.5)


@pytest.mark.parametrize("algorithm", ["scaffnew", "scaffold", "auto"])
def test_control_variates_measure_heterogeneity(algorithm):
    slopes = np.array([SITES.gradient(m, OPTIMUM) for m in range(4)])
    # The penalty is the same everywhere, so it makes no difference to the spread.
    expected = SITES.shares @ (slopes**2).sum((1, 2))
    last = (
        simulate(softmax_problem(), algorithm=algorithm, local_steps=4, rounds=60).points[-1].record
    )
    assert last.heterogeneity == pytest.approx(expected, rel=1e-3)
    assert not last.heterogeneity_biased


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"algorithm": "scaffold", "aggregate": "median"}, "plain mean"),
        ({"compression": "top-k", "aggregate": "median"}, "would discard"),
        ({"algorithm": "auto", "outer": "adam"}, "itself"),
        ({"algorithm": "fedprox", "outer_momentum": 0.5}, "needs an `outer`"),
        ({"local_steps": "auto", "round_seconds": 1}, "both set H"),
    ],
)
def test_a_wrong_combination_is_refused(settings, cause):
    with pytest.raises(SettingsError, match=cause):
        choose_algorithm(parse_settings(settings))


def test_one_wild_count_of_steps_does_not_scale_the_others_under_a_robust_aggregate():
    problem = softmax_problem(speeds=[1, 1, 1, 200])
    settings = {"aggregate": "median", "rounds": 1}
    timed = simulate(problem, round_seconds=2, **settings).points[0].record
    even = simulate(problem, local_steps=2, **settings).points[0].record
    assert timed.update_norm < 1.5 * even.update_norm
