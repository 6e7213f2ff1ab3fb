"""The model, the stand-in for training and the check of the result, alike for every system."""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch

from systems.case import Case

STEP = 2**-7


def initial_tensors(case: Case) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the initial model. Values are random so that nothing can be deduplicated."""
    size = max(1, int(case.megabytes * 1e6 / 4 / case.tensors))
    rows = max(1, math.isqrt(size // 4))  # As in a transformer's layers, which `auto` works on.
    shape = (rows, size // rows) if case.matrices else (size,)
    generator = torch.Generator().manual_seed(0)
    for index in range(case.tensors):
        yield f"t{index}", torch.rand(shape, generator=generator).to(getattr(torch, case.dtype))


def client_shift(client: int) -> float:
    return STEP * (client + 1)


def mean_shift(case: Case, rounds: int) -> float:
    """Return how far exact averaging has moved every weight after `rounds`."""
    return rounds * STEP * (case.clients + 1) / 2


def train(tensors: Iterable[torch.Tensor], client: int) -> None:
    """Stand in for local training: add this client's constant in place."""
    shift = client_shift(client)
    for tensor in tensors:
        tensor.add_(shift)


def is_exact(state: Mapping[str, torch.Tensor], case: Case) -> bool:
    """Return whether `state` is the result of exact averaging, to within rounding."""
    shift = mean_shift(case, case.rounds)
    return all(
        torch.allclose(state[name], tensor + shift, rtol=2e-5, atol=1e-5)
        for name, tensor in initial_tensors(case)
    )
