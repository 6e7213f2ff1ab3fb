"""How much of a slow link localsgd uses, over TLS, and whether a slow client holds up a fast one.

Needs root, and Debian's vde-switch and vde-wirefilter.
"""

import argparse
import dataclasses
import statistics
import sys
import time

from far_host import NEAR, add_far_host
from processes import keep_to_loopback
from systems import launch
from systems.case import Case
from tables import duration, print_header, print_row

TCP_ADDRESS = f"{NEAR}:5000"


def plain_tcp(case: Case, link: tuple[float, float]) -> float:
    with launch.processes_for(case) as processes:
        there = add_far_host(processes, *link)
        command = (sys.executable, "-m", "systems.plain_tcp")
        processes.start("server", *command, "server", TCP_ADDRESS)
        processes.wait_until(lambda: processes.log("server"))
        processes.start("client0", *there, *command, "client", TCP_ADDRESS)
        return launch.collect(case, processes, time.time(), ["server"]).median


def ours(case: Case, link: tuple[float, float] | None) -> tuple[float, list[float]]:
    """Return the median round and each client's median transfers. The last is behind `link`."""
    with launch.processes_for(case) as processes:
        if link:
            prefixes = {launch.client_names(case)[-1]: add_far_host(processes, *link)}
            timing = launch.run_ours(case, processes, {}, NEAR, prefixes)
        else:
            timing = launch.run_ours(case, processes, {})
        by_client = zip(
            *(each.clients for each in launch.stored_rounds(processes)[1:]), strict=True
        )
    return timing.median, [statistics.median(r.transfer_seconds for r in own) for own in by_client]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=float, default=100)
    parser.add_argument("--round-trip-ms", type=float, default=100)
    parser.add_argument("--megabytes", type=float, default=20, help="the model's size")
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    keep_to_loopback()
    link = args.megabits, args.round_trip_ms
    alone = Case(clients=1, megabytes=args.megabytes, tensors=120, rounds=args.rounds)

    tcp_round = plain_tcp(alone, link)
    our_round, (beside_slow, _) = ours(dataclasses.replace(alone, clients=2), link)
    print_header("Over the slow link", "Model down and up", "Mbit/s", "Share of plain TCP")
    for name, seconds in [("Plain TCP", tcp_round), ("localsgd, a whole round", our_round)]:
        rate = 2 * 8 * args.megabytes / seconds
        print_row(name, duration(seconds), f"{rate:.1f}", f"{tcp_round / seconds:.0%}")

    _, (by_itself,) = ours(alone, None)
    print_header("A client on loopback", "Its download and upload")
    print_row("by itself", duration(by_itself))
    print_row("beside the client on the slow link", duration(beside_slow))


if __name__ == "__main__":
    main()
