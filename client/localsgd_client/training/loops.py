"""The loops that a run drives: over batches, over epochs, and `while not run.finished`."""

import logging
import threading
from collections.abc import Generator, Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from itertools import islice
from typing import TypeVar

from torch.utils.data import DistributedSampler

from localsgd_client.training import forms
from localsgd_client.training.pacers import Pacers, Position
from localsgd_client.training.participant import Participant
from localsgd_client.training.stall import MOST_TURNS, StallWatch
from localsgd_common.errors import DataError

logger = logging.getLogger("localsgd.client")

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
        self._pacers = Pacers(participant)
        self._last_step = -1
        self._batches = 0
        """How many the outermost `batches` has given, in passes that trained."""
        self._is_counting = False
        """A pass inside `epochs` is counting its batches, so one beside or within it does not."""
        self._idle_passes = 0
        """Those without a step, such as a validation, that came before this process's first."""
        self._loader_length = 0
        self._guesses_length = not self._schedule.epoch_steps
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
        self._first_position: Position | None = None
        self._stood_still_until: int | None = None
        """The step at which `batches` saw the run out, if no schedule had moved by then."""
        self._steps.before_step = self._before_step
        participant.before_send = self._take_note

    def keep_in_step(self, scheduler: object) -> None:
        self._pacers.add(scheduler)

    def check_ending(self) -> None:
        """Raise if the script took all of `batches` for one epoch, and then moved its schedule."""
        stood_still, self._stood_still_until = self._stood_still_until == self._steps.taken, None
        if (
            stood_still
            and (first := self._first_position)
            and (now := self._pacers.position()) != first
        ):
            if now.counts != first.counts:
                raise forms.schedule_stood_still()
            # A rate that was set by hand may also be meant for tuning after the run.
            logger.warning("%s", forms.schedule_stood_still())

    def poll(self) -> None:
        """The script has asked whether the run has finished. A progress thread may ask too."""
        participant = self._participant
        if threading.get_ident() != self._thread or (self._open and not participant.finished):
            return
        if participant.finished:
            participant.end_loop()
        elif participant.training:
            self._poll_watch.turn(self._steps.taken)
            if not self._steps.taken:
                self._align()
        elif (polls := self._polls_after_leaving + 1) < MOST_TURNS:
            self._polls_after_leaving = polls
        else:
            raise forms.ran_on_after_leaving()

    def epochs(self) -> Iterator[int]:
        participant = self._participant
        with self._loop("epochs"):
            while participant.training:
                self._epoch_watch.turn(began := self._steps.taken)
                self._align()
                self._is_partial = self._is_counting = False
                yield self._schedule.epoch
                self._may_resume = False
                self._end_pass(began)

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        if "epochs" in self._open:
            yield from self._pass_in_epoch(loader)
            return
        participant, outermost = self._participant, not self._open
        with self._loop("batches"):
            self._see_length(loader)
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

    def _pass_in_epoch(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Give one pass. Only one in which steps are taken bears on the place in the data."""
        schedule, began, batches, skip = self._schedule, self._steps.taken, self._batches, 0
        self._see_length(loader)
        resumes = not began and self._idle_passes >= (self._bookmark["idle_passes"] or 0)
        if resumes and self._may_resume and schedule.epoch_steps:
            skip = self._batches_in(schedule.counted_steps % schedule.epoch_steps)
        self._is_partial |= skip > 0
        counts, self._is_counting = not self._is_counting, True
        try:
            if (yield from self._one_pass(loader, skip, counts)) == 0:
                raise _empty(first=not self._steps.taken)
        finally:
            if counts:
                self._is_counting = False
                if self._steps.taken == began:
                    self._batches = batches
                    self._idle_passes += not began

    @contextmanager
    def _loop(self, kind: str) -> Iterator[None]:
        participant = self._participant
        if participant.sees_passes and participant.finished:
            raise forms.reentered()
        participant.sees_passes = participant.in_loop = True
        self._open.append(kind)
        try:
            yield
        except GeneratorExit:  # The script has broken out of it.
            if len(self._open) == 1:
                participant.end_loop()
            raise
        finally:
            self._open.remove(kind)
            participant.in_loop = bool(self._open)
            if kind == "epochs":
                participant.undo_unaveraged_steps()
            spans_epochs = kind == "batches" and participant.finished and self._schedule.own_passes
            if spans_epochs and not self._open and self._pacers.position() == self._first_position:
                self._stood_still_until = self._steps.taken
        participant.end_loop(again=True)

    def _see_length(self, loader: object) -> None:
        """Until a pass has been measured, go by the last loader to begin before the first step."""
        if self._guesses_length and not self._steps.taken and isinstance(loader, Sized):
            with suppress(TypeError):  # A DataLoader raises if its data set has no length.
                self._loader_length = len(loader)
            self._guess_length()

    def _guess_length(self) -> None:
        if self._loader_length:
            self._set_length(self._loader_length / self._bookmark["batches_per_step"])
            self._schedule.recount()

    def _set_length(self, steps: float) -> None:
        if self._pacers or "epochs" in self._open:
            self._bookmark["steps_per_epoch"] = steps
        else:  # This loop can do without it after a restart, so it is not worth a file.
            self._bookmark.restore({"steps_per_epoch": steps})

    def _batches_in(self, steps: float) -> int:
        """Return how many batches to pass over, of those that `steps` took before a restart."""
        if not self._may_resume or self._schedule.counts_passes:  # Such rounds begin with a pass.
            return 0
        return round(steps * float(self._bookmark["batches_per_step"]))

    def _place_in(self, loader: Iterable[Batch]) -> tuple[int, int]:
        """Return the whole passes and the batches that came before this process."""
        schedule = self._schedule
        passes, skip = 0, self._batches_in(schedule.counted_steps)
        may_resume, self._may_resume = self._may_resume, False
        if schedule.counts_passes and may_resume:
            return schedule.epoch, 0
        if skip and isinstance(loader, Sized):
            # A DataLoader raises if its data set has no length.
            with suppress(TypeError, ZeroDivisionError):
                passes, skip = divmod(skip, len(loader))
        schedule.own_passes += passes
        return passes, skip

    def _one_pass(
        self, loader: Iterable[Batch], skip: int, counts: bool
    ) -> Generator[Batch, None, int | None]:
        """Give all but the first `skip` batches. Return their number, or None if training ends.

        A pass that begins after the run has finished, such as a validation, lasts until it steps.
        """
        participant, watch, steps = self._participant, self._batch_watch, self._steps
        if not (participant.training or participant.finished):
            return None
        is_late, began, batches = participant.finished, steps.taken, iter(loader)
        length = sum(1 for _ in islice(batches, skip))
        for batch in batches:
            length += 1
            self._batches += counts
            watch.turn(steps.taken)
            yield batch
            if not participant.training and not (is_late and steps.taken == began):
                return None
        return length

    def _end_pass(self, began: int) -> None:
        """A pass has ended, which `began` when the site had taken that many steps."""
        if not self._participant.training:
            return
        # A site that is first asked late cannot count the steps that it missed without a length.
        had_wrong_rates = self._schedule.lacks_missed_steps and self._pacers.go_by_step
        if not self._is_partial:
            self._whole_passes += 1
            self._steps_in_them += self._steps.taken - began
            self._set_length(self._steps_in_them / self._whole_passes)
        if had_wrong_rates:
            self._participant.start_over()
        else:
            self._participant.after_pass()

    def _align(self) -> None:
        self._pacers.align("epochs" in self._open)

    def _before_step(self) -> None:
        steps = self._steps
        if steps.taken == self._last_step:  # Another optimizer of the same step has come first.
            return
        self._last_step = steps.taken
        if self._participant.finished:
            self._pacers.hold()
            return
        if self._batches and not steps.calls:
            self._bookmark["batches_per_step"] = self._batches / (steps.taken + 1)
        if not steps.taken:
            self._before_first_step()
        self._pacers.before_step("epochs" in self._open)
        if not steps.taken:
            self._first_position = self._pacers.position()
        if not steps.calls:
            self._take_note()

    def _before_first_step(self) -> None:
        if not self._participant.is_paced:  # A trainer's callback names its schedulers.
            self._pacers.find_the_rest()
        self._guess_length()
        if self._idle_passes or self._bookmark["idle_passes"]:
            self._bookmark["idle_passes"] = self._idle_passes

    def _take_note(self) -> None:
        self._pacers.take_note()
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
