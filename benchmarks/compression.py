"""Bytes to the same Fashion-MNIST accuracy under each codec, through a real coordinator.

Ten clients with two classes each train a 784-200-10 MLP with batches of 32, H = 50 and γ = 0.1.
Bytes are all tensor data in both directions, with the initial weights, which travel uncompressed.
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor, nn

import fashion_data
import localsgd
from localsgd_common.settings import CompressionName
from localsgd_server.history import History
from processes import HOST, Processes, free_ports, keep_to_loopback
from systems import launch
from systems.case import Case
from tables import print_header, print_row

CLIENTS = 10
TARGETS = (0.75, 0.78, 0.80)
LAST_ROUNDS = 10


def federate(
    data: tuple[Tensor, ...], codec: str, rounds: int, seed: int
) -> tuple[list[float], list[int]]:
    """Return the test accuracy after each round, and the bytes that it took to hold that model."""
    images, labels, test_images, test_labels = data
    torch.manual_seed(seed)
    models = [fashion_data.mlp() for _ in range(CLIENTS)]
    shards = fashion_data.shards(labels, CLIENTS)
    address = f"{HOST}:{free_ports(1)[0]}"

    def evaluate(model: nn.Module) -> dict[str, float]:
        return {"accuracy": (model(test_images).argmax(1) == test_labels).float().mean().item()}

    def train(index: int) -> None:
        model, rows = models[index], shards[index]
        generator = torch.Generator().manual_seed(seed * CLIENTS + index)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        site = {"name": f"client{index}", "evaluate": None if index else evaluate}
        with localsgd.join(address, model, optimizer, examples=1, insecure=True, **site) as run:
            while not run.finished:
                batch = rows[torch.randint(len(rows), (32,), generator=generator)]
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
                optimizer.step()

    settings = {"insecure": True, "compression": codec, "local_steps": 50, "evaluate_every": 1}
    case = Case(CLIENTS, megabytes=0, tensors=0, rounds=rounds)
    with Processes() as processes:
        processes.start("server", *launch.server_command(case, address, settings))
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(train, range(CLIENTS)))
        records = launch.stored_rounds(processes)
        with closing(History(processes.folder / "run")) as history:
            accuracies = [each.metrics["accuracy"] for each in history.evaluations(after=0)]

    # The first client uploads the initial weights, and a round's download brings the last result.
    total, totals = sum(tensor.nbytes for tensor in models[0].parameters()), []
    for record in records:
        total += sum(client.bytes_down for client in record.clients)
        totals.append(total)
        total += sum(client.bytes_up for client in record.clients)
    return accuracies, totals[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    codecs = get_args(CompressionName)
    parser.add_argument("--codecs", nargs="+", choices=codecs, default=codecs)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=fashion_data.DEBIAN_FOLDER)
    args = parser.parse_args()
    keep_to_loopback()
    torch.set_num_threads(1)
    data = fashion_data.load(args.data)
    titles = (f"MB (rounds) to {target:.0%}" for target in TARGETS)
    print_header("`compression`", *titles, f"Mean accuracy of the last {LAST_ROUNDS} rounds")
    for codec in args.codecs:
        accuracies, totals = federate(data, codec, args.rounds, args.seed)
        cells = []
        for target in TARGETS:
            first = next((i for i in range(len(totals)) if accuracies[i] >= target), None)
            cells.append(
                "not reached" if first is None else f"{totals[first] / 1e6:.1f} ({first + 1})"
            )
        print_row(f"`{codec}`", *cells, f"{statistics.mean(accuracies[-LAST_ROUNDS:]):.1%}")


if __name__ == "__main__":
    main()
