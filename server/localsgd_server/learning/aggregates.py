"""Ways to combine the clients' changes, each applied to one piece of the model at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from localsgd_common.settings import Settings

Aggregate = Callable[[Tensor, Tensor], Tensor]
"""Takes `changes` (clients × values, in name order) and `weights` that sum to 1, and returns the
combined values. It must leave `changes` as it is."""


def mean(changes: Tensor, weights: Tensor) -> Tensor:
    return weights @ changes


def trimmed_mean(changes: Tensor, weights: Tensor, share: float) -> Tensor:
    """Drop the largest and smallest values of each coordinate (Yin et al., arXiv 1803.01498).

    Weights are ignored, because a wild client could claim any number of examples.
    """
    count = len(changes)
    dropped = min(math.ceil(share * count - 1e-9), (count - 1) // 2)
    return _sorted_rows(changes)[dropped : count - dropped].mean(0)


def _sorted_rows(changes: Tensor) -> Tensor:
    if len(changes) > 16:
        columns = changes.T.clone(memory_format=torch.contiguous_format)
        columns.numpy().sort()
        return columns.T
    # Sorting a few values a million times is slow; exchanging whole rows is vectorised.
    rows = changes.clone()
    for step in range(len(rows)):
        low, high = rows[step % 2 : -1 : 2], rows[step % 2 + 1 :: 2]
        smaller = torch.minimum(low, high)
        torch.maximum(low, high, out=high)
        low.copy_(smaller)
    return rows


def clipping_factors(norms: Tensor, limit: float | None) -> Tensor:
    """Return what shortens each update to `limit`, or else to the median length."""
    longest = norms.median() if limit is None else limit
    return torch.where(norms > longest, longest / norms, 1.0)


@dataclass(frozen=True)
class Aggregates:
    parameters: Aggregate
    buffers: Aggregate


def choose_aggregates(settings: Settings, custom: Aggregate | None) -> Aggregates:
    median = partial(trimmed_mean, share=0.5)
    if settings.aggregate == "clipped-mean" and not custom:
        # Clipping bounds only the parameters, so buffers need protection of their own.
        return Aggregates(mean, median)
    robust = {"median": median, "trimmed-mean": partial(trimmed_mean, share=settings.trim)}
    chosen = custom or robust.get(settings.aggregate, mean)
    return Aggregates(chosen, chosen)
