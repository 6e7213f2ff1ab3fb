"""Time 0.1 MB rounds with up to a thousand invited clients over TLS, from one load generator."""

import argparse
import resource
import sys
import time

import psutil

from processes import HOST, free_ports, keep_to_loopback
from systems import launch
from systems.case import Case
from tables import duration, print_header, print_row


def measure(case: Case) -> None:
    with launch.processes_for(case) as processes:
        (port,) = free_ports(1)
        address = f"{HOST}:{port}"
        launch.invite(processes, launch.client_names(case), address)
        launched = time.time()
        server = processes.start("server", *launch.server_command(case, address, {}))
        processes.wait_for_port(port)
        before = sum(psutil.Process(server.pid).cpu_times()[:2])
        processes.start("crowd", sys.executable, "-m", "systems.crowd")
        timing = launch.collect(case, processes, launched, ["crowd"])
        cpu_seconds = sum(psutil.Process(server.pid).cpu_times()[:2]) - before
    print_row(
        f"{case.clients:,}",
        duration(timing.median),
        duration(timing.median / case.clients),
        duration(cpu_seconds / case.rounds / case.clients),
        duration(timing.start_up),
        f"{timing.server_mb:,.0f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[100, 300, 1000])
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    keep_to_loopback()
    # The generator holds a socket for each client.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    print_header(
        *("Clients", "Median round", "Per client", "Server CPU per client and round, with joining"),
        *("Start-up", "Server MB"),
    )
    for clients in args.clients:
        measure(Case(clients, megabytes=0.1, tensors=1, rounds=args.rounds))


if __name__ == "__main__":
    main()
