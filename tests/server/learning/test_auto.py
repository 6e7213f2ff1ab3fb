"""What `auto` decides, and the advice that a fixed algorithm gets."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from localsgd.simulation import Problem, Simulation, simulate
from localsgd_common.errors import RunFailedError
from localsgd_server.learning import whitened
from localsgd_server.learning.auto import Strength, Stride, Tuner
from localsgd_server.learning.whitening import remember, whiten_, whiten_both_sides_
from support import reference
from support.fake_run import FakeRun
from support.problems import SITES, digits_problem, softmax_problem, weights


def records(result):
    return [point.record for point in result.points]


@pytest.mark.parametrize("shape", [(5, 14), (40, 5), (20, 200)])
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_whitening_matches_the_inverse_of_the_whole_moment(shape, scale):
    updates = np.random.default_rng(0).normal(size=(2, *shape)) * np.geomspace(1, 1e-3, shape[1])
    moment, sketch = 0, None
    for update in updates:
        moment = 0.9 * moment + update.T @ update / (update**2).sum()
        sketch = remember(sketch, found := torch.tensor(update * scale).float()[None])
    whiten_(found, sketch, 0.002)
    expected = reference.whiten(updates[-1], moment, 0.002)
    np.testing.assert_allclose(found[0].double() / scale, expected, atol=2e-3)


@pytest.mark.parametrize("shape", [(1, 64), (10, 128), (8, 6)])
def test_a_step_or_a_sketch_that_fades_away_stays_finite(shape):
    """A layer that gets no more gradients has both: its momentum and its memory only decay."""
    update = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    sketch = remember(None, update)
    for fade in np.geomspace(1e-15, 1e-26, 40):
        for steps, faded in ((update * fade, sketch), (update.clone(), sketch * fade)):
            whiten_both_sides_(steps, faded, 0.002)
            assert steps.isfinite().all()


def test_a_sketch_keeps_the_steep_directions_of_a_large_matrix():
    dice, sizes, sketch = torch.Generator().manual_seed(0), 1 / torch.arange(1.0, 401), None
    moment = torch.zeros(400, 400)
    for _ in range(5):
        update = torch.randn(300, 400, generator=dice) * sizes
        moment = 0.9 * moment + update.T @ update / update.square().sum()
        sketch = remember(sketch, update[None])
    kept = sketch[0].T @ sketch[0]
    found, expected = (torch.linalg.eigvalsh(each)[-16:] for each in (kept, moment))
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0)


def test_matrices_are_whitened_alike_in_stacks_of_any_height_and_on_threads(monkeypatch):
    def model():
        hidden = (layer for _ in range(5) for layer in (nn.Linear(12, 12), nn.Tanh()))
        return nn.Sequential(nn.Linear(64, 12), *hidden, nn.Linear(12, 10))

    def trained(**constants):
        for name, value in constants.items():
            monkeypatch.setattr(whitened, name, value)
        problem = digits_problem(model, dtype=torch.float64)
        return simulate(problem, algorithm="auto", local_steps=3, rounds=5).model.state_dict()

    alone, in_pairs = trained(STACK_VALUES=1), trained(STACK_VALUES=300)
    torch.testing.assert_close(in_pairs, alone, rtol=0, atol=1e-11)
    torch.testing.assert_close(trained(VALUES_PER_THREAD=1), in_pairs, rtol=0, atol=0)


def test_a_rounding_error_does_not_grow_once_the_sketch_is_full():
    def trained(lr):
        problem = digits_problem(lr=lr, dtype=torch.float64)
        return simulate(problem, algorithm="auto", local_steps=3, rounds=8).model.state_dict()

    torch.testing.assert_close(trained(0.1), trained(0.1 + 1e-16), rtol=0, atol=1e-11)


def test_weights_that_no_site_moves_stay_where_they_are():
    class Masked(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight.triu(), self.bias)

    run = Simulation(digits_problem(lambda: Masked(64, 10)), algorithm="auto", local_steps=5)
    run.step()
    before = run.result.model.weight.clone()
    run.step()
    assert torch.equal(run.result.model.weight.tril(-1), before.tril(-1))
    assert not torch.equal(run.result.model.weight, before)


def worst_fall(result):
    scores = np.array([point.metrics["accuracy"] for point in result.points])
    return (np.maximum.accumulate(scores) - scores)[len(scores) // 5 :].max()


def test_short_rounds_under_local_momentum_do_not_oscillate():
    problem = digits_problem(lr=0.1, momentum=0.9)
    result = simulate(problem, algorithm="auto", local_steps=1, rounds=50)
    assert worst_fall(result) < 0.05
    assert result.metrics["accuracy"] > 0.9


def test_the_rate_makes_up_for_a_momentum_that_short_rounds_cannot_build():
    problem = digits_problem(split="iid", lr=0.002, momentum=0.99)
    plain, auto = (
        simulate(problem, algorithm=name, local_steps=1, rounds=40).metrics["accuracy"]
        for name in ("local-sgd", "auto")
    )
    assert auto > plain


def pairs_of_digits(problem):
    x, y = map(torch.cat, zip(*problem.clients, strict=True))
    return replace(problem, clients=[(x[y // 2 == site], y[y // 2 == site]) for site in range(5)])


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_the_correction_stays_for_steps_whose_length_it_cannot_change():
    def model():
        return nn.Sequential(nn.Linear(64, 32, False), nn.ReLU(), nn.Linear(32, 10, False))

    problem = pairs_of_digits(digits_problem(model))
    problem = replace(problem, optimizer=lambda model: torch.optim.Muon(model.parameters(), 0.02))
    result = simulate(problem, algorithm="auto", local_steps=4, rounds=20)
    assert all(record.correction_strength for record in records(result)[1:])
    assert worst_fall(result) < 0.1


class Ratings(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(300, 8)
        nn.init.normal_(self.table.weight, std=0.1)

    def forward(self, pairs):
        rows = self.table(pairs)
        return rows[..., 1:].prod(1).sum(1) + rows[..., 0].sum(1)


def test_adaptive_steps_are_not_corrected_in_rows_that_a_site_never_sees():
    dice = torch.Generator().manual_seed(0)
    users, items = (torch.randint(*span, [4000], generator=dice) for span in ((0, 200), (200, 300)))
    pairs = torch.stack([users, items], 1)
    ratings = torch.randn(300, generator=dice)[pairs].sum(1) / 2
    problem = Problem(
        model=Ratings,
        loss=nn.functional.mse_loss,
        optimizer=lambda model: torch.optim.RMSprop(model.parameters()),
        clients=[(pairs[users % 4 == site], ratings[users % 4 == site]) for site in range(4)],
        evaluate=lambda model: {"loss": nn.functional.mse_loss(model(pairs), ratings)},
    )
    plain, auto = (
        simulate(problem, algorithm=name, local_steps=10, rounds=15)
        for name in ("local-sgd", "auto")
    )
    assert all(record.correction_strength for record in records(auto)[1:])
    assert auto.metrics["loss"] < plain.metrics["loss"] / 2


def test_a_sample_of_one_site_is_not_taken_for_sites_that_agree():
    problem = pairs_of_digits(digits_problem(lr=0.01, momentum=0.9))
    result = simulate(problem, algorithm="auto", clients_per_round=1, local_steps=10, rounds=30)
    assert {record.correction_strength for record in records(result)[1:]} == {0.75}
    assert max(record.outer_lr for record in records(result)) == 1
    assert worst_fall(result) < 0.1


def test_a_warm_up_neither_raises_the_rate_nor_ends_the_correction():
    def warm_up(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 50)

    problem = replace(digits_problem(), scheduler=warm_up)
    first, *rest = records(simulate(problem, algorithm="auto", local_steps=5, rounds=10))
    assert first.site_rate == pytest.approx(0.1 * 3 / 50)
    assert all(each.correction_strength and each.outer_lr <= first.outer_lr for each in rest)


def test_momentum_does_not_carry_a_solved_problem_past_its_optimum():
    dice = torch.Generator().manual_seed(0)
    x = torch.randn(800, 10, generator=dice)
    y = x @ torch.randn(10, 1, generator=dice) * 10 + torch.randn(800, 1, generator=dice)
    problem = Problem(
        model=lambda: nn.Linear(10, 1),
        loss=nn.functional.mse_loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.05),
        clients=list(zip(x.chunk(4), y.chunk(4), strict=True)),
        evaluate=lambda model: {"loss": nn.functional.mse_loss(model(x), y)},
    )
    for rounds in (1, 3):
        result = simulate(problem, algorithm="auto", local_steps=50, rounds=rounds)
        assert result.metrics["loss"] < 1.2  # The noise alone gives 1, and the first model 1,000.


def test_a_model_that_no_site_would_change_stays_where_it_is():
    dice = torch.Generator().manual_seed(0)
    x = torch.randn(40, 4, generator=dice) + 3
    problem = Problem(
        model=lambda: nn.Linear(4, 1),
        loss=lambda outputs, targets: (targets - outputs).relu().mean(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
        clients=[(rows, torch.full([20, 1], 5.0)) for rows in x.chunk(2)],
    )
    run = Simulation(problem, algorithm="auto", aggregate="median", local_steps=2, rounds=20)
    while run.step().record.update_norm:
        before = run.result.model.weight.clone()
    assert torch.equal(run.result.model.weight, before)


def test_auto_needs_far_fewer_rounds_on_digits_split_by_label():
    plain, auto = (
        len(simulate(digits_problem(), algorithm=name, stop_at=0.9, rounds=150).points)
        for name in ("local-sgd", "auto")
    )
    assert auto <= plain / 3


def test_auto_neither_lurches_nor_dithers_under_local_momentum():
    def model():
        return nn.Sequential(
            *(nn.Sigmoid(), nn.Unflatten(1, (1, 8, 8))),  # Inputs of one sign make the loss steep.
            *(nn.Conv2d(1, 8, 3), nn.GroupNorm(2, 8), nn.ReLU()),
            *(nn.Conv2d(8, 32, 3, 2), nn.GroupNorm(2, 32), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(128, 10)),
        )

    problem = replace(pairs_of_digits(digits_problem(model, lr=0.02, momentum=0.9)), batch_size=16)
    result = simulate(problem, algorithm="auto", local_steps=20, rounds=30)
    assert result.metrics["accuracy"] > 0.9
    assert worst_fall(result) < 0.1
    assert sum(bool(record.decision) for record in records(result)) <= 12


def test_one_long_round_of_like_sites_is_about_as_good_as_their_average():
    plain, auto = (
        simulate(digits_problem(split="iid"), algorithm=name, local_steps=300, rounds=1).metrics
        for name in ("local-sgd", "auto")
    )
    assert auto["accuracy"] > plain["accuracy"] - 0.02


@pytest.mark.parametrize(("round", "left", "rate"), [(50, 0.3, 1), (95, 0.3, 0.67), (95, 0.8, 1.5)])
def test_only_a_noisy_run_is_damped_at_its_end(tmp_path, round, left, rate):
    stride = Stride(rate=1)
    stride.observe(FakeRun(tmp_path).record(round, slope_left=left), rounds=100, highest=5)
    assert stride.rate == rate


@pytest.mark.parametrize(("steps", "falls"), [(2, False), (40, True)])
def test_a_rate_that_rose_in_short_rounds_is_not_kept_for_long_ones(tmp_path, steps, falls):
    run, stride = FakeRun(tmp_path), Stride()
    for local_steps in [1] * 5 + [steps]:
        stride.observe(
            run.record(2, slope_left=0.99, local_steps=local_steps), rounds=100, highest=5
        )
    assert stride.rate <= 2.5 if falls else stride.rate == 5


@pytest.mark.parametrize(("norm", "rate"), [(1, 3), (1.4, 2), (2, 1.33)])
def test_an_update_that_grows_is_no_sign_of_a_short_step(tmp_path, norm, rate):
    run, stride = FakeRun(tmp_path), Stride(rate=2)
    stride.observe(run.record(8, slope_left=0.3, update_norm=1), rounds=100, highest=5)
    stride.observe(run.record(9, slope_left=0.6, update_norm=norm), rounds=100, highest=5)
    assert stride.rate == rate


def test_a_rate_whose_rises_are_taken_back_settles(tmp_path):
    run, stride, changes = FakeRun(tmp_path), Stride(rate=1), 0
    for _ in range(1000):
        record = run.record(2, slope_left=0.95 if stride.rate < 1.2 else -0.5)
        changes += bool(stride.observe(record, rounds=2000, highest=5))
    assert changes < 20


def test_the_choices_of_an_earlier_version_carry_on(tmp_path):
    stored = {"outer": {"momentum": 0.4, "rate": 0.8, "agreement": 0.3}}
    tuner = Tuner.model_validate(stored | {"correction": {"strength": 0.25, "plain_drift": 1.0}})
    record = FakeRun(tmp_path).record(9, drift=0.5, local_steps=1, update_norm=1, slope_left=-0.1)
    tuner.outer.observe(record, rounds=100, highest=5)
    tuner.correction.observe(record, diverged=0)
    assert (tuner.outer.rate, tuner.correction.strength) == (0.53, 0.625)


def test_every_change_has_a_recorded_reason():
    settings = {"algorithm": "auto", "local_steps": "auto", "round_cost": 8, "rounds": 30}
    found = records(simulate(digits_problem(), **settings))
    for before, after in itertools.pairwise(found):
        for name in ("local_steps", "correction_strength"):
            assert getattr(before, name) == getattr(after, name) or ": " in before.decision
        assert before.outer_lr == after.outer_lr or "the last step" in after.decision


def test_the_correction_follows_the_drift_and_tries_again_ever_later(tmp_path):
    run, correction, strengths = FakeRun(tmp_path), Strength(), []
    for drift in [10, 3, 1, 1, 3, 9.5, 9.5, 9.5, *[10] * 5, 40, *[10] * 9]:
        correction.observe(run.record(1, drift=drift, update_norm=drift**0.5), diverged=0)
        strengths.append(correction.strength)
    trial = [0.75, 0.75, 0.875, 0.875, 0.75, 0.75, 0.75]
    assert strengths == [*trial, *[0] * 5, 0.5, *[0] * 9, 0.5]


def test_auto_survives_control_variates_that_make_every_client_diverge():
    def poisoned(algorithm):
        run = Simulation(softmax_problem(), algorithm=algorithm, local_steps=4, rounds=1000)
        run.step()
        run._learner.model.sections["controls"].fill_(1e155)
        return run

    with pytest.raises(RunFailedError):
        poisoned("scaffold").step()
    run = poisoned("auto")
    assert "a client diverged" in run.step().record.decision
    run._learner.model.sections["controls"].zero_()  # No real update could have put it there.
    resting = [run.step().record for _ in range(4)]
    assert {record.correction for record in resting} == {"none"}
    assert resting[0].clients[0].bytes_up * 2 == records(run.result)[0].clients[0].bytes_up
    for _ in range(45):
        run.step()
    np.testing.assert_allclose(weights(run.result), SITES.optimum(), atol=0.02)


def test_h_grows_with_the_cost_of_a_round():
    def chosen(cost):
        settings = {"algorithm": "scaffnew", "local_steps": "auto", "rounds": 2}
        return records(simulate(softmax_problem(), round_cost=cost, **settings))[-1].local_steps

    assert [chosen(cost) for cost in (0, 1, 30, 1000)] == [1, 4, 35, 200]


def test_a_short_first_round_leaves_no_control_variates_for_the_long_ones():
    result = simulate(softmax_problem(), algorithm="scaffnew", local_steps="auto", rounds=2)
    assert [record.correction for record in records(result)] == ["none", "control"]


def test_h_is_shorter_for_unlike_sites_that_go_uncorrected():
    def chosen(split):
        result = simulate(digits_problem(split=split), local_steps="auto", round_cost=30, rounds=2)
        return records(result)[-1].local_steps

    assert chosen("shards") < 0.7 * chosen("iid")


def test_h_falls_when_drift_stalls_local_sgd():
    result = simulate(softmax_problem(), local_steps="auto", round_cost=10, rounds=120)
    assert any("drift has stalled" in (record.decision or "") for record in records(result))
    np.testing.assert_allclose(weights(result), SITES.optimum(), atol=1e-4)


@pytest.mark.parametrize(
    ("split", "settings", "expected"),
    [
        ("shards", {"local_steps": 50}, "Drift dominates"),
        ("iid", {"round_cost": 60}, "Communication dominates: it takes 75% of a round"),
        ("iid", {"round_cost": 5}, None),
    ],
)
def test_advice(split, settings, expected):
    advice = records(simulate(digits_problem(split=split), rounds=20, **settings))[-1].advice
    assert advice.startswith(expected) if expected else advice is None
