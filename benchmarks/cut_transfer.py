"""Take a 2.5 GB model through a round whose upload and download are each cut at 90%.

Two clients need about five times the model's size in memory, and six times on disk.
"""

import argparse
import time

import torch
from safetensors import safe_open

import localsgd
from forked import Forks, coordinator
from paced_run import Pace
from processes import HOST, free_ports, memory_mb
from proxy import Proxy
from tables import print_header, print_row

TENSORS = 10
MOVES = {"alice": 1.0, "bob": 3.0}


def start_of(index: int, values: int) -> torch.Tensor:
    """Whole numbers, so that the expected average is exact and a misplaced chunk shows."""
    return torch.arange(index, index + values, dtype=torch.int32).remainder_(1_000_003).float()


def client(name: str, address: str, values: int, pace: Pace) -> None:
    model = torch.nn.ParameterList(start_of(index, values) for index in range(TENSORS))
    optimizer = torch.optim.SGD(model.parameters())
    with localsgd.join(address, model, optimizer, examples=1, name=name, insecure=True) as run:
        pace.reached.value = 0
        while pace.allowed.value < 0:
            time.sleep(0.05)
        for parameter in model:
            parameter.detach().add_(MOVES[name])
        optimizer.step()
        assert run.finished
    assert all(torch.equal(model[i], start_of(i, values).add_(2)) for i in range(TENSORS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mb", type=int, default=2500)
    parser.add_argument("--aggregate", choices=["mean", "median", "trimmed-mean"], default="mean")
    arguments = parser.parse_args()
    size = arguments.mb * 10**6
    values = size // 4 // TENSORS
    listen, http = (f"{HOST}:{port}" for port in free_ports(2))
    settings = {"listen": listen, "http": http, "insecure": True, "rounds": 1, "local_steps": 1}
    settings["aggregate"] = arguments.aggregate
    with Forks(patience=1800) as forks, Proxy(listen) as proxy:
        pace, peak_mb = Pace(), 0.0
        pace.allowed.value = -1
        forks.start("coordinator", coordinator, forks.folder / "run", settings)
        forks.start("alice", client, "alice", listen, values, Pace())
        forks.start("bob", client, "bob", proxy.address, values, pace)
        forks.wait_until(lambda: pace.reached.value == 0, poll=0.1)

        ways = {"upload": (proxy.up, proxy.up.count), "download": (proxy.down, proxy.down.count)}
        for way, _ in ways.values():
            way.after(0.9 * size, proxy.cut)
        connections, server = proxy.connections, forks.children["coordinator"]
        pace.allowed.value = 0
        while server.is_alive():
            peak_mb = max(peak_mb, memory_mb(server.pid or 0)[1])
            server.join(0.2)
        forks.wait_for_exit()
        assert proxy.connections == connections + 2, "there were not exactly two cuts"
        with safe_open(forks.folder / "run" / "model.safetensors", "pt") as final:
            for index in range(TENSORS):
                assert torch.equal(final.get_tensor(str(index)), start_of(index, values).add_(2))

    print_header("Transfer", "Model MB", "Sent MB", "Sent again")
    for title, (way, before) in ways.items():
        sent = way.count - before
        print_row(title, size // 10**6, f"{sent / 1e6:.1f}", f"{sent / size - 1:.2%}")
        assert sent < 1.15 * size
    print(f"\nThe model is exact. The coordinator's memory peaked at {peak_mb:,.0f} MB.")


if __name__ == "__main__":
    main()
