"""All of a site's schedulers: those that the script gave, and those that it only built."""

import logging
from typing import NamedTuple

from torch.optim.lr_scheduler import LRScheduler

from localsgd_client.training import forms
from localsgd_client.training.pace import count_of, find_schedulers, optimizer_of, unwrap_scheduler
from localsgd_client.training.pacer import Pacer
from localsgd_client.training.participant import Participant

logger = logging.getLogger("localsgd.client")


class Position(NamedTuple):
    """What changes when a schedule moves."""

    counts: list[int]
    """How often each scheduler has been stepped."""
    rates: list[float]


class Pacers:
    """Holds a `Pacer` for each optimizer that has schedulers."""

    def __init__(self, participant: Participant) -> None:
        self._participant, self._schedule = participant, participant.schedule
        self._pacers: dict[int, Pacer] = {}
        self._unfollowed: list[LRScheduler] = []
        self._has_warned = False
        self._built_before = [s for each in participant.optimizers for s in find_schedulers(each)]

    def __bool__(self) -> bool:
        return bool(self._pacers)

    @property
    def go_by_step(self) -> bool:
        return any(pacer.goes_by_step for pacer in self._pacers.values())

    def add(self, given: object) -> Pacer:
        participant, scheduler = self._participant, unwrap_scheduler(given)
        optimizers = participant.optimizers
        index = optimizers.index(optimizer_of(scheduler, optimizers))
        if index in self._pacers:
            self._pacers[index].add(scheduler)
        else:
            key = f"schedulers {index}"
            pacer = Pacer(scheduler, optimizers, self._schedule, participant.bookmark, key)
            self._pacers[index] = pacer
        participant.steps.announces_all = True
        return self._pacers[index]

    def find_the_rest(self) -> None:
        """Follow each optimizer's only scheduler. Of several, the order and the use are unknown.

        One that was built after `join` may have been made for the rest of the run alone.
        """
        for index, optimizer in enumerate(self._participant.optimizers):
            if index in self._pacers:
                continue
            if len(found := find_schedulers(optimizer)) == 1 and found[0] in self._built_before:
                self.add(found[0]).was_asked_for = False
            else:
                self._unfollowed += found

    def align(self, in_epochs: bool) -> None:
        for pacer in self._pacers.values():
            pacer.align(in_epochs)

    def before_step(self, in_epochs: bool) -> None:
        schedule = self._schedule
        for pacer in self._pacers.values():
            pacer.before_step(in_epochs)
        if self._unfollowed and schedule.jumps and not self._has_warned:
            self._has_warned = True
            kinds = sorted(type(each).__name__ for each in self._unfollowed)
            logger.warning("%s", forms.schedulers_not_given(kinds, schedule.step))

    def take_note(self) -> None:
        for pacer in self._pacers.values():
            pacer.take_note()

    def hold(self) -> None:
        for pacer in self._pacers.values():
            pacer.hold()

    def position(self) -> Position:
        groups = [group for each in self._participant.optimizers for group in each.param_groups]
        followed = [each for pacer in self._pacers.values() for each in pacer.schedulers]
        counts = list(map(count_of, followed + self._unfollowed))
        return Position(counts, [float(group.get("lr") or 0) for group in groups])
