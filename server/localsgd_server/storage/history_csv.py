"""The history as CSV that a spreadsheet opens safely, in pieces of bounded size."""

import csv
import io
import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

from pydantic_core import from_json

from localsgd_common.status import ClientRound, Event, RoundRecord, sites_behind
from localsgd_server.storage.history import History

Table = Literal["rounds", "clients", "evaluations", "events"]
Row = Sequence[object]

_BATCH_BYTES = 256 << 10
_EVENT_BATCH = 1000
_NAMED_ABSENT = 20
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def history_csv(directory: Path, table: Table) -> Iterator[str]:
    """Yield the text of one table. No transaction stays open between pieces."""
    with closing(History(directory)) as history:
        text = io.StringIO()
        writer = csv.writer(text)
        for row in _TABLES[table](history):
            writer.writerow(spreadsheet_row(row))
            if text.tell() >= _BATCH_BYTES:
                yield text.getvalue()
                text.seek(0)
                text.truncate()
        yield text.getvalue()


def spreadsheet_row(row: Row) -> Row:
    return [_as_text(cell) if isinstance(cell, str) else cell for cell in row]


def _as_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a user's text as a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def _rounds(history: History) -> Iterator[Row]:
    last = history.last_round()
    columns = [name for name in RoundRecord.model_fields if name not in ("metrics", "summed")]
    metrics = _metric_names(history, "rounds, json_each(rounds.json, '$.metrics') AS metric")
    of_metrics = [f"{kind}.{name}" for kind in ("metrics", "covered") for name in metrics]
    yield [*columns, "absent", *of_metrics]
    known: set[str] = set()
    for record in _records(history, "rounds", last):
        counted = {client["name"]: client["metrics"] for client in record["clients"]}
        known.update(counted, record["missing"], record["rejected"])
        record["clients"], record["sites"] = len(counted), record.get("sites") or len(known)
        record["config"] = json.dumps(record.get("config", {}), ensure_ascii=False)
        record["missing"] = " ".join(record["missing"])
        record["rejected"] = " ".join(record["rejected"])
        yield [
            *map(record.get, columns),
            _names(known - counted.keys()),
            *map(record["metrics"].get, metrics),
            *(len(sites_behind(name, counted, record.get("summed", {}))) for name in metrics),
        ]


def _clients(history: History) -> Iterator[Row]:
    last = history.last_round()
    columns = [name for name in ClientRound.model_fields if name != "metrics"]
    metrics = _metric_names(
        history,
        "rounds, json_each(rounds.json, '$.clients') AS client,"
        " json_each(client.value, '$.metrics') AS metric",
    )
    yield ["round", *columns, *(f"metrics.{name}" for name in metrics)]
    for record in _records(history, "rounds", last):
        for client in record["clients"]:
            yield [record["round"], *map(client.get, columns), *map(client["metrics"].get, metrics)]


def _evaluations(history: History) -> Iterator[Row]:
    yield ["round", "client", "metric", "value", "covered", "sites", "absent"]
    known: set[str] = set()
    for record in _records(history, "evaluations", history.last_round()):
        clients, summed = record["clients"], record.get("summed", {})
        known.update(clients, record.get("absent", ()))
        for name, value in record["metrics"].items():
            coverage: Row = [None] * 3
            by_sites = any(name in each for each in (*clients.values(), *summed.values()))
            if by_sites and name not in record.get("central", ()):
                covered = sites_behind(name, clients, summed)
                sites = record.get("sites") or len(known)
                coverage = [len(covered), sites, _names(known - covered)]
            yield [record["round"], "", name, value, *coverage]
        for client, metrics in clients.items():
            for name, value in metrics.items():
                yield [record["round"], client, name, value, None, None, None]


def _names(sites: Collection[str]) -> str:
    return " ".join(sorted(sites)[:_NAMED_ABSENT])


def _events(history: History) -> Iterator[Row]:
    yield list(Event.model_fields)
    after = 0
    while events := history.events(after, _EVENT_BATCH):
        yield from (list(event.model_dump().values()) for event in events)
        after = events[-1].id


_TABLES = {"rounds": _rounds, "clients": _clients, "evaluations": _evaluations, "events": _events}


def _metric_names(history: History, source: str) -> list[str]:
    rows = history.database.execute(f"SELECT DISTINCT metric.key FROM {source} ORDER BY 1")
    return [name for (name,) in rows]


def _records(history: History, table: str, last: int) -> Iterator[dict[str, Any]]:
    """Stop at `last`: later rounds may have metrics that the header does not name."""
    query = (
        f"SELECT round, json FROM {table} WHERE round > ? AND round <= ? ORDER BY round LIMIT 64"
    )
    after = -1
    while rows := history.database.execute(query, [after, last]).fetchall():
        yield from (from_json(json) for _, json in rows)
        after = rows[-1][0]
