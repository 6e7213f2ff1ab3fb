"""Joins a run from Hugging Face's Trainer: `Trainer(..., callbacks=[LocalSGDCallback(invite)])`."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from localsgd_client.trainer_run import TrainerRun


class LocalSGDCallback(TrainerRun, TrainerCallback):
    """Makes `Trainer.train` one client of a run, and stops it when the run has finished."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        optimizers, loader = [kwargs["optimizer"]], kwargs["train_dataloader"]
        if self._join(kwargs["model"], optimizers, loader, args.world_size):
            control.should_training_stop = True

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.run and self.run.finished:
            control.should_training_stop = True

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.run and "loss" in kwargs["logs"]:
            self.run.log(loss=kwargs["logs"]["loss"])

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        exhausted = state.global_step >= state.max_steps
        advice = (
            "raise `max_steps` well above `rounds` × `local_steps`, since skipped steps and "
            "repeated rounds do not count; the run will stop it"
        )
        self._end(advice if exhausted else None)
