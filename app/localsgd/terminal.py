"""Logs and progress for the commands: bars on a terminal, and lines anywhere else."""

import json
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from typing import Protocol, TypeVar

from rich.console import Console, RenderableType
from rich.filesize import decimal
from rich.live import Live

from localsgd.status_view import bars, run_progress, run_report
from localsgd.wording import finished_without, printable, status_line
from localsgd_common.status import Status

POLL_SECONDS = 0.25
LOGGED_FIELDS = {"state", "reason", "round", "rounds", "metrics", "coverage", "estimated_finish"}
LINE_SECONDS = 5.0
"""The least time between two plain lines, unless the state has changed."""

Snapshot = TypeVar("Snapshot")
Transfer = tuple[str, int, int]

logger = logging.getLogger("localsgd.progress")


class ClientRun(Protocol):
    @property
    def round(self) -> int: ...

    @property
    def rounds(self) -> int: ...

    @property
    def transfer(self) -> Transfer | None: ...


class _PlainFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{printable(record.message)}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _StandardError:
    """Looks up `sys.stderr` on each write: rich replaces it to keep lines above its bars."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)

    def flush(self) -> None:
        sys.stderr.flush()


def configure_logging(json_logs: bool) -> None:
    """Send our logs, and everyone's warnings, to standard error. Only commands call this."""
    handler = logging.StreamHandler(_StandardError())
    handler.setFormatter(_JsonFormatter() if json_logs else _PlainFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("localsgd").setLevel(logging.INFO)
    logging.captureWarnings(json_logs)


class LineThrottle:
    """Lets through each change of state, and any other change once in `LINE_SECONDS`."""

    def __init__(self) -> None:
        self._state: object = None
        self._snapshot: object = None
        self._time = -math.inf

    def allows(self, state: object, snapshot: object, *, last: bool = False) -> bool:
        due = last or time.monotonic() - self._time >= LINE_SECONDS
        if state == self._state and (snapshot == self._snapshot or not due):
            return False
        self._state, self._snapshot, self._time = state, snapshot, time.monotonic()
        return True


def watch_run(read_status: Callable[[], Status | None]) -> AbstractContextManager[None]:
    """Show a coordinator's progress. `read_status` is called from another thread."""
    throttle = LineThrottle()

    def log(status: Status, last: bool) -> None:
        if throttle.allows(status.state, _news(status), last=last):
            fields = json.loads(status.model_dump_json(include=LOGGED_FIELDS))
            level = logging.WARNING if finished_without(status) else logging.INFO
            logger.log(level, "%s", status_line(status), extra={"fields": fields})

    return _watch(read_status, run_progress, log)


def watch_client(run: ClientRun) -> AbstractContextManager[None]:
    """Show a client's rounds, and its transfers when they are long enough to see."""
    throttle = LineThrottle()
    previous: tuple[int, str] | None = None

    def read() -> tuple[int, int, Transfer | None] | None:
        nonlocal previous
        round, transfer = run.round, run.transfer
        earlier, previous = previous, (round, transfer[0]) if transfer else None
        return (
            (round, run.rounds, transfer if earlier == previous else None) if run.rounds else None
        )

    def rows(snapshot: tuple[int, int, Transfer | None]) -> list[tuple[str, float, str]]:
        round, rounds, transfer = snapshot
        found = [("round", round / rounds, f"{round}/{rounds}")]
        if transfer:
            direction, done, total = transfer
            found.append((direction, done / max(total, 1), f"{decimal(done)} of {decimal(total)}"))
        return found

    def log(snapshot: tuple[int, int, Transfer | None], last: bool) -> None:
        if throttle.allows("joined", snapshot, last=last):
            line = " | ".join(f"{label} {text}" for label, _, text in rows(snapshot))
            logger.info("%s", line, extra={"fields": {"round": snapshot[0], "rounds": snapshot[1]}})

    return _watch(read, lambda snapshot: bars(rows(snapshot)), log)


@contextmanager
def _watch(
    read: Callable[[], Snapshot | None],
    draw: Callable[[Snapshot], RenderableType],
    log: Callable[[Snapshot, bool], None],
) -> Iterator[None]:
    console = Console(stderr=True)
    json_logs = any(isinstance(h.formatter, _JsonFormatter) for h in logging.root.handlers)
    # Results on standard output must reach their pipe, not the terminal that shows the bars.
    live = Live(console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty())
    stop = threading.Event()

    def poll() -> None:
        last = False
        while not last:
            last = stop.wait(POLL_SECONDS)
            if (snapshot := read()) is None:
                continue
            if live.is_started:
                live.update(draw(snapshot), refresh=True)
            else:
                log(snapshot, last)

    if console.is_interactive and not json_logs:
        live.start()
    thread = threading.Thread(target=poll, name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        live.stop()


def show_statuses(statuses: Iterable[Status], as_json: bool) -> None:
    """Show each status on standard output: redrawn in place on a terminal, or else as lines."""
    console = Console()
    if console.is_interactive and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            for status in statuses:
                live.update(run_report(status, with_bar=True), refresh=True)
        return
    throttle = LineThrottle()
    for status in statuses:
        if throttle.allows(status.state, _news(status)):
            print(status.model_dump_json() if as_json else status_line(status), flush=True)


def _news(status: Status) -> object:
    return status.round, status.rounds, status.reason, status.metrics, status.coverage
