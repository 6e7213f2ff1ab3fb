"""The best checkpoint outlasts restarts, and is never another run's or one that was rolled back."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file

from harness import ServerThread
from localsgd_server.storage.rollback import roll_back
from support.trainer_sites import BOTH, UnderLightning, UnderTrainer, rows, weights_of

pytestmark = pytest.mark.filterwarnings("ignore")

RUN = {"clients": 1, "rounds": 6, "local_epochs": 1}
EPOCH = 5
WORSENING, IMPROVING = -3, 3  # The slopes of held-out data.


class Killed(Exception):
    pass


def train(kind, folder, server, slope=WORSENING, at_batch=None, keep=2, **options):
    """Return the script, and the weights of the checkpoint that its trainer calls the best."""
    site = kind(folder, server)
    site.held_out, site.at_batch = rows(4, slope), at_batch or site.at_batch
    if kind is UnderLightning:
        saver = ModelCheckpoint(site.folder, monitor="eval_loss", save_top_k=keep)
        site.train(callbacks=[saver], enable_checkpointing=True)
        return site, weights_of(torch.load(saver.best_model_path)["state_dict"])
    options = {"eval_strategy": "epoch", "save_strategy": "epoch"} | options
    site.train(load_best_model_at_end=True, save_total_limit=keep, **options)
    path = Path(site.trainer.state.best_model_checkpoint, "model.safetensors")
    assert weights_of(load_file(path)) == site.weights
    return site, site.weights


def train_until(step, *arguments, **options):
    """Return the global models that were validated before the site was killed."""
    validated = []

    def kill(script):
        validated[:] = script.validated
        if script.callback.run.step == step:
            raise Killed

    with pytest.raises(Killed):
        train(*arguments, at_batch=kill, **options)
    return validated


@pytest.mark.parametrize("kind", BOTH)
def test_the_best_outlasts_a_restart_and_a_start_on_the_finished_run(tmp_path, kind):
    with ServerThread(tmp_path / "run", **RUN) as server:
        first, *_ = train_until(3 * EPOCH + 2, kind, tmp_path, server)
        for _ in range(2):
            site, best = train(kind, tmp_path, server)
            assert best == first != weights_of(server.model())
            assert len(list(site.folder.glob("*-*"))) == 2


@pytest.mark.parametrize("kind", BOTH)
def test_a_better_checkpoint_of_another_run_does_not_compete(tmp_path, kind):
    with ServerThread(tmp_path / "other", **RUN) as server:
        train(kind, tmp_path, server, IMPROVING)
    with ServerThread(tmp_path / "run", **RUN | {"rounds": 3}) as server:
        first, *_ = train_until(EPOCH + 2, kind, tmp_path, server)
        assert train(kind, tmp_path, server)[1] == first


@pytest.mark.parametrize("kind", BOTH)
@pytest.mark.parametrize("stays_up", [False, True])
def test_a_checkpoint_that_was_rolled_back_does_not_compete(tmp_path, kind, stays_up):
    def go_back():
        server.stop()
        assert roll_back(server.directory, 2) == (4, 2)
        server.start(rounds=3, outer_lr=1e-3)

    def in_round_five(script):
        if len(script.batches) == 4 * EPOCH + 2:
            go_back()

    with ServerThread(tmp_path / "run", **RUN) as server:
        if not stays_up:
            train_until(4 * EPOCH + 2, kind, tmp_path, server, IMPROVING, keep=9)
            go_back()
        _, best = train(kind, tmp_path, server, IMPROVING, stays_up and in_round_five, keep=9)
        assert best == weights_of(server.model())


def test_a_step_that_is_repeated_does_not_overwrite_the_trainers_best(tmp_path):
    often = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    with ServerThread(tmp_path / "run", **RUN | {"rounds": 2}) as server:
        first, *_ = train_until(3, UnderTrainer, tmp_path, server, **often)
        weights = tmp_path / "alice/checkpoint-2/model.safetensors"
        written = weights.stat().st_mtime_ns
        assert train(UnderTrainer, tmp_path, server, **often)[1] == first
    assert weights.stat().st_mtime_ns == written
