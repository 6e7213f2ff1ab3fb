"""Runs the manual's shell blocks in the current folder, on free ports of the loopback."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from harness import free_port, wait_for


class Shell:
    def __init__(self):
        self.address, self.http = (f"127.0.0.1:{free_port()}" for _ in range(2))

    @contextmanager
    def running(self, script):
        """Yield the shell's process. Whatever it has started ends with the block."""
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "LOCALSGD_LISTEN": self.address,
            "LOCALSGD_HTTP": self.http,
            "no_proxy": "127.0.0.1",
        }
        for printed, ours in {"127.0.0.1:50051": self.address, "127.0.0.1:8000": self.http}.items():
            script = script.replace(printed, ours)
        command = ["bash", "-ec", script]
        with subprocess.Popen(command, env=environment, start_new_session=True) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def run(self, script):
        with self.running(script) as process:
            assert process.wait() == 0

    @contextmanager
    def serving(self, script):
        """Like `running`, for a script that ends in a server. Wait until that answers."""

        def answers():
            assert process.poll() is None, "the script has ended"
            with suppress(httpx.TransportError):
                return self.status()

        with self.running(script) as process:
            wait_for(answers, "the server")
            yield process

    def status(self):
        return httpx.get(f"http://{self.http}/status", trust_env=False).json()
