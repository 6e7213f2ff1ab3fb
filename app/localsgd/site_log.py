"""A site's log, and the terms of a run, in words. The coordinator's text is escaped."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from localsgd.wording import printable
from localsgd_client.oversight.log import Entry, RunLog

_OUTCOMES = ("declined", "refused", "failed")
_STATES = (*_OUTCOMES, "joined", "exited", "finished", "stopped")


@dataclass
class RunSummary:
    log: RunLog
    time: str = ""
    name: str = ""
    state: str = ""
    updates: int = 0
    nbytes: int = 0

    def __str__(self) -> str:
        sent = f"{self.updates:,} updates, {decimal(self.nbytes)} sent"
        return printable(f"{self.time}  {self.log.run_id}  {self.state:8}  {sent}  {self.name!r}")


def summarise(log: RunLog) -> RunSummary:
    summary = RunSummary(log)
    for entry in log.read():
        event, summary.time = entry["event"], summary.time or entry["time"]
        if event == "offered":
            summary.name, summary.state = str(entry.get("name")), event
        elif event == "sent" and isinstance(nbytes := entry.get("bytes"), int):
            summary.nbytes += nbytes
            summary.updates += "steps" in entry.get("report", ())
        elif event in ("asking", "started") or (
            event in _STATES and summary.state not in _OUTCOMES
        ):
            summary.state = event
    return summary


def terms_lines(name: str, task: str, terms: Mapping[str, Any]) -> Iterator[str]:
    """Show every term, with those that are left out at zero spelt out where it matters."""
    yield printable(f"The run {name!r}" + (f", for the task {task!r}" if task else ""))
    shown: dict[str, Any] = {"rounds": "0: it only evaluates", "local_steps": "auto"}
    if not terms.get("rounds") or terms.keys() & {"local_epochs", "round_seconds"}:
        del shown["local_steps"]
    shown["secure_aggregation"] = "yes" if terms.get("secure_sites") else "no"
    for key, value in (shown | dict(terms)).items():
        yield printable(f"  {key:20}{value if isinstance(value, str) else _text(value)}")


def entry_lines(entry: Entry) -> Iterator[str]:
    fields = {key: value for key, value in entry.items() if key not in ("format", "time", "event")}
    head = f"{entry['time']}  {entry['event']:10}"
    if entry["event"] == "offered" and isinstance(terms := fields.get("terms"), dict):
        first, *rest = terms_lines(fields.get("name", ""), fields.get("task", ""), terms)
        yield from (printable(head) + first, *rest)
        return
    if isinstance(report := fields.pop("report", None), dict):
        fields |= report
    shown = {key: value for key, value in fields.items() if value is not False and value != ""}
    told = (f"{key} {_text(value)}" for key, value in shown.items())
    yield printable(head + ", ".join(told)).rstrip()


def _text(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
