"""How far a run has come in a trainer's steps, and how the trainer's schedulers are kept there."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from localsgd_client.training.schedule import Schedule
from localsgd_protos import training_pb2 as pb

# A schedule that is built for a run of unknown length is stretched to it, and has this many values
# in each round.
_NOMINAL_STEPS = 100


class Progress(NamedTuple):
    """A site's place in the run, in optimizer steps."""

    step: int
    total: int
    """Above `step` while the run trains. It changes with the run's settings."""


def expected_progress(welcome: pb.Welcome, epoch_steps: int | None) -> Progress:
    """Return the progress to assume before joining. `epoch_steps` is None for unsized data."""
    steps = welcome.local_epochs * (epoch_steps or 0) or welcome.local_steps or _NOMINAL_STEPS
    return Progress(0, welcome.rounds * steps)


def measure_progress(schedule: Schedule, in_round: int, epoch_steps: int | None) -> Progress:
    """Return the progress of a site that is `in_round` steps into the round of `schedule`."""
    plan, step = schedule.plan, schedule.steps_before + in_round
    if schedule.total_steps is not None:
        return Progress(step, schedule.total_steps)
    if schedule.total_epochs is not None and epoch_steps:
        in_round = min(in_round, plan.local_epochs * epoch_steps - 1)
        step = plan.epochs_before * epoch_steps + in_round
        return Progress(step, schedule.total_epochs * epoch_steps)
    # Nobody knows the length in steps, so choose it to make step / total the share of the rounds.
    done = plan.round - 1
    usual = schedule.steps_before / done if schedule.steps_before and done else plan.local_steps
    if not step:
        return Progress(0, plan.rounds * plan.local_steps)
    rounds_done = done + in_round / max(usual, in_round + 1)
    return Progress(step, max(round(step * plan.rounds / rounds_done), step + 1))


class Replay:
    """Moves schedulers to any step, which most of them can reach only by taking every step."""

    def __init__(
        self,
        schedulers: Sequence[Any],
        optimizer: Optimizer,
        after_step: Callable[[int], object],
        position: int = 0,
    ) -> None:
        """`after_step(n)` steps the schedulers as the trainer does after its n-th step."""
        self.position = self._first = position
        self._schedulers, self._optimizer, self._after_step = schedulers, optimizer, after_step
        self._states = [copy.deepcopy(each.state_dict()) for each in schedulers]
        self._rates = [copy.deepcopy(group["lr"]) for group in optimizer.param_groups]

    def rewind(self) -> None:
        """Return the schedulers and the learning rates to how they were at first."""
        for scheduler, state in zip(self._schedulers, self._states, strict=True):
            scheduler.load_state_dict(copy.deepcopy(state))
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=False):
            group["lr"] = copy.deepcopy(rate)
        self.position = self._first

    def seek(self, step: int) -> None:
        if step < self.position:
            self.rewind()
        # Without this mark, torch warns of a scheduler that steps before its optimizer has.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]
        while self.position < step:
            self.position += 1
            self._after_step(self.position)


class Jump(Replay):
    """The same for one scheduler that steps at every step. A `LambdaLR` goes there at once."""

    def __init__(self, scheduler: Any, position: int) -> None:
        super().__init__([scheduler], scheduler.optimizer, lambda _: scheduler.step(), position)

    def seek(self, step: int) -> None:
        (scheduler,) = self._schedulers
        if type(scheduler) is LambdaLR and step != self.position:
            scheduler.last_epoch = self.position = step - 1
        super().seek(step)
