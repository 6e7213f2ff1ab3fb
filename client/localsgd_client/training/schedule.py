"""When a round ends, and how far the run has come."""

import time
from collections.abc import Callable
from enum import Enum, auto

from localsgd_client.training.bookmark import Bookmark
from localsgd_client.training.ranks import Ranks
from localsgd_client.training.tally import Tally
from localsgd_protos import training_pb2 as pb

# How many steps the ranks of a site take between asking whether their round still matters.
RANKS_CHECK_EVERY = 16


class Move(Enum):
    """What a site does after a step, or after a pass over its data."""

    SEND = auto()
    """The round's work is done: send the update, and take the next global model."""
    ABANDON = auto()
    """The round has gone on without this site: drop its work, and take the next global model."""
    KEEP_STEPPING = auto()
    """Neither is due yet, so the loop steps on."""


class Schedule:
    """Measures a round in seconds, passes or steps. Every rank of a site gets the same answers."""

    def __init__(
        self, steps: Tally, ranks: Ranks, interrupted: Callable[[], bool], bookmark: Bookmark
    ) -> None:
        self.jumps = 0
        """How often a round has begun elsewhere than where this process had got to."""
        self.own_passes = 0
        """The passes over its data that this site is known to have made."""
        self.least_steps = 1
        """A timed round lasts until it has this many."""
        self.took = 0.0
        """The seconds that the last whole round's steps took."""
        self._bookmark = bookmark
        self._steps = steps
        self._ranks = ranks
        self._interrupted = interrupted
        self._take_up(pb.Plan(), 0)

    def begin(self, plan: pb.Plan, counted_steps: int) -> None:
        """Start a round, while `steps` still holds the last one's."""
        step, epoch = self.steps_before + self._steps.settle(), self.epoch
        self._take_up(plan, counted_steps)
        self.jumps += self.steps_before != step or (self.counts_passes and self.epoch != epoch)

    def confirm(self, plan: pb.Plan, counted_steps: int) -> None:
        """Take the coordinator's plan for a round whose steps were taken ahead."""
        self.plan, self.counted_steps = plan, counted_steps
        self.recount()

    def _take_up(self, plan: pb.Plan, counted_steps: int) -> None:
        self.plan = plan
        self.counts_passes = bool(plan.local_epochs) and not plan.seconds
        self.counted_steps = counted_steps
        """The steps in this site's updates that have counted."""
        self.steps_before = self._count_steps_before()
        """With those of the rounds that the site missed, so that all sites share one schedule."""
        self.passes = 0
        """The passes over the data that have ended in this round."""
        self.start_clock()

    def _count_steps_before(self) -> int:
        counted, length = max(self.plan.steps_before, self.counted_steps), self.epoch_steps
        expected = self.plan.epochs_before * length
        return round(expected) if expected - counted > length / 2 else counted

    def recount(self) -> None:
        """Count the missed steps again, now that more is known of an epoch's length."""
        before, self.steps_before = self.steps_before, self._count_steps_before()
        self.jumps += self.steps_before != before

    def start_clock(self) -> None:
        self._began = time.monotonic()

    def stop_clock(self) -> None:
        self.took = self.seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def step(self) -> int:
        return self.steps_before + self._steps.at_most

    def settled_step(self) -> int:
        """Return `step` without any that a gradient scaler skipped. This may wait for a GPU."""
        return self.steps_before + self._steps.settle()

    @property
    def epoch_steps(self) -> float:
        """The steps in a pass over this site's data; 0 until that is known."""
        return float(self._bookmark["steps_per_epoch"])

    @property
    def lacks_missed_steps(self) -> bool:
        """Whether epochs went by before this site's first, and `step` cannot count them yet."""
        return self.plan.epochs_before > 0 and not (self.steps_before or self.epoch_steps)

    @property
    def progress(self) -> float:
        plan, steps, within = self.plan, self._steps.at_most, 0.0
        if self.counts_passes:
            passes = steps / self.epoch_steps if self.epoch_steps else self.passes
            within = passes / plan.local_epochs
        elif steps and not plan.seconds:  # The ranks' clocks differ, and their rates must not.
            within = steps / plan.local_steps
        return min((plan.round - 1 + min(within, 1)) / max(plan.rounds, 1), 1.0)

    @property
    def knows_epoch(self) -> bool:
        """Whether `epoch` is right even after a jump."""
        return self.counts_passes or self.epoch_steps > 0

    @property
    def epoch(self) -> int:
        if self.counts_passes:
            return self.plan.epochs_before + self.passes
        if self.jumps and self.knows_epoch:
            return int(self.step / self.epoch_steps + 1e-9)
        return self.own_passes

    @property
    def total_steps(self) -> int | None:
        plan = self.plan
        if plan.seconds or plan.local_epochs:
            return None
        # A run that only evaluates has none, and a scheduler would divide by that.
        return max(self.steps_before + self._rounds_left * plan.local_steps, 1)

    @property
    def total_epochs(self) -> int | None:
        plan = self.plan
        if not self.counts_passes:
            return None
        return max(plan.epochs_before + self._rounds_left * plan.local_epochs, 1)

    def after_step(self) -> Move:
        plan, steps, ranks = self.plan, self._steps, self._ranks
        if plan.seconds:
            if ranks.agree(self.seconds >= plan.seconds) and steps.settle() >= self.least_steps:
                return Move.SEND
        elif not plan.local_epochs and steps.has_taken(plan.local_steps):
            return Move.SEND
        if ranks.size > 1 and steps.calls % RANKS_CHECK_EVERY:
            return Move.KEEP_STEPPING
        return Move.ABANDON if ranks.agree(self._interrupted()) else Move.KEEP_STEPPING

    def after_pass(self) -> Move:
        self.passes += 1
        self.own_passes += 1
        due = self.counts_passes and self.passes >= self.plan.local_epochs
        return Move.SEND if due and self._steps.settle() else Move.KEEP_STEPPING

    @property
    def _rounds_left(self) -> int:
        return max(self.plan.rounds - self.plan.round + 1, 0)
