"""What `overlap` gains: the time that real sites compute, and the time to a target accuracy.

`busy` runs three site processes whose steps sleep, each behind a slow link, so it hardly depends
on the machine. `sooner` simulates label-skewed sites whose exchange takes as long as their steps.
"""

import argparse
import itertools
import statistics
import sys
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing

import torch

import localsgd
from localsgd.simulation import Point, Simulation
from localsgd_server.learning.diagnostics import round_cost
from localsgd_server.storage.history import History
from processes import HOST, LOCALSGD, Processes, free_ports
from proxy import Proxy
from tables import print_header, print_row

SITES, STEPS, STEP_SECONDS, ROUNDS, VALUES = 3, 10, 0.1, 40, 50_000
# The settings, how many times the model's bytes travel in a round, and for what share of its steps.
LINKS = [
    ({"overlap": False, "rounds": 10}, 2, 0.9),
    ({}, 2, 0.45),
    ({}, 2, 0.97),
    ({"algorithm": "auto", "secure_aggregation": True}, 4, 0.8),
]
PROBLEMS = ["One class a site", "GroupNorm CNN", "Ten sites, MLP"]
TARGET_ROUNDS, MOST_ROUNDS, SEEDS = range(10, 21), 80, 6


def site(address: str, index: int) -> None:
    """Print the share of the time from `join` to the final model that went into steps."""
    dice = torch.Generator().manual_seed(index)
    model = torch.nn.ParameterDict({"w": torch.zeros(VALUES)})
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    centre, computing = torch.randn(VALUES, generator=dice), 0.0
    options = {"examples": 1, "name": f"site{index}", "insecure": True}
    with localsgd.join(address, model, optimizer, **options) as run:
        began = time.monotonic()
        while not run.finished:
            step_began = time.monotonic()
            time.sleep(STEP_SECONDS)
            model["w"].grad = model["w"].detach() - centre
            computing += time.monotonic() - step_began
            optimizer.step()
        print("computed", computing / (time.monotonic() - began))


def share_computing(settings: dict[str, object], bytes_per_second: float) -> tuple[float, float]:
    """Return the median exchange, as a share of a round's steps, and the lowest site's share."""
    listen, http = (f"{HOST}:{port}" for port in free_ports(2))
    settings = settings | {"clients": SITES, "local_steps": STEPS, "listen": listen, "http": http}
    flags = ["--insecure"]
    for name, value in settings.items():
        if value is not False:
            flags += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
    names = [f"site{index}" for index in range(SITES)]
    with Processes() as processes, Proxy(listen) as proxy:
        proxy.up.bytes_per_second = proxy.down.bytes_per_second = bytes_per_second
        processes.start("server", LOCALSGD, "server", "--dir", "run", *flags)
        for index, name in enumerate(names):
            processes.start(name, sys.executable, __file__, "site", proxy.address, index)
        processes.wait_for_exit("server", *names)
        with closing(History(processes.folder / "run")) as history:
            records = history.rounds()
        assert all(len(record.clients) == SITES for record in records)
        shares = [float(processes.log(name).split("computed")[1].split()[0]) for name in names]
    return statistics.median(round_cost(each) or 0 for each in records) / STEPS, min(shares)


def busy() -> None:
    print_header("Settings", "Exchange ÷ steps", "Computing")
    for settings, models, length in LINKS:
        rate = models * 4 * VALUES / (length * STEPS * STEP_SECONDS)
        exchange, share = share_computing({"rounds": ROUNDS, "overlap": True} | settings, rate)
        print_row(settings, f"{exchange:.2f}", f"{share:.0%}")


def curves(problem: localsgd.Problem, **settings: object) -> Iterator[list[list[Point]]]:
    """Yield each seed's points after each round.

    No run gets near its last round, for which `auto` would shorten its steps.
    """
    settings |= {"round_cost": settings["local_steps"], "rounds": 10 * MOST_ROUNDS}
    runs = [Simulation(problem, seed=seed, **settings) for seed in range(SEEDS)]
    while True:
        for run in runs:
            run.step()
        yield [run.result.points for run in runs]


def best_so_far(runs: list[list[Point]], seeds: list[int]) -> list[float]:
    """The mean over seeds comes first, or one lucky round would set a target."""
    rounds = zip(*(runs[seed] for seed in seeds), strict=True)
    means = (statistics.fmean(point.metrics["accuracy"] for point in each) for each in rounds)
    return list(itertools.accumulate(means, max))


def speed_up(blocking: list[list[Point]], overlapped: list[list[Point]], seeds: list[int]) -> float:
    """Return the geometric mean over the targets of how much sooner each comes; 0 if one does not.

    The targets are the best accuracies that the runs without `overlap` have by `TARGET_ROUNDS`.
    """
    without, beside = best_so_far(blocking, seeds), best_so_far(overlapped, seeds)
    targets = [without[round - 1] for round in TARGET_ROUNDS]
    if beside[-1] < targets[-1]:
        return 0.0
    return statistics.geometric_mean(
        blocking[0][bisect_left(without, each)].time / overlapped[0][bisect_left(beside, each)].time
        for each in targets
    )


def compare(problem: localsgd.Problem, **settings: object) -> tuple[float, float, float]:
    """Return the highest target, the speed-up, and its standard error by the jackknife."""
    seeds = list(range(SEEDS))
    groups = [seeds, *([seed for seed in seeds if seed != left_out] for left_out in seeds)]
    *_, blocking = itertools.islice(curves(problem, **settings), TARGET_ROUNDS[-1])
    for overlapped in itertools.islice(curves(problem, overlap=True, **settings), MOST_ROUNDS):
        ratio, *partial = (speed_up(blocking, overlapped, group) for group in groups)
        if ratio and all(partial):
            break
    return best_so_far(blocking, seeds)[-1], ratio, (SEEDS - 1) ** 0.5 * statistics.pstdev(partial)


def sooner(names: list[str]) -> None:
    from auto_problems import CASES  # The sites' processes can do without its imports.

    print_header("Problem", "Algorithm", "Highest target", "Sooner by", "Standard error")
    for name in names:
        case = CASES[name]
        problem = case.problem(case.rate)
        for algorithm in ("local-sgd", "auto"):
            target, ratio, error = compare(problem, algorithm=algorithm, **case.settings)
            print_row(name, f"`{algorithm}`", f"{target:.1%}", f"{ratio:.2f}×", f"{error:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["busy", "sooner", "site"])
    parser.add_argument("rest", nargs="*", help="for `sooner`, names from auto_problems.py")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.what == "site":
        site(arguments.rest[0], int(arguments.rest[1]))
    elif arguments.what == "busy":
        busy()
    else:
        sooner(arguments.rest or PROBLEMS)


if __name__ == "__main__":
    main()
