"""Keeps an optimizer's schedulers where they would be if the site had never been away.

The script steps its schedulers, and in an unbroken run nothing here touches them. A restart, a
missed round, a repeated round or a rollback makes `run.step` jump. They are then stepped, from
their start if need be, to match. Replaying them, rather than loading a saved state, needs no file,
covers rounds that the site never saw, and follows a script whose schedule was changed for the
restart. They share the optimizer's rates, so they are rewound and replayed together.

If one needs a metric, or is stepped under a condition, no replay can tell what the script would
have done. All then return to a place that was noted, and only the regular ones go on from there.
"""

import copy
import heapq
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from localsgd_client.training import forms
from localsgd_client.training.bookmark import Bookmark
from localsgd_client.training.pace import Pace, count_of, is_scored, optimizer_of
from localsgd_client.training.schedule import Schedule

logger = logging.getLogger("localsgd.client")

# One is noted for each round, so this is how far a rollback can take an irregular scheduler.
KEPT_PLACES = 32


@dataclass
class _Followed:
    scheduler: LRScheduler
    pace: Pace
    first_count: int = 0
    seen_count: int = 0
    """Its count at the last optimizer step."""
    added: int = 0
    """The steps that replays have given it, beyond the script's own."""
    is_guessed: bool = False
    """Its place rests on a pace that the script has not been seen to keep up since a jump."""

    @property
    def is_regular(self) -> bool:
        return not (self.pace.is_conditional or is_scored(self.scheduler))


