"""One start of a site's command, with all its processes. None of them outlives the agent."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import filelock

from localsgd_client.oversight.turn import Turn

STOP_SECONDS = 20.0
"""How long a command has between SIGTERM and SIGKILL."""
# It leads the command's process group, and kills it when the pipe from the agent closes. That
# happens however the agent ends.
_WARDEN = """import os, signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.read(0, 1)
os.killpg(0, signal.SIGKILL)"""


class Command:
    """Started without a shell. Its output is the agent's own, and is never read."""

    def __init__(self, words: Sequence[str], turn: Turn) -> None:
        """Raise OSError if it cannot be started."""
        self._group: int | None = None
        self._kill_at: float | None = None
        with ExitStack() as held:
            held.callback(turn.lease.unlink, missing_ok=True)
            held.enter_context(filelock.FileLock(turn.lease, timeout=0))
            if sys.platform != "win32":
                warden = [sys.executable, "-I", "-S", "-c", _WARDEN]
                process = subprocess.Popen(warden, stdin=subprocess.PIPE, process_group=0)
                self._group = held.enter_context(process).pid
            self._process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                env=os.environ | turn.variables(),
                process_group=self._group,
            )
            self._held = held.pop_all()

    @property
    def is_stopping(self) -> bool:
        return self._kill_at is not None

    def stop(self) -> None:
        """Ask it to end. `poll` kills it if it takes too long."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + STOP_SECONDS
            self._signal(signal.SIGTERM)

    def poll(self) -> int | None:
        """Return the exit code, or minus the signal, once it has ended. `close` must follow."""
        if self._kill_at is not None and time.monotonic() > self._kill_at:
            self._kill()
        return self._process.poll()

    def close(self) -> None:
        """Kill whatever is left of it."""
        with self._held:
            self._kill()
            self._process.wait()

    def _kill(self) -> None:
        self._signal(getattr(signal, "SIGKILL", signal.SIGTERM))
        self._process.kill()  # It may have left the group.

    def _signal(self, number: int) -> None:
        if self._group is None:
            self._process.send_signal(number)
            return
        # The warden has not been waited for, so no other group can have its number.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._group, number)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"its command exited with code {code}"
    return f"its command was ended by signal {-code} ({signal.strsignal(-code)})"
