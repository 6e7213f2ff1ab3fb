"""How long the noise in an update is expected to be, so that it is not taken for drift."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import SGD, Optimizer


@dataclass
class _Moments:
    """The second moments of one value's noise: in the optimizer's momentum, and in the change."""

    momentum: float = 0.0
    both: float = 0.0
    change: float = 0.0

    def step(self, rate: float, decay: float, added: float) -> None:
        """momentum = decay · momentum + noise of variance `added`; change += rate · momentum."""
        self.momentum = decay**2 * self.momentum + added
        self.change += rate**2 * self.momentum + 2 * rate * decay * self.both
        self.both = decay * self.both + rate * self.momentum


class NoiseLength:
    """Follows the noise through SGD, Adam and RMSprop, from their settings alone."""

    def __init__(self, optimizers: Sequence[Optimizer], shared: Sequence[Tensor]) -> None:
        """`shared` are the parameters that travel."""
        self._optimizers = optimizers
        self._shared = set(map(id, shared))
        self._moments: dict[int, _Moments] = {}

    def begin(self, drop_momentum: bool) -> None:
        """Start a round. A momentum that the optimizers drop takes its noise with it."""
        self.take()
        if drop_momentum:
            self._moments.clear()

    def add_step(self, deviation: float) -> None:
        """Count a step whose gradient had this much noise in each value."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                moments = self._moments.setdefault(id(group["params"]), _Moments())
                moments.step(*_filter_of(optimizer, group, deviation))

    def take(self) -> float:
        """Return the expected squared length of the noise since the last call."""
        total = 0.0
        for group in (group for each in self._optimizers for group in each.param_groups):
            if moments := self._moments.get(id(group["params"])):
                sent = (p for p in group["params"] if id(p) in self._shared and p.requires_grad)
                total += moments.change * sum(each.numel() for each in sent)
                moments.change = moments.both = 0.0
        return total


def _filter_of(
    optimizer: Optimizer, group: dict[str, Any], deviation: float
) -> tuple[float, float, float]:
    """Return the rate, the decay of the momentum, and the variance that a step adds to that."""
    rate = float(group.get("lr") or 0)
    if isinstance(optimizer, SGD):
        gain = 1 - group["dampening"] if group["momentum"] else 1.0
        return rate, group["momentum"], (gain * deviation) ** 2
    # The others divide by the root mean square of the gradient, which is mostly that of the noise.
    if "betas" in group:
        decay = float(group["betas"][0])
        states = (optimizer.state.get(each, {}) for each in group["params"])
        steps = next((float(state["step"]) for state in states if state.get("step")), math.inf)
        return rate / (1 - decay**steps), decay, (1 - decay) ** 2
    return rate, group.get("momentum", 0.0), float("alpha" in group and "centered" in group)
