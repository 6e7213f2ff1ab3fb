"""The outer optimizer of `auto`: Nesterov momentum, with each matrix's step whitened."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from localsgd_common.model.layout import Layout
from localsgd_server.learning.cores import VALUES_PER_THREAD, share
from localsgd_server.learning.whitening import remember, whiten_both_sides_

# Nothing takes the steep directions out of a bias or a scale, so it cannot bear a long step.
# It takes this rate, or a share of one so high that the sites' steps must be tiny.
VECTOR_RATE, VECTOR_SHARE = 0.3, 0.06
# One round that blows up may not move the model further than this many times the last round did.
MAX_GROWTH = 2.0
# This many evenly spaced values of a step are enough to measure the slope along it.
SAMPLE_VALUES = 1 << 15
# Matrices of one shape are whitened together, as many as stay in the processor's cache.
STACK_VALUES = 1 << 20


class Whitened:
    """v = βv + Δ, then x += η·whiten(Δ + βv); or for a `plain` share, x += Δ.

    It is no subclass of torch's optimizers, the first of which takes a second and 90 MB to import.
    """

    def __init__(self, parameters: list[Tensor], layout: Layout) -> None:
        settings = {"lr": 1.0, "momentum": 0.0, "floor": 1.0, "local_steps": 1, "plain": 0.0}
        self.param_groups: list[dict[str, Any]] = [settings]
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)
        (self._parameters,) = parameters
        self._layout = layout
        self._vectors, self._stacks = _sort_tensors(layout)
        self._stride = layout.parameter_count // SAMPLE_VALUES | 1

    def slope_left(self) -> float | None:
        """Return how far the new update goes along the last step, over how far the last one did.

        That is 1 after a step much too short, 0 at the bottom, and negative beyond it.
        """
        state = self.state[self._parameters]
        if not (before := state.get("slope")):
            return None
        left = float(self._sample(self._parameters.grad) @ state["course"]) / abs(before)
        return left if math.isfinite(left) else None

    def step(self) -> None:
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
        kept = _kept(momentum, velocity, step, state["length"], before)
        step_parts, speeds = self._layout.split(step), self._layout.split(velocity)

        def ahead_(place: int, update: Tensor) -> None:
            update.add_(speeds[place].mul_(kept).add_(update), alpha=momentum)

        def whiten_stack(places: list[int]) -> dict[str, Tensor]:
            """Turn these matrices' updates into their steps. Return any sketches of a new size."""
            updates = _stacked([step_parts[place].flatten(1) for place in places])
            names = [f"sketch.{place}" for place in places]
            known = _stacked([state[name] for name in names]) if names[0] in state else None
            sketches = remember(known, updates)
            matrices = updates.view(-1, *step_parts[places[0]].shape)
            for place, matrix in zip(places, matrices, strict=True):
                ahead_(place, matrix)
            whiten_both_sides_(updates, sketches, group["floor"])
            for place, matrix in zip(places, matrices, strict=True):
                step_parts[place].copy_(matrix)
            if known is None or known.shape != sketches.shape:  # Those of few rows grow at first.
                return dict(zip(names, sketches, strict=True))
            for name, sketch in zip(names, sketches, strict=True):
                state[name].copy_(sketch)  # Touching fresh memory would cost a fifth of the step.
            return {}

        for grown in share(whiten_stack, self._stacks, len(parameters) // VALUES_PER_THREAD):
            state |= grown
        for place in self._vectors:
            ahead_(place, step_parts[place])
            if group["lr"] > VECTOR_RATE:
                step_parts[place] *= max(VECTOR_SHARE, VECTOR_RATE / group["lr"])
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


def _sort_tensors(layout: Layout) -> tuple[list[int], list[list[int]]]:
    """Return the places of the vectors, and those of the matrices in stacks of one shape."""
    vectors, stacks, by_shape = [], [], defaultdict(list)
    for place, slot in enumerate(layout.parameters):
        if len(slot.shape) > 1 and slot.size:
            by_shape[slot.shape].append(place)
        else:
            vectors.append(place)
    for shape, places in by_shape.items():
        height = max(1, STACK_VALUES // math.prod(shape))
        stacks += [places[first : first + height] for first in range(0, len(places), height)]
    return vectors, stacks


def _stacked(tensors: list[Tensor]) -> Tensor:
    """A large matrix is alone in its stack, and is not copied."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)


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


def _length(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))
