"""A training loop that joins through the public interface: `client INDEX TARGET`.

TARGET is an invite file, or an address to join without TLS. `alone` runs the loop by itself,
and `several INDEX...` runs invited clients in threads.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import xxhash

from processes import memory_mb
from systems.case import Case, report
from systems.workload import client_shift, initial_tensors, is_exact, mean_shift, train


class AddConstant(torch.optim.Optimizer):
    """The stand-in for training that the peers run, as an optimizer."""

    def __init__(self, model: torch.nn.Module, client: int) -> None:
        super().__init__(model.parameters(), {"lr": 1.0})
        self.client = client

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        train(self.param_groups[0]["params"], self.client)


class Loop:
    def __init__(self, case: Case, client: int) -> None:
        self.model = torch.nn.ParameterDict(list(initial_tensors(case)))
        self.optimizer: torch.optim.Optimizer = AddConstant(self.model, client)
        self.gradients = []
        if case.gradients:
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=client_shift(client))
            generator = torch.Generator().manual_seed(client)
            for parameter in self.model.parameters():
                gradient = torch.randn(parameter.shape, generator=generator, dtype=parameter.dtype)
                self.gradients.append((parameter, gradient))
                parameter.grad = gradient.clone()

    def step(self) -> None:
        for parameter, gradient in self.gradients:
            parameter.grad.copy_(gradient)
        self.optimizer.step()

    def digest(self) -> str:
        digest = xxhash.xxh3_64()
        for tensor in self.model.state_dict().values():
            digest.update(tensor.view(torch.uint8).numpy())
        return digest.hexdigest()


def client(index: str, target: str) -> None:
    import localsgd

    case, name = Case.current(), f"client{index}"
    loop = Loop(case, int(index))
    access = {} if Path(target).exists() else {"name": name, "insecure": True}
    round_ends, probes = [], []
    probe = loop.model[f"t{case.tensors - 1}"].detach().view(-1)[-1]
    start = probe.item()
    with localsgd.join(target, loop.model, loop.optimizer, examples=1, **access) as run:
        while not run.finished:
            loop.step()
            round_ends.append(time.time())
            probes.append(probe.item())
    _, peak_mb = memory_mb(os.getpid())
    right = all(tensor.isfinite().all() for tensor in loop.model.parameters())
    if case.exact:
        expected = [start + mean_shift(case, done + 1) for done in range(case.rounds)]
        every_round = torch.allclose(torch.tensor(probes), torch.tensor(expected), 2e-5, 1e-5)
        right = every_round and is_exact(loop.model.state_dict(), case)
    report(name, round_ends=round_ends, right=right, peak_mb=peak_mb, digest=loop.digest())


def several(*indices: str) -> None:
    with ThreadPoolExecutor(len(indices)) as pool:
        list(pool.map(lambda index: client(index, f"client{index}.invite"), indices))


def alone() -> None:
    loop = Loop(Case.current(), 0)
    for _ in range(3):
        loop.step()
    report("alone", peak_mb=memory_mb(os.getpid())[1])


if __name__ == "__main__":
    {"client": client, "several": several, "alone": alone}[sys.argv[1]](*sys.argv[2:])
