"""The `auto` rule: three small controllers, each fed by one measurement of the last round.

docs/algorithms.md explains them. None needs the user's loss or kind of optimizer.
"""

import math
from collections.abc import Mapping

from pydantic import BaseModel

from localsgd_common.limits import MAX_LOCAL_STEPS
from localsgd_common.settings import Settings
from localsgd_common.settings.algorithms import Algorithm
from localsgd_common.status import RoundRecord
from localsgd_server.learning.diagnostics import DRIFT_DOMINATES, cancellation, likeness, round_cost

# At full strength nothing holds a site back along directions that its own data does not see, and
# noise builds up there until the model lurches. So a share stays uncorrected while there is noise.
FIRST_STRENGTH, WEAKEST, SMALLEST_GAP = 0.75, 0.5, 0.05
# Drift under correction, as a share of the drift without it.
FAILS_ABOVE, BLOWS_UP_ABOVE = 0.9, 3.0
PATIENCE_ROUNDS, DOUBT_ROUNDS = 3, 10
# Muon's or a sign's steps are as long whatever the gradient, so the correction cannot lower their
# drift. It shows as a rise in the likeness instead, by this much.
HELPS_ABOVE = 0.15
# Replacing c_m outright each round overshoots, and the clients then swing from side to side.
CONTROL_GAIN = 0.7
MOMENTUM = 0.7
# With that momentum, the lowest rate moves as far in the long run as plain averaging does.
LOWEST_RATE, HIGHEST_RATE, RATE_FACTOR = 0.3, 5.0, 1.5
# Under `overlap`, a step that went too far shows only a round later. So the model takes this share
# of the rate, with less momentum, and a rise waits twice as long. The highest rate then moves as
# far in the long run as it does without the delay.
DELAYED_SHARE, DELAYED_MOMENTUM, HIGHEST_DELAYED_RATE = 0.75, 0.6, 9.0
# The slope is then measured at a forecast, which can lie beyond a step that was not too long.
DELAYED_SPENT_BELOW = -0.1
# The first rate for unrelated sites, and for like ones, whose first step is then their average.
FIRST_RATE, ALIKE_RATE = 2.5, 0.6
# The share of the slope along the last step that is left after it.
CRAWLS_ABOVE, CREEPS_ABOVE, SPENT_BELOW = 0.7, 0.5, 0.15
# In a round of fewer steps the sites' own momentum cannot build up, so the rate may make up for it.
FEW_STEPS = 10
# An update that is this much longer than the last, for no known reason, has begun to run away.
SWELLS_ABOVE = 1.5
WARMING_ABOVE = 1.05
COOLING_SHARE = 0.15
LOWEST_FLOOR = 0.002
# A first guess of the steps past which more local work adds little to a round.
USEFUL_STEPS, UNLIKE_SHARE = 40, 0.1
STALL_SHARE = 0.3
SMOOTHING = 0.3


