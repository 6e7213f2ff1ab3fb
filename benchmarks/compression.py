"""Bytes to the same Fashion-MNIST accuracy under each codec, through a real coordinator.

Ten clients with two classes each train a 784-200-10 MLP with batches of 32, H = 50 and γ = 0.1.
Bytes are all tensor data in both directions, with the initial weights, which travel uncompressed.
"""

import argparse
import statistics
import sys
from contextlib import closing
from pathlib import Path
from typing import get_args

from fashion_data import DEBIAN_FOLDER
from localsgd_common.settings.fields import CompressionName
from localsgd_server.storage.history import History
from processes import HOST, free_ports, keep_to_loopback
from systems import launch
from systems.case import Case
from tables import print_header, print_row

TARGETS = (0.75, 0.78, 0.80)
LAST_ROUNDS = 10


def federate(codec: str, args: argparse.Namespace) -> tuple[list[float], list[int]]:
    """Return the test accuracy after each round, and the bytes that it took to hold that model."""
    case = Case(clients=10, megabytes=0, tensors=0, rounds=args.rounds)
    address = f"{HOST}:{free_ports(1)[0]}"
    settings = {"insecure": True, "compression": codec, "local_steps": 50, "evaluate_every": 1}
    with launch.processes_for(case) as processes:
        processes.start("server", *launch.server_command(case, address, settings))
        sites = (sys.executable, "-m", "systems.fashion_sites")
        processes.start("sites", *sites, address, args.data.resolve(), args.seed)
        (report,) = launch.read_reports(processes, ["sites"])
        records = launch.stored_rounds(processes)
        with closing(History(processes.folder / "run")) as history:
            accuracies = [each.metrics["accuracy"] for each in history.evaluations(after=0)]

    # The first client uploads the initial weights, and a round's download brings the last result.
    total, totals = report["model_bytes"], []
    for record in records:
        total += sum(client.bytes_down for client in record.clients)
        totals.append(total)
        total += sum(client.bytes_up for client in record.clients)
    return accuracies, totals[1:]


def cost_of(target: float, accuracies: list[float], totals: list[int]) -> str:
    for round, (accuracy, total) in enumerate(zip(accuracies, totals, strict=False), 1):
        if accuracy >= target:
            return f"{total / 1e6:.1f} ({round})"
    return "not reached"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    codecs = get_args(CompressionName)
    parser.add_argument("--codecs", nargs="+", choices=codecs, default=codecs)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER)
    args = parser.parse_args()
    keep_to_loopback()
    titles = (f"MB (rounds) to {target:.0%}" for target in TARGETS)
    print_header("`compression`", *titles, f"Mean accuracy of the last {LAST_ROUNDS} rounds")
    for codec in args.codecs:
        accuracies, totals = federate(codec, args)
        costs = (cost_of(target, accuracies, totals) for target in TARGETS)
        print_row(f"`{codec}`", *costs, f"{statistics.mean(accuracies[-LAST_ROUNDS:]):.1%}")


if __name__ == "__main__":
    main()
