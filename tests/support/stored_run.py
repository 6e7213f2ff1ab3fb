"""The run behind tests/fixtures. `python -m support.stored_run FOLDER`, in tests/, writes one.

A release that changes a format adds a folder beside the old ones, which never change.
"""

import sys
import tempfile
from pathlib import Path

import torch

import localsgd
from harness import ServerThread, cli, in_thread, results

SETTINGS = {"algorithm": "scaffold", "outer": "nesterov", "outer_momentum": 0.5, "local_steps": 3}
SITES = {"alice": 1.0, "bob": -2.0}
STORED_ROUNDS = 4


def train(invite, name, state_dir):
    """The model has a frozen, a shared and a private part, and the optimizer has state."""
    model = torch.nn.ParameterDict({key: torch.ones(3) for key in ("frozen", "shared", "head")})
    model.double()["frozen"].requires_grad_(False)
    optimizer = torch.optim.SGD([model["shared"], model["head"]], lr=0.05, momentum=0.5)
    centre = SITES[name] * torch.arange(3)
    options = {"examples": len(name), "private": ["head"], "state_dir": state_dir}
    with localsgd.join(invite, model, optimizer, **options) as run:
        while not run.finished:
            optimizer.zero_grad()
            error = model["frozen"] * model["shared"] + model["head"] / 2 - centre
            (abs(SITES[name]) * error.square().sum()).backward()
            optimizer.step()
    return model.state_dict()


def train_all(folder):
    sites = [in_thread(train, folder / f"{name}.invite", name, folder / "state") for name in SITES]
    return results(sites)


def write_run(folder, rounds):
    with ServerThread(folder / "run", rounds=rounds, insecure=False, **SETTINGS) as server:
        for name in SITES:
            server.invite(name)
        return train_all(folder)


def write_no_code_model(out):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sizes = [n * n % 97 for n in range(100)]
        rows = (f"{n},{['red', 'blue'][n % 2]},{['low', 'high'][n >= 50]}\n" for n in sizes)
        (folder / "site.csv").write_text("size,colour,grade\n" + "".join(rows))
        with ServerThread(folder / "run", clients=1, rounds=10, target="grade") as server:
            flags = ["--name", "alice", "--insecure", "--data", "site.csv"]
            cli("client", server.address, *flags, cwd=folder, check=True)
        cli("export", "--dir", server.directory, "--out", out, check=True)


if __name__ == "__main__":
    destination = Path(sys.argv[1])
    write_run(destination, STORED_ROUNDS)
    write_no_code_model(destination / "no-code.safetensors")