class Strength(BaseModel):
    """How strongly steps are corrected. Control variates stay only if they help."""

    strength: float = 0.0
    """The share of c − c_m that clients apply. At 0 they only measure c_m."""
    rest: int = 0
    """Rounds left without any control variates."""
    failures: int = 0
    plain_drift: float = 0.0
    """The drift per local step in the last uncorrected round."""
    plain_rate: float = 0.0
    """The sites' learning rate in that round."""
    plain_likeness: float = 1.0
    """The sites' likeness in that round."""
    plain_rejected: int = 0
    """Sites that diverged in that round, which is not the correction's fault."""
    doubted_until: int = 0
    """One site has diverged. That may be an accident, unless it happens again up to this round."""
    useless: int = 0
    """Rounds in a row in which the correction has not lowered the drift."""
    has_helped: bool = False
    """It has raised the likeness. So the sites are unlike, even once noise hides that."""
    finding: str | None = None
    """What the last corrected round showed, which is why the strength stays as it is."""

    @property
    def gain(self) -> float:
        return CONTROL_GAIN if self.strength else 1.0

    def observe(self, record: RoundRecord, diverged: int, is_lone: bool = False) -> str | None:
        drift, self.finding = record.drift / max(1, record.local_steps), None
        if self.rest:
            # Checkpoints up to 0.2.0 give a model with BatchNorm a rest without end.
            self.rest = min(self.rest, 4 << self.failures) - 1
            return None
        if not self.strength:
            self.plain_drift, self.strength = drift, WEAKEST if self.failures else FIRST_STRENGTH
            self.plain_rate, self.plain_rejected, self.useless = record.site_rate, diverged, 0
            self.plain_likeness = likeness(record)
            return f"{self._share()}: a trial, to see whether it keeps the sites closer together"
        if diverged > self.plain_rejected:
            if diverged > self.plain_rejected + 1 or record.round <= self.doubted_until:
                return f"{self.give_up()}: clients diverged, perhaps because of it"
            self.doubted_until = record.round + DOUBT_ROUNDS
        if is_lone:
            return None  # A sample of one site has no drift to judge by.
        if record.site_rate > self.plain_rate > 0:  # A warm-up is not the correction's fault.
            drift *= (self.plain_rate / record.site_rate) ** 2
        ratio = drift / self.plain_drift if self.plain_drift else 1.0
        share = f"{ratio:.0%}" if ratio >= 0.01 else "under 1%"
        reason = f"the sites drift apart {share} as much as without it"
        # All sites may follow a runaway correction alike, so a higher likeness is no excuse.
        if ratio > BLOWS_UP_ABOVE:
            return f"{self.give_up()}: {reason}"
        self.has_helped |= likeness(record) > self.plain_likeness + HELPS_ABOVE
        dominates = cancellation(record) > DRIFT_DOMINATES
        fails = ratio > FAILS_ABOVE and not (dominates or self.has_helped)
        self.useless = self.useless + 1 if fails else 0
        if self.useless >= PATIENCE_ROUNDS:
            return f"{self.give_up()}: {reason}"
        # Without noise, leaving a share g uncorrected would leave g² of the drift.
        gap = 1 - self.strength
        if gap and (dominates or ratio < 2 * gap**2):
            self.strength = 1 - gap / 2 if gap / 2 > SMALLEST_GAP else 1.0
        elif not dominates and ratio > 16 * max(gap, SMALLEST_GAP) ** 2:
            self.strength = 1 - 2 * gap if gap else 1 - 2 * SMALLEST_GAP
        else:
            self.finding = reason
            return None
        return f"{self._share()}: {reason}"

    def give_up(self) -> str:
        self.strength, self.rest, self.finding = 0.0, 4 << self.failures, None
        self.failures += 1
        return f"the correction for unlike data rests for {self.rest} rounds"

    def _share(self) -> str:
        return f"steps are corrected for the sites' unlike data, at {self.strength:.0%} strength"


