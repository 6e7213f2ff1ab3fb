"""A small non-i.i.d. run in real processes, which goes only as far as its owner lets it.

Every batch is fresh from a client's own generator, so one step taken twice or not at all changes
the final bits.
"""

import json
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import localsgd
from forked import CONTEXT, Forks, coordinator
from localsgd_common.status import RoundRecord
from localsgd_server.storage.history import History
from processes import HOST, free_ports

NAMES = ("alice", "bob", "carol", "dave")
FEATURES = 16


@dataclass
class Pace:
    """Shared without a lock, which a killed process might be holding."""

    allowed: Any = field(default_factory=lambda: CONTEXT.RawValue("q", 2**62))
    """No client steps from a later round than this."""
    reached: Any = field(default_factory=lambda: CONTEXT.RawValue("q", -1))
    spoilt: Any = field(default_factory=lambda: CONTEXT.RawArray("q", len(NAMES)))
    """For each client, how many of its next batches have a loss a million times too large."""


class PacedRun:
    def __init__(
        self, forks: Forks, settings: Mapping[str, Any], width: int = 16, name: str = "run"
    ) -> None:
        listen, http = (f"{HOST}:{port}" for port in free_ports(2))
        defaults = {"clients": len(NAMES), "local_steps": 2, "insecure": True}
        self.settings = {**defaults, "listen": listen, "http": http, **settings}
        self.names = NAMES[: self.settings["clients"]]
        self.directory = forks.folder / name
        self.pace = Pace()
        self._forks = forks
        self._width = width

    def start_coordinator(self) -> None:
        self._forks.start("coordinator", coordinator, self.directory, self.settings)

    def start_client(self, name: str, address: str | None = None, **options: Any) -> None:
        address, out = address or self.settings["listen"], self._result_of(name)
        self._forks.start(name, client, name, address, self._width, self.pace, out, options)

    def start(self) -> None:
        self.start_coordinator()
        for name in self.names:
            self.start_client(name)

    def reach(self, round: int) -> None:
        self._forks.wait_until(lambda: self.pace.reached.value >= round)

    def finish(self) -> dict[str, bytes]:
        """Let the run end, check that every client has the final model, and return its bytes."""
        self.pace.allowed.value = 2**62
        self._forks.wait_for_exit()
        final = _bits(self.directory / "model.safetensors")
        for name in self.names:
            assert _bits(self._result_of(name)) == final, f"{name} has another model"
        assert [record.round for record in self.rounds()] == list(
            range(1, self.settings["rounds"] + 1)
        )
        return final

    def ask(self, path: str, method: str = "GET") -> Any:
        headers = {
            "Authorization": f"Bearer {(self.directory / 'access/token').read_text().strip()}"
        }
        url = f"http://{self.settings['http']}/{path}"
        with urllib.request.urlopen(urllib.request.Request(url, None, headers, method=method)) as r:
            return json.load(r)

    def connected(self) -> set[str]:
        clients = self.ask("status")["clients"]
        return {each["name"] for each in clients if each["state"] not in ("lost", "left")}

    def rounds(self) -> list[RoundRecord]:
        with closing(History(self.directory)) as history:
            return history.rounds()

    def _result_of(self, name: str) -> Path:
        return self.directory.with_name(f"{self.directory.name}-{name}.safetensors")


def client(
    name: str, address: str, width: int, pace: Pace, out: Path, options: dict[str, Any]
) -> None:
    index = NAMES.index(name)
    torch.manual_seed(index)
    model = nn.Sequential(
        nn.Linear(FEATURES, width), nn.BatchNorm1d(width), nn.Linear(width, width), nn.Tanh(),
        nn.Linear(width, 1),
    )  # fmt: skip
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3 / width)

    def loss_on(x: Tensor) -> Tensor:
        return (model(x)[:, 0] - x[:, :4].sum(1).sin()).square().mean()

    def batches() -> Iterator[Tensor]:
        while True:
            yield torch.randn(16, FEATURES) + index / 4

    held_out = next(batches())
    with localsgd.join(
        address, model, optimizer, examples=100 * (index + 1), name=name, insecure=True,
        evaluate=lambda _: {"loss": loss_on(held_out).item()}, connect_timeout=600, **options,
    ) as run:  # fmt: skip
        for x in run.batches(batches()):
            pace.reached.value = max(pace.reached.value, run.round)
            while run.round > pace.allowed.value:
                time.sleep(0.005)
            optimizer.zero_grad()
            if spoilt := pace.spoilt[index]:
                pace.spoilt[index] = spoilt - 1
            (loss := loss_on(x) * (1e6 if spoilt else 1)).backward()
            run.log(loss=loss.item())
            optimizer.step()
    save_file(model.state_dict(), out)


def _bits(path: Path) -> dict[str, bytes]:
    tensors = load_file(path)
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}
