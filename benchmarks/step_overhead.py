"""What joining adds to a training step between synchronisations, and to each round.

    python benchmarks/step_overhead.py

A joined and a plain copy of the CNN in examples/cnn.py take turns step by step, so that both meet
the same noise. The joined one also logs its loss. The coordinator is a process of its own.
Times are the training thread's processor time; nothing else of the client runs between rounds.
"""

import contextlib
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

import localsgd

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from cnn import make_model

STEPS = 500


@contextlib.contextmanager
def joined(
    model: nn.Module, optimizer: torch.optim.Optimizer, *flags: str
) -> Iterator[localsgd.Run]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "localsgd", "server", "--insecure", "--clients=1", *flags]
    command += [f"--listen={address}", "--http=127.0.0.1:0", "--rounds=1000000"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server,
    ):
        try:
            with localsgd.join(
                address, model, optimizer, examples=1, name="a", insecure=True
            ) as run:
                yield run
                run.leave()
        finally:
            server.terminate()


def seconds(work: Callable[[], object]) -> float:
    began = time.thread_time()
    work()
    return time.thread_time() - began


def batch_norm_mlp() -> nn.Module:
    hidden = nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, 10))


def step_times(algorithm: str, make: Callable[[], nn.Module]) -> tuple[float, float]:
    """Return the median seconds of a plain step and of a joined one, in the second round."""
    images, labels = torch.rand(32, 1, 8, 8), torch.randint(10, (32,))
    models = [make(), make()]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-4) for model in models]

    def step(index: int) -> torch.Tensor:
        optimizers[index].zero_grad()
        loss = nn.functional.cross_entropy(models[index](images), labels)
        loss.backward()
        optimizers[index].step()
        return loss

    flags = f"--algorithm={algorithm}", f"--local-steps={STEPS + 1}"
    with joined(models[1], optimizers[1], *flags) as run:
        while not run.round:  # Corrections begin after it.
            step(1)
        pairs = [
            (seconds(lambda: step(0)), seconds(lambda: run.log(loss=step(1)))) for _ in range(STEPS)
        ]
    plain, ours = map(statistics.median, zip(*pairs, strict=True))
    return plain, ours


def round_cost(tensors: int) -> float:
    """Return the processor seconds that the training thread spends on one synchronisation."""
    model = nn.ParameterList(nn.Parameter(torch.zeros(16)) for _ in range(tensors))
    optimizer, costs = torch.optim.SGD(model.parameters(), lr=0.1), []
    with joined(model, optimizer, "--local-steps=2"):
        for _ in range(200):
            costs.append(seconds(optimizer.step))
    return statistics.median(costs[1::2]) - statistics.median(costs[::2])


def main() -> None:
    torch.set_num_threads(1)
    print("| Algorithm | Plain step | Joined step | Added |\n|---|---|---|---|")
    algorithms = "local-sgd", "fedprox", "scaffnew", "scaffold", "auto"
    cases = [(f"`{algorithm}`", algorithm, make_model) for algorithm in algorithms]
    for title, *case in [*cases, ("`auto`, a small MLP with BatchNorm", "auto", batch_norm_mlp)]:
        plain, ours = step_times(*case)
        print(f"| {title} | {plain * 1e3:.3f} ms | {ours * 1e3:.3f} ms | {ours / plain - 1:.1%} |")
    print("\n| Tensors | Training thread's time for a synchronisation |\n|---|---|")
    for tensors in (4, 5000):
        print(f"| {tensors:,} | {round_cost(tensors) * 1e3:.3f} ms |")


if __name__ == "__main__":
    main()
