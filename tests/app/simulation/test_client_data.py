"""Data sets, loaders, epochs and schedules, against FedAvg written out by hand."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from localsgd.simulation import simulate
from localsgd_common.errors import DataError, SettingsError
from support.problems import softmax_problem

PROBLEM = softmax_problem()
SETS = [TensorDataset(*pair) for pair in PROBLEM.clients]


class Rows(Dataset):
    """It gives a plain number as the target, as torchvision's data sets do."""

    def __init__(self, inputs, targets):
        self.rows = list(zip(inputs, targets.tolist(), strict=True))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def fedavg(problem, rounds, epochs):
    models = [problem.model() for _ in problem.clients]
    optimizers = list(map(problem.optimizer, models))
    schedulers = list(map(problem.scheduler, optimizers))
    sizes = [len(loader.dataset) for loader in problem.clients]
    for _ in range(rounds):
        for model, optimizer, scheduler, loader in zip(
            models, optimizers, schedulers, problem.clients, strict=True
        ):
            for _ in range(epochs):
                for inputs, targets in loader:
                    optimizer.zero_grad()
                    problem.loss(model(inputs), targets).backward()
                    optimizer.step()
                    if problem.scheduler_interval == "step":
                        scheduler.step()
                if problem.scheduler_interval == "epoch":
                    scheduler.step()
        mean = sum(n * m.weight.data for n, m in zip(sizes, models, strict=True)) / sum(sizes)
        for model in models:
            model.weight.data = copy.deepcopy(mean)
    return mean


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_epochs_over_loaders_with_a_schedule_are_fedavg(interval):
    problem = replace(
        softmax_problem(momentum=0.5),
        clients=[DataLoader(rows, batch_size=8) for rows in SETS],
        scheduler=lambda optimizer: ExponentialLR(optimizer, 0.9),
        scheduler_interval=interval,
    )
    found = simulate(problem, rounds=3, local_epochs=2).model.weight
    torch.testing.assert_close(found, fedavg(problem, 3, 2), rtol=0, atol=1e-12)


@pytest.mark.parametrize("settings", [{"local_steps": 3}, {"local_epochs": 2}], ids=str)
@pytest.mark.parametrize(
    "wrap",
    [TensorDataset, Rows, lambda x, y: Subset(TensorDataset(x.flip(0), y.flip(0)), _back(x))],
)
def test_a_data_set_trains_as_its_tensors_do(wrap, settings):
    tensors = replace(PROBLEM, batch_size=8)
    sets = replace(tensors, clients=[wrap(*pair) for pair in tensors.clients])
    found, expected = (simulate(p, rounds=2, **settings).model.weight for p in (sets, tensors))
    assert torch.equal(found, expected)


def _back(rows):
    return list(reversed(range(len(rows))))


def test_an_epoch_over_tensors_takes_every_row_once():
    seen = []

    def loss(outputs, targets):
        seen.append(targets)
        return outputs.sum()

    clients = [(torch.zeros(10, 4).double(), torch.arange(10))]
    problem = replace(PROBLEM, clients=clients, loss=loss, batch_size=4)
    simulate(problem, rounds=1, local_epochs=2, batched=False)
    first, second = torch.cat(seen).view(2, 10).tolist()
    assert list(map(len, seen)) == [4, 4, 2] * 2
    assert first != second and sorted(first) == sorted(second) == list(range(10))


def test_shuffled_loaders_follow_the_seed():
    problem = replace(PROBLEM, clients=[DataLoader(rows, 8, shuffle=True) for rows in SETS])
    first, again, other = (simulate(problem, rounds=1, seed=s).model.weight for s in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"clients": SETS[0]}, DataError, "must be a list"),
        ({"clients": [SETS[0], DataLoader(SETS[1])]}, DataError, "every client a loader"),
        ({"clients": [TensorDataset(*SETS[0].tensors * 2)]}, DataError, "not Tensor, Tensor, T"),
        ({"clients": [DataLoader([{"x": 1}])]}, DataError, "one of targets, not dict"),
        ({"clients": [DataLoader(SETS[0], 999, drop_last=True)]}, DataError, "gives no batch"),
        ({"clients": [SETS[0], (torch.ones(2, 3), torch.ones(2))]}, DataError, "1 has rows of"),
        ({"scheduler_interval": "round"}, SettingsError, "scheduler_interval"),
    ],
)
def test_data_that_cannot_be_used_is_named(change, error, cause):
    with pytest.raises(error, match=cause):
        simulate(replace(PROBLEM, **change))
