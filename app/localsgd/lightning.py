"""Joins a run from Lightning: `Trainer(max_epochs=-1, callbacks=[LocalSGDCallback(invite)])`."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any, SupportsFloat

from lightning.pytorch import Callback, LightningModule, Trainer

from localsgd.lightning_best import Rankings
from localsgd.lightning_schedules import Length, Schedules, epoch_steps
from localsgd_client.trainer_origin import must_pass_over
from localsgd_client.trainer_progress import expected_progress
from localsgd_client.trainer_run import TrainerRun, early_stopping_refusal, size_of
from localsgd_client.training.saved_state import StateFile
from localsgd_common.errors import SettingsError

_MARK = "localsgd_run"
_UNSET_MAX_EPOCHS = 1000  # What Lightning puts in place of a limit that was not given.
_TUNERS = ("BatchSizeFinder", "LearningRateFinder")
_LIGHTNINGS = ("lightning.", "pytorch_lightning.")


class LocalSGDCallback(TrainerRun, Callback):
    """Makes `Trainer.fit` one client of a run, and stops it when the run has finished."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self.close()
        self.run = None
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            _refuse_unless_compatible(callback)
        # The round ends in this callback's hooks, and the others should see its result.
        trainer.callbacks = sorted(  # type: ignore[attr-defined]
            trainer.callbacks,  # type: ignore[attr-defined]
            key=lambda each: (not _is_a(each, *_TUNERS), each is not self),
        )
        if (trainer.max_epochs, trainer.max_steps) == (_UNSET_MAX_EPOCHS, -1):
            self._replace(trainer.fit_loop, "max_epochs", -1)
        self._pass_over_other_runs(trainer)
        welcome = self._read_welcome(pl_module, trainer.world_size)

        def total_steps() -> int:
            if self.run:
                return self._progress().total
            return expected_progress(welcome, epoch_steps(trainer)).total

        self._length = Length(trainer, total_steps)
        self._undo.enter_context(self._length.shown())

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The optimizers have been configured, and no checkpoint has been loaded into them yet.
        self._schedules = Schedules(trainer, self._length)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epoch_steps = epoch_steps(trainer)
        self._show_global_to(trainer.fit_loop.epoch_loop.val_loop, "run")
        self._show_global_to(trainer, "save_checkpoint")
        self._join(
            pl_module,
            trainer.optimizers,
            trainer.train_dataloader,
            trainer.world_size,
            (lambda: _validate(trainer)) if trainer.enable_validation else None,
            evaluation_examples=size_of(trainer.val_dataloaders),
        )
        if self._is_training and not trainer.global_step:
            self._carry_on(trainer, self._progress().step)
        self._keep_rankings(trainer)
        self._undo.enter_context(self._schedules.taken_over())
        for scheduler in self._schedules.others:
            self._keep_in_step(scheduler)
        self._follow_run(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self.run is not None
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            # Lightning has divided it by the number of accumulated batches.
            self.run.log(loss=outputs["loss"] * trainer.accumulate_grad_batches)
        self._after_batch(ends_pass=trainer.is_last_batch)
        self._follow_run(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_last_batch:  # A module may skip the rest of an epoch.
            self._after_pass()
        self._follow_run(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not in `on_train_end`, which a trainer that is already at its limit never calls.
        if trainer.should_stop:
            advice = "remove `max_time`, or whatever sets `should_stop`, and the run will stop it"
            self._end("was stopped", advice)
        else:
            advice = "set `max_epochs=-1` and no `max_steps`, and the run will stop it"
            self._end("ran out of steps", advice)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.run:
            checkpoint[_MARK] = self._origin().run

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":  # A tuner ends the fit without `on_fit_end`.
            self.close()

    def _pass_over_other_runs(self, trainer: Trainer) -> None:
        connector = trainer._checkpoint_connector
        read = connector.resume_start

        def read_own(*arguments: Any, **options: Any) -> None:
            read(*arguments, **options)
            if must_pass_over(connector._ckpt_path, connector._loaded_checkpoint.get(_MARK)):
                connector._ckpt_path, connector._loaded_checkpoint = None, {}

        self._replace(connector, "resume_start", read_own)

    def _keep_rankings(self, trainer: Trainer) -> None:
        everyone: list[Any] = trainer.checkpoint_callbacks
        savers = [each for each in everyone if _is_a(each, "ModelCheckpoint") and each.monitor]
        file = StateFile(self._site.site.state_dir, self._origin().run, "lightning", ".ranking")
        self._rankings = Rankings(trainer, savers, file, self._origin)
        for saver in savers:
            self._replace(saver, "_save_checkpoint", self._rankings.noting(saver))

    def _follow_run(self, trainer: Trainer) -> None:
        self._rankings.follow_run()
        if self._is_training:
            self._schedules.seek(self._progress())
        else:
            trainer.should_stop = True
            self._replace(trainer.fit_loop, "min_epochs", 0)
            self._replace(trainer.fit_loop.epoch_loop, "min_steps", None)

    def _carry_on(self, trainer: Trainer, step: int) -> None:
        """Put a new trainer's counters, and its place in the data, where the site is in the run."""
        loop = trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        by_hand = loop.manual_optimization.optim_step_progress  # It counts every optimizer's.
        by_hand.total.completed = step * len(trainer.optimizers)
        loop._batches_that_stepped = step
        if not (step and self._epoch_steps):
            return
        epochs, steps = divmod(step, self._epoch_steps)
        trainer.fit_loop.epoch_progress.increment_by(epochs)
        loop.batch_progress.total.increment_by(epochs * int(trainer.num_training_batches))
        start_epoch, to_skip = loop.on_run_start, steps * trainer.accumulate_grad_batches

        def start_in_mid_epoch(fetcher: Any) -> None:
            nonlocal to_skip
            start_epoch(fetcher)
            for _ in range(to_skip):
                next(fetcher)
            loop.batch_progress.increment_by(to_skip)
            to_skip = 0

        self._replace(loop, "on_run_start", start_in_mid_epoch)


def _is_a(callback: object, *names: str) -> bool:
    """Like `isinstance`, for both `lightning` and `pytorch_lightning`, which share no class."""
    return any(
        each.__name__ in names and each.__module__.startswith(_LIGHTNINGS)
        for each in type(callback).__mro__
    )


def _refuse_unless_compatible(callback: Any) -> None:
    if _is_a(callback, "EarlyStopping"):
        raise early_stopping_refusal(callback, callback.monitor)
    if _is_a(callback, "WeightAveraging", "StochasticWeightAveraging"):
        raise SettingsError(
            f"{type(callback).__name__} would average this site's own steps, and put the result in "
            "place of the global model. Remove it, and average the global model once a round:\n"
            "    average = torch.optim.swa_utils.AveragedModel(module)\n"
            "    LocalSGDCallback(invite, on_model=average.update_parameters)"
        )


def _validate(trainer: Trainer) -> Mapping[str, SupportsFloat]:
    """Run the validation loop in mid-epoch, as Lightning does, and return what it has logged."""
    logs = trainer._logger_connector
    stage, first_batch = trainer.state.stage, logs._first_loop_iter
    trainer.validating = True
    try:
        return ChainMap(*trainer.fit_loop.epoch_loop.val_loop.run()[::-1])
    finally:
        trainer.state.stage, logs._first_loop_iter = stage, first_batch
