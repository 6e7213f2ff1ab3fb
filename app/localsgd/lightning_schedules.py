"""Gives a Lightning trainer the run's length, and steps its schedulers by the run's clock."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from localsgd_client.trainer_progress import Progress, Replay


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

    Those that were built from the run's length are stretched if that turns out otherwise.
    """

    def __init__(self, trainer: Trainer, length: Length) -> None:
        self._trainer, self._length, self._built_for = trainer, length, length.last_read
        self._configs = [(each, each.frequency) for each in trainer.lr_scheduler_configs]
        self.schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        self._replay: Replay | None = None
        if self._configs and self._depend_only_on_the_step():
            self._replay = Replay(self.schedulers, trainer.optimizers[0], self._after_step)

    @property
    def follow_the_run(self) -> bool:
        """Otherwise Lightning or the module steps them, as outside a run."""
        return self._replay is not None

    @contextlib.contextmanager
    def taken_over(self) -> Iterator[None]:
        """Keep Lightning from stepping the schedulers that `seek` steps."""
        if self._replay:
            self._replay.rewind()  # A checkpoint may have moved them.
            for config, _ in self._configs:
                config.frequency = sys.maxsize
        try:
            yield
        finally:
            for config, frequency in self._configs:
                config.frequency = frequency

    def seek(self, progress: Progress) -> None:
        if self._replay:
            step, total = progress
            self._length.fixed = self._built_for  # A lambda may read the length at every step.
            self._replay.seek(step * (self._built_for or total) // total)
            self._length.fixed = None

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
