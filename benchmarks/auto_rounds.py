"""Rounds to 80% and 82% on Fashion-MNIST at H = 50: `auto`, and the other algorithms tuned.

Each algorithm's grid is run on seed 0. Its best setting for each target then runs on two more
seeds, and the median counts. `auto` has no grid, and is shown at each of the clients' rates.
"""

import math
import statistics

from simulation_cache import Runs, arguments
from simulation_problems import fashion, sgd
from tables import print_header, print_row

TARGETS, SEEDS, MOST_ROUNDS = (0.80, 0.82), (0, 1, 2), 150
GRIDS = {
    "local-sgd": [(rate, {}) for rate in (0.1, 0.05, 0.2, 0.03)],
    "scaffold": [(rate, {}) for rate in (0.03, 0.05, 0.01)],
    "fedavgm": [
        (rate, {"outer_momentum": beta}) for rate in (0.1, 0.03) for beta in (0.8, 0.6, 0.9)
    ],
    "fedadam": [
        (rate, {"outer_lr": outer, "outer_momentum": beta})
        for rate in (0.03, 0.1)
        for outer, beta in ((0.01, 0.5), (0.003, 0.5), (0.01, 0.9))
    ],
    "fedprox": [(rate, {"proximal": mu}) for rate, mu in ((0.1, 0.01), (0.1, 0.1))],
}


def rounds_to_targets(runs, algorithm, choice, seed, most=MOST_ROUNDS):
    rate, settings = choice
    curve = runs.curve(
        f"fashion {rate}",
        lambda: fashion(sgd(rate)),
        algorithm=algorithm,
        local_steps=50,
        rounds=MOST_ROUNDS,
        time_limit=50 * most,
        stop_at=TARGETS[-1],
        seed=seed,
        **settings,
    )
    return [next((p["round"] for p in curve if p["accuracy"] >= t), math.inf) for t in TARGETS]


def tune(runs, algorithm):
    """Return the best choice for each target. A run stops once it has lost on both."""
    tried, most = [], MOST_ROUNDS
    for choice in GRIDS[algorithm]:
        tried.append((rounds_to_targets(runs, algorithm, choice, SEEDS[0], most), choice))
        most = min(most, tried[-1][0][-1])
    by_first = min(tried, key=lambda each: each[0])
    by_second = min(tried, key=lambda each: each[0][::-1])
    return [by_first[1], by_second[1]]


def report(runs, algorithm, choices):
    cells = []
    for index, choice in enumerate(choices):
        rounds = [rounds_to_targets(runs, algorithm, choice, seed)[index] for seed in SEEDS]
        shown = [f">{MOST_ROUNDS}" if each == math.inf else str(each) for each in rounds]
        median = shown[rounds.index(statistics.median(rounds))]
        setting = ", ".join(f"{k} {v}" for k, v in ({"γ": choice[0]} | choice[1]).items())
        cells += [f"**{median}** ({', '.join(shown)})", setting]
    print_row(f"`{algorithm}`", *cells)


def main():
    runs = Runs(arguments(__doc__, data=False))
    print_header("Algorithm", *(t for goal in TARGETS for t in (f"Rounds to {goal:.0%}", "With")))
    for rate in (0.01, 0.03, 0.05, 0.1):
        report(runs, "auto", [(rate, {})] * 2)
    for algorithm in GRIDS:
        report(runs, algorithm, tune(runs, algorithm))


if __name__ == "__main__":
    main()
