"""Run 10,000 rounds, and show that memory, threads, handles and disk stay flat. Linux only.

Every hundredth round one client's connection is cut, so that reconnects are soaked too.
"""

import argparse
from pathlib import Path

from forked import Forks
from paced_run import PacedRun
from processes import memory_mb
from proxy import Proxy
from tables import print_header, print_row

SETTINGS = {"algorithm": "scaffold", "outer": "momentum", "outer_momentum": 0.5, "local_steps": 1}
CUT_EVERY = 100
SAMPLES = 10
# What may be gained after the first sample. gRPC's thread pool grows and shrinks a little.
SLACK = {"MB": 10, "threads": 8, "handles": 8, "folder kB": 64}


def usage(pid: int | None) -> dict[str, float]:
    assert pid is not None
    threads, handles = (len(list(Path(f"/proc/{pid}/{part}").iterdir())) for part in ("task", "fd"))
    return {"MB": memory_mb(pid)[0], "threads": threads, "handles": handles}


def folder_kb(directory: Path, *, history: bool) -> float:
    files = (path for path in directory.rglob("*") if path.is_file())
    return sum(f.stat().st_size for f in files if f.name.startswith("history") == history) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10_000)
    rounds = parser.parse_args().rounds
    samples: list[dict[tuple[str, str], float]] = []
    with Forks() as forks:
        run = PacedRun(forks, SETTINGS | {"rounds": rounds + 1})
        with Proxy(run.settings["listen"]) as proxy:
            run.pace.allowed.value = 0
            run.start_coordinator()
            for name in run.names:
                run.start_client(name, proxy.address if name == "alice" else None)
            for round in range(CUT_EVERY, rounds + 1, CUT_EVERY):
                run.pace.allowed.value = round - 1
                proxy.cut()
                forks.wait_until(lambda at=round: run.pace.reached.value >= at, poll=0.05)
                if round % max(rounds // SAMPLES, CUT_EVERY):
                    continue
                sample = {
                    (name, what): value
                    for name in ("coordinator", "alice")
                    for what, value in usage(forks.children[name].pid).items()
                }
                sample["run", "folder kB"] = folder_kb(run.directory, history=False)
                if not samples:
                    print_header("Round", *map(" ".join, sample), "history kB")
                samples.append(sample)
                history = folder_kb(run.directory, history=True)
                print_row(round, *(f"{value:.0f}" for value in (*sample.values(), history)))
            run.finish()
    for key, first in samples[0].items():
        assert samples[-1][key] <= first + SLACK[key[1]], f"{' '.join(key)} grew"


if __name__ == "__main__":
    main()
