"""The snippets of the page on trainers, run as they are written."""

import lightning
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

import localsgd
from harness import ServerThread
from manual.pages import blocks

pytestmark = pytest.mark.filterwarnings("ignore")

LIGHTNING, TRAINER, AVERAGE = blocks("docs/trainers.md", "python")
X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > X[:, 1]).long()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"clients": 1, "rounds": 3, "local_steps": 20, "evaluate_every": 1}
    with ServerThread(tmp_path / "run", insecure=False, config={"lr": 0.1}, **settings) as server:
        server.invite("alice")
        yield server


def test_lightning_and_then_an_average(server):
    loader, model = DataLoader(TensorDataset(X, Y), 8), torch.nn.Linear(4, 2)
    names = {"lightning": lightning, "torch": torch, "loss_fn": torch.nn.functional.cross_entropy}
    names |= {"model": model, "loader": loader, "val_loader": loader}
    exec(LIGHTNING, names)
    final = server.evaluations()[-1].metrics
    assert final == {"val_loss": pytest.approx(names["loss_fn"](model(X), Y).item(), rel=1e-4)}
    assert final["val_loss"] < 0.3
    saved = torch.load(names["trainer"].checkpoint_callback.best_model_path)
    torch.testing.assert_close(dict(saved["state_dict"]), server.model())

    models = []
    settings = {"clients": 1, "rounds": 2, "local_steps": 4, "insecure": False}
    with ServerThread(server.directory.with_name("next"), **settings) as server:
        (server.directory.parent / "alice.invite").unlink()
        server.invite("alice")
        model.register_forward_pre_hook(lambda net, _: models.append(net.weight.detach().clone()))
        exec(AVERAGE, names)
    # Forward passes: two of the sanity check, and four steps from the first model.
    expected = 0.9 * models[6] + 0.1 * server.model()["weight"]
    torch.testing.assert_close(names["average"].module.weight, expected)


def test_the_trainer(server):
    class Classifier(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": torch.nn.functional.cross_entropy(super().forward(x), labels)}

    data, model = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)], Classifier(4, 2)
    names = {name: getattr(transformers, name) for name in ("Trainer", "TrainingArguments")}
    exec(TRAINER, names | {"localsgd": localsgd, "model": model, "data": data, "held_out": data})
    final = server.evaluations()[-1].metrics
    assert final == {"eval_loss": pytest.approx(model(X, Y)["loss"].item(), rel=1e-4)}
    assert final["eval_loss"] < 0.3
    assert [each.name for each in (server.directory.parent / "out").iterdir()] == ["checkpoint-60"]
