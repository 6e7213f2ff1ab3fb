"""Watches the model itself: whether it has blown up, and which round was the last sound one.

When the model is at fault, all the sites' updates grow together, so no single one stands out. The
signs are a typical update that dwarfs those of earlier rounds, a `loss` far above its first value,
and a step of the outer optimizer that leaves the weights huge or not finite.
"""

import math
import statistics
from collections.abc import Callable, Container, Iterable, Sequence

from pydantic import BaseModel

from localsgd_common.errors import RunFailedError
from localsgd_common.status import LOWER_IS_BETTER
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.diagnostics import is_withheld
from localsgd_server.learning.guard import NO_SIZE, Size, weight_sizes
from localsgd_server.learning.updates import Update

# Factors by which the typical update may outgrow that of the first round, and that of any round.
GROWTH, JUMP = 30.0, 10.0
# Training that starts from tiny weights does speed up that much, but its updates stay below this.
LONG = 10.0
# Factors by which `loss` may exceed its first value: while the updates grow too, and at any time.
LOSS_GROWTH, LOSS_ALONE = 10.0, 100.0
# A loss that began near zero can rise by any factor and still be a good one.
HIGH_LOSS = 10.0
OUTER_GROWTH = 100.0
# Factors by which the update of round 1 may exceed the model, and that of round 2.
OVER_MODEL, OVER_NEXT = 100.0, 1e4
# An update below this share of the model's length is calm, however it compares with the first.
SMALL = 0.1


class BlownUpError(RunFailedError):
    """The global model has diverged."""


class Health(BaseModel):
    sound_round: int = 0
    """The last round whose model the sites trained from with no sign of trouble."""
    first: Size = NO_SIZE
    """The typical update of the first round."""
    first_length: float = 0.0
    """The length of the model then."""
    largest: Size = NO_SIZE
    """The largest typical update of any round."""
    calm: Size = NO_SIZE
    """A moving average of typical updates, which follows a rise only slowly."""
    warming_rate: float = 0.0
    """The typical learning rate, for as long as it has risen in every round; afterwards 0."""
    first_loss: float | None = None
    """The typical `loss` of the first round."""
    highest_first_loss: float | None = None
    """The highest `loss` in any site's first update. Most sites' losses may honestly rise towards
    it, as the model moves to serve the site that it fitted worst."""
    first_evaluation: float | None = None
    """The highest of the sites' first evaluations."""

    def observe(
        self,
        round: int,
        updates: Sequence[Update],
        known: Container[str],
        model_length: Callable[[], float],
    ) -> None:
        """Take in the updates of a round before they are applied. Raise if they show a blow-up.

        The sites that are not `known` have had no update in an earlier round.
        """
        typical = statistics.median_low(weight_sizes(updates))
        length, effort = typical
        if not self.first.at(effort):
            self.first, self.calm, self.first_length = typical, typical, model_length()
        self._follow_warm_up(round, updates)
        first, calm = self.first.at(effort), self.calm.at(effort)

        # Under a gradient scaler, one step that overflowed spoils the mean of a sound round.
        losses = _losses(update.report.metrics for update in updates)
        loss = _typical([each for each in losses if each < math.inf])
        self.first_loss = loss if self.first_loss is None else self.first_loss
        firsts = _losses(update.report.metrics for update in updates if update.name not in known)
        highest = self.highest_first_loss = _highest(
            [*firsts, self.highest_first_loss, self.first_loss]
        )
        learning = loss is not None and self.first_loss is not None and loss < self.first_loss
        is_modest = length <= JUMP * first or learning or length < SMALL * model_length()
        is_calm = length <= 2 * calm and is_modest
        if round == 2:
            self._check_first_round(length, loss)
        _check_loss("the loss", loss, highest, LOSS_ALONE if is_calm else LOSS_GROWTH)
        if length > LONG and not learning:
            largest = self.largest.at(effort)
            if 0 < GROWTH * first < length and length > self.first_length:
                raise BlownUpError(
                    f"the updates are {length / first:,.3g} times as long as at first"
                )
            if 0 < JUMP * largest < length and length > model_length():
                raise BlownUpError(f"the updates are {length / largest:,.3g} times as long as ever")

        self.largest = max(self.largest, typical)
        if is_calm:
            self.sound_round = round - 1
        level = calm + 0.1 * (length - calm) if is_calm or learning else 1.05 * calm
        self.calm = Size(level, effort) if effort else self.calm

    def _follow_warm_up(self, round: int, updates: Sequence[Update]) -> None:
        """A rate that is raised by hand from the start makes the first rounds too small a guide."""
        rate, before = statistics.median_low(u.report.peak_rate for u in updates), self.warming_rate
        if is_rising := 0 < before < rate:
            self.first, self.calm, self.largest = (
                Size(size.value * rate / before, size.effort)
                for size in (self.first, self.calm, self.largest)
            )
        self.warming_rate = rate if round == 1 or is_rising else 0.0

    def _check_first_round(self, second: float, loss: float | None) -> None:
        """Round 1 had nothing to be compared with. A leap that nothing follows was an accident.

        A regression on large numbers leaps too, but its loss then falls, or is small.
        """
        leap = self.first.value
        fits = loss is not None and loss < max((self.first_loss or 0) / 2, leap / 10)
        if leap > max(OVER_MODEL * self.first_length, OVER_MODEL, OVER_NEXT * second) and not fits:
            raise BlownUpError(
                f"round 1 moved the weights by {leap:.3g}, and round 2 by {second:.3g}"
            )

    def observe_evaluation(self, reports: Iterable[pb.Report]) -> None:
        """Take in the sites' evaluations of the global model. Raise if they show a blow-up."""
        losses = _losses(report.evaluation for report in reports)
        if self.first_evaluation is None:
            self.first_evaluation = _highest(losses)
        _check_loss("the evaluated loss", _typical(losses), self.first_evaluation, LOSS_ALONE)


def check_outer_step(before: float, change: float, after: float) -> None:
    """Raise if a step took the model from length `before` to an absurd length `after`."""
    if after > OUTER_GROWTH * max(before + change, LONG):
        raise BlownUpError(
            f"the outer step took the weights from length {before:.3g} to {after:.3g}"
        )


def _losses(by_site: Iterable[Iterable[pb.Metric]]) -> list[float]:
    """Return each site's `loss`, or else its first metric of that kind. NaN becomes infinity.

    One that is withheld becomes −∞, so that the few which are shown cannot pass for typical.
    """
    losses = []
    for metrics in by_site:
        if like := [each for each in metrics if LOWER_IS_BETTER.search(each.name)]:
            loss = min(like, key=lambda each: each.name != "loss")
            undefined = -math.inf if is_withheld(loss) else math.inf
            losses.append(loss.value if math.isfinite(loss.value) else undefined)
    return losses


def _typical(losses: Sequence[float]) -> float | None:
    typical = statistics.median_low(losses or [-math.inf])
    return typical if typical > -math.inf else None


def _highest(losses: Iterable[float | None]) -> float | None:
    return max((each for each in losses if each is not None and math.isfinite(each)), default=None)


def _check_loss(what: str, loss: float | None, first: float | None, factor: float) -> None:
    if loss is not None and first is not None and loss > max(factor * abs(first), HIGH_LOSS):
        raise BlownUpError(f"{what} has risen from {first:.3g} to {loss:.3g}")
