"""The count of a round's steps, and of how far they reach. Real and simulated sites keep one."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from localsgd_client.training.optimizers import (
    Rate,
    full_rate,
    gradient_scale,
    plain_rate,
    rates,
    step_reach,
)
from localsgd_protos import training_pb2 as pb


class Tally:
    """Counts the steps of the last of `optimizers`, each at the rates that it was taken with."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._full_rate = full_rate(optimizers[-1])
        self.reset()

    def reset(self) -> None:
        """Start a round."""
        self.calls = 0
        """Steps asked for, with those that a gradient scaler made the optimizer skip."""
        self.plain = len(self._optimizers) == 1
        """Every step so far was exactly x −= rate · gradient."""
        self._skipped = 0
        self._last: object = None
        self._step_sum = self._rate_sum = 0.0
        self._peak_rate = self._full_rate
        self._unsettled: list[tuple[Tensor | None, list[Rate], int]] = []

    def add(self, steps: int = 1, overflow: Tensor | None = None) -> None:
        """Note steps at the present rates. They were skipped if `overflow` is not 0."""
        self.calls += steps
        optimizer = self._optimizers[-1]
        now = [(group.get("lr"), group.get("momentum")) for group in optimizer.param_groups]
        if overflow is None and now == self._last:  # Most steps are like the one before.
            self._step_sum += steps * self._reach
            self._rate_sum += steps * self._rate
            return
        at = rates(optimizer)
        if overflow is None and not any(isinstance(rate, Tensor) for rate in at):
            self._enter(at, steps)
            self._last = now
        else:  # Reading these now would make the host wait for the device at every step.
            self._unsettled.append((overflow, at, steps))

    def settle(self) -> int:
        """Return how many steps were taken. This may wait for a GPU."""
        for overflow, at, steps in self._unsettled:
            if overflow is None or not overflow.item():
                self._enter(at, steps)
            else:
                self._skipped += steps
        self._unsettled.clear()
        return self.at_most

    @property
    def at_most(self) -> int:
        """What `settle` would return if no step has been skipped since the last call."""
        return self.calls - self._skipped

    def has_taken(self, count: int) -> bool:
        """Whether the round has this many steps. It waits for a GPU only if that may be so."""
        return self.at_most >= count and self.settle() >= count

    def describe(self, report: pb.Report) -> None:
        """Fill in what the coordinator needs to weigh the round's steps, and to judge them."""
        report.steps = self.settle()
        report.step_sum, report.plain_sgd = self._step_sum, self.plain
        report.gradient_scale = gradient_scale(self._optimizers)
        if self._peak_rate > 0:
            report.peak_rate, report.effort = self._peak_rate, self._rate_sum / self._peak_rate

    def _enter(self, at: list[Rate], steps: int) -> None:
        optimizer = self._optimizers[-1]
        self._last, self._reach, self._rate = None, step_reach(optimizer, at), float(max(at))
        self._step_sum += steps * self._reach
        self._rate_sum += steps * self._rate
        self._peak_rate = max(self._peak_rate, self._rate)
        self.plain = self.plain and plain_rate(optimizer, at) > 0
