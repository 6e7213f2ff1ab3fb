"""What watching costs a real run: `/status` latency, open dashboards and stalled readers.

A dashboard here makes the page's requests without drawing anything, as if its browser were on
another machine. Twenty browsers on the coordinator's own cores would measure the browsers.
"""

import argparse
import contextlib
import http.client
import json
import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from processes import HOST, free_ports
from systems import launch
from systems.case import Case
from tables import duration, print_header, print_row

READERS = 20
CURVES_SECONDS = 2.0  # REFRESH_MS in the dashboard's curves.js.


def get(connection: http.client.HTTPConnection, path: str) -> bytes:
    connection.request("GET", path)
    reply = connection.getresponse()
    if reply.status != 200:
        raise RuntimeError(f"{path} answered {reply.status}")
    return reply.read()


def fetch(port: int, path: str) -> Any:
    with contextlib.closing(http.client.HTTPConnection(HOST, port)) as connection:
        return json.loads(get(connection, path))


@contextlib.contextmanager
def training(megabytes: float) -> Iterator[tuple[int, Path]]:
    """Yield the HTTP port and the folder of an endless run of four clients, once it is warm."""
    case = Case(clients=4, megabytes=megabytes, tensors=4 if megabytes < 1 else 120, rounds=10**9)
    with launch.processes_for(case) as processes:
        port, http_port = free_ports(2)
        settings = {"insecure": True, "http": f"{HOST}:{http_port}"}
        processes.start("server", *launch.server_command(case, f"{HOST}:{port}", settings))
        for index, name in enumerate(launch.client_names(case)):
            processes.start(name, *launch.OUR_CLIENT, "client", index, f"{HOST}:{port}")
        processes.wait_for_port(http_port)
        processes.wait_until(lambda: fetch(http_port, "/status")["round"] >= 1)
        yield http_port, processes.folder / "run"


def request(port: int, path: str, token: str = "") -> socket.socket:
    connection = socket.create_connection((HOST, port))
    headers = f"Host: {HOST}\r\nAuthorization: Bearer {token}\r\n"
    connection.sendall(f"GET {path} HTTP/1.1\r\n{headers}\r\n".encode())
    return connection


@contextlib.contextmanager
def dashboards(port: int) -> Iterator[None]:
    stop, loaded = threading.Event(), threading.Barrier(READERS + 1, timeout=60)
    clients = "&".join(f"client=client{index}" for index in range(4))

    def dashboard() -> None:
        connection = http.client.HTTPConnection(HOST, port)
        with request(port, "/events") as events, contextlib.closing(connection):
            points = json.loads(get(connection, f"/curves?{clients}"))["rounds"]
            loaded.wait()
            while not stop.wait(CURVES_SECONDS):
                if b"event: status" not in events.recv(1 << 22):
                    raise RuntimeError("a dashboard got no status")
                path = f"/curves?{clients}&rounds_from={points[-1]['round']}"
                points = json.loads(get(connection, path))["rounds"]

    with ThreadPoolExecutor(READERS) as threads:
        readers = [threads.submit(dashboard) for _ in range(READERS)]
        try:
            loaded.wait()
            yield
        finally:
            stop.set()
    for reader in readers:
        reader.result()


@contextlib.contextmanager
def stalled_readers(port: int, folder: Path) -> Iterator[None]:
    """Readers that ask for the feed, one for the model and one for Plotly, and never read."""
    token = (folder / "access/token").read_text().strip()
    paths = ["/events"] * (READERS - 2) + ["/model", "/static/plotly.min.js"]
    with contextlib.ExitStack() as stack:
        for path in paths:
            stack.enter_context(request(port, path, token)).recv(1)
        yield


def round_seconds(port: int, window: float) -> float:
    """The mean time between the commits that fall in the next `window` seconds."""
    first = fetch(port, "/status")["round"] + 1
    time.sleep(window)
    while (last := fetch(port, "/status")["round"]) <= first:
        time.sleep(window / 4)
    start, end = (fetch(port, f"/rounds?after={n - 1}&limit=1")["items"][0] for n in (first, last))
    return float(end["finished_at"] - start["finished_at"]) / (last - first)


def print_slowdown(megabytes: float, stalled: bool, pairs: int, window: float) -> None:
    with training(megabytes) as (port, folder):
        watchers: Callable[[], AbstractContextManager[None]] = (
            (lambda: stalled_readers(port, folder)) if stalled else (lambda: dashboards(port))
        )
        # Each watched window lies between two others, so that a drifting machine cancels out.
        alone, watched = [round_seconds(port, window)], []
        for _ in range(pairs):
            with watchers():
                watched.append(round_seconds(port, window))
            alone.append(round_seconds(port, window))
    changes = [each / statistics.mean(alone[i : i + 2]) - 1 for i, each in enumerate(watched)]
    print_row(
        f"4 × {megabytes:g} MB",
        duration(statistics.mean(alone)),
        duration(statistics.mean(watched)),
        f"{statistics.mean(changes):+.1%} ± {statistics.stdev(changes) / pairs**0.5:.1%}",
    )


def print_latency(megabytes: float, seconds: float) -> None:
    """A request is due every 20 ms, from 20 readers in turn. Each is timed from when it was due,
    so a stall counts in full, and so does the time that the reader itself waits for a core.
    """

    def read(turn: int) -> list[float]:
        latencies = []
        with contextlib.closing(http.client.HTTPConnection(HOST, port)) as connection:
            connection.connect()
            for index in range(turn, int(seconds / 0.02), READERS):
                due = start + 0.02 * index
                time.sleep(max(due - time.perf_counter(), 0))
                get(connection, "/status")
                latencies.append(time.perf_counter() - due)
        return latencies

    with training(megabytes) as (port, _), ThreadPoolExecutor(READERS) as threads:
        first, start = fetch(port, "/status")["round"], time.perf_counter() + 0.5
        latencies = [each for part in threads.map(read, range(READERS)) for each in part]
        rounds = fetch(port, "/status")["round"] - first
    marks = statistics.quantiles(latencies, n=100, method="inclusive")
    times = map(duration, (marks[49], marks[98], max(latencies)))
    print_row(f"4 × {megabytes:g} MB", len(latencies), rounds, *times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["latency", "dashboards", "stalled"])
    parser.add_argument("--megabytes", type=float, nargs="+", help="model sizes")
    parser.add_argument("--seconds", type=float, help="of latency, or of one window of rounds")
    parser.add_argument("--pairs", type=int, default=10, help="windows with and without readers")
    options = parser.parse_args()
    if options.measure == "latency":
        print_header("Run", "Requests", "Rounds", "Median", "99th percentile", "Worst")
        for megabytes in options.megabytes or [500]:
            print_latency(megabytes, options.seconds or 30)
    else:
        print_header("Run", "Round alone", f"With {READERS} readers", "Change ± standard error")
        for megabytes in options.megabytes or [0.1, 45]:
            stalled = options.measure == "stalled"
            print_slowdown(megabytes, stalled, options.pairs, options.seconds or 4.2)


if __name__ == "__main__":
    main()
