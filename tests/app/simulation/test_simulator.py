"""The simulator's own parts: its ways of batching clients, its splits and its errors."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from localsgd.simulation import Simulation, simulate, split_rows
from localsgd.simulation.dense import DenseStepper
from localsgd_common.errors import DataError, ModelError, SettingsError
from support.problems import digits_problem, mlp, softmax_problem

ZEROS = torch.zeros(999, 4).double(), torch.zeros(999).long()


class Handwritten(nn.Module):
    def __init__(self, residual=False, reuse=False):
        super().__init__()
        self.hidden, self.head = nn.Linear(64, 64), nn.Linear(64, 10)
        self.residual, self.reuse = residual, reuse

    def forward(self, x):
        hidden = functional.relu(self.hidden(x))
        if self.reuse:
            hidden = self.hidden(hidden)
        return self.head(hidden + x if self.residual else hidden)


class Branching(Handwritten):
    def forward(self, x):
        return self.head(self.hidden(x if x.sum() > 0 else -x))


def frozen_mlp():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def cnn():
    image = nn.Unflatten(1, (1, 8, 8))
    return nn.Sequential(image, nn.Conv2d(1, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(108, 10))


def normalised():
    return nn.Sequential(nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Linear(16, 10))


@pytest.mark.parametrize("algorithm", ["fedprox", "scaffold"])
@pytest.mark.parametrize(
    ("model", "options", "dense", "grouped"),
    [
        (mlp, {"weight_decay": 0.01}, True, True),
        (Handwritten, {}, True, True),
        (mlp, {"momentum": 0.5}, False, True),
        (lambda: Handwritten(residual=True), {}, False, True),
        (lambda: Handwritten(reuse=True), {}, False, True),
        (frozen_mlp, {}, False, True),
        (cnn, {}, False, True),
        (Branching, {}, False, False),
        (normalised, {}, False, False),
    ],
)
def test_batching_clients_changes_nothing(model, options, dense, grouped, algorithm):
    problem = digits_problem(model, dtype=torch.float64, **options)
    settings = {"algorithm": algorithm, "local_steps": 3, "clients_per_round": 4}
    together, apart = (Simulation(problem, batched=each, **settings) for each in (True, False))
    stepper = together._cohort._stepper
    assert (isinstance(stepper, DenseStepper), stepper.group_size > 1) == (dense, grouped)
    for _ in range(3):
        losses = [run.step().record.metrics["loss"] for run in (together, apart)]
        assert losses[0] == pytest.approx(losses[1])
    torch.testing.assert_close(together.result.model.state_dict(), apart.result.model.state_dict())


def test_a_loss_that_vmap_refuses_still_trains():
    def masked(outputs, targets):
        return functional.cross_entropy(outputs[targets >= 0], targets[targets >= 0])

    plain = digits_problem(dtype=torch.float64)
    found, expected = (simulate(p, rounds=1).metrics for p in (replace(plain, loss=masked), plain))
    assert found == pytest.approx(expected)


def test_batch_norm_statistics_are_averaged():
    problem = replace(digits_problem(lambda: nn.BatchNorm1d(64, momentum=1.0)), batch_size=None)
    result = simulate(problem, local_steps=2, rounds=1)
    pooled = torch.cat([inputs for inputs, _ in problem.clients]).mean(0)
    torch.testing.assert_close(result.model.running_mean, pooled)


def test_the_seed_decides_the_run_and_the_callers_generator_is_untouched():
    problem = digits_problem(lambda: nn.Sequential(nn.Dropout(), nn.Linear(64, 10)))
    before = torch.get_rng_state()
    first, again, other = (simulate(problem, rounds=2, seed=seed).metrics for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(before, torch.get_rng_state())


def test_a_run_ends_at_its_target_or_its_time_limit():
    result = simulate(digits_problem(), stop_at=0.7, round_cost=5)
    assert result.first("accuracy", 0.7) is result.points[-1]
    assert result.points[-1].time == 25 * len(result.points) < 2500
    assert simulate(digits_problem(), metric="loss", stop_at=1.5).metrics["loss"] <= 1.5
    assert len(simulate(digits_problem(), time_limit=60).points) == 3


def test_patience_ends_a_run():
    scores = iter([0.1, 0.5, 0.4, 0.6, 0.6, 0.3, 0.9])
    problem = replace(softmax_problem(), evaluate=lambda _: {"accuracy": next(scores)})
    result = simulate(problem, patience=2)
    assert len(result.points) == 6 and result.stopped == "accuracy has not improved since round 4"


def test_each_client_scores_its_own_private_model_and_counts_by_its_examples():
    def bias(model):
        return {"bias": model[2].bias[0]}

    problem = replace(digits_problem(), evaluate=bias)
    result = simulate(problem, private="2.*", rounds=2)
    own = [bias(model)["bias"].item() for model in result.client_models]
    examples = [len(targets) for _, targets in problem.clients]
    assert len(set(own)) == 5
    assert result.metrics["bias"] == pytest.approx(np.average(own, weights=examples))


def test_a_run_that_diverges_says_so():
    result = simulate(softmax_problem(lr=1e4), local_steps=200)
    assert "non-finite values in `weight`" in result.failure
    assert result.model.weight.isfinite().all()


@pytest.mark.parametrize(
    ("change", "settings", "error", "cause"),
    [
        ({"clients": []}, {}, DataError, "no clients"),
        ({"clients": [(torch.zeros(3, 4), torch.zeros(2))]}, {}, DataError, "3 inputs and 2"),
        ({"model": nn.Linear(4, 3)}, {}, SettingsError, "builds the model"),
        ({"model": lambda: nn.Linear(4, 3).bfloat16()}, {}, ModelError, "float32"),
        ({"optimizer": lambda m: torch.optim.LBFGS(m.parameters())}, {}, ModelError, "LBFGS"),
        ({"speeds": [1, 2]}, {}, SettingsError, "each client"),
        ({}, {"local_step": 3}, SettingsError, "did you mean `local_steps`"),
        ({}, {"patience": 3}, SettingsError, "needs a problem with `evaluate`"),
        ({}, {"learning_rate": 0.1}, SettingsError, "does not model `learning_rate`"),
        ({}, {"config": {"lr": 0.1}}, SettingsError, "does not model `config`"),
        ({}, {"round_timeout": 5}, SettingsError, "does not model `round_timeout`"),
        ({}, {"required": "alice"}, SettingsError, "alice, but the clients are client-0 to"),
        ({"clients": [ZEROS, [part[:2] for part in ZEROS]]}, {}, SettingsError, "`max_weight`"),
        ({"evaluate": lambda _: {"f1": 1}}, {"metric": "f2"}, SettingsError, "hold only `f1`"),
        ({}, {"round_cost": -1}, SettingsError, "round_cost"),
    ],
)
def test_bad_input_is_named(change, settings, error, cause):
    with pytest.raises(error, match=cause):
        simulate(replace(softmax_problem(), **change), **settings)


LABELS = np.random.default_rng(0).permutation(np.arange(1000) % 10)


@pytest.mark.parametrize("by", ["iid", "dirichlet", "shards", "order", "column"])
def test_every_row_goes_to_one_client(by):
    parts = split_rows(LABELS, 10, by)
    assert len(parts) == 10
    assert sorted(np.concatenate(parts)) == list(range(1000))


def test_splits_skew_the_labels_as_asked():
    def commonest(by, **options):
        parts = split_rows(LABELS, 10, by, **options)
        return np.mean([np.bincount(LABELS[rows]).max() / len(rows) for rows in parts])

    assert commonest("iid") < 0.2 and commonest("dirichlet", alpha=100) < 0.2
    assert commonest("dirichlet", alpha=0.1) > 0.45 and commonest("shards") >= 0.5
    assert commonest("column") == commonest("shards", shards=1) == 1
    assert split_rows(LABELS, 4, "order")[1].tolist() == list(range(250, 500))
    with pytest.raises(DataError, match="without rows"):
        split_rows(LABELS, 200, "dirichlet", alpha=0.001)