class Pacer:
    """Follows the schedulers of one optimizer."""

    def __init__(
        self,
        scheduler: LRScheduler,
        optimizers: list[Optimizer],
        schedule: Schedule,
        bookmark: Bookmark,
        key: str,
    ) -> None:
        self.optimizer = optimizer_of(scheduler, optimizers)
        self.was_asked_for = True
        """The script gave its schedulers, so it is an error if they cannot be followed."""
        self._schedule, self._bookmark, self._key = schedule, bookmark, key
        self._followed: list[_Followed] = []
        self._last_step: int | None = None
        self._passes = self._jumps = 0
        """The schedule's counts at the last optimizer step."""
        self._aligned_for: object = None
        self._is_given_up = False
        self.add(scheduler)

    def add(self, scheduler: LRScheduler) -> None:
        """Follow another scheduler of the same optimizer. No rewind goes back beyond this call."""
        if scheduler in self.schedulers:
            return
        self._followed.append(_Followed(scheduler, Pace(), seen_count=count_of(scheduler)))
        for each in self._followed:
            each.first_count = count_of(each.scheduler)
        self._first_states = [copy.deepcopy(each.state_dict()) for each in self.schedulers]
        self._first_rates = self._rates()
        self._places: dict[int, dict[str, Any]] = {}
        """Where the schedulers stood at some of the run's steps, oldest first."""
        if self._last_step is None and self._schedule.jumps:
            saved = self._bookmark[self._key]
            is_same = saved is not None and saved["kinds"] == self._kinds()
            for index, each in enumerate(self._followed):
                each.is_guessed = not is_same
                each.pace = Pace(**saved["paces"][index]) if is_same else Pace()
            self._places = dict(saved["places"]) if is_same else {}

    @property
    def schedulers(self) -> list[LRScheduler]:
        return [each.scheduler for each in self._followed]

    @property
    def goes_by_step(self) -> bool:
        return any(each.pace.per_step for each in self._followed)

    def before_step(self, in_epochs: bool) -> None:
        schedule = self._schedule
        if self._last_step is not None and not self._is_given_up:
            self._watch(self._last_step)
        if self._is_given_up:
            return
        if self._last_step is None and not schedule.jumps:
            for each in self._followed:
                each.pace.origin = count_of(each.scheduler)
        if schedule.jumps:
            if self._is_regular():
                self._align_regular(in_epochs)
            elif self.was_asked_for:
                self._align_irregular()
            else:
                self._give_up(self._followed[0])
        for each in self._followed:
            each.seen_count = count_of(each.scheduler)
        self._last_step, self._passes = schedule.step, schedule.own_passes
        self._jumps = schedule.jumps

    def align(self, in_epochs: bool) -> None:
        """Catch up before this process's first step, so that the script can read its rates."""
        if self._last_step is None and self._schedule.jumps and self._is_regular():
            self._align_regular(in_epochs)

    def _align_regular(self, in_epochs: bool) -> None:
        """Until a pace has been seen, the kind of loop suggests it."""
        schedule = self._schedule
        known = [each.pace.per_step for each in self._followed]
        paces = [int(not in_epochs) if pace is None else pace for pace in known]
        # A restarted epoch begins at its top, so its end no longer falls where the rate changes.
        drifts = not all(paces) and schedule.knows_epoch
        if not drifts and self._aligned_for == (schedule.jumps, paces):
            return
        self._aligned_for = schedule.jumps, paces
        pairs = list(zip(self._followed, paces, strict=True))
        before = [count_of(each) for each in self.schedulers]
        targets = [self._target(each, pace) for each, pace in pairs]
        if targets == before:
            return
        if any(target < count for target, count in zip(targets, before, strict=True)):
            self._rewind()
        self._replay(pairs)
        for each, target, count in zip(self._followed, targets, before, strict=True):
            each.is_guessed |= target > count
            each.added += target - count

    def take_note(self) -> None:
        """Note where the schedulers stand. Call it before a round's first step, and at its end."""
        step = self._schedule.step
        states = [
            copy.deepcopy(each.state_dict()) if is_scored(each) else count_of(each)
            for each in self.schedulers
        ]
        earlier = [item for item in self._places.items() if item[0] < step][-KEPT_PLACES:]
        self._places = dict(earlier) | {step: {"states": states, "rates": self._rates()}}
        self._bookmark[self._key] = {
            "kinds": self._kinds(),
            "paces": [asdict(each.pace) for each in self._followed],
            "places": {} if self._is_regular() else self._places,
        }

    def hold(self) -> None:
        """Let the last epoch run out after the run has. `OneCycleLR` raises beyond its end."""
        for scheduler in self.schedulers:
            if total := getattr(scheduler, "total_steps", None):
                scheduler.last_epoch = min(scheduler.last_epoch, total - 1)

    def _watch(self, last_step: int) -> None:
        """Learn from what the script has done since the last optimizer step."""
        schedule = self._schedule
        passes = schedule.own_passes - self._passes
        for each in self._followed:
            if not each.is_regular:
                continue
            moved = count_of(each.scheduler) - each.seen_count
            if not moved and each.pace.per_step and schedule.settled_step() == last_step:
                continue  # A scaler skipped that step, and the script its scheduler's.
            each.pace.see(moved, passes)
            if each.pace.is_conditional and (
                each.is_guessed or (each.added and not self.was_asked_for)
            ):
                self._give_up(each)
            each.is_guessed &= not moved

    def _align_irregular(self) -> None:
        schedule = self._schedule
        if schedule.jumps != self._jumps:
            if self._last_step is not None and schedule.step > self._last_step:
                reached = self._last_step + 1
            else:
                reached = self._return_to_a_place()
            for each in self._followed:
                if each.pace.is_conditional and reached != schedule.step:
                    self._give_up(each)
        # Nothing can be rewound from here, so a pace that has not been seen is not guessed.
        known = [
            (each, each.pace.per_step)
            for each in self._followed
            if each.is_regular
            and each.pace.per_step is not None
            and (each.pace.per_step or schedule.knows_epoch)
        ]
        if self._aligned_for != (state := (schedule.jumps, len(known))):
            self._aligned_for = state
            self._replay(known)

    def _return_to_a_place(self) -> int:
        """Go to the last place up to the run's step, or else to the oldest. Return its step."""
        if not self._places:
            return 0
        earlier = [step for step in self._places if step <= self._schedule.step]
        step = max(earlier, default=min(self._places))
        self._rewind()
        for scheduler, state in zip(self.schedulers, self._places[step]["states"], strict=True):
            if is_scored(scheduler):
                scheduler.load_state_dict(copy.deepcopy(state))
            else:
                for _ in range(state - count_of(scheduler)):
                    _step(scheduler)
        self._set_rates(self._places[step]["rates"])
        return step

    def _give_up(self, lost: _Followed) -> None:
        error = forms.scheduler_lost(type(lost.scheduler).__name__, self._schedule.step)
        if self.was_asked_for:
            raise error
        logger.warning("%s", error)
        self._is_given_up = True
        if lost.added:  # From here on it is as if it had never been found.
            own = count_of(lost.scheduler) - lost.added - lost.first_count
            self._rewind()
            for _ in range(own):
                _step(lost.scheduler)

    def _target(self, followed: _Followed, per_step: int) -> int:
        schedule = self._schedule
        count = followed.pace.origin + (per_step * schedule.step if per_step else schedule.epoch)
        last = getattr(followed.scheduler, "total_steps", count)
        return max(min(count, last), followed.first_count)

    def _replay(self, paces: list[tuple[_Followed, int]]) -> None:
        """Step each up to its target, in the order in which the loop would have."""
        schedule = self._schedule
        length = schedule.epoch_steps or schedule.step / max(schedule.epoch, 1)

        def moves(index: int, each: _Followed, per_step: int) -> Iterator[tuple[float, bool, int]]:
            for count in range(count_of(each.scheduler), self._target(each, per_step)):
                done = count + 1 - each.pace.origin
                yield done / per_step if per_step else done * length, not per_step, index

        for *_, index in heapq.merge(*(moves(index, *pair) for index, pair in enumerate(paces))):
            _step(paces[index][0].scheduler)

    def _rewind(self) -> None:
        for scheduler, state in zip(self.schedulers, self._first_states, strict=True):
            scheduler.load_state_dict(copy.deepcopy(state))
        self._set_rates(self._first_rates)

    def _is_regular(self) -> bool:
        return all(each.is_regular for each in self._followed)

    def _kinds(self) -> list[str]:
        return [type(each).__name__ for each in self.schedulers]

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate


def _step(scheduler: LRScheduler) -> None:
    # Torch would warn that the scheduler is stepped before the optimizer.
    scheduler.optimizer._opt_called = True  # type: ignore[attr-defined]
    scheduler.step()
