"""A trainer's validation and checkpoints see the global model, and its limits never end a run."""

import copy
from datetime import timedelta

import pytest
import pytorch_lightning
import torch
import transformers
from lightning.pytorch import callbacks
from safetensors.torch import load_file

import localsgd
from harness import ServerThread, in_thread, results
from support.trainer_sites import (
    BATCH,
    BOTH,
    RATE,
    Module,
    Script,
    UnderLightning,
    UnderTrainer,
    rows,
    weights_of,
)

pytestmark = pytest.mark.filterwarnings("ignore")

SITES = {"alice": (10, 3), "bob": (6, -2)}
ALONE = {"clients": 1, "rounds": 30, "local_steps": 4}


def loss_of(weights, data):
    return sum((weights[0] * r["x"] + weights[1] - r["labels"]) ** 2 for r in data) / len(data)


def fedavg(rounds, steps=None, epochs=None):
    """Return the global weights before each round, and after the last."""
    models = [torch.ones(2, dtype=torch.float64)]
    for round in range(rounds):
        total = 0
        for size, slope in SITES.values():
            weights, data = models[-1].clone().requires_grad_(), rows(size, slope)
            count = steps or epochs * size // BATCH
            for step in range(round * count, (round + 1) * count):
                loss = loss_of(weights, data[step * BATCH % size :][:BATCH])
                weights = weights - RATE * torch.autograd.grad(loss, weights)[0]
            total += weights.detach() * size
        models.append(total / sum(size for size, _ in SITES.values()))
    return [each.tolist() for each in models]


def beside_bob(server, folder, site, **options):
    """Bob has a plain loop, and so no validation."""
    net = torch.nn.ModuleDict({"net": copy.deepcopy(site.net)})
    optimizer, data = torch.optim.SGD(net.parameters(), lr=RATE), rows(*SITES["bob"])

    def bob():
        with server.join("bob", net, optimizer, examples=len(data)) as run:
            for batch in run.batches(torch.utils.data.DataLoader(data, BATCH)):
                optimizer.zero_grad()
                (net.net(batch["x"]) - batch["labels"]).square().mean().backward()
                optimizer.step()

    other = in_thread(bob)
    site.train(**options)
    results([other])


class InAPlainLoop(Script):
    def __init__(self, folder, server, **options):
        super().__init__(folder)
        self.server, self.options = server, options | {"examples": len(self.data)}

    def train(self):
        model, optimizer = torch.nn.ModuleDict({"net": self.net}), self.make_optimizer()
        with self.server.join("alice", model, optimizer, **self.options) as run:
            for batch in run.batches(torch.utils.data.DataLoader(self.data, BATCH)):
                optimizer.zero_grad()
                self.loss(**batch).backward()
                optimizer.step()


def close_to(expected):
    return [pytest.approx(each, abs=1e-12) for each in expected]


