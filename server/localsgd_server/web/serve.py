"""Run the HTTP front on the caller's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager

import uvicorn
from starlette.types import ASGIApp

from localsgd_common.address import is_wildcard, join_address, split_address
from localsgd_common.errors import NetworkError
from localsgd_common.settings import Settings
from localsgd_server.supervision import supervise
from localsgd_server.web.api import Watched, remove_unfinished_downloads
from localsgd_server.web.app import create_app
from localsgd_server.web.authorisation import guard, has_token
from localsgd_server.web.connections import Connections
from localsgd_server.web.feed import Feed, RunFeed
from localsgd_server.web.hub_api import create_hub_app
from localsgd_server.web.queries import HistoryReader
from localsgd_server.web.schema import RunIdentity, quoted_folder
from localsgd_server.web.stored_run import StoredRun
from localsgd_server.web.view import HubView, RunView
from localsgd_server.web.watched_hub import WatchedHub

__all__ = ["HubView", "RunView", "serve_http", "serve_hub_http"]

FAREWELL_SECONDS = 0.5
BACKLOG = 2048


class _EmbeddedServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to whoever runs the loop."""
        yield


@asynccontextmanager
async def serve_http(run: RunView, settings: Settings, token: str) -> AsyncIterator[str]:
    """Serve `run` at `settings.http` and yield the URL. The run's history must exist."""
    with (
        closing(HistoryReader(run.directory)) as for_requests,
        closing(HistoryReader(run.directory)) as for_feed,
    ):
        remove_unfinished_downloads(run.directory)
        steerable = not isinstance(run, StoredRun)
        source = RunIdentity(folder=quoted_folder(run.directory), steerable=steerable)
        feed = RunFeed(run, for_feed, lambda: source)
        app = create_app(Watched(run, for_requests, feed))
        async with _serve(app, lambda: [feed], settings, token) as url:
            yield url


@asynccontextmanager
async def serve_hub_http(hub: HubView, settings: Settings, token: str) -> AsyncIterator[str]:
    """Serve `hub` and each of its runs at `settings.http`, and yield the URL."""
    with closing(WatchedHub(hub)) as watched:
        for run in hub.runs():
            if folder := hub.folder(run.name):
                remove_unfinished_downloads(folder)
        async with _serve(create_hub_app(watched), watched.feeds, settings, token) as url:
            yield url


@asynccontextmanager
async def _serve(
    app: ASGIApp, feeds: Callable[[], list[Feed]], settings: Settings, token: str
) -> AsyncIterator[str]:
    with _listen(settings.http) as listener:
        guarded = guard(app, token, settings)
        config = uvicorn.Config(
            guarded, lifespan="off", ws="none", log_config=None, proxy_headers=False
        )
        server = _EmbeddedServer(config)
        connections = Connections(server, lambda headers: has_token(headers, token))
        serving = asyncio.create_task(server.serve(sockets=[]))
        chores = {
            "accepting HTTP connections": lambda: connections.accept(listener),
            "closing overdue HTTP connections": connections.close_overdue,
        }
        tasks = [asyncio.create_task(supervise(what, work)) for what, work in chores.items()]
        try:
            yield _url(listener)
        finally:
            try:
                if followed := [feed for feed in feeds() if feed.readers]:
                    # Open dashboards learn how the run ended, and fetch its last points.
                    await asyncio.gather(*(feed.publish() for feed in followed))
                    await asyncio.sleep(FAREWELL_SECONDS)
            finally:
                for task in tasks:
                    task.cancel()
                for feed in feeds():
                    feed.close()
                server.should_exit = True
                await asyncio.wait([serving, *tasks], timeout=FAREWELL_SECONDS)
                connections.abort_all()  # A stalled reader would hold up the exit.
                await serving


def _listen(address: str) -> socket.socket:
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise NetworkError(f"cannot serve HTTP on {address}: {reason}; set `http`") from None
    # Connections inherit this. asyncio sets it only on sockets that it made itself, and without
    # it each reply on a kept-alive connection waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if is_wildcard(host):
        host = "::1" if listener.family == socket.AF_INET6 else "127.0.0.1"
    return f"http://{join_address(host, port)}"
