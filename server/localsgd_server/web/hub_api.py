"""A hub's routes. Those of a single run are under /runs/NAME."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Response
from prometheus_client import generate_latest

from localsgd_common.errors import SettingsError, StorageError
from localsgd_common.hub import HubStatus, QueuedRun, QueueState, StandingSite, Submission
from localsgd_server.web.api import (
    After,
    EventStream,
    JsonText,
    Limit,
    MetricsText,
    Watched,
    page_of,
    run_metrics,
    steering_router,
    steering_routes,
    watching_routes,
)
from localsgd_server.web.app import empty_app, web_page
from localsgd_server.web.comparison import Comparison
from localsgd_server.web.prometheus import HubCollector
from localsgd_server.web.schema import Liveness, Page
from localsgd_server.web.watched_hub import WatchedHub


def create_hub_app(hub: WatchedHub) -> FastAPI:
    async def find(name: str) -> Watched:
        return hub.watch(name)

    app = empty_app("Queue, watch and steer the runs of a hub.", "hub.html")
    app.include_router(_watching_routes(hub))
    app.include_router(_queueing_routes(hub))
    app.include_router(watching_routes(find), prefix="/runs/{name}")
    app.include_router(steering_routes(find), prefix="/runs/{name}")

    @app.get("/runs/{name}/", include_in_schema=False, dependencies=[Depends(find)])
    async def run_dashboard() -> Response:
        return web_page("index.html", root="../../")

    return app


def _watching_routes(hub: WatchedHub) -> APIRouter:
    routes = APIRouter(tags=["hub"])

    @routes.get("/status", response_model=HubStatus)
    async def hub_status() -> Response:
        """The hub at this moment. A run's own status is at /runs/NAME/status."""
        return JsonText(hub.status().model_dump_json())

    @routes.get("/healthz")
    async def hub_health() -> Liveness:
        """Answers while the hub is alive, whatever its runs do."""
        return Liveness()

    @routes.get("/runs", response_model=Page[QueuedRun])
    async def runs(
        after: After = 0,
        limit: Limit = 1000,
        state: QueueState | None = None,
        sweep: str | None = None,
    ) -> Response:
        """The runs in the order of the queue, or those in one state or of one sweep."""
        listed = hub.view.runs()
        wanted = [
            run for run in listed if state in (None, run.state) and sweep in (None, run.sweep)
        ]
        return page_of(wanted, after, limit)

    @routes.get("/runs/{name}", response_model=QueuedRun)
    async def run(name: str) -> Response:
        """One run's entry in the queue."""
        return JsonText(hub.entry(name).model_dump_json())

    @routes.get("/sites", response_model=Page[StandingSite])
    async def sites(after: After = 0, limit: Limit = 1000) -> Response:
        """The invited sites, in order of name."""
        return page_of(sorted(hub.view.sites(), key=lambda site: site.name), after, limit)

    @routes.get("/compare", response_model=Comparison)
    async def compare_runs(
        run: Annotated[tuple[str, ...], Query(description="Runs or sweeps. Default: all.")] = (),
        metric: str | None = None,
    ) -> Response:
        """What `localsgd compare --json` prints."""
        with _as_wrong_request():
            return JsonText((await hub.compare(run, metric)).model_dump_json())

    @routes.get("/events", response_class=EventStream)
    async def hub_events() -> Response:
        """Server-sent `queued`, `ended`, `status` and `clock` events, as they change.

        The first two list runs. The one that is running is in `status`.
        """
        return EventStream(hub.feed)

    @routes.get("/metrics", response_class=MetricsText)
    async def hub_metrics() -> Response:
        """Prometheus metrics of the hub, and of the run whose turn it is."""
        status = hub.status()
        text = generate_latest(HubCollector(status))
        if status.running:
            with suppress(StorageError):  # Its folder may not be ready yet.
                text += await run_metrics(hub.watch(status.running.name))
        return MetricsText(text)

    return routes


@contextmanager
def _as_wrong_request() -> Iterator[None]:
    try:
        yield
    except SettingsError as error:
        raise HTTPException(422, str(error)) from None


def _queueing_routes(hub: WatchedHub) -> APIRouter:
    routes = steering_router()

    @routes.post("/runs", status_code=201)
    async def submit(submission: Submission) -> list[QueuedRun]:
        """Queue a run or a sweep, whole or not at all."""
        with _as_wrong_request():
            return hub.view.submit(submission)

    @routes.post("/runs/{name}/cancel")
    async def cancel(name: str) -> list[QueuedRun]:
        """Cancel a run, or what is left of a sweep."""
        if not any(name in (run.name, run.sweep) for run in hub.view.runs()):
            raise HTTPException(404, "the hub has no run or sweep of that name")
        return hub.view.cancel(name)

    return routes
