"""`auto` under odd optimizers, rates, periods and samples, on scikit-learn's digits.

Five sites hold two classes each, unless the split is i.i.d. The model is a 64-32-10 MLP.
"""

import statistics
from functools import partial
from typing import NamedTuple

import torch
from torch import nn, optim

from batchnorm import SITES, digits, worst_fall
from simulation_cache import Runs, arguments
from simulation_problems import classifier
from tables import print_header, print_row

# The rule's constants were chosen on lower seeds.
SEEDS = (10, 11, 12)


class Signs(optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.sign_()
        super().step()


OPTIMIZERS = {
    "SGD": optim.SGD,
    "SGD with momentum 0.9": partial(optim.SGD, momentum=0.9),
    "SGD with momentum 0.99": partial(optim.SGD, momentum=0.99),
    "AdamW": partial(optim.AdamW, fused=True),
    "RMSprop": optim.RMSprop,
    "Adafactor": optim.Adafactor,
    "Muon": optim.Muon,
    "Signs": Signs,
}


class Case(NamedTuple):
    optimizer: str
    rate: float
    local_steps: int
    rounds: int = 30
    sample: int | None = None
    iid: bool = False
    batch_norm: bool = False

    def __str__(self):
        notes = {f"{self.sample} of {SITES} sites": self.sample}
        notes |= {"i.i.d.": self.iid, "BatchNorm": self.batch_norm}
        return ", ".join([f"{self.optimizer}, {self.rate:g}", *filter(notes.get, notes)])

    def model(self):
        linear = partial(nn.Linear, bias=self.optimizer != "Muon")  # It takes only matrices.
        norm = nn.BatchNorm1d(32) if self.batch_norm else nn.Identity()
        return nn.Sequential(nn.Flatten(), linear(64, 32), norm, nn.ReLU(), linear(32, 10))

    def problem(self):
        images, labels, *test = digits()
        sites = torch.arange(len(labels)) % SITES if self.iid else labels // 2
        clients = [(images[sites == site], labels[sites == site]) for site in range(SITES)]
        build = partial(OPTIMIZERS[self.optimizer], lr=self.rate)
        return classifier(self.model, lambda model: build(model.parameters()), clients, test)


CASES = [
    Case("SGD", 0.003, 8),
    Case("SGD", 0.5, 8),
    Case("SGD", 0.1, 200, 10),
    Case("SGD with momentum 0.9", 0.1, 1, 60),
    Case("SGD with momentum 0.99", 0.002, 1, 100, iid=True),
    Case("AdamW", 0.03, 8),
    Case("RMSprop", 0.01, 8),
    Case("Adafactor", 0.03, 8),
    Case("Adafactor", 0.1, 8),
    Case("Muon", 0.01, 8),
    Case("Signs", 0.01, 8),
    Case("AdamW", 0.01, 10, 40, sample=2),
    Case("AdamW", 0.003, 10, 40, sample=3, batch_norm=True),
    Case("AdamW", 0.003, 10, 60, sample=1, batch_norm=True),
]


def main():
    runs = Runs(arguments(__doc__, data=False))

    def scores(case, algorithm, seed):
        settings = {"local_steps": case.local_steps, "rounds": case.rounds, "seed": seed}
        settings |= {"algorithm": algorithm, "clients_per_round": case.sample}
        curve = runs.curve(str(case), case.problem, **settings)
        return [100 * point["accuracy"] for point in curve] or [0.0]

    print_header("Optimizer and rate", "H", "Rounds", "`local-sgd`", "`auto`", "Its worst fall")
    for case in CASES:
        plain, auto = (
            [scores(case, name, seed) for seed in SEEDS] for name in ("local-sgd", "auto")
        )
        ends = [statistics.median(curve[-1] for curve in curves) for curves in (plain, auto)]
        cells = (f"{cell:.1f}" for cell in (*ends, max(map(worst_fall, auto))))
        print_row(str(case), case.local_steps, case.rounds, *cells)


if __name__ == "__main__":
    main()
