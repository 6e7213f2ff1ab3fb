"""Joins a run from Lightning: `Trainer(max_epochs=-1, callbacks=[LocalSGDCallback(invite)])`."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from localsgd_client.trainer_run import TrainerRun


class LocalSGDCallback(TrainerRun, Callback):
    """Makes `Trainer.fit` one client of a run, and stops it when the run has finished."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._join(pl_module, trainer.optimizers, trainer.train_dataloader, trainer.world_size):
            trainer.should_stop = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self.run is not None
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            # Lightning has divided it by the number of accumulated batches.
            self.run.log(loss=outputs["loss"] * trainer.accumulate_grad_batches)
        if self.run.finished:
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end(None if trainer.should_stop else "set `max_epochs=-1`, and the run will stop it")

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.close()
