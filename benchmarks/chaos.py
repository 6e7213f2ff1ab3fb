"""Kill coordinators and clients with SIGKILL, and cut connections, at random moments.

    python benchmarks/chaos.py coordinator    # the model must have an undisturbed run's bits
    python benchmarks/chaos.py clients        # the run must finish, with every client on its model
    python benchmarks/chaos.py rollbacks      # it must also reach an undisturbed run's loss
    python benchmarks/chaos.py cost           # how long a client that stays dead holds the run up

Each exits with an error if a case fails. The faults are shared out among the cases. With `--secure`
the same algorithms run under secure aggregation, without the settings that it refuses.
"""

import argparse
import random
import signal
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from forked import Forks
from localsgd_server.storage.rollback import roll_back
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
SECURE_CASES = {
    f"secure-{algorithm}": (width, {"algorithm": algorithm, "secure_aggregation": True})
    for algorithm, width in [
        ("local-sgd", LARGE),
        ("scaffnew", SMALL),
        ("scaffold", SMALL),
        ("diloco", LARGE),
        ("fedadam", SMALL),
        ("auto", SMALL),
    ]
}
OVERLAP_CASES = {
    "overlap-auto": (SMALL, {"algorithm": "auto", "overlap": True}),
    "overlap-int8": (LARGE, {"compression": "int8", "overlap": True}),
}
ALL_CASES = CASES | SECURE_CASES | OVERLAP_CASES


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
    width, settings = ALL_CASES[case]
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
    width, settings = ALL_CASES[case]
    with Forks() as forks, ExitStack() as stack:
        run = PacedRun(forks, settings | {"rounds": faults * ROUNDS_PER_FAULT + 1}, width)
        proxies = {name: stack.enter_context(Proxy(run.settings["listen"])) for name in run.names}

        def start(name: str) -> None:
            # Half of the clients come back with nothing of their own but their keys and shares.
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


def roll_back_at_random(case: str, faults: int, dice: random.Random) -> Counter[str]:
    """Mix rollbacks by the operator with wild steps at one site, and at all, which blow it up."""
    width, settings = ALL_CASES[case]
    least = 3 if case in SECURE_CASES else 2
    settings = settings | {"rounds": (faults + 12) * ROUNDS_PER_FAULT, "min_clients": least}
    with Forks() as forks:
        undisturbed = PacedRun(forks, settings, width, "undisturbed")
        undisturbed.start()
        undisturbed.finish()

        run = PacedRun(forks, settings, width)
        run.pace.allowed.value = 0
        run.start()

        def go_back() -> None:
            forks.kill("coordinator")
            roll_back(run.directory, dice.randint(0, run.pace.reached.value))
            run.start_coordinator()

        def spoil(count: int) -> None:
            for index in dice.sample(range(len(run.names)), count):
                run.pace.spoilt[index] = 1

        def has_reached(round: int) -> bool:
            with suppress(OSError):  # The coordinator may be starting.
                if (status := run.ask("status"))["state"] == "paused":
                    assert "blew up" in status["reason"], status["reason"]
                    done["blow-ups undone"] += 1
                    run.ask("resume", "POST")
                return bool(status["round"] >= round)
            return False

        done: Counter[str] = Counter()
        kinds = [
            ("rollbacks", go_back),
            ("wild steps", lambda: spoil(1)),
            ("wild rounds", lambda: spoil(len(run.names))),
        ]
        for index in range(faults + 2):
            first = (index + 1) * ROUNDS_PER_FAULT
            run.pace.allowed.value = first + ROUNDS_PER_FAULT - 1
            forks.wait_until(partial(has_reached, first), poll=0.01)
            if index < faults:
                time.sleep(dice.uniform(0, 0.03))
                kind, fault = kinds[index % len(kinds)]
                fault()
                done[kind] += 1
        run.finish()
        found, expected = (
            statistics.mean(record.metrics["loss"] or 0 for record in each.rounds()[-20:])
            for each in (run, undisturbed)
        )
        assert found < 1.25 * expected, f"the loss is {found}, and {expected} without faults"
        return done + Counter({"% of the undisturbed loss": round(100 * found / expected)})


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


VICTIMS = {
    "coordinator": (kill_coordinators, "bit-identical"),
    "clients": (disturb_clients, "finished"),
    "rollbacks": (roll_back_at_random, "finished"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("victim", choices=[*VICTIMS, "cost"])
    parser.add_argument("--faults", type=int, default=240)
    cases = parser.add_mutually_exclusive_group()
    cases.add_argument("--cases", nargs="+", choices=ALL_CASES, default=list(CASES))
    cases.add_argument("--secure", action="store_const", dest="cases", const=list(SECURE_CASES))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.victim == "cost":
        print(f"A killed client held the run up for {cost_of_a_death():.1f} s.")
        return
    disturb, outcome = VICTIMS[arguments.victim]
    print_header("Case", "Counts", "Outcome")
    for case in arguments.cases:
        dice = random.Random(f"{arguments.seed}/{case}")
        counts = disturb(case, -(-arguments.faults // len(arguments.cases)), dice)
        print_row(case, ", ".join(f"{count} {what}" for what, count in counts.items()), outcome)


if __name__ == "__main__":
    main()
