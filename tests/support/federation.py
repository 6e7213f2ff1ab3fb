"""Runs a federation twice: through localsgd, and with each algorithm written into the loss.

The second way uses nothing of the product, so it is the reference.
"""

import copy

import torch
from torch import nn

from harness import ServerThread, in_thread, results

SIZES = {"alice": 8, "bob": 24}
STEPS, ROUNDS, MU = 3, 3, 0.5


class Learner:
    """One client's model, data and way of stepping. Subclasses change one of them."""

    dtype = torch.float64

    def __init__(self, name):
        self.name = name
        self.random = torch.Generator().manual_seed(SIZES[name])
        self.model = self.make_model().to(self.dtype)
        start = torch.Generator().manual_seed(0)
        for parameter in self.model.parameters():
            parameter.data.copy_(torch.randn(parameter.shape, generator=start) / 2)
        self.optimizer = self.make_optimizer()
        self.term = lambda: 0
        self.note_gradient = lambda loss: None
        self.calls = 0

    def make_model(self):
        return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.05)

    def batch(self):
        x = torch.randn(SIZES[self.name], 4, generator=self.random).to(self.dtype)
        return x + len(self.name) / 4, x.sum(1, keepdim=True) * (len(self.name) - 4)

    def loss(self, batch):
        return (self.model(batch[0]) - batch[1]).square().mean() / 2

    def objective(self, loss):
        """Under localsgd this is `loss`; in the reference it has the algorithm's term too."""
        self.note_gradient(loss)
        return loss + self.term()

    def step(self):
        self.optimizer.zero_grad()
        self.objective(self.loss(self.batch())).backward()
        self.optimizer.step()

    def begin_reference_round(self):
        pass


def take_part(server, learner, **options):
    examples = SIZES[learner.name]
    with server.join(
        learner.name, learner.model, learner.optimizer, examples=examples, **options
    ) as run:
        while not run.finished:
            learner.step()
    return learner


def settings_for(algorithm):
    return {
        "clients": 2,
        "rounds": ROUNDS,
        "local_steps": STEPS,
        "algorithm": algorithm,
        "proximal": MU,
    }


def federate(directory, kind, algorithm, **settings):
    """Return the exported model and the learners."""
    with ServerThread(directory, **settings_for(algorithm) | settings) as server:
        learners = results([in_thread(take_part, server, kind(name)) for name in SIZES])
        return server.model(), learners


def weighted_mean(tensors):
    total = sum(size * each.double() for size, each in zip(SIZES.values(), tensors, strict=True))
    return total / sum(SIZES.values())


def reference(kind, algorithm, private=lambda name: False):
    """Return each client's final state dict.

    FedProx adds μ/2·‖y − x‖². SCAFFOLD adds ⟨c − c_m, y⟩, where c_m is the mean gradient of
    client m's last round.
    """
    learners = [kind(name) for name in SIZES]
    shared = [
        n for n, p in learners[0].model.named_parameters() if p.requires_grad and not private(n)
    ]
    controls = [dict.fromkeys(shared, torch.tensor(0.0)) for _ in learners]
    for _ in range(ROUNDS):
        mean = {name: weighted_mean([own[name] for own in controls]) for name in shared}
        shifts = [{name: mean[name] - own[name] for name in shared} for own in controls]
        controls = [
            _round(each, algorithm, shift) for each, shift in zip(learners, shifts, strict=True)
        ]
        states = [learner.model.state_dict() for learner in learners]
        for name, tensor in states[0].items():
            if not private(name):
                average = weighted_mean([state[name] for state in states])
                for state in states:
                    state[name].copy_(average if tensor.is_floating_point() else average.round())
    return [copy.deepcopy(learner.model.state_dict()) for learner in learners]


def _round(learner, algorithm, shift):
    weights = {name: learner.model.get_parameter(name) for name in shift}
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    sums = {name: torch.zeros_like(weight, dtype=torch.float64) for name, weight in weights.items()}

    def note_gradient(loss):
        found = torch.autograd.grad(
            loss, [*weights.values()], retain_graph=True, materialize_grads=True
        )
        for name, gradient in zip(weights, found, strict=True):
            sums[name] += gradient.detach().to_dense()

    learner.note_gradient = note_gradient
    if algorithm == "fedprox":
        learner.term = lambda: sum(
            MU / 2 * (w - start[n]).square().sum() for n, w in weights.items()
        )
    elif algorithm != "local-sgd":
        learner.term = lambda: sum((shift[n].to(w.dtype) * w).sum() for n, w in weights.items())
    learner.begin_reference_round()
    for _ in range(STEPS):
        learner.step()
    return {name: total / STEPS for name, total in sums.items()}


def assert_same(found, expected, tolerance=1e-10):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=tolerance)
