"""The outer optimizer of `auto`: Nesterov momentum, with each matrix's step spread more evenly.

The rows of a layer's update are sums of its inputs. So they lie mostly along the few directions
in which those inputs are large, where the loss is so steep that the sites overshoot and pull
against each other. The rest, where the learning is, hardly moves. K-FAC (arXiv 1503.05671) divides
by the inputs' second moment, which no site sends; as in Shampoo (arXiv 1802.09568), that of the
recent updates stands in for it. The step keeps its length, and is zero only when the update is.
"""

import math
from typing import Any

import torch
from torch import Tensor

from localsgd_common.model.layout import Layout

# The steep directions that are remembered for a matrix, and the most for each of its rows.
RANK, RANK_PER_ROW = 48, 3
# The weight of an update in that memory falls by this factor each round.
RECALL = 0.9
# Directions past this many, or past the number of rows, are mostly noise, and stay uneven.
STEEP = 16
# A layer's outputs are evened out as well, from the step alone and with this much more floor.
OUTPUT_FLOOR = 0.02
# Nothing takes the steep directions out of a bias or a scale, so it cannot bear a long step.
VECTOR_RATE = 0.3
# One round that blows up may not move the model further than this many times the last round did.
MAX_GROWTH = 2.0
# This many evenly spaced values of a step are enough to measure the slope along it.
SAMPLE_VALUES = 1 << 15


def remember(sketch: Tensor | None, update: Tensor) -> Tensor:
    """Return a few rows S whose SᵀS is about RECALL times the `sketch`'s, plus ΔᵀΔ/‖Δ‖².

    This is subspace iteration from a fixed start, and exact as long as the sum has no more
    directions. The result depends on that sum alone, so a rounding error stays a rounding error.
    """
    rows, columns = update.shape
    stack = update / (_length(update) or 1.0)
    if sketch is not None:
        stack = torch.cat([math.sqrt(RECALL) * sketch, stack])
    rank, dice = min(RANK, RANK_PER_ROW * rows, columns), torch.Generator().manual_seed(0)
    found = torch.randn(rank, columns, generator=dice, device="cpu").to(stack)
    for _ in range(2):
        found = torch.linalg.qr(stack @ found.T).Q.T @ stack
    return found


def whiten_(step: Tensor, sketch: Tensor, floor: float) -> None:
    """Multiply the step by (C + λ + floor·‖C‖)⁻¹ in place, and keep its length.

    C is SᵀS, and λ is the eigenvalue of the last direction that counts as steep.
    """
    gram = (sketch @ sketch.T).double()
    length, size = _length(step), _length(gram)
    if not (0 < length < math.inf and size):
        return
    steep = torch.linalg.eigvalsh(gram)[-min(STEEP, len(step)) :]
    gram.diagonal().add_(floor * size + steep[0])
    step /= length
    step.addmm_(step @ sketch.T @ gram.inverse().to(step.dtype), sketch, alpha=-1)  # By Woodbury.
    step *= length / _length(step)


class Whitened(torch.optim.Optimizer):
    """v = βv + Δ, then x += η·whiten(Δ + βv); or for a `plain` share, x += Δ."""

    def __init__(self, parameters: list[Tensor], layout: Layout) -> None:
        settings = {"lr": 1.0, "momentum": 0.0, "floor": 1.0, "local_steps": 1, "plain": 0.0}
        super().__init__(parameters, settings)
        (self._parameters,) = parameters
        self._layout = layout
        self._stride = layout.parameter_count // SAMPLE_VALUES | 1

    def slope_left(self) -> float | None:
        """Return how far the new update goes along the last step, over how far the last one did.

        That is 1 after a step much too short, 0 at the bottom, and negative beyond it.
        """
        state = self.state[self._parameters]
        if not (before := state.get("slope")):
            return None
        share = float(self._sample(self._parameters.grad) @ state["course"]) / abs(before)
        return share if math.isfinite(share) else None

    def step(self, closure: Any = None) -> Any:
        group, parameters = self.param_groups[0], self._parameters
        state, step, momentum = self.state[parameters], parameters.grad, group["momentum"]
        assert step is not None
        if not state:
            state.update(velocity=torch.zeros_like(parameters), length=0.0)
        update, velocity = self._sample(step), state["velocity"]
        if group["plain"]:
            parameters.sub_(step, alpha=group["plain"])
        before = state["length"]
        self._limit_growth(step, max(1, group["local_steps"]))
        for place, tensor in enumerate(self._layout.split(step)):
            if _is_matrix(tensor):
                name = f"sketch.{place}"
                state[name] = remember(state.get(name), tensor.flatten(1))
        kept = _kept(momentum, velocity, step, state["length"], before)
        step.add_(velocity.mul_(kept).add_(step), alpha=momentum)
        for place, tensor in enumerate(self._layout.split(step)):
            if _is_matrix(tensor):
                matrix = tensor.flatten(1)
                untouched = matrix == 0  # A pruned or masked weight must stay as sites keep it.
                whiten_(matrix, state[f"sketch.{place}"], group["floor"])
                whiten_(matrix.T, remember(None, matrix.T), group["floor"] + OUTPUT_FLOOR)
                matrix.masked_fill_(untouched, 0)
            elif group["lr"] > VECTOR_RATE:
                tensor *= VECTOR_RATE / group["lr"]
        parameters.sub_(step, alpha=group["lr"] * (1 - group["plain"]))
        course = self._sample(step)
        state.update(course=course, slope=float(update @ course))

    def _limit_growth(self, update: Tensor, steps: int) -> None:
        state = self.state[self._parameters]
        length, limit = _length(update), MAX_GROWTH * state["length"]
        limit *= max(1, steps / state.get("local_steps", steps))  # A longer round goes further.
        if 0 < limit < length:
            update *= limit / length
            length = limit
        state.update(length=length, local_steps=steps)

    def _sample(self, vector: Any) -> Tensor:
        values: Tensor = vector[:: self._stride].to(torch.float64, copy=True)
        return values


def _kept(momentum: float, velocity: Tensor, update: Tensor, length: float, before: float) -> float:
    """Return the share of the velocity to keep, given this update's length and the last one's.

    It is less once the updates shrink fast, as in Fletcher and Reeves's conjugate gradients, since
    the model has then arrived; and less the more the sites work against it, since it has overshot.
    """
    if not length:
        return 0.0
    if not (before and (lengths := length * _length(velocity))):
        return momentum
    cosine = float(update @ velocity) / lengths
    return min(momentum, (length / before) ** 2) * (1 + min(0.0, cosine))


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.numel() > 0


def _length(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))
