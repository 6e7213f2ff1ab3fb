"""Total time under `local_steps = "auto"`, over that of the best fixed H for each target and cost.

Time is counted in steps, and a round costs 1, 30 or 1,000 more. The tuner is told neither the
target nor the cost.
"""

import math
from functools import partial

from simulation_cache import Runs, arguments
from simulation_problems import fashion, mushrooms, sgd
from tables import print_header, print_row

COSTS = (1, 30, 1000)
MOST_STEPS = 12_000


def first(curve, metric, target):
    sign = 1 if metric == "accuracy" else -1
    return next((point for point in curve if sign * point[metric] >= sign * target), None)


def compare(runs, name, problem, algorithm, metric, targets, periods, most=MOST_STEPS):
    settings = {"algorithm": algorithm, "stop_at": targets[-1], "rounds": 10**6}
    fixed = {
        h: runs.curve(name, problem, local_steps=h, time_limit=most, **settings) for h in periods
    }
    for target in targets:
        points = {h: first(curve, metric, target) for h, curve in fixed.items()}
        cells = []
        for cost in COSTS:
            best, h = min((p["round"] * (h + cost), h) for h, p in points.items() if p)
            limit = most * (2 + cost / 4)
            curve = runs.curve(
                name, problem, local_steps="auto", round_cost=cost, time_limit=limit, **settings
            )
            point = first(curve, metric, target)
            cells.append(f"{(point['time'] if point else math.inf) / best:.2f} (H = {h})")
        print_row(name, f"`{algorithm}`", f"{metric} {target:g}", *cells)


def main():
    options = arguments(__doc__, data=True, rivals=True)
    runs = Runs(options)

    def talk():
        return mushrooms(options.data).problem()

    print_header("Problem", "Algorithm", "Target", *(f"Round costs {cost:,}" for cost in COSTS))
    short, long = (4, 8, 16, 32, 64), (16, 64, 256, 512, 1024)
    if not options.only_auto:
        compare(runs, "mushrooms", talk, "local-sgd", "gap", (1e-2, 1e-3, 3e-4), short)
        compare(runs, "mushrooms", talk, "scaffnew", "gap", (1e-3, 1e-4), long)
        compare(runs, "mushrooms", talk, "scaffnew", "gap", (1e-6,), (64, 150, 300, 512), 24_000)
    compare(runs, "mushrooms", talk, "auto", "gap", (1e-3, 1e-4), (4, *long))
    periods = (4, 8, 16, 32, 64, 128, 256)
    compare(runs, "Fashion", lambda: fashion(sgd(0.03)), "auto", "accuracy", (0.8, 0.82), periods)
    if not options.only_auto:
        plain = partial(fashion, sgd(0.1))
        compare(runs, "Fashion", plain, "local-sgd", "accuracy", (0.8,), (4, 8, 16, 32, 64, 128))


if __name__ == "__main__":
    main()
