"""How a script steps one learning-rate scheduler, as learnt by watching it."""

import gc
from dataclasses import dataclass

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, ReduceLROnPlateau

from localsgd_client.training.optimizers import innermost
from localsgd_common.errors import SettingsError


@dataclass
class Pace:
    """A regular scheduler moves with every step, or once with every pass over the data."""

    origin: int = 0
    """Its count at the run's first step."""
    per_step: int | None = None
    """Its steps for each of the optimizer's; 0 means one for each epoch. None until seen."""
    is_conditional: bool = False
    """It has been seen to follow neither steps nor epochs."""

    def see(self, moved: int, passes: int) -> None:
        """Between two optimizer steps it has `moved` so far, and that many `passes` have ended."""
        if self.per_step == 0:
            self.is_conditional |= moved != passes
        elif moved <= 0 and (self.per_step or passes):
            self.is_conditional = True
        elif not passes and (self.per_step is None or moved < self.per_step):
            self.per_step = max(moved, 0)  # A step that a scaler skipped only adds.


def count_of(scheduler: LRScheduler) -> int:
    """Return how often it has been stepped."""
    while isinstance(scheduler, ChainedScheduler):  # It has no count of its own.
        scheduler = scheduler._schedulers[0]
    return scheduler.last_epoch


def is_scored(scheduler: LRScheduler) -> bool:
    """Whether its steps need a metric, so that only the script can take them."""
    return isinstance(scheduler, ReduceLROnPlateau)


def unwrap_scheduler(given: object) -> LRScheduler:
    scheduler = getattr(given, "scheduler", given)  # Accelerate wraps it.
    if not isinstance(scheduler, LRScheduler):
        raise SettingsError(
            f"`scheduler` is a {type(given).__name__}, not one of torch's; "
            "set any other kind of schedule from `run.step` or the epoch"
        )
    return scheduler


def find_schedulers(optimizer: Optimizer) -> list[LRScheduler]:
    """Return the schedulers built on `optimizer`, without those that are parts of another."""
    if "initial_lr" not in optimizer.param_groups[0]:  # All but ReduceLROnPlateau leave this mark.
        return []
    kinds = [LRScheduler]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    # An optimizer has no link to its schedulers, but every instance refers to its class.
    found = [
        each
        for each in gc.get_referrers(*kinds)
        if type(each) in kinds
        and optimizer in (held := getattr(each, "optimizer", None), getattr(held, "optimizer", 0))
    ]
    parts = {
        id(part)
        for each in found
        for value in vars(each).values()
        for part in (value if isinstance(value, list | tuple) else [value])
    }
    return [each for each in found if id(each) not in parts]


def optimizer_of(scheduler: LRScheduler, joined: list[Optimizer]) -> Optimizer:
    if (optimizer := innermost(scheduler.optimizer)) not in joined:
        raise SettingsError("`scheduler` belongs to an optimizer that was not given to `join`")
    return optimizer
