"""The `auto` rule: three small controllers, each fed by one measurement of the last round.

docs/algorithms.md explains them. None needs the user's loss, learning rate or kind of optimizer.
"""

import math
import sys

from pydantic import BaseModel

from localsgd_common.limits import MAX_LOCAL_STEPS
from localsgd_common.settings import Settings
from localsgd_common.settings.algorithms import Algorithm
from localsgd_common.status import RoundRecord
from localsgd_server.learning.diagnostics import cancellation, round_cost

# Drift under correction, as a share of the drift without it.
HELPS_BELOW, FAILS_ABOVE, BLOWS_UP_ABOVE = 0.6, 0.9, 3.0
WEAKEST_CORRECTION = 0.2
# Replacing c_m outright each round overshoots, and the clients then swing from side to side.
CONTROL_GAIN = 0.6
MAX_MOMENTUM = 0.7
COOLING_SHARE = 0.15
# A first guess of the steps past which more local work adds little to a round.
USEFUL_STEPS = 40
STALL_SHARE = 0.3
SMOOTHING = 0.3


class Correction(BaseModel):
    """Control variates stay only while they lower the drift, which is all that they are for."""

    strength: float = 0.0
    """The share of c − c_m that clients apply. At 0 they only measure c_m."""
    rest: int = 0
    """Rounds left without any control variates."""
    failures: int = 0
    plain_drift: float = 0.0
    """The drift per local step in the last uncorrected round."""
    plain_rejected: int = 0
    """Updates rejected in that round, which are not the correction's fault."""

    @property
    def gain(self) -> float:
        return CONTROL_GAIN if self.strength else 1.0

    def observe(self, record: RoundRecord) -> str | None:
        drift = record.drift / max(1, record.local_steps)
        if self.rest:
            self.rest -= 1
            return None
        if not self.strength:
            self.plain_drift, self.strength = drift, 0.5 if self.failures else 1.0
            self.plain_rejected = len(record.rejected)
            return f"correction on at {self.strength:.0%}, to see whether it lowers the drift"
        if len(record.rejected) > self.plain_rejected:
            return f"{self.give_up()}: an update was rejected, and may have diverged"
        ratio = drift / self.plain_drift if self.plain_drift else 1.0
        reason = f"drift is {ratio:.0%} of what it was uncorrected"
        if ratio > FAILS_ABOVE:
            self.strength /= 2
            if ratio > BLOWS_UP_ABOVE or self.strength < WEAKEST_CORRECTION:
                return f"{self.give_up()}: {reason}"
            return f"correction down to {self.strength:.0%}: {reason}"
        if ratio < HELPS_BELOW and self.strength < 1:
            self.strength = min(1.0, round(self.strength + 0.2, 3))
            return f"correction up to {self.strength:.0%}: {reason}"
        return None

    def give_up(self) -> str:
        self.strength, self.rest = 0.0, 4 << self.failures
        self.failures += 1
        return f"correction off for {self.rest} rounds"


class Momentum(BaseModel):
    """Push on while successive mean updates agree, and hold back once they undo each other."""

    momentum: float = MAX_MOMENTUM
    rate: float = 1.0
    agreement: float = 0.6
    """A moving average of the cosine between successive mean updates."""

    def observe(self, record: RoundRecord, rounds: int) -> str | None:
        if record.agreement is not None:
            self.agreement += SMOOTHING * (record.agreement - self.agreement)
        momentum = min(MAX_MOMENTUM, max(0.0, 1.5 * self.agreement))
        rate = max(0.3, 1 + min(0.0, self.agreement))
        reason = f"successive updates have a mean cosine of {self.agreement:.2f}"
        # Momentum and long steps add noise, which the last rounds average out again.
        if (left := (rounds - record.round) / (COOLING_SHARE * rounds)) <= 1:
            momentum, rate = 0.0, 0.8 if left > 0.5 else 0.4
            reason = "the run is about to end"
        # Small changes are not worth making, unless they end the momentum.
        stops = self.momentum > 0 == momentum
        if max(abs(momentum - self.momentum), abs(rate - self.rate)) < 0.2 and not stops:
            return None
        self.momentum, self.rate = round(momentum, 1), round(rate, 1)
        return f"outer momentum {self.momentum:g} and rate {self.rate:g}: {reason}"

    def stop(self) -> None:
        self.momentum, self.agreement = 0.0, min(0.0, self.agreement)


