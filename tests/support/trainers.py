"""Takes a `Learner`'s batches through Lightning or Hugging Face's Trainer, in order."""

import lightning
import torch
import transformers
from torch.utils.data import DataLoader

import localsgd.lightning
import localsgd.transformers
from support.federation import ROUNDS, SIZES, STEPS


def rows_of(learner):
    """Return the rows of all the batches that the plain loop would see, in order."""
    batches = [learner.batch() for _ in range(ROUNDS * STEPS)]
    return [{"x": x, "y": y} for batch in batches for x, y in zip(*batch, strict=True)]


class Module(lightning.LightningModule):
    def __init__(self, learner):
        super().__init__()
        self.net, self.learner = learner.model, learner

    def training_step(self, batch):
        return self.learner.loss((batch["x"], batch["y"]))

    def configure_optimizers(self):
        return self.learner.optimizer


def callback(integration, address, learner, **options):
    return integration.LocalSGDCallback(
        address,
        name=learner.name,
        insecure=True,
        examples=SIZES[learner.name],
        submodule="net",
        **options,
    )


def with_lightning(address, learner, folder, accumulate=1, ranks=1, steps=-1):
    trainer = lightning.Trainer(
        callbacks=[callback(localsgd.lightning, address, learner)],
        max_epochs=-1,
        max_steps=steps,
        accumulate_grad_batches=accumulate,
        accelerator="cpu",
        devices=ranks,
        use_distributed_sampler=False,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    rows = rows_of(learner)[trainer.global_rank :: ranks]
    trainer.fit(Module(learner), DataLoader(rows, SIZES[learner.name] // accumulate // ranks))


class WithLoss(torch.nn.Module):
    def __init__(self, learner):
        super().__init__()
        self.net, self.learner = learner.model, learner

    def forward(self, x, y):
        return {"loss": self.learner.loss((x, y))}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def with_trainer(address, learner, folder, accumulate=1, ranks=1, steps=-1):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=SIZES[learner.name] // accumulate // ranks,
        gradient_accumulation_steps=accumulate,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    InOrder(
        WithLoss(learner),
        arguments,
        train_dataset=rows_of(learner),
        optimizers=(learner.optimizer, None),
        callbacks=[callback(localsgd.transformers, address, learner)],
    ).train()
