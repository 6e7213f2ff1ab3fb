"""Whitening: it spreads a matrix's step more evenly over the directions of the layer's inputs.

The rows of a layer's update are sums of its inputs. So they lie mostly along the few directions
in which those inputs are large, where the loss is so steep that the sites overshoot and pull
against each other. The rest, where the learning is, hardly moves. K-FAC (arXiv 1503.05671) divides
by the inputs' second moment, which no site sends; as in Shampoo (arXiv 1802.09568), that of the
recent updates stands in for it. The step keeps its length, and is zero only when the update is.

Each function takes a stack of matrices of one shape, because a call costs more than a small one.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

# The steep directions that are remembered for a matrix, and the most for each of its rows.
RANK, RANK_PER_ROW = 48, 3
# The weight of an update in that memory falls by this factor each round.
RECALL = 0.9
# Directions past this many, or past the number of rows, are mostly noise, and stay uneven.
STEEP = 16
# A layer's outputs are evened out as well, from the step alone and with this much more floor,
# above which fewer directions rise.
OUTPUT_FLOOR, OUTPUT_RANK = 0.02, 24
# An update adds about 1 to a moment. One below this is taken as none: its inverse could overflow.
FADED = 1e-20


def remember(sketches: Tensor | None, updates: Tensor, most: int = RANK) -> Tensor:
    """Return for each update Δ a few rows S, whose SᵀS is about RECALL times the last + ΔᵀΔ/‖Δ‖².

    This is subspace iteration from a fixed start, and exact as long as the sum has no more
    directions. The result depends on that sum alone, so a rounding error stays a rounding error.
    """
    count, rows, columns = updates.shape
    scales, recall = _inverse(_lengths(updates)), math.sqrt(RECALL)
    rank = min(most, RANK_PER_ROW * rows, columns)
    found = _fixed_start(rank, columns, updates.dtype).expand(count, -1, -1)
    # This works on the update with the sketch below it, but spares the copy that would join them.
    for _ in range(2):
        seen = updates.bmm(found.mT).mul_(scales)
        if sketches is not None:
            seen = torch.cat([seen, sketches.bmm(found.mT).mul_(recall)], dim=1)
        basis = torch.linalg.qr(seen).Q.mT
        found = (basis[..., :rows] * scales).bmm(updates)
        if sketches is not None:
            found.baddbmm_(basis[..., rows:], sketches, alpha=recall)
    return found


def whiten_both_sides_(steps: Tensor, sketches: Tensor, floor: float) -> None:
    """Whiten the steps in place by the `sketches` of their inputs, and then by their outputs."""
    # A pruned or masked weight must stay as sites keep it. NumPy sees soonest that there is none.
    untouched = None if steps.numpy().all() else steps == 0
    whiten_(steps, sketches, floor)
    whiten_(steps.mT, remember(None, steps.mT, OUTPUT_RANK), floor + OUTPUT_FLOOR)
    if untouched is not None:
        steps.masked_fill_(untouched, 0)


def whiten_(steps: Tensor, sketches: Tensor, floor: float) -> None:
    """Multiply each step by (C + λ + floor·‖C‖)⁻¹ in place, and keep its length.

    C is SᵀS, and λ is the eigenvalue of the last direction that counts as steep.
    """
    lengths, grams = _lengths(steps), sketches.bmm(sketches.mT).double()
    # A step that is not finite stays so, for the learner to see. LAPACK would raise.
    sizes = _lengths(grams.nan_to_num_(0, 0, 0)).view(-1, 1)
    steep = torch.linalg.eigvalsh(grams)[:, -min(STEEP, steps.shape[1]) :]
    grams.diagonal(dim1=1, dim2=2).add_(floor * sizes + steep[:, :1] + (sizes < FADED))
    along = steps.bmm(sketches.mT).bmm(grams.inverse().to(steps.dtype))
    steps.baddbmm_(along, sketches, alpha=-1)  # By Woodbury's identity.
    steps *= (lengths / _lengths(steps)).nan_to_num_(1, 1)


@lru_cache(maxsize=32)
def _fixed_start(rank: int, columns: int, dtype: torch.dtype) -> Tensor:
    dice = torch.Generator().manual_seed(0)
    return torch.randn(rank, columns, generator=dice, device="cpu").to(dtype)


def _lengths(matrices: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return lengths


def _inverse(lengths: Tensor) -> Tensor:
    return lengths.reciprocal().nan_to_num_(1, 1)
