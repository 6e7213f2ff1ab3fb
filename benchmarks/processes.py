"""Start, watch and stop the processes of a benchmark. Linux only: memory is read from /proc.

with Processes() as processes:
    (port,) = free_ports(1)
    processes.start("server", LOCALSGD, "server", "--dir", "run", "--listen", f"{HOST}:{port}")
    processes.wait_for_port(port)
    ...
    processes.wait_for_exit("server")
"""

import collections
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

HOST = "127.0.0.1"
BENCHMARKS = Path(__file__).resolve().parent
LOCALSGD = Path(sys.executable).with_name("localsgd")
POLL_SECONDS = 0.25
_ISOLATED = "BENCHMARK_ISOLATED"


def keep_to_loopback() -> None:
    """Start this script again in a network namespace that holds nothing but loopback."""
    if _ISOLATED not in os.environ:
        command = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        os.execvpe("unshare", [*command, *sys.orig_argv], os.environ | {_ISOLATED: "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for sock in sockets:
            sock.bind((HOST, 0))
        return [sock.getsockname()[1] for sock in sockets]


def memory_mb(pid: int) -> tuple[float, float]:
    """Return a process's resident memory now and at its peak, or zeros if it has gone."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        fields = dict(line.split()[:2] for line in lines if line.startswith("Vm"))
        return int(fields["VmRSS:"]) * 1024 / 1e6, int(fields["VmHWM:"]) * 1024 / 1e6
    except (OSError, KeyError):
        return 0.0, 0.0


class Processes:
    """Named children in a temporary `folder`, on one thread each, all ended on the way out.

    `peak_mb[name]` is the peak resident memory of a child with its descendants, as sampled
    while waiting. A child that fails, or a wait past `timeout`, raises and prints the logs.
    """

    def __init__(self, env: Mapping[str, str] | None = None, timeout: float = 600) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="localsgd-benchmark-"))
        self.env = {
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(BENCHMARKS),
            **(env or {}),
        }
        self.children: dict[str, subprocess.Popen[bytes]] = {}
        self.peak_mb: dict[str, float] = collections.defaultdict(float)
        self._deadline = time.monotonic() + timeout

    def __enter__(self) -> Self:
        self._on_terminate = signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        names = sorted(self.children, key=lambda name: not self.children[name].poll())
        for name in names:
            self.kill(name)
        if error_type is not None:
            for name in names[:3]:
                print(f"--- {name} ---\n{self.log(name)[-2000:]}", file=sys.stderr)
        shutil.rmtree(self.folder)
        signal.signal(signal.SIGTERM, self._on_terminate)

    def start(self, name: str, *command: object) -> subprocess.Popen[bytes]:
        with (self.folder / f"{name}.log").open("ab") as log:
            self.children[name] = subprocess.Popen(
                [str(part) for part in command],
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        return self.children[name]

    def run(self, name: str, *command: object) -> float:
        """Run a command to its end, and return the seconds that it took."""
        started = time.perf_counter()
        if self.start(name, *command).wait():
            raise RuntimeError(f"{name} exited with status {self.children[name].returncode}")
        return time.perf_counter() - started

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def kill(self, name: str) -> None:
        """End a child and its descendants at once. That does not count as a failure."""
        child = self.children[name]
        if child.poll() is None:
            for pid in self._trees()[name]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        child.wait()
        del self.children[name]

    def wait_until(self, done: Callable[[], object], poll: float = POLL_SECONDS) -> None:
        while True:
            failed = [name for name, child in self.children.items() if child.poll()]
            finished = done()
            self._sample_memory()
            if finished:
                return
            if failed:
                status = self.children[failed[0]].returncode
                raise RuntimeError(f"{failed[0]} exited with status {status}")
            if time.monotonic() > self._deadline:
                raise TimeoutError("the benchmark ran out of time")
            time.sleep(poll)

    def wait_for_exit(self, *names: str) -> None:
        self.wait_until(lambda: all(self.children[name].poll() == 0 for name in names))

    def wait_for_port(self, port: int, host: str = HOST) -> None:
        def listening() -> bool:
            with socket.socket() as sock:
                return sock.connect_ex((host, port)) == 0

        self.wait_until(listening, poll=0.05)

    def _trees(self) -> dict[str, list[int]]:
        by_parent = collections.defaultdict(list)
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError, IndexError):
                parent = int(stat.read_text().rpartition(")")[2].split()[1])
                by_parent[parent].append(int(stat.parent.name))
        trees = {name: [child.pid] for name, child in self.children.items() if child.poll() is None}
        for tree in trees.values():
            for pid in tree:
                tree.extend(by_parent[pid])
        return collections.defaultdict(list, trees)

    def _sample_memory(self) -> None:
        for name, tree in self._trees().items():
            now, peaks = zip(*map(memory_mb, tree), strict=True)
            self.peak_mb[name] = max(self.peak_mb[name], sum(now), *peaks)
