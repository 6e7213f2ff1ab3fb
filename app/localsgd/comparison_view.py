"""A comparison of runs as a table, as CSV and as a picture."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import JsonValue
from rich.cells import cell_len
from rich.filesize import decimal

from localsgd.wording import duration, number, printable, spent
from localsgd_common.errors import SettingsError, StorageError
from localsgd_server.storage.history import History
from localsgd_server.storage.history_csv import spreadsheet_row
from localsgd_server.web import queries
from localsgd_server.web.comparison import Comparison
from localsgd_server.web.outcome import LOGGED, Outcome, Score
from localsgd_server.web.schema import CurveQuery, Curves

if TYPE_CHECKING:
    from localsgd.plots import Panel

DRAWN_RUNS = 12
VALUE_LETTERS = 40


def table_lines(comparison: Comparison) -> Iterator[str]:
    """One line for each run, however narrow the terminal, and then the caveats."""
    runs, metric = comparison.runs, comparison.metric
    others = dict.fromkeys(name for run in runs for name in run.metrics if name != metric)
    columns: dict[str, list[str]] = {
        "run": [run.name + " *" * bool(run.caveats) for run in runs],
        **{name: [_setting(run, name) for run in runs] for name in comparison.differing},
        "state": [run.state for run in runs],
        "rounds done": [str(run.round) for run in runs],
        f"best {metric}": [_score(run.best) for run in runs],
        f"final {metric}": [_score(run.final, run.round) for run in runs],
        **{f"final {name}": [_last(run, name) for run in runs] for name in others},
        "ε": ["" if run.epsilon is None else spent(run.epsilon) for run in runs],
        "time": [duration(run.seconds) if run.round else "" for run in runs],
        "traffic": [decimal(run.bytes) if run.bytes else "" for run in runs],
    }
    shown = [
        [printable(cell) or "-" for cell in (heading, *cells)]
        for heading, cells in columns.items()
        if any(cells)
    ]
    widths = [max(map(cell_len, column)) + 2 for column in shown]
    for row in zip(*shown, strict=True):
        cells = zip(row, widths, strict=True)
        yield "".join(cell + " " * (width - cell_len(cell)) for cell, width in cells).rstrip()
    yield ""
    better = "higher" if comparison.mode == "max" else "lower"
    yield printable(
        f"Ranked by {metric}; {better} is better." if metric else "No run has a metric."
    )
    for run in runs:
        if run.caveats:
            yield printable(f"* {run.name}: {_caveats(run)}")


def as_csv(comparison: Comparison) -> str:
    metrics = dict.fromkeys(name for run in comparison.runs for name in run.metrics)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([
        "run", *(f"settings.{name}" for name in comparison.differing), "state", "round", "rounds",
        "metric", "best", "best_round", "final", "final_round",
        *(f"metrics.{name}" for name in metrics), "epsilon", "seconds", "bytes", "caveats",
    ])  # fmt: skip
    for run in comparison.runs:
        given = (run.settings.get(name) for name in comparison.differing)
        settings = [_text(value) if isinstance(value, list | dict) else value for value in given]
        scores = [(s.value, s.round) if s else (None, None) for s in (run.best, run.final)]
        writer.writerow(spreadsheet_row([
            run.name, *settings, run.state, run.round, run.rounds, comparison.metric, *scores[0],
            *scores[1], *map(run.metrics.get, metrics), run.epsilon, run.seconds, run.bytes,
            _caveats(run),
        ]))  # fmt: skip
    return text.getvalue()


def draw_curves(comparison: Comparison, path: Path) -> None:
    """Draw the metric of the comparison, and beside it the logged loss, for the best runs."""
    from localsgd.plots import FORMATS, draw  # matplotlib takes most of a second.

    if path.suffix.lower() not in FORMATS:
        raise SettingsError(f"the name of a plot must end in one of {', '.join(FORMATS)}")
    runs = [run for run in comparison.runs if run.folder and run.metrics]
    if not (runs and comparison.metric):
        raise SettingsError("there is nothing to draw: no run has logged or evaluated a metric")
    curves = {
        _label(run, comparison): _read_curves(run.folder) for run in runs[:DRAWN_RUNS] if run.folder
    }
    wanted = dict.fromkeys([comparison.metric, f"{LOGGED}loss"])
    panels = [_panel(name, curves) for name in wanted if any(name in run.metrics for run in runs)]
    remarks = [
        f"The first {DRAWN_RUNS} of {len(runs)} runs." * (len(runs) > DRAWN_RUNS),
        "A ring marks a value that lacks a site." * any(panel.rings for panel in panels),
    ]
    try:
        draw(path, panels, " ".join(remarks).strip())
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None


def _read_curves(folder: Path) -> Curves:
    with closing(History(folder)) as history:
        return Curves.model_validate_json(queries.curves(history, CurveQuery()))


def _panel(metric: str, curves: dict[str, Curves]) -> "Panel":
    from localsgd.plots import Panel

    name, lines, rings = metric.removeprefix(LOGGED), {}, {}
    for label, sample in curves.items():
        history = sample.evaluations if name == metric else sample.rounds
        points = [point for point in history if name in point.metrics]
        values = [float("nan") if (v := point.metrics[name]) is None else v for point in points]
        lines[label] = [point.round for point in points], values
        if partial := [i for i, p in enumerate(points) if 0 < p.covered.get(name, 0) < p.sites]:
            rings[label] = partial
    return Panel("round", printable(metric), lines, rings=rings)


def _label(run: Outcome, comparison: Comparison) -> str:
    settings = ", ".join(
        f"{name.removeprefix('config.')}={_setting(run, name) or '-'}"
        for name in comparison.differing[:3]
    )
    marks = ", ".join(dict.fromkeys(caveat.mark for caveat in run.caveats))
    return printable("  ".join(filter(None, [run.name, settings, marks and f"({marks})"])))


def _caveats(run: Outcome) -> str:
    return "; ".join(caveat.text for caveat in run.caveats)


def _text(value: JsonValue) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _setting(run: Outcome, name: str) -> str:
    """Long values, such as paths, tend to differ at their ends."""
    text = "" if (value := run.settings.get(name)) is None else _text(value)
    half = VALUE_LETTERS // 2
    return text if len(text) <= VALUE_LETTERS else f"{text[:half]}…{text[-half:]}"


def _score(score: Score | None, last_round: int | None = None) -> str:
    if score is None:
        return ""
    return number(score.value) + (f" (round {score.round})" if score.round != last_round else "")


def _last(run: Outcome, metric: str) -> str:
    return number(run.metrics[metric]) if metric in run.metrics else ""
