"""The product's own client, in a thread that a test can hold at a chosen round."""

import threading
from collections import Counter

import torch

from harness import PATIENCE, in_thread, wait_for


class Site:
    """It pulls a vector towards fresh noisy targets, so a step taken twice changes the result."""

    def __init__(self, server, name, *, values=8, hold_at=None, momentum=0.0, noise=1.0, **options):
        self.model = torch.nn.ParameterDict({"w": torch.nn.Parameter(torch.zeros(values))})
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=momentum)
        self.steps = Counter()
        """How many it took from each round's model."""
        self.hold_at, self.holding = hold_at, False
        self._released, self._leaving = threading.Event(), False
        self.done = in_thread(self._train, server, name, noise, options)

    def _train(self, server, name, noise, options):
        weights, dice = self.model["w"], torch.Generator().manual_seed(ord(name[0]))
        centre = torch.randn(len(weights), generator=dice)
        with server.join(name, self.model, self.optimizer, **options) as run:
            while not run.finished:
                if self.hold_at is not None and run.round >= self.hold_at:
                    self.holding = True
                    assert self._released.wait(PATIENCE)
                    self._released.clear()
                    if self._leaving:
                        run.leave()
                        break
                target = centre + noise * torch.randn(len(weights), generator=dice)
                weights.grad = (weights.detach() - target) * (1 + centre.abs() / 4)
                self.steps[run.round] += 1
                self.optimizer.step()
        return weights.detach().clone()

    def held(self):
        wait_for(lambda: self.holding or self.done.done(), "the hold")
        assert self.holding, self.done.result()
        return self

    def release(self, hold_at=None):
        self.held()
        self.hold_at, self.holding = hold_at, False
        self._released.set()
        return self

    def let_go(self):
        """Hold it no more, whether or not it has come to its hold."""
        self.hold_at = None
        self._released.set()

    def leave(self):
        self.held()._leaving = True
        self.release().done.result(PATIENCE)


def final_model(server, sites):
    """Wait for the end, and check that every site has the coordinator's model."""
    models = [site.done.result(PATIENCE) for site in sites]
    server.wait()
    final = server.model()["w"]
    assert all(torch.equal(model, final) for model in models)
    return final


def state_of(server, name):
    return {client["name"]: client["state"] for client in server.status()["clients"]}.get(name)
