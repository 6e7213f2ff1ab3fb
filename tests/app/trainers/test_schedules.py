"""In a run, a trainer has the rates and batches that it has alone when told the same length."""

import random
from itertools import pairwise

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.optim import lr_scheduler

from harness import ServerThread
from support.trainer_sites import (
    BOTH,
    RATE,
    Module,
    UnderLightning,
    UnderTrainer,
    rows,
    warm_cosine,
)

pytestmark = pytest.mark.filterwarnings("ignore")

IN_STEPS = {"clients": 1, "rounds": 6, "local_steps": 4}
IN_EPOCHS = {"clients": 1, "rounds": 4, "local_epochs": 2}


class Killed(BaseException):
    pass


def killed_after(script, steps, **options):
    def kill(script):
        if len(script.batches) >= steps * options.get("accumulate", 1):
            raise Killed

    script.at_batch = kill
    with pytest.raises(Killed):
        script.train(**options)
    return script


class Shuffled(UnderTrainer):
    kind = transformers.Trainer


@pytest.mark.parametrize("kind", [UnderLightning, Shuffled])
@pytest.mark.parametrize(
    ("settings", "accumulate", "round_steps"),
    [(IN_STEPS, 1, 4), (IN_STEPS, 2, 4), (IN_EPOCHS, 2, 6)],
)
def test_a_site_killed_at_a_random_step_keeps_the_rates_of_an_unbroken_run(
    tmp_path, kind, settings, accumulate, round_steps
):
    options = {"schedule": warm_cosine, "accumulate": accumulate}
    alone = kind(tmp_path).train(max_steps=24, **options)
    dice, lives = random.Random(f"{kind.__name__}{settings}{accumulate}"), []
    with ServerThread(tmp_path / "run", **settings) as server:
        for steps in (dice.randrange(6, 12), dice.randrange(1, 6)):
            lives.append(killed_after(kind(tmp_path, server), steps, **options))
        last = kind(tmp_path, server).train(**options)
    for life in [*lives, last]:
        start = alone.rates.index(life.rates[0])
        assert start % round_steps == 0
        assert life.rates == alone.rates[start : start + len(life.rates)]
    assert len(last.rates) < 24
    assert last.rates[-1] == alone.rates[-1]
    assert last.batches == alone.batches[-len(last.batches) :]
    assert last.weights == pytest.approx(alone.weights, abs=1e-12)
    trainer = last.trainer
    assert (trainer if kind is UnderLightning else trainer.state).global_step == 24


@pytest.mark.parametrize("kind", BOTH)
def test_a_huge_max_steps_is_only_a_limit(tmp_path, kind):
    with ServerThread(tmp_path / "run", **IN_STEPS) as server:
        site = kind(tmp_path, server).train(schedule=warm_cosine, max_steps=10**9)
    assert site.rates == kind(tmp_path).train(schedule=warm_cosine, max_steps=24).rates


def one_cycle(optimizer, trainer):
    total = trainer.estimated_stepping_batches
    scheduler = lr_scheduler.OneCycleLR(optimizer, RATE, total, cycle_momentum=False)
    return [{"scheduler": scheduler, "interval": "step"}]


def warm_steps_and_cosine_epochs(optimizer, trainer):
    warm = lr_scheduler.LinearLR(optimizer, total_iters=4)
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, trainer.max_epochs)
    return [{"scheduler": warm, "interval": "step", "frequency": 2}, {"scheduler": cosine}]


def lazy(optimizer, trainer):
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / trainer.max_steps)
    return [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.parametrize("schedule", [one_cycle, warm_steps_and_cosine_epochs, lazy])
def test_lightnings_schedulers_carry_on(tmp_path, schedule):
    options = {"schedule": schedule, "accumulate": 2}
    alone = UnderLightning(tmp_path).train(max_epochs=8, max_steps=24, **options)
    with ServerThread(tmp_path / "run", **IN_STEPS) as server:
        first = killed_after(UnderLightning(tmp_path, server), 8, **options)
        second = UnderLightning(tmp_path, server).train(**options)
    assert first.rates[:8] + second.rates == alone.rates


def test_a_scheduler_given_to_the_trainer_carries_on(tmp_path):
    def schedule(optimizer):
        return lr_scheduler.CosineAnnealingLR(optimizer, 30)

    with ServerThread(tmp_path / "run", **IN_STEPS) as server:
        first = killed_after(UnderTrainer(tmp_path, server), 10, schedule=schedule)
        second = UnderTrainer(tmp_path, server).train(schedule=schedule)
    alone = UnderTrainer(tmp_path).train(schedule=schedule, max_steps=24)
    assert first.rates[:8] + second.rates == alone.rates


def test_a_subclass_that_makes_its_own_scheduler_is_given_the_runs_length(tmp_path):
    class Own(UnderTrainer):
        class kind(UnderTrainer.kind):
            def create_scheduler(self, num_training_steps, optimizer=None):
                self.lr_scheduler = lr_scheduler.PolynomialLR(self.optimizer, num_training_steps)

    with ServerThread(tmp_path / "run", **IN_STEPS) as server:
        assert Own(tmp_path, server).train().rates == Own(tmp_path).train(max_steps=24).rates


@pytest.mark.parametrize("kind", BOTH)
def test_a_checkpoint_from_a_lost_round_does_not_move_the_schedule(tmp_path, kind):
    saving, path = {"save_strategy": "steps", "save_steps": 10}, tmp_path / "alice/checkpoint-10"
    if kind is UnderLightning:
        saver = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=10)
        saving, path = {"callbacks": [saver], "enable_checkpointing": True}, tmp_path / "saved.ckpt"
    with ServerThread(tmp_path / "run", **IN_STEPS) as server:
        killed_after(kind(tmp_path, server), 11, schedule=warm_cosine, **saving)
        site = kind(tmp_path, server).train(schedule=warm_cosine, resume=str(path))
    assert site.rates == kind(tmp_path).train(schedule=warm_cosine, max_steps=24).rates[8:]


