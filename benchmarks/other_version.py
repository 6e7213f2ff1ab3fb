"""Compare this checkout with another, such as the last release, which has its own `.venv`.

    python benchmarks/other_version.py bits CHECKOUT   # the model under each algorithm and codec
    python benchmarks/other_version.py time CHECKOUT   # round times and memory, taking turns

`bits` uses only the public interface, and exits with an error if any model differs.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors.torch import load_file
from torch import nn

import localsgd
from processes import BENCHMARKS, HOST, free_ports
from tables import duration, print_header, print_row

ALGORITHMS = [
    *("local-sgd", "fedprox", "scaffnew", "scaffold", "fednova"),
    *("fedavgm", "fedadam", "fedyogi", "diloco", "auto"),
]
CODECS = ["none", "bf16", "int8", "int4", "top-k"]
VARIANTS = [
    *({"algorithm": a, "compression": c} for a, c in itertools.product(ALGORITHMS, CODECS)),
    *({"aggregate": each} for each in ("median", "trimmed-mean", "clipped-mean")),
    *({"algorithm": each, "clients_per_round": 2} for each in ("scaffold", "auto")),
]
# The arguments of `Case`, and the coordinator's settings.
TIMED = [
    ((4, 0.1, 4, 400), {"insecure": True}),
    ((4, 45, 120, 10), {"insecure": True}),
    ((4, 45, 120, 8, "float32", True, False), {"algorithm": "auto"}),
]
TIME_ONE = """
import json, sys
from systems import launch
from systems.case import Case
case, settings = json.loads(sys.argv[1])
timing = launch.time_ours(Case(*case), **settings)
print(json.dumps([str(Case(*case)), timing.median, timing.server_mb, timing.client_mb]))
"""


def site(address: str, index: int, adaptive: bool) -> None:
    dice = torch.Generator().manual_seed(index)
    norm = nn.BatchNorm1d(40) if adaptive else nn.Identity()
    model = nn.Sequential(nn.Linear(16, 40), norm, nn.Tanh(), nn.Linear(40, 1))
    for parameter in model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape, generator=dice) / 6)
    kind, rate = (torch.optim.AdamW, 0.003) if adaptive else (torch.optim.SGD, 0.03)
    optimizer = kind(model.parameters(), lr=rate)
    options = {"examples": 100 * (index + 1), "name": f"site{index}", "insecure": True}
    with localsgd.join(address, model, optimizer, **options) as run:
        while not run.finished:
            x = torch.randn(16, 16, generator=dice) + index / 3
            optimizer.zero_grad()
            (model(x)[:, 0] - x[:, :4].sum(1).sin()).square().mean().backward()
            optimizer.step()


def digest_of(settings: dict[str, Any], adaptive: bool) -> str:
    listen, http = (f"{HOST}:{port}" for port in free_ports(2))
    run = {"clients": 3, "rounds": 12, "local_steps": 4, "listen": listen, "http": http}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(3) as pool:
        sites = [pool.submit(site, listen, index, adaptive) for index in range(3)]
        localsgd.coordinate(folder, insecure=True, **run, **settings)
        for each in sites:
            each.result()
        tensors = sorted(load_file(Path(folder, "model.safetensors")).items())
        return xxhash.xxh3_64_hexdigest(b"".join(t.numpy().tobytes() for _, t in tensors))


def output_of(checkout: Path, *arguments: object) -> Any:
    command = [checkout / ".venv/bin/python", *arguments]
    return json.loads(subprocess.check_output(command, cwd=checkout / "benchmarks"))


def compare_bits(other: Path) -> None:
    ours, theirs = (output_of(each, __file__, "digests") for each in (BENCHMARKS.parent, other))
    different = [case for case in ours if ours[case] != theirs[case]]
    print(f"{len(ours) - len(different)} of {len(ours)} runs end in the same bits.")
    sys.exit("\n".join(different) or None)


def compare_time(other: Path, turns: int) -> None:
    print_header("Clients × model", "Settings", "Version", "Median round", "Server MB", "Client MB")
    checkouts = {"this": BENCHMARKS.parent, "other": other}
    for timed in TIMED:
        results: dict[str, list[Any]] = {name: [] for name in checkouts}
        for _, (name, checkout) in itertools.product(range(turns), checkouts.items()):
            results[name].append(output_of(checkout, "-c", TIME_ONE, json.dumps(timed)))
        for name, rows in results.items():
            cases, *columns = zip(*rows, strict=True)
            seconds, server, client = map(statistics.median, columns)
            print_row(cases[0], timed[1], name, duration(seconds), f"{server:.0f}", f"{client:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["bits", "time", "digests"])
    parser.add_argument("checkout", type=Path, nargs="?", default=BENCHMARKS.parent)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.what == "digests":
        torch.set_num_threads(1)
        cases = itertools.product(VARIANTS, [False, True])
        print(json.dumps({str(case): digest_of(*case) for case in cases}))
    elif arguments.what == "bits":
        compare_bits(arguments.checkout.resolve())
    else:
        compare_time(arguments.checkout.resolve(), arguments.turns)


if __name__ == "__main__":
    main()