class Stride(BaseModel):
    """The outer rate: it rises while steps fall short, and falls when they go too far."""

    rate: float = FIRST_RATE
    creeping: int = 0
    """Rounds in a row, at this rate, whose steps have fallen short."""
    patience: int = 1
    """How many of those raise the rate. It doubles whenever a rise is taken back."""
    rose: bool = False
    is_delayed: bool = False
    local_steps: int = 0
    """H in the last round."""
    site_rate: float = 0.0
    """The sites' learning rate in the last round."""
    update_norm: float = 0.0
    """The length of the last update."""

    def begin(self, alike: float) -> None:
        """Sites that went the same way lose little by averaging, so the first step is short."""
        self.rate = min(self.rate, round(FIRST_RATE * (ALIKE_RATE / FIRST_RATE) ** alike, 2))

    def observe(
        self, record: RoundRecord, rounds: int, highest: float, stretch: float = 1.0
    ) -> str | None:
        """While nearly all of the slope is left, the rate may reach `stretch` times `highest`."""
        before, self.local_steps = self.local_steps, record.local_steps
        # Under a warm-up the steps are short on purpose, and grow without any help.
        warming = record.site_rate > WARMING_ABOVE * self.site_rate
        growth = record.update_norm / self.update_norm if self.update_norm else 1.0
        self.site_rate, self.update_norm = record.site_rate, record.update_norm
        # A rate that rose while short rounds crept would throw a long round far too far.
        if 0 < 2 * before < record.local_steps and self.rate > FIRST_RATE:
            self.rate, self.creeping, self.rose = FIRST_RATE, 0, False
            self.begin(likeness(record))
            return f"{self.describe()}: rounds have become much longer"
        if record.slope_left is None:
            return None
        # An update that has merely grown, as an adaptive optimizer's may, shows no more slope.
        left = record.slope_left / max(1.0, growth)
        ending = record.round > (1 - COOLING_SHARE) * rounds
        # The second round's update is longer because the correction has begun.
        may_grow = warming or record.local_steps > before or record.round <= 2
        top = round(highest * stretch, 2) if left > CRAWLS_ABOVE and not ending else highest
        self.creeping = self.creeping + 1 if left > CREEPS_ABOVE and not warming else 0
        if growth > SWELLS_ABOVE and self.rate > 1 and not may_grow:
            factor, course = 1 / RATE_FACTOR, f"made the update {growth:.1f} times as long"
        elif self.creeping >= self.patience * (1 + self.is_delayed) and self.rate < top:
            factor, course = min(RATE_FACTOR, top / self.rate), "fell short"
        elif left < self._least_slope(highest, ending) and self.rate > LOWEST_RATE:
            factor = 1 / RATE_FACTOR
            course = "was long for the end of a run" if ending and left >= 0 else "went too far"
        else:
            return None
        self.patience *= 2 if self.rose and factor < 1 else 1
        self.rate = round(max(LOWEST_RATE, self.rate * factor), 2)
        self.rose, self.creeping = factor > 1, 0
        return f"{self.describe()}: the last step {course} ({left:.0%} of the slope is left)"

    def _least_slope(self, highest: float, ending: bool) -> float:
        """Return the slope that must be left for the rate to stay. A higher rate needs more."""
        if ending or self.rate > highest:
            return CREEPS_ABOVE
        if self.rate > FIRST_RATE:
            return SPENT_BELOW
        return DELAYED_SPENT_BELOW if self.is_delayed else 0.0

    def taken(self) -> tuple[float, float]:
        """Return the rate and the momentum of the model's step."""
        if self.is_delayed:
            return DELAYED_SHARE * self.rate, DELAYED_MOMENTUM
        return self.rate, MOMENTUM

    def describe(self) -> str:
        rate, momentum = self.taken()
        return f"the model takes {rate:.0%} of the average update, with momentum {momentum:g}"


def whitening_floor(alike: float) -> float:
    """Return a floor that rises as the sites agree: their main directions are then the signal."""
    return LOWEST_FLOOR + alike**8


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

    def expect_drift(self, alike: float) -> None:
        """Unless fully corrected, local work stops paying sooner the less alike the sites are."""
        self.useful *= min(1.0, UNLIKE_SHARE + alike)

    def observe(self, record: RoundRecord, overlap: bool = False) -> str | None:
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
        # Under `overlap`, steps up to the cost are free, and any more only delay the average.
        most = min(self.cost if overlap else 4 * self.cost, self.ceiling)
        if self.together >= 3 and most > 1.5 * self.steps:
            self.useful *= 4
            steps = round(min(most, 2 * self.steps))
            return self._change(steps, "the corrected sites hardly drift apart")
        best = most if overlap else min(most, math.sqrt(self.useful * self.cost))
        if 1 < best < 2 and self.steps <= 2:
            return None  # Rounding would make noise look like a factor of two.
        steps = max(1, round(best))
        if max(steps / self.steps, self.steps / steps) < (2 if record.round > 3 else 1.2):
            return None
        return self._change(steps, f"averaging takes as long as {self.cost:,.1f} steps")

    def _stalled(self, record: RoundRecord) -> bool:
        if record.correction_strength:
            # At full strength, the control variates cannot keep up with rounds this long.
            return record.correction_strength == 1
        # Divided by γH, the two sides are the fall in loss that as many steps again would bring,
        # and the part of the clients' own gain that averaging throws away.
        return record.update_norm**2 * self.taken / self.steps < STALL_SHARE * record.drift

    def _change(self, steps: int, reason: str) -> str:
        self.steps, self.cancelling, self.together = steps, 0, 0
        return f"sites take {steps:,} step{'s' * (steps != 1)} a round: {reason}"


