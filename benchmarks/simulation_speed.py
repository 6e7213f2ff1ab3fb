"""Seconds per simulated round, beside pfl: 100 clients take 10 steps of batch 32.

    python benchmarks/simulation_speed.py PFL_PYTHON

PFL_PYTHON is the interpreter of an environment with torch and `pfl==0.6.*`. Each system runs in a
process of its own, on the same rows, with one thread and with all. Its better time counts.
"""

import itertools
import json
import statistics
import subprocess
import sys
import time

import torch
from torch import nn
from torch.nn import functional

import fashion_data
from tables import duration, print_header, print_row

CLIENTS, STEPS, BATCH, RATE, ROUNDS = 100, 10, 32, 0.05, 8
CASES = {
    "MLP 784-200-10": (fashion_data.mlp, 1),
    "logistic, 784 inputs": (lambda: nn.Linear(784, 10), 1),
    "logistic, 112 inputs": (lambda: nn.Linear(112, 10), 7),
}
"""A model, and the stride at which it sees the pixels."""


def ours(build, clients):
    from localsgd.simulation import Problem, simulate

    problem = Problem(
        model=build,
        loss=functional.cross_entropy,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), RATE),
        clients=clients,
        batch_size=BATCH,
    )
    ends = []
    result = simulate(
        problem, local_steps=STEPS, rounds=ROUNDS, on_round=lambda _: ends.append(time.monotonic())
    )
    return result.model, ends


def pfl(build, clients):
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    ends = []

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            ends.append(time.monotonic())
            return False, Metrics()

    model = build()
    model.loss = lambda x, y: functional.cross_entropy(model(x), y)
    model.metrics = lambda x, y: {}
    turns = itertools.cycle(range(CLIENTS))
    data = FederatedDataset(lambda user: Dataset(clients[user]), lambda: next(turns))
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=ROUNDS,
            evaluation_frequency=10 * ROUNDS,
            train_cohort_size=CLIENTS,
            val_cohort_size=None,
        ),
        SimulatedBackend(data, None),
        PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), 1.0)),
        NNTrainHyperParams(
            local_num_epochs=None,
            local_num_steps=STEPS,
            local_learning_rate=RATE,
            local_batch_size=BATCH,
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Clock()],
        send_metrics_to_platform=False,
    )
    return model, ends


def measure(system):
    """Print each case's best median round and the accuracy that it reached, as JSON."""
    images, labels, test, test_labels = fashion_data.load()
    found, most_threads = {}, torch.get_num_threads()
    for name, (build, stride) in CASES.items():
        inputs = images[:, ::stride].contiguous()
        clients = list(zip(inputs.chunk(CLIENTS), labels.chunk(CLIENTS), strict=True))
        times = []
        for threads in {1, most_threads}:
            torch.set_num_threads(threads)
            model, ends = system(build, clients)
            times.append(statistics.median(b - a for a, b in itertools.pairwise(ends)))
        accuracy = (model(test[:, ::stride]).argmax(1) == test_labels).float().mean().item()
        found[name] = min(times), accuracy
    print(json.dumps(found))


def main(pfl_python):
    def run(python, system):
        output = subprocess.check_output([python, __file__, "--measure", system], text=True)
        return json.loads(output.splitlines()[-1])

    peer, own = run(pfl_python, "pfl"), run(sys.executable, "ours")
    print_header("Model", "pfl", "localsgd", "Ratio", "Accuracy, pfl", "Accuracy, localsgd")
    for name in CASES:
        (theirs, their_accuracy), (seconds, accuracy) = peer[name], own[name]
        times = duration(theirs), duration(seconds), f"{theirs / seconds:.1f}×"
        print_row(name, *times, f"{their_accuracy:.1%}", f"{accuracy:.1%}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--measure", system]:
            measure({"ours": ours, "pfl": pfl}[system])
        case [python] if not python.startswith("-"):
            main(python)
        case _:
            sys.exit(__doc__)
