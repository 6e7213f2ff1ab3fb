"""Reads of the history, each of bounded cost however long or wide the run is.

They share a process with training. So the long ones have SQLite build their JSON, which it does
without the interpreter lock, and all of them run off the event loop.
"""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Concatenate, Literal, ParamSpec, Protocol, TypeVar, get_args

from localsgd_common.status import Event, EventKind
from localsgd_server.storage.history import History
from localsgd_server.web.schema import CurveQuery, Page, RecentEvents, Timeline
from localsgd_server.web.timeline import make_timeline

PAGE_BYTES = 4 << 20
CURVE_POINTS = 512
CURVE_BYTES = 32 << 20
TIMELINE_ROUNDS = 12
TIMELINE_BYTES = 256 << 10
RECENT_EVENTS = 30
FAULTS: tuple[EventKind, ...] = (
    "lost", "late", "refused", "revoked", "rejected", "storage", "rollback", "failed",
)  # fmt: skip

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Reader(Protocol):
    """Runs a query on a run's history, off the event loop."""

    async def __call__(
        self,
        query: Callable[Concatenate[History, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result: ...


class HistoryReader:
    """A connection with one thread of its own, so readers queue and training keeps its threads."""

    def __init__(self, directory: Path) -> None:
        self._history = History(directory)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="history-reader")

    async def __call__(
        self,
        query: Callable[Concatenate[History, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        return await asyncio.wrap_future(self._thread.submit(query, self._history, *args, **kwargs))

    def close(self) -> None:
        self._history.database.interrupt()
        self._thread.shutdown(cancel_futures=True)
        self._history.close()


class PassingReader:
    """Opens the history for each query, so that any number of runs hold no file between them."""

    def __init__(self, directory: Callable[[], Path], thread: ThreadPoolExecutor) -> None:
        self._directory, self._thread = directory, thread

    async def __call__(
        self,
        query: Callable[Concatenate[History, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        def read(directory: Path) -> Result:
            with closing(History(directory)) as history:
                return query(history, *args, **kwargs)

        return await asyncio.wrap_future(self._thread.submit(read, self._directory()))


def page(history: History, table: Literal["rounds", "evaluations"], after: int, limit: int) -> str:
    """A `Page` of stored records as JSON. It ends early once it holds `PAGE_BYTES`."""
    query = f"SELECT round, json FROM {table} WHERE round > ? ORDER BY round"
    rows = history.database.execute(query, [after])
    items: list[str] = []
    size, more = 0, False
    for round, record in rows:
        if more := len(items) == limit or size >= PAGE_BYTES:
            break
        items.append(record)
        size += len(record)
        after = round
    rows.close()
    return f'{{"items":[{",".join(items)}],"next":{after if more else "null"}}}'


def event_page(history: History, after: int, limit: int) -> Page[Event]:
    events = history.events(after, limit + 1)
    return Page(items=events[:limit], next=events[limit - 1].id if len(events) > limit else None)


# A point is the first record at or after a multiple of :every, or the last one in the range.
_SAMPLE = """
    WITH RECURSIVE grid(mark) AS (
        SELECT :first
        UNION ALL SELECT (mark / :every + 1) * :every FROM grid WHERE mark < :last
    )
    SELECT json_group_array(json_object(
        'round', round, 'metrics', json_extract(record, '$.metrics'), {fields},
        'sites', max(
            ifnull(json_extract(record, '$.sites'), 0),
            (SELECT count(*) FROM json_each(record, '$.clients'))
        ),
        'covered', json((
            SELECT json_group_object(name, finite) FROM (
                SELECT name, count(value) AS finite FROM (
                    SELECT metric.key AS name, metric.value
                    FROM json_each(record, '$.clients') AS site,
                        json_each(site.value, '{metrics_of_site}') AS metric
                    UNION ALL SELECT metric.value, 1
                    FROM json_each(record, '$.summed') AS site, json_each(site.value) AS metric
                ) GROUP BY name
            )
        ))
    )) FROM (
        SELECT round, json AS record FROM {table} WHERE round IN (
            SELECT (SELECT min(round) FROM {table} WHERE round BETWEEN mark AND :last) FROM grid
            UNION SELECT max(round) FROM {table} WHERE round BETWEEN :first AND :last
        ) ORDER BY round
    )
"""
_SAMPLE_ROUNDS = _SAMPLE.format(
    table="rounds",
    metrics_of_site="$.metrics",
    fields="""
        'counted', json_array_length(record, '$.clients'),
        'local_steps', json_extract(record, '$.local_steps'),
        'drift', json_extract(record, '$.drift'),
        'heterogeneity', json_extract(record, '$.heterogeneity'),
        'clients', json(iif(:clients = '[]', '{}', (
            SELECT json_group_object(
                json_extract(value, '$.name'), json_extract(value, '$.metrics')
            ) FROM json_each(record, '$.clients')
            WHERE json_extract(value, '$.name') IN (SELECT value FROM json_each(:clients))
        )))
    """,
)
_SAMPLE_EVALUATIONS = _SAMPLE.format(
    table="evaluations",
    metrics_of_site="$",
    fields="""
        'worst', json_extract(record, '$.worst'),
        'central', json(ifnull(json_extract(record, '$.central'), '[]')),
        'clients', json((
            SELECT json_group_object(key, json(value)) FROM json_each(record, '$.clients')
            WHERE key IN (SELECT value FROM json_each(:clients))
        ))
    """,
)


def curves(history: History, wanted: CurveQuery) -> str:
    """`Curves` as JSON."""
    last = min(wanted.last, history.last_round())
    points = min(max(CURVE_BYTES // _round_bytes(history), 32), CURVE_POINTS)
    # A power of two, so that the points a reader already has stay on the grid as the run grows.
    every = 1 << (max(last - wanted.first, 0) // points).bit_length()
    values = {"last": last, "every": every, "clients": json.dumps(wanted.client)}

    def sample(query: str, start: int) -> str:
        row = history.database.execute(query, values | {"first": max(wanted.first, start)})
        return str(row.fetchone()[0])

    rounds = sample(_SAMPLE_ROUNDS, wanted.rounds_from)
    evaluations = sample(_SAMPLE_EVALUATIONS, wanted.evaluations_from)
    return f'{{"every":{every},"rounds":{rounds},"evaluations":{evaluations}}}'


def _round_bytes(history: History) -> int:
    query = "SELECT length(json) FROM rounds ORDER BY round DESC LIMIT 1"
    row = history.database.execute(query).fetchone()
    return row[0] if row else 1


def timeline(history: History) -> Timeline:
    count = min(max(TIMELINE_BYTES // _round_bytes(history), 1), TIMELINE_ROUNDS)
    return make_timeline(history.rounds(history.last_round() - count, count))


def newest(history: History) -> tuple[int, int]:
    """The last round and the last event: whether anything needs reading again."""
    (event,) = history.database.execute("SELECT max(id) FROM events").fetchone()
    return history.last_round(), event or 0


def recent_events(history: History) -> RecentEvents:
    def latest(*kinds: str) -> list[Event]:
        query = """
            SELECT * FROM events WHERE kind IN (SELECT value FROM json_each(?))
            ORDER BY id DESC LIMIT ?
        """
        rows = history.database.execute(query, [json.dumps(kinds), RECENT_EVENTS])
        return [Event(**dict(zip(Event.model_fields, row, strict=True))) for row in rows]

    others = set(get_args(EventKind)) - {*FAULTS, "decision"}
    return RecentEvents(
        faults=latest(*FAULTS), decisions=latest("decision"), others=latest(*others)
    )


def event_counts(history: History) -> dict[str, int]:
    return dict(history.database.execute("SELECT kind, count(*) FROM events GROUP BY kind"))
