"""A run of no rounds only evaluates a given model, with the scripts that otherwise train."""

import pytest
import torch
from safetensors.torch import save_file
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

import localsgd
from harness import ServerThread
from support.trainer_sites import UnderLightning, UnderTrainer, rows, warm_cosine

GIVEN = {"net.weight": torch.full((1, 1), 2.0).double(), "net.bias": torch.zeros(1).double()}


@pytest.fixture
def evaluating(tmp_path, stack):
    def start(given=GIVEN, **settings):
        save_file(given, init := tmp_path / "given.safetensors")
        server = ServerThread(tmp_path / "run", clients=1, rounds=0, init=init, **settings)
        return stack.enter_context(server)

    return start


def site():
    model = torch.nn.ModuleDict({"net": torch.nn.Linear(1, 1, dtype=torch.float64)})
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def score(model):
    return {"at_three": model.net(torch.tensor([3.0]).double()).item()}


def scores(server):
    server.wait()
    return server.status()["metrics"]


@pytest.mark.parametrize("length", [{}, {"local_epochs": 2}], ids=["batches", "epochs"])
def test_no_loop_takes_a_step_and_schedulers_can_be_built(evaluating, length):
    server, (model, optimizer) = evaluating(**length), site()
    scheduler = LambdaLR(optimizer, lambda step: 1)
    with server.join("alice", model, optimizer, evaluate=score, scheduler=scheduler) as run:
        run.keep_in_step(OneCycleLR(optimizer, 0.1, run.total_steps or run.total_epochs))
        assert (run.finished, run.progress, run.step) == (True, 1, 0)
        assert list(run.epochs() if length else run.batches([1, 2])) == []
    assert scores(server) == {"at_three": 6}


@pytest.mark.parametrize("kind", [UnderLightning, UnderTrainer])
def test_a_trainer_validates_and_leaves_the_given_model(evaluating, tmp_path, kind):
    script = kind(tmp_path, server := evaluating())
    script.held_out = rows(2, 3)
    script.train(**{"schedule": warm_cosine} if kind is UnderLightning else {})
    assert scores(server) == {"eval_loss": 1}
    assert script.weights == [2, 0]


def test_untrained_private_layers_give_no_scores(evaluating):
    server, (model, optimizer) = evaluating({"net.weight": GIVEN["net.weight"]}), site()
    options = {"evaluate": score, "private": ["net.bias"]}
    with pytest.raises(localsgd.ModelError, match="private layers have not been trained"):
        server.join("alice", model, optimizer, **options)
    model.net.bias.requires_grad_(False).fill_(1)
    server.join("alice", model, optimizer, **options).close()
    assert scores(server) == {"at_three": 7}
