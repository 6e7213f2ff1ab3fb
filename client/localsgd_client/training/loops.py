"""The loops that a run drives: over batches, over epochs, and `while not run.finished`."""

import threading
from collections.abc import Generator, Iterable, Iterator, Sized
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from torch.utils.data import DistributedSampler

from localsgd_client.training import forms
from localsgd_client.training.pacer import Pacer
from localsgd_client.training.participant import Participant
from localsgd_client.training.stall import MOST_TURNS, StallWatch
from localsgd_common.errors import DataError

Batch = TypeVar("Batch")


class Loops:
    """Drives a script's loop from where the site left off, with its schedulers in step.

    The outermost loop that is open tells the participant where each pass over the data ends.
    """

    def __init__(self, participant: Participant) -> None:
        self._participant = participant
        self._steps, self._schedule = participant.steps, participant.schedule
        self._bookmark = participant.bookmark
        self._open: list[str] = []
        self._pacers: list[Pacer] = []
        self._last_step = -1
        self._batches = 0
        """How many the outermost `batches` has given."""
        self._may_resume = True
        """No batch has been given yet, so those from before a restart can still be passed over."""
        self._is_partial = False
        """The pass under way was taken up in its middle."""
        self._whole_passes = self._steps_in_them = 0
        self._batch_watch = StallWatch(participant.optimizers, "batches")
        self._epoch_watch = StallWatch(participant.optimizers, "epochs")
        self._poll_watch = StallWatch(participant.optimizers, "turns of the loop")
        self._polls_after_leaving = 0
        self._thread = threading.get_ident()
        self._steps.before_step = self._before_step

    def keep_in_step(self, scheduler: object) -> None:
        key, optimizers = f"scheduler {len(self._pacers)}", self._participant.optimizers
        self._pacers.append(Pacer(scheduler, optimizers, self._schedule, self._bookmark, key))
        self._steps.announces_all = True

    def poll(self) -> None:
        """The script has asked whether the run has finished. A progress thread may ask too."""
        participant = self._participant
        if participant.finished or self._open or threading.get_ident() != self._thread:
            return
        if participant.training:
            self._poll_watch.turn(self._steps.taken)
            if not self._steps.taken:
                self._align()
        elif (polls := self._polls_after_leaving + 1) < MOST_TURNS:
            self._polls_after_leaving = polls
        else:
            raise forms.ran_on_after_leaving()

    def epochs(self) -> Iterator[int]:
        participant = self._participant
        self._enter("epochs")
        try:
            while participant.training:
                self._epoch_watch.turn(began := self._steps.taken)
                self._align()
                self._is_partial = False
                yield self._schedule.epoch
                self._may_resume = False
                self._end_pass(began)
        finally:
            self._open.remove("epochs")
        participant.end_loop()

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        if "epochs" in self._open:
            length = self._bookmark["steps_per_epoch"]
            skip = self._batches_in(self._schedule.step % length if length else 0)
            self._is_partial |= skip > 0
            if (yield from self._one_pass(loader, skip, counts=True)) == 0:
                raise _empty(first=not self._steps.taken)
            return
        participant, outermost = self._participant, not self._open
        self._enter("batches")
        try:
            passes, skip = self._place_in(loader)
            _advance_sampler(loader, passes)
            self._align()
            first = True
            while participant.training:
                began = self._steps.taken
                length = yield from self._one_pass(loader, skip, counts=outermost)
                if length == 0:
                    raise _empty(first)
                if length is None:
                    break
                first, passes = False, 1
                if skip >= length:  # A loader without a length has shown it.
                    passes, skip = divmod(skip, length)
                    self._schedule.own_passes += passes
                else:
                    self._is_partial, skip = skip > 0, 0
                    if outermost:
                        self._end_pass(began)
                _advance_sampler(loader, passes)
        finally:
            self._open.remove("batches")
        participant.end_loop()

    def _enter(self, kind: str) -> None:
        participant = self._participant
        if participant.sees_passes and participant.finished:
            raise forms.reentered()
        participant.sees_passes = True
        self._open.append(kind)

    def _batches_in(self, steps: float) -> int:
        """Return how many batches to pass over, of those that `steps` took before a restart."""
        may_resume, self._may_resume = self._may_resume, False
        if not may_resume or self._schedule.counts_passes:  # Such rounds begin with a pass.
            return 0
        return round(steps * float(self._bookmark["batches_per_step"]))

    def _place_in(self, loader: Iterable[Batch]) -> tuple[int, int]:
        """Return the whole passes and the batches that came before this process."""
        schedule = self._schedule
        if schedule.counts_passes and self._may_resume:
            return schedule.epoch, self._batches_in(0)
        passes, skip = 0, self._batches_in(schedule.counted_steps)
        if skip and isinstance(loader, Sized):
            # A DataLoader raises if its data set has no length.
            with suppress(TypeError, ZeroDivisionError):
                passes, skip = divmod(skip, len(loader))
        schedule.own_passes += passes
        return passes, skip

    def _one_pass(
        self, loader: Iterable[Batch], skip: int, counts: bool
    ) -> Generator[Batch, None, int | None]:
        """Give all but the first `skip` batches. Return their number, or None if training ends."""
        participant, watch, steps = self._participant, self._batch_watch, self._steps
        if not participant.training:
            return None
        batches = iter(loader)
        length = sum(1 for _ in islice(batches, skip))
        for batch in batches:
            length += 1
            self._batches += counts
            watch.turn(steps.taken)
            yield batch
            if not participant.training:
                return None
        return length

    def _end_pass(self, began: int) -> None:
        """A pass has ended, which `began` when the site had taken that many steps."""
        if not self._participant.training:
            return
        if not self._is_partial and (self._pacers or "epochs" in self._open):
            self._whole_passes += 1
            self._steps_in_them += self._steps.taken - began
            self._bookmark["steps_per_epoch"] = self._steps_in_them / self._whole_passes
        self._participant.after_pass()

    def _align(self) -> None:
        for pacer in self._pacers:
            pacer.align("epochs" in self._open)

    def _before_step(self) -> None:
        steps = self._steps
        if steps.taken == self._last_step:  # Another optimizer of the same step has come first.
            return
        self._last_step = steps.taken
        if self._participant.finished:
            for pacer in self._pacers:
                pacer.hold()
            return
        for pacer in self._pacers:
            pacer.before_step("epochs" in self._open)
        if not steps.calls:
            for pacer in self._pacers:
                pacer.take_note()
            if self._batches:
                self._bookmark["batches_per_step"] = self._batches / (steps.taken + 1)
            self._bookmark.write()


def _advance_sampler(loader: object, epochs: int) -> None:
    sampler = getattr(loader, "sampler", None)
    if epochs and isinstance(sampler, DistributedSampler):
        sampler.set_epoch(sampler.epoch + epochs)


def _empty(first: bool) -> DataError:
    if first:
        return DataError("the loader gives no batches")
    return DataError(
        "the loader can be read only once; give a DataLoader or a list, not a generator"
    )
