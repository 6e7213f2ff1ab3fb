"""Lightning and Hugging Face's Trainer reach the weights of the plain loop, on the same batches."""

import lightning
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import localsgd
import localsgd.lightning
import localsgd.transformers
from harness import ServerThread, in_thread, results
from support.federation import (
    ROUNDS,
    SIZES,
    STEPS,
    Learner,
    assert_same,
    reference,
    settings_for,
    take_part,
)

pytestmark = pytest.mark.filterwarnings("ignore")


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


def with_trainer(address, learner, folder, accumulate=1, ranks=1, steps=1000):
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


@pytest.mark.parametrize("train", [with_lightning, with_trainer])
@pytest.mark.parametrize(
    ("algorithm", "accumulate"),
    [("local-sgd", 1), ("fedprox", 2), ("scaffold", 2), ("scaffnew", 1)],
)
def test_a_trainer_reaches_the_weights_of_the_plain_loop(tmp_path, train, algorithm, accumulate):
    alice, first_batches = Learner("alice"), Learner("alice")
    with ServerThread(tmp_path / "run", **settings_for(algorithm)) as server:
        bob = in_thread(take_part, server, Learner("bob"))
        train(server.address, alice, tmp_path, accumulate)
        results([bob])
    assert_same(server.model(), reference(Learner, algorithm)[0])
    assert_same(alice.model.state_dict(), server.model(), 0)
    losses = [first_batches.loss(first_batches.batch()).item() for _ in range(STEPS)]
    assert server.rounds()[0].metrics["loss"] == pytest.approx(sum(losses) / STEPS, rel=0.4)


@pytest.mark.parametrize("train", [with_lightning, with_trainer])
def test_a_trainer_that_runs_out_of_steps_leaves_and_says_so(tmp_path, train):
    with ServerThread(tmp_path / "run", **settings_for("local-sgd") | {"clients": 1}) as server:
        with pytest.raises(localsgd.SettingsError, match="ran out of steps after round 1 of 3"):
            train(server.address, Learner("alice"), tmp_path, steps=STEPS + 1)
        train(server.address, Learner("alice"), tmp_path)
        assert len(server.rounds()) == ROUNDS


def test_a_misspelt_option_is_refused_before_training():
    with pytest.raises(localsgd.SettingsError, match="privat"):
        localsgd.lightning.LocalSGDCallback("alice.invite", privat=["head.*"])
