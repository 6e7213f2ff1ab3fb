"""Gives a Lightning trainer the run's length, and steps its schedulers by the run's clock."""

import contextlib
import copy
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from localsgd_client.trainer_progress import Progress


def epoch_steps(trainer: Trainer) -> int | None:
    """Return the optimizer steps in an epoch, or None if the training data has no length."""
    if trainer.train_dataloader is None:
        trainer.fit_loop.setup_data()
    batches = trainer.num_training_batches
    return None if math.isinf(batches) else math.ceil(batches / trainer.accumulate_grad_batches)


class Length:
    """What `estimated_stepping_batches`, `max_steps` and `max_epochs` say during a run.

    The limits that the trainer was given stay in force, because its loops keep their own.
    """

    def __init__(self, trainer: Trainer, total_steps: Callable[[], int]) -> None:
        self._trainer, self._total_steps = trainer, total_steps
        self.last_read: int | None = None
        """The steps that it gave last, if anything has asked."""
        self.fixed: int | None = None
        """The steps to give in place of the run's, while this is set."""

    def steps(self) -> int:
        self.last_read = self.fixed or self._total_steps()
        return self.last_read

    def epochs(self) -> int:
        if not (steps := epoch_steps(self._trainer)):
            return -1
        epochs = math.ceil(self.steps() / steps)
        # Repeated rounds take a trainer further, and it refuses a checkpoint from past its end.
        return epochs if self.fixed else max(epochs, self._trainer.current_epoch)

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """They are properties, so only a subclass can change them for this one trainer."""
        trainer, kind = self._trainer, type(self._trainer)
        steps, epochs = property(lambda _: self.steps()), property(lambda _: self.epochs())
        members = {"estimated_stepping_batches": steps, "max_steps": steps, "max_epochs": epochs}
        trainer.__class__ = type(kind.__name__, (kind,), members)
        try:
            yield
        finally:
            trainer.__class__ = kind


class Schedules:
    """The schedulers that `configure_optimizers` returned. Make it before they have stepped.

    `Run.keep_in_step` learns a scheduler's pace by watching it. Lightning declares the pace, so
    these are exact from the first step, and can be stretched if the run's length changes.
    """

    def __init__(self, trainer: Trainer, length: Length) -> None:
        self._trainer, self._length, self._built_for = trainer, length, length.last_read
        self._configs = [(each, each.frequency) for each in trainer.lr_scheduler_configs]
        self.others: list[Any] = []
        """The schedulers that are left to Lightning or to the module to step."""
        if not self._depend_only_on_the_step():
            self.others, self._configs = [each.scheduler for each, _ in self._configs], []
        self._states = [copy.deepcopy(each.scheduler.state_dict()) for each, _ in self._configs]
        self._rates = [copy.deepcopy(group["lr"]) for group in self._groups()]
        self._position = 0

    @contextlib.contextmanager
    def taken_over(self) -> Iterator[None]:
        """Keep Lightning from stepping the schedulers that `seek` steps."""
        self._rewind()  # A checkpoint may have moved them.
        for config, _ in self._configs:
            config.frequency = sys.maxsize
            # Without this mark, torch warns of a scheduler that steps before its optimizer has.
            config.scheduler.optimizer._opt_called = True  # type: ignore[attr-defined]
        try:
            yield
        finally:
            for config, frequency in self._configs:
                config.frequency = frequency

    def seek(self, progress: Progress) -> None:
        """Take the schedulers to the run's place, which most can reach only step by step."""
        if not self._configs:
            return
        target = progress.step * (self._built_for or progress.total) // progress.total
        if target < self._position:
            self._rewind()
        self._length.fixed = self._built_for  # A lambda may read the length at every step.
        for step in range(self._position, target):
            self._after_step(step + 1)
        self._length.fixed, self._position = None, target

    def _groups(self) -> list[dict[str, Any]]:
        return self._trainer.optimizers[0].param_groups if self._configs else []

    def _rewind(self) -> None:
        for (config, _), state in zip(self._configs, self._states, strict=True):
            config.scheduler.load_state_dict(copy.deepcopy(state))
        for group, rate in zip(self._groups(), self._rates, strict=False):
            group["lr"] = copy.deepcopy(rate)
        self._position = 0

    def _depend_only_on_the_step(self) -> bool:
        trainer = self._trainer
        return trainer.lightning_module.automatic_optimization and not any(
            config.reduce_on_plateau or (config.interval == "epoch" and not epoch_steps(trainer))
            for config, _ in self._configs
        )

    def _after_step(self, step: int) -> None:
        """Step the schedulers that Lightning would. It counts batches afresh in each epoch."""
        trainer = self._trainer
        epoch, before = divmod(step - 1, steps := epoch_steps(trainer) or sys.maxsize)
        batch = min((before + 1) * trainer.accumulate_grad_batches, trainer.num_training_batches)
        counts: dict[str, Any] = {"step": batch}
        if before + 1 == steps:
            counts["epoch"] = epoch + 1
        for interval, count in counts.items():
            for config, frequency in self._configs:
                if config.interval == interval and count % frequency == 0:
                    trainer.lightning_module.lr_scheduler_step(config.scheduler, None)
