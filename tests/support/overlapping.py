"""The reference's sites as real ones, in threads that a test can hold at a chosen step."""

import threading

import numpy as np
import torch
from torch.optim.lr_scheduler import LambdaLR

from harness import PATIENCE, ServerThread, in_thread, results, wait_for
from support import reference
from support.problems import RATE, SITES, softmax_problem

STEPS, ROUNDS = 4, 6
FORECAST, GAIN = (0.35, -0.3, 0.6), 0.4


def expected(rounds=ROUNDS, **options):
    """Return the NumPy reference's model after each round, under `fixed_forecast`."""
    forecasts = [FORECAST] * rounds
    models = reference.overlapped(SITES, SITES.shares, RATE, STEPS, forecasts, **options)
    return list(models)


def coordinator(folder, **settings):
    defaults = {"clients": 4, "rounds": ROUNDS, "local_steps": STEPS, "overlap": True}
    return ServerThread(folder / "run", **defaults | settings)


class Site:
    """`hold_at` and `wild_at` count the steps that this process has taken."""

    def __init__(self, server, index, hold_at=None, wild_at=None, **options):
        problem = softmax_problem()
        self.model, self.rows = problem.model(), problem.clients[index]
        self.optimizer = torch.optim.SGD(self.model.parameters(), RATE)
        self.steps, self.seen = [], {}
        """`run.step` before each step, and the weights that `on_model` saw after each round."""
        self.hold_at, self._wild_at, self.leaves = hold_at, wild_at, False
        self._released = threading.Event()
        self.done = in_thread(self._train, server, f"client-{index}", options)

    @property
    def weights(self):
        return self.model.weight.detach().numpy().copy()

    def loss(self):
        penalty = SITES.penalty / 2 * self.model.weight.square().sum()
        return torch.nn.functional.cross_entropy(self.model(self.rows[0]), self.rows[1]) + penalty

    def _train(self, server, name, options):
        scheduler = LambdaLR(self.optimizer, lambda _: 1)
        options = {
            "examples": len(self.rows[0]),
            "scheduler": scheduler,
            "on_model": lambda _: self.seen.update({self.run.round: self.weights}),
            "evaluate": lambda _: {"loss": self.loss()},
        } | options
        with server.join(name, self.model, self.optimizer, **options) as self.run:
            for _ in self.run.batches([None]):
                if len(self.steps) == self.hold_at:
                    assert self._released.wait(PATIENCE)
                    if self.leaves:
                        self.run.leave()
                        break
                self.optimizer.zero_grad()
                (self.loss() * (1e9 if len(self.steps) == self._wild_at else 1)).backward()
                step = self.run.step
                self.steps.append(step)
                self.optimizer.step()
                scheduler.step()
                assert scheduler.last_epoch == step + 1
        return self

    def reaches(self, steps):
        wait_for(lambda: len(self.steps) >= steps or self.done.done(), f"step {steps}")
        assert len(self.steps) >= steps, self.done.result()

    def release(self, leave=False):
        self.leaves = leave
        self._released.set()


def finish(server, sites):
    """Wait for the end, and return the final model, which every site must hold."""
    results(site.done for site in sites)
    server.wait()
    final = server.model()["weight"].numpy()
    assert all(np.array_equal(site.weights, final) for site in sites)
    return final


def wait_for_round(server, round):
    wait_for(lambda: server.status()["round"] >= round, f"round {round}")
