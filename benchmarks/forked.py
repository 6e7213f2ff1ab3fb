"""Real coordinator and client processes that start at once, for runs that kill hundreds of them.

Each is forked from a parent that has imported torch and localsgd but has never started gRPC.
"""

import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = [
    "torch._dynamo",  # The first optimizer imports it.
    "localsgd.cli",
    "localsgd.commands.server",
    "localsgd.terminal",
    "localsgd_client.run",
    "localsgd_server.federation.host",
]
PATIENCE_SECONDS = 240


class Forks:
    """Named children in a temporary `folder`, all ended on the way out."""

    def __init__(self, patience: float = PATIENCE_SECONDS) -> None:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        CONTEXT.set_forkserver_preload(PRELOADED)
        self.folder = Path(tempfile.mkdtemp(prefix="localsgd-faults-"))
        self.children: dict[str, BaseProcess] = {}
        self._patience = patience

    def __enter__(self) -> Self:
        self._on_terminate = signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for name in list(self.children):
            self.kill(name)
        if error_type is not None:
            for log in sorted(self.folder.glob("*.log")):
                print(f"--- {log.stem} ---\n{self.log(log.stem)[-1500:]}", file=sys.stderr)
        shutil.rmtree(self.folder)
        signal.signal(signal.SIGTERM, self._on_terminate)

    def start(self, name: str, function: Callable[..., object], *arguments: object) -> None:
        log = self.folder / f"{name}.log"
        log.touch()
        self.children[name] = CONTEXT.Process(target=_run, args=[log, function, *arguments])
        self.children[name].start()

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def kill(self, name: str, number: int = signal.SIGKILL) -> int | None:
        """Send a signal, and return the child's exit status."""
        child = self.children[name]
        if child.pid and child.is_alive():
            os.kill(child.pid, number)
        return self.reap(name)

    def reap(self, name: str) -> int | None:
        """Wait for a child to end in any way, and return its exit status."""
        self.children[name].join(self._patience)
        if (status := self.children[name].exitcode) is None:
            raise TimeoutError(f"{name} did not end")
        self.children.pop(name).close()
        return status

    def wait_until(self, done: Callable[[], object], poll: float = 0.002) -> None:
        """Raise if a child fails meanwhile."""
        deadline = time.monotonic() + self._patience
        while not done():
            for name, child in self.children.items():
                if child.exitcode:
                    raise RuntimeError(f"{name} exited with status {child.exitcode}")
            if time.monotonic() > deadline:
                raise TimeoutError("the run is stuck")
            time.sleep(poll)

    def wait_for_exit(self) -> None:
        self.wait_until(lambda: all(c.exitcode == 0 for c in self.children.values()), poll=0.02)


def coordinator(directory: Path, settings: Mapping[str, Any]) -> None:
    """Be `localsgd server`, with these settings as flags."""
    from localsgd.cli import main

    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    sys.argv = ["localsgd", "server", f"--dir={directory}", *flags]
    main()


def _run(log: Path, function: Callable[..., object], *arguments: object) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    function(*arguments)
