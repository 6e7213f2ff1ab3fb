"""Joins a run from Hugging Face's Trainer: `Trainer(..., callbacks=[LocalSGDCallback(invite)])`."""

import copy
import inspect
import math
import traceback
from collections.abc import Callable
from typing import Any, SupportsFloat

from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from transformers import (
    EarlyStoppingCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer_utils import has_length

from localsgd.transformers_best import BestCheckpoint, to_resume_from
from localsgd_client.trainer_progress import Progress
from localsgd_client.trainer_run import TrainerRun, early_stopping_refusal
from localsgd_common.errors import SettingsError

_ENDLESS = 10**9
_NO_LENGTH_GIVEN = (-1, 3.0)  # The defaults of `max_steps` and `num_train_epochs`.
_NOT_SCORES = ("_runtime", "_per_second", "_model_preparation_time")
_SCORED_SCHEDULERS = ("ReduceLROnPlateau", "GreedyLR")  # The Trainer steps these on a metric.


class LocalSGDCallback(TrainerRun, TrainerCallback):
    """Makes `Trainer.train` one client of a run, and stops it when the run has finished."""

    _makes_scheduler = False
    """The Trainer, or its subclass, makes the scheduler from a number of steps."""

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # The Trainer fixes its length before it calls any hook, and calls none for an exception.
        trainer = _calling_trainer()
        train = trainer.train

        def train_in_run(*arguments: Any, **options: Any) -> Any:
            if self in trainer.callback_handler.callbacks:
                if arguments:
                    arguments = to_resume_from(trainer, arguments[0]), *arguments[1:]
                elif (key := "resume_from_checkpoint") in options:
                    options[key] = to_resume_from(trainer, options[key])
                self._makes_scheduler |= trainer.lr_scheduler is None
                if (trainer.args.max_steps, trainer.args.num_train_epochs) == _NO_LENGTH_GIVEN:
                    self._replace(trainer.args, "max_steps", _ENDLESS)
            try:
                return train(*arguments, **options)
            finally:
                self.close()

        trainer.train = train_in_run  # type: ignore[method-assign]

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.close()
        trainer = self._trainer = _calling_trainer()
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, EarlyStoppingCallback):
                metric = (args.metric_for_best_model or "loss").removeprefix("eval_")
                raise early_stopping_refusal(callback, f"eval_{metric}")
        loader = kwargs["train_dataloader"]
        self._epoch_steps = None
        if has_length(loader):
            self._epoch_steps = math.ceil(len(loader) / args.gradient_accumulation_steps)
        self._limit, self._losses = state.max_steps, list[Tensor]()
        self._epochs_carried = self._steps_skipped = 0
        self._show_global_to(trainer, "evaluate")
        self._show_global_to(trainer, "save_model")
        self._replace(trainer, "training_step", self._noting_loss(trainer.training_step))
        data = trainer.eval_dataset
        self._join(
            kwargs["model"],
            [kwargs["optimizer"]],
            loader,
            args.world_size,
            None if data is None else self._validate,
            evaluation_examples=len(data)
            if has_length(data) and not isinstance(data, dict)
            else None,
        )
        self._best = BestCheckpoint(trainer, self._origin)
        self._replace(trainer, "_save_checkpoint", self._best.save)
        if not state.global_step:
            step = self._progress().step if self._is_training else self._best.last_step
            self._carry_on(loader, step)
        is_scored = type(trainer.lr_scheduler).__name__ in _SCORED_SCHEDULERS
        remakes = (self._makes_scheduler or trainer._created_lr_scheduler) and not is_scored
        self._schedule = _Schedule(trainer) if remakes else None
        if not remakes:
            self._keep_in_step(trainer.lr_scheduler)
        self._follow_run()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        assert self.run is not None
        self.run.log(loss=sum(self._losses))
        self._losses.clear()
        if self._epoch_steps and state.epoch is not None:
            state.epoch += self._epochs_carried + self._steps_skipped / self._epoch_steps
        if state.global_step >= state.max_steps:
            control.should_training_stop = False  # The run decides, and may repeat a round.
        if self._schedule:
            self._schedule.note_step()
        ends_pass = getattr(kwargs["train_dataloader"], "end_of_dataloader", False)
        # After a stream's last batch, the Trainer would ask for more `max_steps` times.
        control.should_epoch_stop |= ends_pass
        self._after_batch(ends_pass=ends_pass)
        self._follow_run()

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._steps_skipped:
            self._steps_skipped = kwargs["train_dataloader"].skip_batches = 0
        if not control.should_training_stop:
            self._after_pass()
            self._follow_run()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.run and (speed := "train_samples_per_second") in kwargs["logs"]:
            # The Trainer has divided the samples of its limit by the steps of the run.
            for logs in (kwargs["logs"], state.log_history[-1]):
                logs[speed] = round(logs[speed] * state.max_steps / self._limit, 3)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if control.should_training_stop and state.global_step < self._limit:
            advice = (
                "remove the callback that sets `should_training_stop`, and the run will stop it"
            )
            self._end("was stopped", advice)
        else:
            advice = (
                "give neither `max_steps` nor `num_train_epochs`, and pass the callback to the "
                "Trainer's constructor; or raise `max_steps`, which the schedule does not depend on"
            )
            self._end("ran out of steps", advice)

    def _noting_loss(self, training_step: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """A step's loss is the sum of its batches'. Hooks see it only every `logging_steps`."""

        def noting(*arguments: Any, **options: Any) -> Tensor:
            self._losses.append(loss := training_step(*arguments, **options))
            return loss

        return noting

    def _validate(self) -> dict[str, SupportsFloat]:
        """Evaluate, without cancelling what the Trainer is about to do by itself."""
        control = self._trainer.control
        pending = control.should_log, control.should_evaluate
        metrics = self._trainer.evaluate()
        control.should_log, control.should_evaluate = pending
        return {
            name: value
            for name, value in metrics.items()
            if name.startswith("eval_")
            and not name.endswith(_NOT_SCORES)
            and isinstance(value, int | float)
        }

    def _carry_on(self, loader: Any, step: int) -> None:
        """Put a new Trainer's counter, and its place in the data, where the site is in the run."""
        self._trainer.state.global_step = step
        # Its mean loss and its speed count from these.
        self._trainer._globalstep_last_logged = self._trainer._initial_global_step = step
        if not (step and self._epoch_steps and hasattr(loader, "skip_batches")):
            return
        self._epochs_carried, self._steps_skipped = divmod(step, self._epoch_steps)
        loader.skip_batches = self._steps_skipped * self._trainer.args.gradient_accumulation_steps
        set_epoch = loader.set_epoch

        def set_later_epoch(epoch: int) -> None:
            set_epoch(epoch + self._epochs_carried)
            loader.iteration = epoch  # The loader passes this to `set_epoch` again.

        self._replace(loader, "set_epoch", set_later_epoch)

    def _follow_run(self) -> None:
        """Set the schedule and the length from the run, and stop when it or the limit says so."""
        trainer = self._trainer
        args, state, control = trainer.args, trainer.state, trainer.control
        self._best.follow_run()
        length = state.global_step
        if self._is_training:
            progress = self._progress()
            if self._schedule:
                self._schedule.seek(progress)
            length += progress.total - progress.step
            control.should_training_stop |= state.global_step >= self._limit
        else:
            control.should_training_stop = True
            control.should_evaluate |= args.eval_strategy == "steps"
            control.should_save |= args.save_strategy == "steps"
        if length != state.max_steps:
            _set_length(trainer, length, self._epoch_steps)


class _Schedule:
    """The Trainer's own scheduler, which is remade whenever the run jumps or changes length."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._total, self._step = trainer, 0, 0

    def note_step(self) -> None:
        """The Trainer has finished a step, and with it has stepped the scheduler."""
        self._step += not self._trainer.accelerator.optimizer_step_was_skipped

    def seek(self, progress: Progress) -> None:
        if progress == (self._step, self._total):
            return
        self._step, self._total = progress
        trainer, steps = self._trainer, progress.step
        assert trainer.optimizer is not None
        for group in trainer.optimizer.param_groups:
            group["lr"] = copy.deepcopy(group.get("initial_lr", group["lr"]))
        trainer.lr_scheduler = None
        trainer.create_scheduler(progress.total)
        scheduler: Any = trainer.lr_scheduler
        trainer.callback_handler.lr_scheduler = scheduler
        # Without this mark, torch warns of a scheduler that steps before its optimizer has.
        scheduler.optimizer._opt_called = True
        if steps and type(scheduler) is LambdaLR:  # It can go straight there.
            scheduler.last_epoch, steps = steps - 1, 1
        for _ in range(steps):
            scheduler.step()


def _set_length(trainer: Trainer, steps: int, epoch_steps: int | None) -> None:
    """Change all that the Trainer derives from its length, apart from the schedule."""
    state = trainer.state
    state.max_steps = steps
    state.num_train_epochs = math.ceil(steps / epoch_steps) if epoch_steps else 1
    for name in ("logging_steps", "eval_steps", "save_steps"):
        if 0 < (share := getattr(trainer.args, name) or 0) < 1:
            setattr(state, name, max(math.ceil(steps * share), 1))
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
            callback.training_bar.total = steps


def _calling_trainer() -> Trainer:
    """Return the Trainer whose hook this is, which it does not pass to its callbacks."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
    raise SettingsError("this callback works only under `transformers.Trainer` or a subclass")
