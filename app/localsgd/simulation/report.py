"""Progress while simulations run, and their table, files and plots afterwards."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from localsgd.plots import Line, Panel, draw
from localsgd.simulation.problem import Problem
from localsgd.simulation.result import Point, Result
from localsgd.simulation.simulator import simulate
from localsgd.wording import number, printable
from localsgd_common.errors import StorageError
from localsgd_common.settings import Settings

Row = dict[str, float | str | None]


def simulate_with_progress(label: str, problem: Problem, **options: Any) -> Result:
    """Show a bar on a terminal, and one line when the run is done."""
    console = Console(stderr=True)
    rounds = int(options.get("rounds", Settings().rounds))
    limit = options.get("time_limit", float("inf"))
    with Progress(console=console, transient=True, disable=not console.is_interactive) as bar:
        task = bar.add_task(label, total=1)

        def advance(point: Point) -> None:
            bar.update(task, completed=max(point.record.round / rounds, point.time / limit))

        result = simulate(problem, on_round=advance, **options)
    console.print(Text(f"{label}: {result.failure or f'{len(result.points):,} rounds'}"))
    if result.left_out:
        first, count = result.left_out[0], len(result.left_out)
        where = f"first client {first.client}'s in round {first.round}"
        console.print(Text(f"{label}: updates left out: {count:,}, {where} ({first.reason})"))
    return result


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise StorageError(f"cannot write to {folder}: {error.strerror}") from None


def write_report(results: Mapping[str, Result], folder: Path) -> None:
    """Write summary.csv, rounds.csv and curves.png for runs of one problem, given by label."""
    rounds = [
        {"run": label} | _round_row(point, result)
        for label, result in results.items()
        for point in result.points
    ]
    first = next(iter(results.values()))
    metric = first.settings.metric or next((m for r in results.values() for m in r.metrics), None)
    by_round = {label: curve(result, metric, timed=False) for label, result in results.items()}
    by_time = {label: curve(result, metric, timed=True) for label, result in results.items()}
    name, clock = metric or "training loss", f"time in steps; a round costs {first.round_cost:g}"
    with writing_to(folder):
        write_csv(folder / "summary.csv", summary(results))
        write_csv(folder / "rounds.csv", rounds)
        draw(folder / "curves.png", [Panel("round", name, by_round), Panel(clock, name, by_time)])


def curve(result: Result, metric: str | None, *, timed: bool) -> Line:
    """Return a metric, or else the training loss, against rounds or against time."""
    found = [
        (point.time if timed else point.record.round, value)
        for point in result.points
        if (value := point.metrics.get(metric) if metric else point.record.metrics["loss"])
        is not None
    ]
    return [x for x, _ in found], [y for _, y in found]


def summary(results: Mapping[str, Result]) -> list[Row]:
    rows = []
    for label, result in results.items():
        row: Row = {"run": label, "rounds": len(result.points)}
        if result.points:
            last = result.points[-1]
            row |= {"time": round(last.time), "last H": last.record.local_steps, **result.metrics}
            row |= {"training loss": last.record.metrics["loss"], "drift": last.record.drift}
        row |= {"spent ε": max(result.epsilon.values())} if result.epsilon else {}
        row |= {"left out": len(result.left_out)} if result.left_out else {}
        rows.append(row | ({"failure": "diverged"} if result.failure else {}))
    return rows


def print_table(rows: Sequence[Row]) -> None:
    def cell(value: float | str | None) -> Text:
        if isinstance(value, int):
            return Text(f"{value:,}")
        return Text(number(value) if isinstance(value, float) else value or "")

    columns = _columns(rows)
    table = Table(box=None)
    for place, column in enumerate(columns):
        table.add_column(Text(printable(column)), justify="right" if place else "left")
    for row in rows:
        table.add_row(*(cell(row.get(column)) for column in columns))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, _columns(rows))
        writer.writeheader()
        writer.writerows(rows)


def _columns(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _round_row(point: Point, result: Result) -> Row:
    shown = {
        "round", "local_steps", "drift", "heterogeneity", "heterogeneity_biased",
        "correction_strength", "outer_momentum", "decision", "advice",
    }  # fmt: skip
    row: Row = {"time": point.time, **point.metrics, "training loss": point.record.metrics["loss"]}
    left_out = (each.client for each in result.left_out if each.round == point.record.round)
    row["left out"] = " ".join(map(str, left_out))
    return point.record.model_dump(include=shown) | row