@pytest.mark.parametrize("kind", BOTH)
def test_validation_and_checkpoints_in_mid_round_see_the_global_model(tmp_path, kind):
    models, shown, folder = fedavg(4, steps=4), [], tmp_path / "alice"
    options = {"eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 3}
    if kind is UnderLightning:
        saver = callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
        options = {"callbacks": [saver], "enable_checkpointing": True}
    with ServerThread(tmp_path / "run", rounds=4, local_steps=4, evaluate_every=2) as server:
        site = kind(
            tmp_path, server, on_model=lambda net: shown.append(weights_of(net.state_dict()))
        )
        site.held_out = rows(4, 1)
        beside_bob(server, tmp_path, site, **options)
        evaluations = server.evaluations()
    assert shown == close_to(models[1:])
    # The trainer's own come after steps 5, 10, 15 and 16, and the run's after 8 and 16.
    assert site.validated == close_to(models[step // 4] for step in (5, 8, 10, 15, 16, 16))
    for step in range(3, 16, 3):
        if kind is UnderLightning:
            state = torch.load(folder / f"step={step}.ckpt")["state_dict"]
        else:
            state = load_file(folder / f"checkpoint-{step}/model.safetensors")
        assert [weights_of(state)] == close_to([models[step // 4]])
    assert {each.round: each.metrics for each in evaluations} == {
        round: {"eval_loss": pytest.approx(loss_of(models[round], site.held_out).item())}
        for round in (2, 4)
    }


@pytest.mark.parametrize("kind", BOTH)
@pytest.mark.parametrize("length", [{"local_steps": 4}, {"local_epochs": 1}], ids=str)
def test_under_overlap_a_trainer_does_as_a_plain_loop_does(tmp_path, kind, length):
    def train(folder, make, **options):
        with ServerThread(folder, rounds=4, overlap=True, **length) as server:
            shown = []
            site = make(tmp_path, server, on_model=lambda _: shown.append(site.weights))
            site.held_out = rows(4, 1)
            beside_bob(server, tmp_path, site, **options)
        return site, shown

    plain, models = train(tmp_path / "plain", InAPlainLoop)
    options = {"eval_strategy": "epoch"} if kind is UnderTrainer else {}
    site, shown = train(tmp_path / "run", kind, **options)
    assert shown == close_to(models) and site.batches == plain.batches
    assert site.weights == shown[-1]
    assert site.validated and all(each in [[1, 1], *shown] for each in site.validated)


@pytest.mark.parametrize("kind", BOTH)
def test_local_epochs_are_fedavg_and_each_last_epoch_ends_on_the_new_model(tmp_path, kind):
    models = fedavg(3, epochs=2)
    with ServerThread(tmp_path / "run", rounds=3, local_epochs=2) as server:
        site = kind(tmp_path, server, evaluate=lambda model: {"own": 1.0})
        site.held_out = rows(4, 1)
        beside_bob(
            server, tmp_path, site, **{"eval_strategy": "epoch"} if kind is UnderTrainer else {}
        )
        assert [weights_of(server.model()), site.weights] == close_to(models[-1:] * 2)
        assert server.evaluations()[-1].metrics == {"own": 1.0}
    assert site.validated == close_to(models[epoch // 2] for epoch in range(1, 7))


def test_load_best_model_at_end_outlasts_leaving(tmp_path):
    with ServerThread(tmp_path / "run", **ALONE) as server:
        site = UnderTrainer(tmp_path, server)
        site.held_out = rows(4, -3)  # Training makes this worse.
        site.at_batch = lambda script: len(script.batches) == 13 and script.callback.run.leave()
        site.train(load_best_model_at_end=True, eval_strategy="epoch", save_strategy="epoch")
    assert site.weights == site.validated[0] != site.validated[-1]


def test_load_best_model_at_end_loads_the_best_global_model(tmp_path):
    models = fedavg(6, steps=4)
    with ServerThread(tmp_path / "run", rounds=6, local_steps=4) as server:
        site = UnderTrainer(tmp_path, server)
        site.held_out = [row | {"labels": row["x"] + 0.2} for row in rows(4, 0)]
        every_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch"}
        beside_bob(server, tmp_path, site, load_best_model_at_end=True, **every_epoch)
    best = min(models[1:], key=lambda weights: loss_of(weights, site.held_out))
    assert best != models[-1]
    assert [site.weights] == close_to([best])


@pytest.mark.parametrize("kind", BOTH)
def test_the_coordinators_patience_stops_a_trainer_on_its_own_validation(tmp_path, kind):
    with ServerThread(tmp_path / "run", patience=2, evaluate_every=1, **ALONE) as server:
        site = kind(tmp_path, server)
        site.held_out = rows(4, -3)
        site.train(**{"min_epochs": 50} if kind is UnderLightning else {})
        assert site.weights == weights_of(server.model())
        assert site.callback.run.round == len(server.rounds()) == 3


@pytest.mark.parametrize(
    ("kind", "callback", "form"),
    [
        (UnderLightning, callbacks.EarlyStopping("val_loss"), "--metric val_loss --patience"),
        (UnderTrainer, transformers.EarlyStoppingCallback(), "--metric eval_loss --patience"),
        (UnderLightning, callbacks.EMAWeightAveraging(), "on_model=average.update_parameters"),
        (UnderLightning, callbacks.StochasticWeightAveraging(0.1), "on_model="),
    ],
)
def test_what_would_act_on_one_site_alone_is_refused_at_once(tmp_path, kind, callback, form):
    options = {}
    if kind is UnderTrainer:
        options = {"eval_strategy": "epoch", "metric_for_best_model": "loss"}
    with ServerThread(tmp_path / "run", **ALONE) as server:
        site = kind(tmp_path, server)
        site.held_out = rows(4, 1)
        with pytest.raises(localsgd.SettingsError, match=form):
            site.train(callbacks=[callback], **options)
    assert not site.batches


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("EarlyStopping", ["loss"]), ("EMAWeightAveraging", []), ("StochasticWeightAveraging", [0.1])],
)
def test_the_same_is_refused_under_lightnings_older_name(tmp_path, name, arguments):
    class Idle(pytorch_lightning.LightningModule):
        training_step = configure_optimizers = train_dataloader = lambda self: None

    with ServerThread(tmp_path / "run", **ALONE) as server:
        refused = getattr(pytorch_lightning.callbacks, name)(*arguments)
        both = [refused, UnderLightning(tmp_path, server).callback]
        trainer = pytorch_lightning.Trainer(callbacks=both, default_root_dir=tmp_path)
        with pytest.raises(localsgd.SettingsError, match=f"{name} would"):
            trainer.fit(Idle())


def stop(script):
    if len(script.batches) == 6:
        if isinstance(script, UnderLightning):
            script.trainer.should_stop = True
        else:
            script.trainer.control.should_training_stop = True


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (UnderLightning, {}, "was stopped after round 1 of 30"),
        (UnderTrainer, {}, "was stopped after round 1 of 30"),
        (UnderLightning, {"max_epochs": 1}, "ran out of steps after round 1 of 30"),
        (UnderTrainer, {"num_train_epochs": 1}, "ran out of steps after round 1 of 30"),
        (UnderLightning, {"max_time": timedelta(0)}, "was stopped before it had joined.*max_time"),
        (UnderLightning, {"limit_train_batches": 0}, "before it had joined"),
    ],
)
def test_a_trainer_that_ends_before_the_run_raises(tmp_path, kind, options, message):
    with ServerThread(tmp_path / "run", **ALONE) as server:
        site = kind(tmp_path, server)
        site.at_batch = stop
        with pytest.raises(localsgd.SettingsError, match=message):
            site.train(**options)


def test_max_time_raises_in_mid_run(tmp_path):
    def use_up_the_time(script):
        if len(script.batches) == 9:
            timer = next(c for c in script.trainer.callbacks if isinstance(c, callbacks.Timer))
            timer.load_state_dict({"time_elapsed": {"train": 3600}})

    with ServerThread(tmp_path / "run", **ALONE) as server:
        site = UnderLightning(tmp_path, server)
        site.at_batch = use_up_the_time
        with pytest.raises(localsgd.SettingsError, match=r"after round 2 of 30.*max_time"):
            site.train(max_time=timedelta(hours=1))


@pytest.mark.parametrize("kind", BOTH)
def test_config_is_read_and_a_site_that_leaves_ends_with_the_last_global_model(tmp_path, kind):
    def leave(script):
        if len(script.batches) == script.callback.run.config["stay"]:
            script.callback.run.leave()

    with ServerThread(tmp_path / "run", config={"stay": 6}, **ALONE) as server:
        site = kind(tmp_path, server)
        site.at_batch = leave
        site.train()
    assert len(site.batches) == 7
    assert [site.weights] == close_to([kind(tmp_path).train(max_steps=4).weights])


@pytest.mark.parametrize("kind", BOTH)
def test_a_trainer_can_leave_from_on_model(tmp_path, kind):
    with ServerThread(tmp_path / "run", **ALONE) as server:
        site = kind(tmp_path, server, on_model=lambda model: site.callback.run.leave())
        assert len(site.train().batches) == 4


def test_lightning_reports_as_many_metrics_as_the_coordinator_takes(tmp_path, caplog):
    class Talkative(Module):
        def validation_step(self, batch):
            self.log("secret", 1.0, logger=False, batch_size=1)
            self.log_dict({f"class {index}": 1.0 for index in range(66)}, batch_size=1)

    with ServerThread(tmp_path / "run", **ALONE | {"rounds": 1}) as server:
        site = UnderLightning(tmp_path, server)
        site.held_out, site.module = rows(4, 1), Talkative
        site.train()
        assert list(server.evaluations()[0].metrics) == [f"class {index}" for index in range(64)]
    assert "will not get class 64, class 65" in caplog.text


def test_lightnings_checkpoint_at_an_exception_holds_the_global_model(tmp_path):
    saver = callbacks.ModelCheckpoint(tmp_path, "{step}", save_on_exception=True, every_n_epochs=9)
    with ServerThread(tmp_path / "run", **ALONE) as server:
        site = UnderLightning(tmp_path, server)
        site.at_batch = lambda script: 1 / (len(script.batches) - 6)
        with pytest.raises(ZeroDivisionError):
            site.train(callbacks=[saver], enable_checkpointing=True)
    saved = weights_of(torch.load(tmp_path / "step=6.ckpt")["state_dict"])
    assert [saved] == close_to([UnderLightning(tmp_path).train(max_steps=4).weights])


def test_a_callback_that_swaps_weights_for_validation_does_not_disturb_training(tmp_path):
    class Swapping(callbacks.Callback):
        def on_validation_start(self, trainer, module):
            self.kept = copy.deepcopy(module.state_dict())
            module.net.weight.zero_()

        def on_validation_end(self, trainer, module):
            module.load_state_dict(self.kept)

    with ServerThread(tmp_path / "run", **ALONE | {"rounds": 3}) as server:
        site = UnderLightning(tmp_path, server)
        site.held_out = rows(4, 1)
        site.train(callbacks=[Swapping()])
    assert [site.weights] == close_to([UnderLightning(tmp_path).train(max_steps=12).weights])


@pytest.mark.parametrize("kind", BOTH)
def test_a_trainer_that_joins_a_finished_run_gets_the_final_model(tmp_path, kind):
    with ServerThread(tmp_path / "run", **ALONE | {"rounds": 2}) as server:
        final = kind(tmp_path, server).train().weights
        late = kind(tmp_path, server)
        late.held_out = rows(4, 1)
        assert late.train().weights == final


def test_a_validation_that_logs_nothing_does_not_keep_the_best_model_from_being_picked(tmp_path):
    class Silent(Module):
        def validation_step(self, batch):
            self.script.loss(**batch)

    with ServerThread(tmp_path / "run", rounds=2, local_steps=2, evaluate_every=1) as server:
        alice, bob = UnderLightning(tmp_path, server), UnderLightning(tmp_path, server, "bob")
        alice.held_out = bob.held_out = rows(4, 3)
        bob.module = Silent
        results([in_thread(alice.train), in_thread(bob.train)])
        assert server.status()["best_round"] == 2
