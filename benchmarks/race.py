"""Time and bytes to a good model over slow links: localsgd untuned, beside its peers tuned.

Five sites with two classes each of Fashion-MNIST train an MLP of 10 MB, each behind its own link
of 100 Mbit/s and 50 ms. Needs root, and Debian's vde-switch, vde-wirefilter and
dataset-fashion-mnist. race_search.py finds the targets and the peers' settings.
"""

import argparse
import bisect
import itertools
import json
import math
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

from far_host import NEAR, add_far_host
from processes import Processes, keep_to_loopback
from rounds import PEERS, install_peer
from systems import launch
from systems.case import Case
from systems.race_task import SETTINGS, SITES
from tables import duration, print_header, print_row

MEGABITS, ROUND_TRIP_MS = 100, 50
TARGETS = (0.817, 0.837, 0.847)
# No run gets to its end: each is stopped after its system's most rounds.
CASE = Case(clients=SITES, megabytes=10.2, tensors=4, rounds=200)
# More than joining takes, and a twentieth of the model.
UNDER_WAY_BYTES = 500_000
ADVISED = {"algorithm": "auto", "local_steps": "auto"}
YOGI = {"steps": 12, "strategy": "FedYogi", "arguments": {"eta": 0.002, "beta_1": 0.6, "tau": 1e-4}}
NESTEROV = {
    "steps": 3,
    "optimizer": "torch.optim.SGD",
    "arguments": {"lr": 2, "momentum": 0.8, "nesterov": True},
}
# Each system's title, its most rounds and its settings. Every site steps at a rate of 0.05.
SYSTEMS = {
    "ours": ("localsgd, `auto`", 30, {}),
    "flower": ("Flower, FedYogi", 120, YOGI),
    "nvflare": ("NVFlare, FedOpt with Nesterov", 120, NESTEROV),
}


class Point(NamedTuple):
    """What it took until the first site held a round's model."""

    seconds: float
    megabytes: float
    round: float
    accuracy: float = 0


def link_bytes() -> int:
    """Return what all links have carried in both directions, with the packets' headers."""
    devices = map(str.split, Path("/proc/self/net/dev").read_text().replace(":", " ").splitlines())
    return sum(int(row[1]) + int(row[9]) for row in devices if row[0].startswith("near"))


def start(entry: dict, processes: Processes, peers: Path) -> float:
    links = {
        name: add_far_host(processes, MEGABITS, ROUND_TRIP_MS, number)
        for number, name in enumerate(launch.client_names(CASE))
    }
    if "strategy" in entry:
        python = peers / "flower/bin/python"
        return launch.start_streams(CASE, processes, python, "systems.race_flower", NEAR, links)
    if "optimizer" in entry:
        python = peers / "nvflare/bin/python"
        return launch.start_nvflare(CASE, processes, python, "systems.race_nvflare", NEAR, links)
    client = (sys.executable, "-m", "systems.race_ours")
    settings = ADVISED | {"compression": f"int{entry['upload_bits']}"}
    return launch.start_ours(CASE, processes, settings, NEAR, links, client)


def watch(processes: Processes) -> list[tuple[float, int]]:
    """Return the time and the bytes so far, every 10 ms until the scores are in."""
    traffic = []

    def scored() -> bool:
        for _ in range(50):
            traffic.append((time.time(), link_bytes()))
            time.sleep(0.01)
        return (processes.folder / "scores.report").exists()

    processes.wait_until(scored, poll=0)
    return traffic


def run(entry: dict, seed: int, peers: Path) -> tuple[float, list[Point]]:
    """Return the seconds of start-up, and a point for each round."""
    with launch.processes_for(CASE) as processes:
        processes.env[SETTINGS] = json.dumps(entry | {"seed": seed})
        launched, traffic = start(entry, processes, peers), watch(processes)
        result, *sites = launch.read_reports(processes, ["scores", *launch.client_names(CASE)])
    # The clock starts once weights are on a link and no site is still loading.
    quiet = max(at for at, count in traffic if count < UNDER_WAY_BYTES)
    began = max(quiet, *(site["ready"] for site in sites))
    points = [
        Point(at - began, traffic[bisect.bisect(traffic, (at,))][1] / 1e6, round, accuracy)
        for round, (at, accuracy) in enumerate(result["scores"], 1)
    ]
    return began - launched, points


def first(target: float, points: list[Point]) -> Point:
    """Return the first point at the target, or an infinite one."""
    return next((p for p in points if p.accuracy >= target), Point(math.inf, math.inf, math.inf))


def describe(target: float, runs: list[list[Point]]) -> str:
    seconds, megabytes, rounds, _ = map(
        statistics.median_low, zip(*(first(target, points) for points in runs), strict=True)
    )
    if seconds == math.inf:
        return f"not in {min(points[-1].seconds for points in runs):.0f} s"
    return f"**{seconds:.1f} s**, {megabytes:,.0f} MB ({rounds})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--bits", nargs="+", type=int, choices=[4, 8], default=[4, 8])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache/localsgd-peers")
    args = parser.parse_args()
    for peer in PEERS.keys() & args.systems:
        install_peer(args.peers / peer, PEERS[peer])
    keep_to_loopback()

    print_header("System", "Bits", *(f"To {target:.1%}" for target in TARGETS), "Round", "Start-up")
    for system, bits in itertools.product(args.systems, args.bits):
        title, most, settings = SYSTEMS[system]
        entry = {"rounds": most, "rate": 0.05, "upload_bits": bits, **settings}
        start_ups, runs = zip(
            *(run(entry, seed, args.peers.resolve()) for seed in args.seeds), strict=True
        )
        rounds = [b.seconds - a.seconds for points in runs for a, b in itertools.pairwise(points)]
        times = (duration(statistics.median(each)) for each in (rounds, start_ups))
        print_row(title, bits, *(describe(target, runs) for target in TARGETS), *times)


if __name__ == "__main__":
    main()
