"""examples/epochs.py against federated averaging written out in one process."""

import math
import runpy

import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader

from harness import ROOT, ServerThread, in_thread, results

ROUNDS, RATE = 8, 0.3


def rate_in(epoch):
    if epoch < 3:
        return RATE * (0.1 + 0.9 * epoch / 3)
    return RATE * (1 + math.cos(math.pi * (epoch - 3) / 17)) / 2


def federated_averaging(example, weights):
    """Yield the global weights after each round, with their EMA."""
    data = [example["site_data"](name)[0] for name in example["ROWS"]]
    shares = [len(each) / sum(map(len, data)) for each in data]
    assert len(set(shares)) == 3
    loaders = [DataLoader(d, 32, True, generator=torch.Generator().manual_seed(0)) for d in data]
    models, ema = [example["make_model"]() for _ in data], None
    optimizers = [torch.optim.SGD(model.parameters(), momentum=0.5) for model in models]
    for epoch in range(ROUNDS):
        for model, optimizer, loader in zip(models, optimizers, loaders, strict=True):
            model.load_state_dict(weights)
            optimizer.param_groups[0]["lr"] = rate_in(epoch)
            for x, y in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
        pairs = list(zip(shares, models, strict=True))
        weights = {key: sum(s * m.state_dict()[key] for s, m in pairs) for key in weights}
        ema = {key: 0.7 * ema[key] + 0.3 * weights[key] for key in weights} if ema else weights
        yield weights, ema


def test_every_checkpoint_and_ema_equals_federated_averaging(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/epochs.py"))
    torch.manual_seed(0)
    initial = example["make_model"]().state_dict()
    save_file(initial, tmp_path / "initial.safetensors")
    settings = {"clients": 3, "rounds": ROUNDS, "local_epochs": 1, "algorithm": "local-sgd"}
    settings |= {"config": {"lr": RATE}, "init": tmp_path / "initial.safetensors"}
    with ServerThread(tmp_path / "run", insecure=False, **settings) as server:
        results(
            in_thread(example["main"], str(server.invite(name)), str(tmp_path / name))
            for name in example["ROWS"]
        )
        assert server.evaluations()[-1].metrics["accuracy"] > 0.8
    for round, (weights, ema) in enumerate(federated_averaging(example, initial), 1):
        for name in example["ROWS"]:
            saved = torch.load(tmp_path / name / f"round-{round:04}.pt")
            torch.testing.assert_close(dict(saved["model"]), weights)
            torch.testing.assert_close({key: saved["ema"][f"module.{key}"] for key in ema}, ema)
    torch.testing.assert_close(server.model(), weights)
