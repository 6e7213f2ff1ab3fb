"""Kill coordinators and clients with SIGKILL, and cut connections, at random moments.

    python benchmarks/chaos.py coordinator    # the model must have an undisturbed run's bits
    python benchmarks/chaos.py clients        # the run must finish, with every client on its model
    python benchmarks/chaos.py cost           # how long a client that stays dead holds the run up

Each exits with an error if a case fails. The faults are shared out among the cases.
"""

import argparse
import random
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from forked import Forks
from paced_run import PacedRun
from proxy import Proxy
from tables import print_header, print_row

ROUNDS_PER_FAULT = 5
SMALL, LARGE = 16, 800  # The large model has 2.6 MB, so it streams while it is being saved.
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "local-sgd": (LARGE, {}),
    "scaffnew": (SMALL, {"algorithm": "scaffnew"}),
    "scaffold-sampled-int8": (
        SMALL,
        {"algorithm": "scaffold", "clients_per_round": 3, "compression": "int8"},
    ),
    "diloco-top-k": (LARGE, {"algorithm": "diloco", "compression": "top-k"}),
    "fedadam-median": (SMALL, {"algorithm": "fedadam", "aggregate": "median"}),
    "auto": (SMALL, {"algorithm": "auto"}),
}


def moments(run: PacedRun, count: int, dice: random.Random) -> Iterator[None]:
    """Pause `count` times, spread over the run, each at a random point of a round."""
    for index in range(count):
        run.pace.allowed.value = (index + 1) * ROUNDS_PER_FAULT - 1
        first = max(run.pace.reached.value + 1, index * ROUNDS_PER_FAULT)
        run.reach(first)
        began = time.monotonic()
        run.reach(min(first + 1, run.pace.allowed.value))
        time.sleep(dice.uniform(0, 1.5) * max(time.monotonic() - began, 0.005))
        yield


def kill_coordinators(case: str, kills: int, dice: random.Random) -> Counter[str]:
    width, settings = CASES[case]
    at_start = kills // 5
    settings = settings | {"rounds": (kills - at_start) * ROUNDS_PER_FAULT + 1}
    with Forks() as forks:
        undisturbed = PacedRun(forks, settings, width, "undisturbed")
        undisturbed.start()
        expected = undisturbed.finish()

        run = PacedRun(forks, settings, width)
        run.pace.allowed.value = 0
        run.start()
        done: Counter[str] = Counter()

        def kill(when: str) -> None:
            assert forks.kill("coordinator") == -signal.SIGKILL, "it had already ended"
            done[when] += 1
            run.start_coordinator()

        twice = set(dice.sample(range(kills - at_start), at_start))
        for index, _ in enumerate(moments(run, kills - at_start, dice)):
            kill("in a round")
            if index in twice:
                time.sleep(dice.uniform(0, 1))
                kill("within a second of starting")
        assert run.finish() == expected, "the model differs from the undisturbed run's"
        assert not any(record.missing or record.rejected for record in run.rounds())
        return done + Counter(rounds=settings["rounds"])


def disturb_clients(case: str, faults: int, dice: random.Random) -> Counter[str]:
    width, settings = CASES[case]
    with Forks() as forks, ExitStack() as stack:
        run = PacedRun(forks, settings | {"rounds": faults * ROUNDS_PER_FAULT + 1}, width)
        proxies = {name: stack.enter_context(Proxy(run.settings["listen"])) for name in run.names}

        def start(name: str) -> None:
            # Half of the clients come back with nothing of their own.
            state = forks.folder / "state" if name in run.names[:2] else None
            run.start_client(name, proxies[name].address, state_dir=state)

        run.pace.allowed.value = 0
        run.start_coordinator()
        for name in run.names:
            start(name)
        done: Counter[str] = Counter()
        for index, _ in enumerate(moments(run, faults, dice)):
            name = dice.choice(run.names)
            if index % 2:
                proxies[name].cut()
                done["cuts"] += 1
            else:
                assert forks.kill(name) == -signal.SIGKILL, "it had already ended"
                start(name)
                done["kills"] += 1
        # A client that is still starting when the run ends would find no coordinator.
        forks.wait_until(lambda: run.connected() == set(run.names), poll=0.05)
        run.finish()
        records = run.rounds()
        assert not any(record.rejected for record in records)
        short = sum(bool(record.missing) for record in records)
        return done + Counter({"rounds": len(records), "with a client missing": short})


def cost_of_a_death() -> float:
    """Return the seconds from a client's death until ten more rounds are done."""
    with Forks() as forks:
        run = PacedRun(forks, {"rounds": 10**6})
        run.start()
        run.reach(10)
        began = time.monotonic()
        forks.kill(run.names[-1])
        run.reach(run.pace.reached.value + 10)
        return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("victim", choices=["coordinator", "clients", "cost"])
    parser.add_argument("--faults", type=int, default=240)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.victim == "cost":
        print(f"A killed client held the run up for {cost_of_a_death():.1f} s.")
        return
    disturb = kill_coordinators if arguments.victim == "coordinator" else disturb_clients
    outcome = "bit-identical" if arguments.victim == "coordinator" else "finished"
    print_header("Case", "Counts", "Outcome")
    for case in arguments.cases:
        dice = random.Random(f"{arguments.seed}/{case}")
        counts = disturb(case, -(-arguments.faults // len(arguments.cases)), dice)
        print_row(case, ", ".join(f"{count} {what}" for what, count in counts.items()), outcome)


if __name__ == "__main__":
    main()
