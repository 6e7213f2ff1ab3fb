"""The loops that a run drives: over batches, over epochs, and `while not run.finished`."""

import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

from torch.utils.data import DistributedSampler

from localsgd_client.training import forms
from localsgd_client.training.participant import Participant
from localsgd_client.training.stall import MOST_TURNS, StallWatch
from localsgd_common.errors import DataError

Batch = TypeVar("Batch")


class Loops:
    """The outermost loop that is open tells the participant where each pass over the data ends."""

    def __init__(self, participant: Participant) -> None:
        self._participant = participant
        self._open: list[str] = []
        self._any_began = False
        self._passes = 0
        optimizers = participant.optimizers
        self._batch_watch = StallWatch(optimizers, "batches")
        self._epoch_watch = StallWatch(optimizers, "epochs")
        self._poll_watch = StallWatch(optimizers, "turns of the loop")
        self._polls_after_leaving = 0
        self._thread = threading.get_ident()

    @property
    def epoch(self) -> int:
        schedule = self._participant.schedule
        if schedule.counts_passes:
            return schedule.plan.epochs_before + schedule.passes
        return self._passes

    def poll(self) -> None:
        """The script has asked whether the run has finished. A progress thread may ask too."""
        participant = self._participant
        if participant.finished or self._open or threading.get_ident() != self._thread:
            return
        if participant.training:
            self._poll_watch.turn(participant.steps.taken)
        elif (polls := self._polls_after_leaving + 1) < MOST_TURNS:
            self._polls_after_leaving = polls
        else:
            raise forms.ran_on_after_leaving()

    def epochs(self) -> Iterator[int]:
        participant = self._participant
        self._enter("epochs")
        try:
            while participant.training:
                self._epoch_watch.turn(participant.steps.taken)
                yield self.epoch
                self._end_pass()
        finally:
            self._open.remove("epochs")
        participant.end_loop()

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        if "epochs" in self._open:
            yield from self._one_pass(loader, first=not self._passes)
            return
        participant, outermost = self._participant, not self._open
        sampler, first = getattr(loader, "sampler", None), True
        self._enter("batches")
        try:
            while participant.training:
                if not first and isinstance(sampler, DistributedSampler):
                    sampler.set_epoch(sampler.epoch + 1)
                yield from self._one_pass(loader, first)
                first = False
                if outermost:
                    self._end_pass()
        finally:
            self._open.remove("batches")
        participant.end_loop()

    def _enter(self, kind: str) -> None:
        if self._any_began and self._participant.finished:
            raise forms.reentered()
        self._any_began = self._participant.sees_passes = True
        self._open.append(kind)

    def _one_pass(self, loader: Iterable[Batch], first: bool) -> Iterator[Batch]:
        participant, watch, empty = self._participant, self._batch_watch, True
        if not participant.training:
            return
        for batch in loader:
            empty = False
            watch.turn(participant.steps.taken)
            yield batch
            if not participant.training:
                return
        if empty and first:
            raise DataError("the loader gives no batches")
        if empty:
            raise DataError(
                "the loader can be read only once; give a DataLoader or a list, not a generator"
            )

    def _end_pass(self) -> None:
        if self._participant.training:
            self._passes += 1
            self._participant.after_pass()
