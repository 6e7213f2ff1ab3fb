"""One small script, written for Lightning and for Hugging Face's Trainer, that notes what it does.

Without a server it runs outside any run, so the trainer itself is the reference.
"""

import lightning
import torch
import transformers
from torch.utils.data import DataLoader

import localsgd.lightning
import localsgd.transformers
from support.trainers import InOrder

RATE, BATCH = 0.1, 2


def rows(count, slope):
    x = torch.linspace(-1, 1, count, dtype=torch.float64)[:, None]
    return [{"x": each, "labels": each * slope} for each in x]


def weights_of(state):
    return [state["net.weight"].item(), state["net.bias"].item()]


class Script:
    """`at_batch(script)` is called in each training batch, and `options` go to the callback."""

    def __init__(self, folder, server=None, name="alice", size=10, slope=3, **options):
        self.folder, self.data, self.held_out = folder / name, rows(size, slope), None
        self.net = torch.nn.Linear(1, 1, dtype=torch.float64)
        self.net.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.ones(1)})
        self.at_batch = lambda script: None
        self.rates, self.batches, self.validated = [], [], []
        self.callback = server and self.integration.LocalSGDCallback(
            server.address, name=name, insecure=True, **options
        )

    @property
    def weights(self):
        return weights_of(self.net.state_dict(prefix="net."))

    def loss(self, x, labels):
        if self.net.training:
            self.at_batch(self)
            self.batches.append(x.flatten().tolist())
        else:
            self.validated.append(self.weights)
        return (self.net(x) - labels).square().mean()

    def make_optimizer(self):
        optimizer = self.optimizer = torch.optim.SGD(self.net.parameters(), lr=RATE)
        optimizer.register_step_post_hook(
            lambda *_: self.rates.append(optimizer.param_groups[0]["lr"])
        )
        return optimizer

    def callbacks(self, others):
        return [*others, self.callback] if self.callback else [*others]


def warm_cosine(optimizer, trainer):
    total = trainer.estimated_stepping_batches
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, -(-total // 4), total)
    return [{"scheduler": scheduler, "interval": "step"}]


class Module(lightning.LightningModule):
    def __init__(self, script, schedule):
        super().__init__()
        self.net, self.script, self.schedule = script.net, script, schedule

    def training_step(self, batch):
        return self.script.loss(**batch)

    def validation_step(self, batch):
        self.log("eval_loss", self.script.loss(**batch), batch_size=len(batch["x"]))

    def configure_optimizers(self):
        optimizer = self.script.make_optimizer()
        return [optimizer], self.schedule(optimizer, self.trainer) if self.schedule else []


class UnderLightning(Script):
    integration = localsgd.lightning
    module = Module

    def train(self, *, schedule=None, accumulate=1, callbacks=(), resume=None, **options):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        self.trainer = lightning.Trainer(
            callbacks=self.callbacks(callbacks),
            accumulate_grad_batches=accumulate,
            accelerator="cpu",
            default_root_dir=self.folder,
            num_sanity_val_steps=0,
            **quiet | {"max_epochs": -1, "enable_checkpointing": False} | options,
        )
        held_out = self.held_out and DataLoader(self.held_out, len(self.held_out))
        module = self.module(self, schedule)
        self.trainer.fit(module, DataLoader(self.data, BATCH), held_out, ckpt_path=resume)
        return self


class WithLoss(torch.nn.Module):
    def __init__(self, script):
        super().__init__()
        self.net, self.script = script.net, script

    def forward(self, x, labels):
        return {"loss": self.script.loss(x, labels)}


class UnderTrainer(Script):
    integration = localsgd.transformers
    kind = InOrder

    def train(self, *, schedule=None, accumulate=1, callbacks=(), resume=None, **options):
        optimizer, scheduler = self.make_optimizer(), None
        defaults = {"lr_scheduler_type": "constant", "save_strategy": "no", "disable_tqdm": True}
        if schedule is warm_cosine:
            defaults |= {"lr_scheduler_type": "cosine", "warmup_steps": 0.25}
        elif schedule:
            scheduler = schedule(optimizer)
        arguments = transformers.TrainingArguments(
            self.folder,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=accumulate,
            max_grad_norm=0,
            use_cpu=True,
            **defaults | options,
        )
        self.trainer = self.kind(
            WithLoss(self),
            arguments,
            train_dataset=self.data,
            eval_dataset=self.held_out,
            optimizers=(optimizer, scheduler),
            callbacks=self.callbacks(callbacks),
        )
        self.output = self.trainer.train(resume)
        return self


BOTH = [UnderLightning, UnderTrainer]
