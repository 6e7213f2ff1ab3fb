"""Keeps the copies of the weights that an optimizer holds, such as float32 masters, in step."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from localsgd_client.model.sharded import local


def master_keys(optimizer: Optimizer, has_stepped: bool = True) -> list[Any]:
    """Return the keys under which the optimizer's `state` now holds a copy of every parameter.

    Before the first step an anchor is such a copy too, so a master must then look like one.
    """
    if type(optimizer).__module__.startswith("torch.optim."):  # None of these steps from a copy.
        return []
    return [
        key
        for key, pairs in _like_parameters(optimizer).items()
        if all(torch.equal(kept.to(each), each) for each, kept in pairs)
        and any(kept.any() for _, kept in pairs)  # A moment of zero is no copy of a zero weight.
        and (has_stepped or "master" in str(key) or pairs[0][1].dtype != pairs[0][0].dtype)
    ]


@torch.no_grad()
def refresh_masters(optimizer: Optimizer, keys: Collection[Any]) -> None:
    """Copy the parameters into their masters. Values that still agree keep their extra bits."""
    found = _like_parameters(optimizer) if keys else {}
    for key in keys:
        for each, kept in found.get(key, ()):
            agrees = (kept.to(each) == each).to(kept.device)
            kept.copy_(torch.where(agrees, kept, each.to(kept)))


@contextlib.contextmanager
def masters_following(optimizers: Sequence[Optimizer], has_stepped: bool = True) -> Iterator[None]:
    """Give the masters what the block loads into the model, which the next step would undo."""
    found = [master_keys(each, has_stepped) for each in optimizers]
    yield
    for optimizer, keys in zip(optimizers, found, strict=True):
        refresh_masters(optimizer, keys)


def _like_parameters(optimizer: Optimizer) -> dict[Any, list[tuple[Tensor, Tensor]]]:
    """Return each parameter with its state tensor of the same shape, by the state's keys."""
    found = defaultdict(list)
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor) and isinstance(state, dict):
            own = local(parameter).detach()
            for key, kept in zip(state, map(local, state.values()), strict=True):
                is_dense = type(kept) in (Tensor, torch.nn.Parameter) and not kept.is_sparse
                if is_dense and kept.is_floating_point() and kept.shape == own.shape:
                    found[key].append((own, kept))
    return found
