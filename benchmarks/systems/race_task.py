"""The race's model, data and training loop, alike for every system. Needs only torch and NumPy."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fashion_data
from systems.case import report

SITES, BATCH, WIDTH = 5, 32, 3200
SETTINGS = "BENCHMARK_SETTINGS"
Packed = list[np.ndarray]


def settings() -> dict[str, Any]:
    """Return the settings that this process was started with."""
    return json.loads(os.environ[SETTINGS])


def wide_mlp(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(784, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10))


def batches(rows: Tensor, site: int, seed: int) -> Iterator[Tensor]:
    """Yield the site's rows in batches, shuffled anew for each pass."""
    generator = torch.Generator().manual_seed(seed * SITES + site)
    while True:
        yield from rows[torch.randperm(len(rows), generator=generator)].view(-1, BATCH)


class Site:
    """One site's data, model and optimizer. The first site also keeps every global model."""

    def __init__(self, index: int) -> None:
        self.index, self.settings = index, settings()
        self.images, self.labels, *self.test = fashion_data.load()
        self.rows = fashion_data.shards(self.labels, SITES)[index]
        self.batches = batches(self.rows, index, self.settings["seed"])
        self.model = wide_mlp(self.settings["seed"])
        self.optimizer = torch.optim.SGD(self.model.parameters(), self.settings["rate"])
        self.kept: list[tuple[float, dict[str, Tensor]]] = []
        self.has_trained = False
        report(f"client{index}", ready=time.time())

    def step(self) -> None:
        rows = next(self.batches)
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(self.images[rows]), self.labels[rows]).backward()
        self.optimizer.step()

    def keep(self, model: nn.Module) -> None:
        """Note a round's result. Scoring waits until the last one, so that it delays nothing."""
        if self.index == 0:
            copy = {name: each.bfloat16() for name, each in model.state_dict().items()}
            self.kept.append((time.time(), copy))
            if len(self.kept) == self.settings["rounds"]:
                report("scores", scores=list(self.scores()))

    def scores(self) -> Iterator[tuple[float, float]]:
        images, labels = self.test[0].bfloat16(), self.test[1]
        for arrived, weights in self.kept:
            guesses = torch.func.functional_call(self.model, weights, images).argmax(1)
            yield arrived, (guesses == labels).float().mean().item()

    def peer_round(self, packed: Packed) -> Packed:
        """Train from a peer's global model, and return the change."""
        start = dict(zip(self.model.state_dict(), unpack(packed), strict=True))
        self.model.load_state_dict(start)
        if self.has_trained:
            self.keep(self.model)
        self.has_trained = True
        for _ in range(self.settings["steps"]):
            self.step()
        changes = (each - start[name] for name, each in self.model.state_dict().items())
        return pack(changes, self.settings["upload_bits"])


def pack(tensors: Iterable[Tensor], bits: int = 8) -> Packed:
    """The peers' compression: 8 or 4 bits a value, and a scale for each row."""
    packed = []
    for tensor in tensors:
        scales = tensor.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / (2 ** (bits - 1) - 1)
        codes = (tensor / scales).round_().to(torch.int8).numpy()
        if bits == 4:
            low, high = np.split((codes + 8).view(np.uint8), 2, axis=-1)
            codes = low + 16 * high
        packed += [codes, scales.numpy()]
    return packed


def unpack(packed: Packed) -> list[Tensor]:
    tensors = []
    for codes, scales in zip(packed[::2], packed[1::2], strict=True):
        if codes.dtype == np.uint8:  # Each byte holds two values.
            codes = np.concatenate([codes & 15, codes >> 4], axis=-1).view(np.int8) - 8
        tensors.append(torch.from_numpy(codes * scales))
    return tensors
