"""Rounds over a long link of unlimited width, with and without lanes, through a delaying relay.

The relay ends TCP on loopback, so this shows the limit of gRPC's windows and of the processor.
`slow_link.py` has a real TCP path.
"""

import argparse
import statistics
import time
from contextlib import closing
from pathlib import Path

import torch

import localsgd
from forked import Forks, coordinator
from localsgd_server.storage.history import History
from localsgd_server.transport import lanes
from processes import HOST, free_ports, memory_mb
from proxy import Proxy
from tables import duration, print_header, print_row


def limited(most_lanes: int, folder: Path, settings: dict[str, object]) -> None:
    lanes.MAX_LANES = most_lanes
    coordinator(folder, settings)


def client(name: str, address: str, values: int) -> None:
    model = torch.nn.ParameterList([torch.zeros(values)])
    optimizer = torch.optim.SGD(model.parameters())
    with localsgd.join(address, model, optimizer, examples=1, name=name, insecure=True) as run:
        while not run.finished:
            model[0].detach().add_(1)
            optimizer.step()
    assert (model[0] - run.rounds).abs().max() < 1e-5


def measure(args: argparse.Namespace, most_lanes: int) -> tuple[float, int, float]:
    """Return the median round, the connections asked for, and the coordinator's peak memory."""
    listen, http = (f"{HOST}:{port}" for port in free_ports(2))
    settings = {"listen": listen, "http": http, "insecure": True, "algorithm": "local-sgd"}
    settings |= {"clients": args.clients, "rounds": args.rounds, "local_steps": 1}
    with Forks(patience=600) as forks, Proxy(listen) as relay:
        relay.up.delay = relay.down.delay = args.round_trip_ms / 2000
        forks.start("coordinator", limited, most_lanes, forks.folder / "run", settings)
        server, peak_mb = forks.children["coordinator"], 0.0
        forks.wait_until((forks.folder / "run" / "access" / "address").exists)
        for name in (f"site{index}" for index in range(args.clients)):
            forks.start(name, client, name, relay.address, int(args.megabytes * 250_000))
        while server.is_alive():
            peak_mb = max(peak_mb, memory_mb(server.pid or 0)[1])
            time.sleep(0.1)
        forks.wait_for_exit()
        with closing(History(forks.folder / "run")) as history:
            seconds = statistics.median(record.seconds for record in history.rounds()[1:])
    return seconds, relay.connections, peak_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--round-trip-ms", type=float, default=100)
    parser.add_argument("--megabytes", type=float, default=100, help="the model's size")
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    print_header("Lanes", "Median round", "Mbit/s a client", "Connections tried", "Server MB")
    for title, most_lanes in [("None granted", 0), ("As by default", lanes.MAX_LANES)]:
        seconds, connections, peak_mb = measure(args, most_lanes)
        rate = 2 * 8 * args.megabytes / seconds
        print_row(title, duration(seconds), f"{rate:,.0f}", connections, f"{peak_mb:,.0f}")


if __name__ == "__main__":
    main()
