"""HTTP connections that are limited in number and in time, which uvicorn's own are not."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from starlette.datastructures import Headers
from uvicorn.protocols.http.h11_impl import H11Protocol

from localsgd_server.crowding import connection_limits, most_crowded

REQUEST_SECONDS = 10.0
"""For a whole request to arrive, from the connection's start or its last reply."""
STALLED_READER_SECONDS = 60.0
CHECK_SECONDS = 1.0
QUIET_SECONDS = 60.0

logger = logging.getLogger("localsgd.http")


class _Sparing(logging.Filter):
    """Drops remarks on malformed requests, and passes at most one error a minute."""

    _quiet_until = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.ERROR or time.monotonic() < self._quiet_until:
            return False
        self._quiet_until = time.monotonic() + QUIET_SECONDS
        return True


logger.addFilter(_Sparing())


class _Connection(H11Protocol):
    """uvicorn's connection, with a note of when it last got anywhere."""

    def __init__(self, server: uvicorn.Server) -> None:
        super().__init__(server.config, server.server_state, {})
        self.logger, self.access_log = logger, False
        self.opened = self._replied = self._drained = time.monotonic()
        self._unsent = 0

    @property
    def awaits_request(self) -> bool:
        return self.cycle is None or self.cycle.response_complete or self.cycle.more_body

    def is_overdue(self) -> bool:
        """Whether the request is late or the reader has stalled. Call this regularly."""
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        if unsent != self._unsent:
            self._unsent, self._drained = unsent, now
        if unsent:
            self._replied = now
            return now > self._drained + STALLED_READER_SECONDS
        return self.awaits_request and now > self._replied + REQUEST_SECONDS

    def send_400_response(self, msg: str) -> None:
        if self.cycle is None:
            super().send_400_response(msg)
        else:  # A body turned out malformed, and a second reply to its request would raise.
            self.cycle.disconnected = True
            self.transport.abort()

    def on_response_complete(self) -> None:
        self._replied = time.monotonic()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._drained = time.monotonic()
        super().resume_writing()


class Connections:
    """Accepts connections for a uvicorn server, and closes those that it cannot afford."""

    def __init__(self, server: uvicorn.Server, has_token: Callable[[Headers], bool]) -> None:
        self._server = server
        self._has_token = has_token
        self._limit = connection_limits().http

    async def accept(self, listener: socket.socket) -> None:
        """Take one connection at a time, so that a burst never passes the limit."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            with suppress(ConnectionError):
                accepted, _ = await loop.sock_accept(listener)
                self._make_room()
                await loop.connect_accepted_socket(lambda: _Connection(self._server), accepted)

    async def close_overdue(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            for connection in self._open():
                if connection.is_overdue():
                    connection.transport.abort()

    def abort_all(self) -> None:
        for connection in self._open():
            connection.transport.abort()

    def _open(self) -> list[_Connection]:
        """Return the connections, oldest first."""
        ours = (c for c in self._server.server_state.connections if isinstance(c, _Connection))
        return sorted(ours, key=lambda connection: connection.opened)

    def _make_room(self) -> None:
        """A newcomer always gets in, since it may be the operator."""
        if len(self._server.server_state.connections) < self._limit:
            return
        everyone = self._open()
        strangers = [c for c in everyone if not self._has_token(Headers(raw=c.headers or []))]
        groups = {c: (c.client and c.client[0], c.awaits_request) for c in strangers or everyone}
        for connection in most_crowded(groups, 1):
            connection.transport.abort()