@pytest.mark.parametrize(
    ("kind", "schedule"), [(UnderLightning, one_cycle), (UnderTrainer, warm_cosine)]
)
def test_a_repeated_round_repeats_its_rates(tmp_path, kind, schedule):
    def spoil(script):
        if len(script.batches) == 22:
            script.net.bias.data.fill_(torch.nan)

    with ServerThread(tmp_path / "run", **IN_STEPS) as server:
        site = kind(tmp_path, server)
        site.at_batch = spoil
        site.train(schedule=schedule)
    alone = kind(tmp_path).train(schedule=schedule, max_steps=24).rates
    assert site.rates == alone + alone[-4:]


@pytest.mark.parametrize("kind", BOTH)
def test_the_schedule_follows_a_change_of_length(tmp_path, kind):
    def lengthen(script):
        if len(script.batches) == 9:
            server.call(lambda view: view.change({"local_steps": 12}))

    with ServerThread(tmp_path / "run", **IN_STEPS) as server:
        site = kind(tmp_path, server)
        site.at_batch = lengthen
        site.train(schedule=warm_cosine)
    longer = kind(tmp_path).train(schedule=warm_cosine, max_steps=48).rates
    assert len(site.rates) == 48
    assert site.rates[12::2] == pytest.approx(longer[12::2])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(10, 3))


@pytest.mark.parametrize("kind", BOTH)
@pytest.mark.parametrize("length", [{"round_seconds": 0.01}, {"local_epochs": 1}])
def test_a_run_of_unknown_length_is_scheduled_by_its_share_of_the_rounds(tmp_path, kind, length):
    by_round = {}
    with ServerThread(tmp_path / "run", clients=1, rounds=20, **length) as server:
        site = kind(tmp_path, server, examples=10)
        site.data = Stream()
        site.at_batch = lambda _: by_round.setdefault(site.callback.run.round, len(site.batches))
        site.train(schedule=warm_cosine, max_steps=10**9)
    alone = kind(tmp_path).train(schedule=warm_cosine, max_steps=20).rates
    # The Trainer rounds its warm-up to whole steps, of which a round may have only one.
    found = [site.rates[step] for step in by_round.values()]
    assert found == pytest.approx(alone, abs=RATE / 5)
    assert all(a > b for a, b in pairwise(found[7:]))


def test_the_trainers_bar_and_intervals_follow_the_run(tmp_path, capsys):
    with ServerThread(tmp_path / "run", **IN_STEPS) as server:
        site = UnderTrainer(tmp_path, server).train(disable_tqdm=False, logging_steps=0.25)
    bar = capsys.readouterr().err
    assert " 0/24 " in bar and " 24/24 " in bar
    state, speeds = site.trainer.state, site.output.metrics
    assert [each["step"] for each in state.log_history if "loss" in each] == [6, 12, 18, 24]
    assert speeds["train_samples_per_second"] == pytest.approx(
        2 * speeds["train_steps_per_second"], rel=0.01
    )
    assert site.trainer.args.max_steps == -1


def test_lightnings_bar_follows_the_run(tmp_path):
    titles = []

    def note(trainer, module):
        titles.append(trainer.progress_bar_callback._get_train_description(trainer.current_epoch))

    with ServerThread(tmp_path / "run", **IN_EPOCHS) as server:
        site = UnderLightning(tmp_path, server)
        site.held_out = rows(4, 3)
        site.train(enable_progress_bar=True, callbacks=[LambdaCallback(on_train_epoch_start=note)])
    assert [each.strip() for each in titles] == [f"Epoch {epoch}/7" for epoch in range(8)]
    assert site.trainer.max_epochs == -1


class Manual(Module):
    """It steps its optimizer and its scheduler by itself, as a GAN does."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.script.loss(**batch))
        self.optimizers().step()
        self.lr_schedulers().step()


def test_a_module_that_steps_by_itself_carries_on(tmp_path):
    class ByHand(UnderLightning):
        module = Manual

    with ServerThread(tmp_path / "run", **IN_STEPS) as server:
        first = killed_after(ByHand(tmp_path, server), 10, schedule=one_cycle)
        second = ByHand(tmp_path, server).train(schedule=one_cycle)
    alone = ByHand(tmp_path).train(schedule=one_cycle, max_steps=24)
    assert first.rates[:8] + second.rates == alone.rates
    assert second.weights == pytest.approx(alone.weights, abs=1e-12)


@pytest.mark.parametrize("kind", BOTH)
def test_a_plateau_scheduler_keeps_its_cuts_across_a_restart(tmp_path, kind):
    def plateau(optimizer, trainer):
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [{"scheduler": scheduler, "monitor": "eval_loss"}]

    options = {"schedule": plateau}
    if kind is UnderTrainer:
        options = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch"}
        options["lr_scheduler_kwargs"] = {"factor": 0.5, "patience": 0}

    def script(server=None):
        made = kind(tmp_path, server)
        made.held_out = rows(4, -3)  # Training makes this worse.
        return made

    with ServerThread(tmp_path / "run", clients=1, rounds=5, local_epochs=1) as server:
        first = killed_after(script(server), 17, **options)
        second = script(server).train(**options)
    assert first.rates[:15] + second.rates == script().train(max_steps=25, **options).rates
    assert second.rates[0] == RATE / 4
