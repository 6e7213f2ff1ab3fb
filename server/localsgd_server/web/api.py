"""The routes. Handlers are coroutines, so that the run is touched only from its own loop."""

import asyncio
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer
from prometheus_client import generate_latest
from pydantic import BaseModel
from pydantic_core import to_json

from localsgd_common.errors import StorageError
from localsgd_common.files import open_to_discard
from localsgd_common.status import ClientState, ClientStatus, Evaluation, Event, RoundRecord, Status
from localsgd_server.storage.history_csv import Table, history_csv
from localsgd_server.web import queries
from localsgd_server.web.feed import Feed
from localsgd_server.web.prometheus import RunCollector
from localsgd_server.web.queries import Reader
from localsgd_server.web.schema import (
    LARGEST,
    Change,
    CurveQuery,
    Curves,
    Liveness,
    Page,
    Refusal,
    Timeline,
)
from localsgd_server.web.view import RunView

_DOWNLOAD = ".download-"

After = Annotated[int, Query(ge=-1, le=LARGEST, description="The `next` of the previous page.")]
Limit = Annotated[int, Query(ge=1, le=1000)]


class JsonText(Response):
    """JSON that is already encoded. Pydantic has written each non-finite number in it as null."""

    media_type = "application/json"


class EventStream(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(self, feed: Feed, status_code: int = 200) -> None:
        super().__init__(feed.frames(), status_code, {"X-Accel-Buffering": "no"})


class MetricsText(Response):
    media_type = "text/plain; version=0.0.4"


class CsvStream(StreamingResponse):
    media_type = "text/csv"


class ByteStream(StreamingResponse):
    media_type = "application/octet-stream"


@dataclass(frozen=True)
class Watched:
    """The run that a request is about."""

    view: RunView
    read: Reader
    feed: Feed


FindRun = Callable[..., Awaitable[Watched]]
"""A FastAPI dependency, which may take the run's name from the path."""


def watching_routes(find: FindRun) -> APIRouter:
    found = Depends(find)
    routes = APIRouter(tags=["watch"], dependencies=[found])

    @routes.get("/status", response_model=Status)
    async def status(run: Watched = found) -> Response:
        """The run at this moment."""
        return JsonText(run.view.status().model_dump_json())

    @routes.get("/healthz")
    async def health() -> Liveness:
        """Answers while the coordinator is alive, whatever the state of the run."""
        return Liveness()

    @routes.get("/clients", response_model=Page[ClientStatus])
    async def clients(
        run: Watched = found,
        after: After = 0,
        limit: Limit = 1000,
        state: ClientState | None = None,
    ) -> Response:
        """The clients in order of name, or those in one state."""
        wanted = [each for each in run.view.status().clients if state in (None, each.state)]
        return page_of(sorted(wanted, key=lambda client: client.name), after, limit)

    @routes.get("/rounds", response_model=Page[RoundRecord])
    async def rounds(run: Watched = found, after: After = 0, limit: Limit = 100) -> Response:
        """Committed rounds after round `after`. A page ends early once it holds 4 MiB."""
        return JsonText(await run.read(queries.page, "rounds", after, limit))

    @routes.get("/evaluations", response_model=Page[Evaluation])
    async def evaluations(run: Watched = found, after: After = -1, limit: Limit = 100) -> Response:
        """Evaluations after round `after`. A page ends early once it holds 4 MiB."""
        return JsonText(await run.read(queries.page, "evaluations", after, limit))

    @routes.get("/log", response_model=Page[Event])
    async def log(run: Watched = found, after: After = 0, limit: Limit = 100) -> Response:
        """Every recorded event: joins, faults, controls and decisions."""
        return JsonText((await run.read(queries.event_page, after, limit)).model_dump_json())

    @routes.get("/curves", response_model=Curves)
    async def curves(wanted: Annotated[CurveQuery, Query()], run: Watched = found) -> Response:
        """About 500 evenly spaced points at most, from round `first` to round `last`."""
        return JsonText(await run.read(queries.curves, wanted))

    @routes.get("/timeline", response_model=Timeline)
    async def timeline(run: Watched = found) -> Response:
        """Time spent computing, transferring and waiting lately, and who holds the run up."""
        return JsonText((await run.read(queries.timeline)).model_dump_json())

    @routes.get("/events", response_class=EventStream)
    async def events(run: Watched = found) -> Response:
        """Server-sent `source`, `status`, `timeline`, `log` and `clock` events, as they change.

        Each replaces the last of its kind, so a reader that falls behind skips to the newest.
        """
        return EventStream(run.feed)

    @routes.get("/history.csv", response_class=CsvStream)
    async def history(run: Watched = found, table: Table = "rounds") -> Response:
        """One table of the history."""
        await run.read(queries.newest)  # Once the reply has begun, it is too late to refuse.
        return CsvStream(
            history_csv(run.view.directory, table), headers=_attachment(f"{table}.csv")
        )

    @routes.get("/metrics", response_class=MetricsText)
    async def metrics(run: Watched = found) -> Response:
        """Prometheus metrics."""
        return MetricsText(await run_metrics(run))

    return routes


def refusal(description: str) -> dict[str, Any]:
    """Describe an error to OpenAPI. As a `model`, it would take the media type of a success."""
    content = {"application/json": {"schema": Refusal.model_json_schema()}}
    return {"description": description, "content": content}


def steering_router() -> APIRouter:
    """Return an empty router for what needs the token."""
    # The guard around the whole app checks the token. This only describes it to OpenAPI.
    token = Depends(HTTPBearer(auto_error=False, scheme_name="token"))
    return APIRouter(
        tags=["steer"], dependencies=[token], responses={409: refusal("This cannot be done now.")}
    )


def steering_routes(find: FindRun) -> APIRouter:
    found = Depends(find)
    routes = steering_router()
    one_export = asyncio.Lock()

    @routes.post("/pause", response_model=Status)
    async def pause(run: Watched = found) -> Response:
        """Commit no round until resumed. Clients finish their local steps and wait."""
        run.view.pause()
        return JsonText(run.view.status().model_dump_json())

    @routes.post("/resume", response_model=Status)
    async def resume(run: Watched = found) -> Response:
        """Carry on after a pause."""
        run.view.resume()
        return JsonText(run.view.status().model_dump_json())

    @routes.post("/stop", response_model=Status)
    async def stop(run: Watched = found) -> Response:
        """Finish the run early, with the last committed model."""
        run.view.stop()
        return JsonText(run.view.status().model_dump_json())

    @routes.patch("/settings", response_model=Status)
    async def change(change: Change, run: Watched = found) -> Response:
        """Change `rounds`, `local_steps` or `config` for the rounds that have not begun."""
        if changes := {name: value for name, value in change if value}:
            run.view.change(changes)
        return JsonText(run.view.status().model_dump_json())

    @routes.get("/model", response_class=ByteStream)
    async def model(run: Watched = found) -> Response:
        """The last committed model, as safetensors."""
        try:
            # The folder goes as soon as the file is open, so a broken download leaves nothing.
            async with one_export:
                with tempfile.TemporaryDirectory(
                    prefix=_DOWNLOAD, dir=run.view.directory, ignore_cleanup_errors=True
                ) as folder:
                    path = Path(folder, "model.safetensors")
                    await run.view.export(path)
                    size, file = path.stat().st_size, open_to_discard(path)
        except OSError as error:
            raise StorageError(f"cannot prepare the download: {error.strerror}") from error
        headers = _attachment(path.name) | {"Content-Length": str(size)}
        return ByteStream(_chunks(file), headers=headers)

    return routes


def page_of(items: Sequence[BaseModel], after: int, limit: int) -> Response:
    start = max(after, 0)
    end = start + limit
    return JsonText(
        to_json(
            {"items": items[start:end], "next": end if end < len(items) else None},
            inf_nan_mode="null",
        )
    )


async def run_metrics(run: Watched) -> bytes:
    counts = await run.read(queries.event_counts)
    holdup = (await run.read(queries.timeline)).holdup
    return generate_latest(RunCollector(run.view.status(), counts, holdup))


def remove_unfinished_downloads(directory: Path) -> None:
    """A kill while a download was being prepared leaves a whole model behind."""
    for folder in directory.glob(f"{_DOWNLOAD}*"):
        shutil.rmtree(folder, ignore_errors=True)


def _attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(1 << 20):
            yield chunk
