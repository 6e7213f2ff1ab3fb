"""Run one case on one system, with a process for the server and for each client, and time it."""

import contextlib
import dataclasses
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from localsgd_common.status import RoundRecord
from localsgd_server.federation.invites import create_invite
from localsgd_server.storage.history import History
from processes import HOST, LOCALSGD, Processes, free_ports
from systems.case import Case

OUR_CLIENT = (sys.executable, "-m", "systems.our_client")
# For some clients by name, a command through which they are started.
Prefixes = Mapping[str, Sequence[str]]


@dataclasses.dataclass(frozen=True)
class Timing:
    rounds: list[float]
    """The seconds of each round but the first."""
    start_up: float
    """Seconds from starting the server to the end of the first round."""
    server_mb: float
    client_mb: float

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def mean(self) -> float:
        return statistics.mean(self.rounds)


@contextlib.contextmanager
def processes_for(case: Case) -> Iterator[Processes]:
    with Processes() as processes:
        processes.env |= case.environment(processes.folder)
        yield processes


def client_names(case: Case) -> list[str]:
    return [f"client{index}" for index in range(case.clients)]


def read_reports(processes: Processes, names: list[str]) -> list[dict[str, Any]]:
    paths = [processes.folder / f"{name}.report" for name in names]
    processes.wait_until(lambda: all(path.exists() for path in paths))
    return [json.loads(path.read_text()) for path in paths]


def collect(case: Case, processes: Processes, launched: float, names: list[str]) -> Timing:
    """Check the reports of `names`. A round has ended when the last of them says so."""
    reports = read_reports(processes, names)
    if not all(report["right"] and len(report["round_ends"]) == case.rounds for report in reports):
        raise RuntimeError(f"{case}: a round is missing or the model is wrong")
    if len({report.get("digest") for report in reports}) > 1:
        raise RuntimeError(f"{case}: the clients hold different models")
    ends = [max(times) for times in zip(*(each["round_ends"] for each in reports), strict=True)]
    sampled = max(processes.peak_mb[name] for name in client_names(case))
    return Timing(
        rounds=[later - earlier for earlier, later in itertools.pairwise(ends)],
        start_up=ends[0] - launched,
        server_mb=processes.peak_mb["server"],
        client_mb=max(report.get("peak_mb", sampled) for report in reports),
    )


def server_command(case: Case, address: str, settings: Mapping[str, object]) -> list[object]:
    """Return a `localsgd server` that stays, so that its peak memory can be read at the end."""
    (http_port,) = free_ports(1)
    values = {
        "dir": "run",
        "listen": address,
        "http": f"{HOST}:{http_port}",
        "clients": case.clients,
        "min_clients": case.clients,
        "rounds": case.rounds,
        "local_steps": 1,
        **settings,
    }
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in values.items()]
    return [LOCALSGD, "server", "--stay", *flags]


def invite(processes: Processes, names: list[str], address: str) -> list[str]:
    """Write an invite for each name, and return their paths."""
    for name in names:
        path = processes.folder / f"{name}.invite"
        create_invite(processes.folder / "run", name, address, out=path)
    return [f"{name}.invite" for name in names]


def start_ours(
    case: Case,
    processes: Processes,
    settings: Mapping[str, object],
    host: str = HOST,
    prefixes: Prefixes | None = None,
    client: Sequence[str] = OUR_CLIENT,
) -> float:
    """Start the server and the clients, and return the time of that."""
    (port,) = free_ports(1)
    address, names = f"{host}:{port}", client_names(case)
    insecure = settings.get("insecure")
    targets = [address] * case.clients if insecure else invite(processes, names, address)
    launched = time.time()
    processes.start("server", *server_command(case, address, settings))
    for index, name in enumerate(names):
        prefix = (prefixes or {}).get(name, ())
        processes.start(name, *prefix, *client, "client", index, targets[index])
    return launched


def run_ours(case: Case, processes: Processes, *how: Any) -> Timing:
    """Train to the end, with the arguments of `start_ours`."""
    return collect(case, processes, start_ours(case, processes, *how), client_names(case))


def time_ours(case: Case, **settings: object) -> Timing:
    with processes_for(case) as processes:
        return run_ours(case, processes, settings)


def time_auto(case: Case) -> Timing:
    """Time `auto` over TLS. Its sites step on gradients, and every timed round must correct."""
    case = dataclasses.replace(case, gradients=True, exact=False)
    with processes_for(case) as processes:
        timing = run_ours(case, processes, {"algorithm": "auto"})
        if not all(record.correction_strength for record in stored_rounds(processes)[1:]):
            raise RuntimeError(f"{case}: `auto` stopped correcting")
        return timing


def stored_rounds(processes: Processes) -> list[RoundRecord]:
    with contextlib.closing(History(processes.folder / "run")) as history:
        return history.rounds()


def memory_without_us(case: Case) -> float:
    """Return the peak memory of a client's loop when it joins nothing."""
    with processes_for(case) as processes:
        processes.start("alone", *OUR_CLIENT, "alone")
        return float(read_reports(processes, ["alone"])[0]["peak_mb"])


def start_streams(
    case: Case,
    processes: Processes,
    python: object,
    module: str,
    host: str = HOST,
    prefixes: Prefixes | None = None,
) -> float:
    """Start a module that has the roles `server ADDRESS` and `client ADDRESS INDEX`."""
    processes.env |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    (port,) = free_ports(1)
    launched = time.time()
    processes.start("server", python, "-m", module, "server", f"{host}:{port}")
    processes.wait_for_port(port, host)
    for index, name in enumerate(client_names(case)):
        prefix = (prefixes or {}).get(name, ())
        processes.start(name, *prefix, python, "-m", module, "client", f"{host}:{port}", index)
    return launched


def time_streams(case: Case, python: object, module: str) -> Timing:
    with processes_for(case) as processes:
        return collect(case, processes, start_streams(case, processes, python, module), ["server"])


def start_nvflare(
    case: Case,
    processes: Processes,
    python: Path,
    module: str = "systems.nvflare_job",
    host: str = HOST,
    prefixes: Prefixes | None = None,
) -> float:
    """Start a module that has the roles `prepare HOST PORT` and `submit`."""
    folder = str(processes.folder)
    path = os.pathsep.join([str(python.parent), os.environ["PATH"]])
    processes.env |= {"PATH": path, "HOME": folder, "TMPDIR": folder}
    (port,) = free_ports(1)
    processes.run("prepare", python, "-m", module, "prepare", host, port)

    def start_site(name: str) -> None:
        script = f"{folder}/kits/{name}/startup/sub_start.sh"
        processes.start(name, *(prefixes or {}).get(name, ()), "bash", script, "--once")

    launched = time.time()
    start_site("server")
    processes.wait_for_port(port, host)
    for name in client_names(case):
        start_site(name)
    processes.start("submit", python, "-m", module, "submit")
    return launched


def time_nvflare(case: Case, python: Path) -> Timing:
    with processes_for(case) as processes:
        return collect(case, processes, start_nvflare(case, processes, python), ["server"])