class Tuner(BaseModel):
    """The current choices. They apply only where a setting says `auto`."""

    correction: Strength = Strength()
    outer: Stride = Stride()
    period: Period = Period()
    last_strength: float = 0.0
    alike: float = 0.0
    """The last round's likeness; or 0 for a sample of one site, which says nothing of the rest."""
    news: str | None = None
    """A decision made since the last round closed, which stands in for this round's."""
    reasons: dict[str, str] = {}
    """The last decision of each controller, as a sentence."""

    def observe(
        self,
        record: RoundRecord,
        diverged: int,
        settings: Settings,
        algorithm: Algorithm,
        highest_rate: float = math.inf,
    ) -> str | None:
        """Take in a round, in which `diverged` sites did, before its outer step is taken.

        Return what changed and why. The model may set a `highest_rate` for the outer step.
        """
        changes: dict[str, str | None] = {}
        highest = min(highest_rate, HIGHEST_DELAYED_RATE if settings.overlap else HIGHEST_RATE)
        asked = settings.clients_per_round or settings.clients
        if is_sample := asked < settings.clients:
            highest = min(highest, asked)  # Few sites make a noisy mean.
        if self.correction.has_helped and record.correction_strength <= WEAKEST:
            highest = min(highest, FIRST_RATE)  # Steps then fall short of a point that is wrong.
        stretch = 1.0 if settings.overlap else max(1.0, FEW_STEPS / max(1, record.local_steps))
        is_lone = is_sample and len(record.clients) == 1
        self.alike = 0.0 if is_lone else likeness(record)
        going_on, longer = record.round < settings.rounds, False
        if settings.local_steps == "auto" and going_on:
            if record.round == 1 and (algorithm.tuned or algorithm.correction != "control"):
                self.period.expect_drift(self.alike)
            changes["period"] = self.period.observe(record, settings.overlap)
            longer = self.period.steps > 2 * record.local_steps
        if algorithm.tuned and record.round == 1:
            self.outer.begin(self.alike)
        if algorithm.tuned and not self.news:
            # Gradients shrink along a round, so a short one's c_m would overcorrect a long one.
            measure_again = longer and not self.correction.strength
            # Under `overlap`, a round's steps had the strength of the plan before.
            measure_again |= settings.overlap and self.last_strength != record.correction_strength
            if algorithm.correction == "control" and going_on and not measure_again:
                changes["correction"] = self.correction.observe(record, diverged, is_lone)
            changes["outer"] = self.outer.observe(record, settings.rounds, highest, stretch)
        self.outer.rate = min(self.outer.rate, round(highest * stretch, 2))
        news, self.news, self.last_strength = self.news, None, record.correction_strength
        return "; ".join(filter(None, [news, self._decide(record.round, changes)])) or None

    def retreat(self, after_round: int) -> None:
        """Shorten the step and drop the correction, because a site diverged and is needed again."""
        self.outer.rate = LOWEST_RATE
        changes = {"outer": f"{self.outer.describe()}: a client diverged"}
        if self.correction.strength:
            changes["correction"] = f"{self.correction.give_up()}: a client diverged"
        news = self._decide(after_round, changes)
        self.news = self.news or news

    def in_force(self, settings: Settings, algorithm: Algorithm) -> list[str]:
        """Return one sentence for each choice that is made automatically."""
        at_first = {}
        if settings.local_steps == "auto":
            at_first["period"] = f"Sites take {self.period.steps:,} steps a round, a first guess."
        if algorithm.tuned:
            at_first["correction"] = "Steps are not corrected yet, while the drift is measured."
            at_first["outer"] = f"From the start, {self.outer.describe()}."
        sentences = {key: self.reasons.get(key, text) for key, text in at_first.items()}
        if algorithm.tuned and (finding := self.correction.finding):
            sentences["correction"] = f"{sentences['correction'].partition(':')[0]}: {finding}."
        if algorithm.tuned and algorithm.correction == "none":
            sentences["correction"] = "The sites' steps are not corrected: that needs a plain mean."
        return list(sentences.values())

    def _decide(self, after_round: int, changes: Mapping[str, str | None]) -> str:
        made = {key: text for key, text in changes.items() if text}
        self.reasons |= {key: f"From round {after_round + 1}, {t}." for key, t in made.items()}
        return "; ".join(made.values())
