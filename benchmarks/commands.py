"""Time the commands that should answer at once, and a restart after `kill -9`, at 4 × 45 MB."""

import statistics
import time
from contextlib import closing

from localsgd_server.storage.history import History
from processes import HOST, LOCALSGD, Processes, free_ports, keep_to_loopback
from systems import launch
from systems.case import Case
from tables import duration, print_header, print_row

CASE = Case(clients=4, megabytes=45, tensors=120, rounds=10)
KILL_AFTER_ROUND = 3


def committed(processes: Processes) -> int:
    with closing(History(processes.folder / "run")) as history:
        return history.last_round()


def time_restart(processes: Processes, http: str) -> float:
    """Return the seconds from the restart until the next round is in the history."""
    address = f"{HOST}:{free_ports(1)[0]}"
    server = launch.server_command(CASE, address, {"insecure": True, "http": http})
    processes.start("server", *server)
    processes.wait_for_port(int(http.partition(":")[2]))
    for index, name in enumerate(launch.client_names(CASE)):
        processes.start(name, *launch.OUR_CLIENT, "client", index, address)
    processes.wait_until(lambda: committed(processes) >= KILL_AFTER_ROUND, poll=0.05)
    processes.kill("server")
    # The round after the last recorded one may be on disk already, so wait for one more.
    before, started = committed(processes), time.time()
    processes.start("server", *server)
    processes.wait_until(lambda: committed(processes) > before + 1, poll=0.05)
    seconds = time.time() - started
    launch.collect(CASE, processes, started, launch.client_names(CASE))
    processes.wait_for_exit(*launch.client_names(CASE))
    return seconds


def time_command(processes: Processes, title: str, arguments: list[object], repeats: int) -> None:
    """`{}` in an argument stands for the number of the repeat."""
    commands = ([str(each).format(repeat) for each in arguments] for repeat in range(repeats))
    times = [processes.run("command", LOCALSGD, *command) for command in commands]
    print_row(f"`localsgd {title}`", duration(statistics.median(times)))


def time_hub(processes: Processes) -> None:
    port, http = free_ports(2)
    address, folder = f"{HOST}:{port}", ["--dir", "hub"]
    processes.start(
        "hub", LOCALSGD, "hub", *folder, "--listen", address, "--http", f"{HOST}:{http}"
    )
    processes.wait_for_port(http)
    for command, *arguments in [
        ["invite", "site{}", "--address", address],
        ["submit", "--name", "run{}", "--rounds", 5],
        ["runs"],
        ["cancel", "run{}"],
        ["revoke", "site{}"],
    ]:
        time_command(processes, str(command), [command, *arguments, *folder], 5)


def main() -> None:
    keep_to_loopback()
    http = f"{HOST}:{free_ports(1)[0]}"
    print_header("Command", "Time")
    with launch.processes_for(CASE) as processes:
        seconds = time_restart(processes, http)
        print_row("`localsgd server` after `kill -9`, until two more rounds", duration(seconds))
        for title, arguments, repeats in [
            ("--help", ["--help"], 5),
            ("server --help", ["server", "--help"], 5),
            ("status URL", ["status", f"http://{http}"], 5),
            ("status --dir RUN", ["status", "--dir", "run"], 5),
            ("export", ["export", "--dir", "run", "--out", "exported.safetensors"], 1),
            ("history", ["history", "--dir", "run"], 5),
            ("compare RUN", ["compare", "run"], 5),
        ]:
            time_command(processes, title, arguments, repeats)
        processes.kill("server")
        time_command(processes, "rollback", ["rollback", "--dir", "run", "--round", 8], 1)
        time_hub(processes)


if __name__ == "__main__":
    main()
