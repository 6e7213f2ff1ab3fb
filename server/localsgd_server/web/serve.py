"""Run the HTTP front on the caller's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager

import uvicorn

from localsgd_common.address import is_wildcard, join_address, split_address
from localsgd_common.errors import NetworkError
from localsgd_common.settings import Settings
from localsgd_server.supervision import supervise
from localsgd_server.web.api import remove_unfinished_downloads
from localsgd_server.web.app import create_app
from localsgd_server.web.authorisation import guard, has_token
from localsgd_server.web.connections import Connections
from localsgd_server.web.feed import Feed
from localsgd_server.web.queries import HistoryReader
from localsgd_server.web.view import RunView

__all__ = ["RunView", "serve_http"]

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
        _listen(settings.http) as listener,
        closing(HistoryReader(run.directory)) as for_requests,
        closing(HistoryReader(run.directory)) as for_feed,
    ):
        remove_unfinished_downloads(run.directory)
        feed = Feed(run, for_feed)
        app = guard(create_app(run, for_requests, feed), token, settings)
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_config=None, proxy_headers=False
        )
        server = _EmbeddedServer(config)
        connections = Connections(server, lambda headers: has_token(headers, token))
        serving = asyncio.create_task(server.serve(sockets=[]))
        chores = {
            "accepting HTTP connections": lambda: connections.accept(listener),
            "closing overdue HTTP connections": connections.close_overdue,
            "updating open dashboards": feed.poll,
        }
        tasks = [asyncio.create_task(supervise(what, work)) for what, work in chores.items()]
        try:
            yield _url(listener)
        finally:
            try:
                if feed.readers:
                    # Open dashboards learn how the run ended, and fetch its last points.
                    await feed.publish()
                    await asyncio.sleep(FAREWELL_SECONDS)
            finally:
                for task in tasks:
                    task.cancel()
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
