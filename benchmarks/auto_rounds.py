"""Rounds and bytes to a target accuracy: `auto` at its defaults, and each rival tuned.

The target is three points below the best that Local SGD reaches in 30 rounds on an i.i.d. split.
Each rival's search runs on seed 0, and moves until no neighbouring setting is better. What it finds
then runs on two more seeds, and the median counts. A second table shows how steady whole runs are.
"""

import itertools
import math
import statistics
from functools import partial

from auto_problems import CASES
from simulation_cache import Runs, arguments
from tables import print_header, print_row

SEEDS, WHOLE_RUN = (0, 1, 2), 40
# Each rival's settings, and where the search starts for those that it tunes beside the sites' rate.
NESTEROV, ADAM = {"outer_lr": 1, "outer_momentum": 0.6}, {"outer_lr": 0.01, "outer_momentum": 0.6}
RIVALS = {
    "`local-sgd`": ({"algorithm": "local-sgd"}, {}),
    "`scaffold`": ({"algorithm": "scaffold"}, {}),
    "`fedavgm`": ({"algorithm": "fedavgm"}, NESTEROV),
    "`fedadam`": ({"algorithm": "fedadam"}, ADAM),
    "`diloco`": ({"algorithm": "diloco"}, NESTEROV),
    "`scaffold`, Nesterov": ({"algorithm": "scaffold", "outer": "nesterov"}, NESTEROV),
    "`scaffold`, Adam": ({"algorithm": "scaffold", "outer": "adam"}, ADAM),
}


def neighbours(choice):
    """Halve or double a rate or 1 − momentum, or trade the sites' rate against the outer one."""
    for factor in (2, 0.5):
        yield choice | {"rate": choice["rate"] * factor}
        if "outer_lr" in choice:
            yield choice | {"outer_lr": choice["outer_lr"] * factor}
            yield choice | {
                "rate": choice["rate"] / factor,
                "outer_lr": choice["outer_lr"] * factor,
            }
            momentum = round(1 - (1 - choice["outer_momentum"]) * factor, 6)
            if momentum >= 0:
                yield choice | {"outer_momentum": momentum}


class Race:
    """The runs on one problem."""

    def __init__(self, runs, name):
        self.runs, self.name, self.case = runs, name, CASES[name]
        alike = self.curve(self.case.rate, iid=True, rounds=30)
        self.target = round(max(point["accuracy"] for point in alike) - 0.03, 3)

    def curve(self, rate, iid=False, **settings):
        problem = partial(self.case.problem, rate, iid)
        name = f"{self.name} {rate:g}{' iid' * iid}"
        return self.runs.curve(name, problem, **self.case.settings, **settings)

    def outcome(self, settings, seed=0, most=math.inf):
        """Return the rounds to the target, minus the best accuracy, and the bytes."""
        most = min(most, self.case.most_rounds)
        limit = most * self.case.settings["local_steps"]
        ends = {"stop_at": self.target, "rounds": 1000, "time_limit": limit}
        curve = self.curve(**settings, seed=seed, **ends)[:most]
        best = max((point["accuracy"] for point in curve), default=0)
        if best < self.target:
            return math.inf, -best, math.inf
        return curve[-1]["round"], -best, curve[-1]["bytes"]

    def tune(self, fixed, start):
        """Return a setting that none of its neighbours beats. A run stops once it has lost."""
        choice = {"rate": self.case.rate} | start
        best = self.outcome(fixed | choice)
        while True:
            for other in neighbours(choice):
                if (found := self.outcome(fixed | other, most=best[0])) < best:
                    choice, best = other, found
                    break
            else:
                return choice

    def report(self, label, fixed, choice):
        rounds, _, sent = zip(*(self.outcome(fixed | choice, seed) for seed in SEEDS), strict=True)
        median, *each = (
            f">{self.case.most_rounds}" if count == math.inf else str(count)
            for count in (statistics.median(rounds), *rounds)
        )
        megabytes = statistics.median(sent) / 1e6
        print_row(
            f"{self.name}, {self.target:.1%}",
            label,
            f"**{median}** ({', '.join(each)})",
            f"{megabytes:.3g}" if megabytes < math.inf else None,
            ", ".join(f"{value:g}" for value in choice.values()),
        )

    def report_whole_runs(self):
        settings = {"algorithm": "auto", "rounds": WHOLE_RUN}
        curves = [self.curve(self.case.rate, seed=seed, **settings) for seed in SEEDS]
        ends = statistics.median(curve[-1]["accuracy"] for curve in curves)
        falls = [100 * worst_fall([point["accuracy"] for point in curve]) for curve in curves]
        decisions = statistics.median(curve[-1]["decisions"] for curve in curves)
        print_row(self.name, f"{100 * ends:.1f}", f"{max(falls):.1f}", decisions)


def worst_fall(scores):
    """Return how far a score ever lies below the best before it, after the first fifth of a run."""
    falls = map(float.__sub__, itertools.accumulate(scores, max), scores)
    return max(list(falls)[len(scores) // 5 :])


def main():
    options = arguments(__doc__, data=False, rivals=True)
    runs, rivals = Runs(options), {} if options.only_auto else RIVALS
    races = [Race(runs, name) for name in CASES]
    print_header("Problem, target", "Algorithm", "Rounds", "MB", "Rate, outer rate, momentum")
    for race in races:
        race.report("`auto`", {"algorithm": "auto"}, {"rate": race.case.rate})
        for label, (fixed, start) in rivals.items():
            race.report(label, fixed, race.tune(fixed, start))
    print_header("Problem", "Last accuracy", "Worst fall", "Decisions")
    for race in races:
        race.report_whole_runs()


if __name__ == "__main__":
    main()
