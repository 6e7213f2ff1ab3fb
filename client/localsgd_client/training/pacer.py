"""Keeps a learning-rate scheduler where it would be if the site had never been away.

The script steps its scheduler, and in an unbroken run nothing here touches it. A restart, a missed
round, a repeated round or a rollback makes `run.step` jump. The scheduler is then stepped, from its
start if need be, to match. Replaying it, rather than loading a saved state, needs no file, covers
rounds that the site never saw, and follows a script whose schedule was changed for the restart.
"""

import copy
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, ReduceLROnPlateau

from localsgd_client.training.bookmark import Bookmark
from localsgd_client.training.optimizers import innermost
from localsgd_client.training.schedule import Schedule
from localsgd_common.errors import SettingsError


@dataclass
class Pace:
    """How the script steps a scheduler, as learnt by watching it."""

    origin: int = 0
    """Its count when the run began."""
    per_step: int | None = None
    """Its steps for each of the optimizer's; 0 means one for each epoch. None until seen."""
    place: dict[str, Any] | None = None
    """For one that follows neither steps nor epochs: where it stood when the round began."""


class Pacer:
    """Follows one scheduler."""

    def __init__(
        self,
        scheduler: object,
        optimizers: list[Optimizer],
        schedule: Schedule,
        bookmark: Bookmark,
        key: str,
    ) -> None:
        self.scheduler = unwrap_scheduler(scheduler)
        if innermost(self.scheduler.optimizer) not in optimizers:
            raise SettingsError("`scheduler` belongs to an optimizer that was not given to `join`")
        self._schedule, self._bookmark, self._key = schedule, bookmark, key
        self._first_count, self._first_state = self._count(), self._state()
        self._aligned_for: tuple[int, int] | None = None
        self._count_at_last_step: int | None = None
        self._is_irregular = isinstance(self.scheduler, ReduceLROnPlateau)
        saved = bookmark[key] if schedule.step else {"origin": self._first_count}
        self._pace = Pace(**saved or {})
        if place := self._pace.place:
            self._is_irregular = True
            if "state" in place:
                self._load(place)
            else:
                self._move_to(place["count"])

    def before_step(self, in_epochs: bool) -> None:
        pace, schedule, count = self._pace, self._schedule, self._count()
        if self._count_at_last_step is not None:
            # The least is right: an epoch's end, or a step that a scaler skipped, only adds.
            moved = max(count - self._count_at_last_step, 0)
            if pace.per_step is None or moved < pace.per_step:
                pace.per_step = moved
        self._count_at_last_step = count
        if schedule.jumps:
            self.align(in_epochs)
        elif pace.per_step == 0 and count - pace.origin != schedule.epoch:
            self._is_irregular = True

    def align(self, in_epochs: bool) -> None:
        """Catch up with the run. Until the pace has been seen, the kind of loop suggests it."""
        pace, schedule = self._pace, self._schedule
        if self._is_irregular or not schedule.jumps:
            return
        per_step = int(not in_epochs) if pace.per_step is None else pace.per_step
        # A restarted epoch begins at its top, so its end no longer falls where the rate changes.
        drifts = not per_step and schedule.knows_epoch
        if drifts or self._aligned_for != (schedule.jumps, per_step):
            self._aligned_for = schedule.jumps, per_step
            self._move_to(pace.origin + (per_step * schedule.step if per_step else schedule.epoch))

    def take_note(self) -> None:
        """Enter the pace in the bookmark. Call it before a round's first step."""
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self._pace.place = self._state()
        elif self._is_irregular:
            self._pace.place = {"count": self._count()}
        self._bookmark[self._key] = asdict(self._pace)

    def hold(self) -> None:
        """Let the last epoch run out after the run has. `OneCycleLR` raises beyond its end."""
        if total := getattr(self.scheduler, "total_steps", None):
            self.scheduler.last_epoch = min(self.scheduler.last_epoch, total - 1)

    def _count(self) -> int:
        scheduler = self.scheduler
        while isinstance(scheduler, ChainedScheduler):  # It has no count of its own.
            scheduler = scheduler._schedulers[0]
        return scheduler.last_epoch

    def _move_to(self, target: int) -> None:
        before = self._count()
        target = min(max(target, self._first_count), getattr(self.scheduler, "total_steps", target))
        if target < before:
            self._load(self._first_state)
        # Torch would warn that the scheduler is stepped before the optimizer.
        self.scheduler.optimizer._opt_called = True  # type: ignore[attr-defined]
        for _ in range(target - self._count()):
            self.scheduler.step()
        if self._count_at_last_step is not None:
            self._count_at_last_step += self._count() - before

    def _state(self) -> dict[str, Any]:
        rates = [float(group["lr"]) for group in self.scheduler.optimizer.param_groups]
        return {"state": copy.deepcopy(self.scheduler.state_dict()), "rates": rates}

    def _load(self, saved: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(copy.deepcopy(saved["state"]))
        for group, rate in zip(self.scheduler.optimizer.param_groups, saved["rates"], strict=False):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate


def unwrap_scheduler(given: object) -> LRScheduler:
    scheduler = getattr(given, "scheduler", given)  # Accelerate wraps it.
    if not isinstance(scheduler, LRScheduler):
        raise SettingsError(
            f"`scheduler` is a {type(given).__name__}, not one of torch's; "
            "set any other kind of schedule from `run.step` or the epoch"
        )
    return scheduler