class Period(BaseModel):
    """H follows from what a round costs, and halves whenever drift has stalled the run."""

    steps: int = 10
    cost: float | None = None
    """What a round costs beyond its steps, in steps."""
    ceiling: int = MAX_LOCAL_STEPS
    """Lowered by each stall."""
    useful: float = USEFUL_STEPS
    """Raised whenever the clients hardly drift."""
    together: int = 0
    """Rounds in a row, at this H, in which they hardly did."""
    taken: int = 0
    """Steps in all."""
    cancelling: int = 0
    """Rounds in a row, at this H, whose drift was more than noise can explain."""

    def observe(self, record: RoundRecord) -> str | None:
        self.taken += record.local_steps
        self.cancelling = self.cancelling + 1 if cancellation(record) > 2 else 0
        close = record.correction_strength == 1 and record.update_norm**2 > 9 * record.drift
        self.together = self.together + 1 if close else 0
        # A round that waited for a lost client says nothing about the usual cost.
        if not record.missing and (cost := round_cost(record)) is not None:
            before = cost if self.cost is None else self.cost
            self.cost = (before + 1) ** (1 - SMOOTHING) * (cost + 1) ** SMOOTHING - 1
        if self.steps > 1 and self.cancelling >= 3 and self._stalled(record):
            self.ceiling = self.steps // 2
            return self._change(self.ceiling, "drift has stalled the run")
        if self.cost is None:
            return None
        # If H steps gain H/(1 + H/U), the gain per unit of time peaks at H = √(U·cost). Past four
        # times the cost there is under a quarter left to win, and drift keeps growing.
        most = min(4 * self.cost, self.ceiling)
        if self.together >= 3 and most > 1.5 * self.steps:
            self.useful *= 4
            steps = round(min(most, 2 * self.steps))
            return self._change(steps, "the corrected clients hardly drift")
        steps = max(1, round(min(most, math.sqrt(self.useful * self.cost))))
        if max(steps / self.steps, self.steps / steps) < (2 if record.round > 3 else 1.2):
            return None
        return self._change(steps, f"a round costs {self.cost:,.1f} times as much as a step")

    def _stalled(self, record: RoundRecord) -> bool:
        if record.correction_strength == 1:
            return True  # The control variates cannot keep up with rounds this long.
        # Divided by γH, the two sides are the fall in loss that as many steps again would bring,
        # and the part of the clients' own gain that averaging throws away.
        return record.update_norm**2 * self.taken / self.steps < STALL_SHARE * record.drift

    def _change(self, steps: int, reason: str) -> str:
        self.steps, self.cancelling, self.together = steps, 0, 0
        return f"H = {steps:,}: {reason}"


class Tuner(BaseModel):
    """The current choices. They apply only where a setting says `auto`."""

    correction: Correction = Correction()
    outer: Momentum = Momentum()
    period: Period = Period()
    news: str | None = None
    """A decision made since the last round closed, which stands in for this round's."""

    def observe(self, record: RoundRecord, settings: Settings, algorithm: Algorithm) -> str | None:
        """Take in a round. Return what changed and why, if anything did."""
        changes, going_on = [self.news], record.round < settings.rounds
        longer = False
        if settings.local_steps == "auto" and going_on:
            changes.append(self.period.observe(record))
            longer = self.period.steps > 2 * record.local_steps
        if algorithm.tuned and going_on and not self.news:
            # Gradients shrink along a round, so a short one's c_m would overcorrect a long one.
            measure_again = longer and not self.correction.strength
            if algorithm.correction == "control" and not measure_again:
                changes.append(self.correction.observe(record))
            changes.append(self.outer.observe(record, settings.rounds))
        self.news = None
        return "; ".join(filter(None, changes)) or None

    def forgo_correction(self) -> None:
        """With BatchNorm, clients' gradients are not those of the model that is evaluated."""
        self.correction.rest = sys.maxsize
        self.news = "no correction: the model uses batch statistics"

    def retreat(self) -> None:
        """A client diverged, perhaps because of the correction."""
        self.outer.stop()
        if self.correction.strength:
            self.news = f"{self.correction.give_up()} and no momentum: a client diverged"
        self.news = self.news or "no momentum: a client diverged"
