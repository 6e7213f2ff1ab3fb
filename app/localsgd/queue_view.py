"""A hub's queue in the terminal."""

import sys
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from localsgd.queueing import follow
from localsgd.terminal import LineThrottle
from localsgd.wording import number, printable
from localsgd_common.errors import RunFailedError
from localsgd_common.hub import QueuedRun
from localsgd_server.storage.stored_status import is_running


def print_runs(directory: Path, runs: Iterable[QueuedRun]) -> None:
    table = Table("Run", "State", "Round", "Metric", "Values", "Note", box=None, pad_edge=False)
    for run in runs:
        table.add_row(*map(Text, _cells(run)))
    console = Console()
    # In a pipe a row stays on one line.
    (console if console.is_terminal else Console(width=10_000)).print(table)
    warn_if_stopped(directory)


def warn_if_stopped(directory: Path) -> None:
    if not is_running(directory):
        print(f"The queue waits until `localsgd hub --dir {directory}` is up.", file=sys.stderr)


def watch_runs(directory: Path, name: str | None, as_json: bool = False) -> None:
    """Print a line for each change until all are over. Raise if one fails or is cancelled."""
    warn_if_stopped(directory)
    throttles: dict[str, LineThrottle] = {}
    for runs in follow(directory, name):
        for run in runs:
            if run.is_over and name is None and run.name not in throttles:
                continue  # Of a whole hub, what ended earlier is no news.
            if throttles.setdefault(run.name, LineThrottle()).allows(run.state, _cells(run)):
                line = " | ".join(filter(None, _cells(run)))
                print(run.model_dump_json() if as_json else line, flush=True)
        if all(run.is_over for run in runs):
            break
    if unfinished := [r.name for r in runs if r.name in throttles and r.state != "finished"]:
        raise RunFailedError(f"{', '.join(unfinished)} did not finish")


def _cells(run: QueuedRun) -> list[str]:
    metric = run.metric if run.metric in run.metrics else next(iter(run.metrics), None)
    is_plain = run.state == "finished" and not run.incomplete and run.round == run.rounds
    cells = [
        run.name,
        "incomplete" if run.state == "finished" and run.incomplete else run.state,
        f"{run.round}/{run.rounds}",
        f"{metric} {number(run.metrics[metric])}" if metric else "",
        " ".join(f"{key}={value}" for key, value in run.varied.items()),
        "" if is_plain else run.reason,
    ]
    return [printable(cell) for cell in cells]
