"""Server-sent events. One poll serves all readers, and a slow reader skips to the newest frames."""

import asyncio
import logging
import shlex
import sqlite3
import time
from collections.abc import AsyncIterator

from localsgd_server.web import queries
from localsgd_server.web.queries import HistoryReader
from localsgd_server.web.schema import RunIdentity
from localsgd_server.web.stored_run import StoredRun
from localsgd_server.web.view import RunView

logger = logging.getLogger("localsgd.server")

POLL_SECONDS = 1.0


class Feed:
    """Holds the newest frame of each kind. It does no work while nobody is reading."""

    def __init__(self, run: RunView, read: HistoryReader) -> None:
        self.readers = 0
        self._run = run
        self._read = read
        self._frames: dict[str, bytes] = {}
        self._newest = (-1, -1)
        self._published = asyncio.Event()
        self._wanted = asyncio.Event()
        self._closed = False
        folder = shlex.quote(str(run.directory.absolute()))
        source = RunIdentity(folder=folder, steerable=not isinstance(run, StoredRun))
        self._put("source", source.model_dump_json())

    async def poll(self) -> None:
        """Publish frames until cancelled."""
        while True:
            await self._wanted.wait()
            await self.publish()
            await asyncio.sleep(POLL_SECONDS)

    async def publish(self) -> None:
        try:
            # An event counts for the timeline too: after a rollback, a round's number comes again.
            if (newest := await self._read(queries.newest)) != self._newest:
                self._put("timeline", (await self._read(queries.timeline)).model_dump_json())
                self._put("log", (await self._read(queries.recent_events)).model_dump_json())
            self._newest = newest
        except (sqlite3.Error, ValueError) as error:
            # A failing disk is when the status matters most, so it goes out all the same.
            logger.debug("cannot read the history: %s", error)
        # The clock changes every time, which lets a reader tell silence from a dead link.
        self._put("clock", str(time.time()))
        self._put("status", self._run.status().model_dump_json())
        self._wake_readers()

    def close(self) -> None:
        self._closed = True
        self._wake_readers()

    async def frames(self) -> AsyncIterator[bytes]:
        """One reader's stream: every kind of frame at first, then those that have changed."""
        sent: dict[str, bytes] = {}
        self.readers += 1
        self._wanted.set()
        try:
            if self.readers == 1 and not self._closed:
                await self.publish()  # Nobody has kept the frames fresh.
            while True:
                published, closed = self._published, self._closed
                fresh = [frame for kind, frame in self._frames.items() if sent.get(kind) != frame]
                sent = dict(self._frames)
                yield b"".join(fresh)
                if closed:
                    return
                await published.wait()
        finally:
            self.readers -= 1
            if not self.readers:
                self._wanted.clear()

    def _put(self, kind: str, json: str) -> None:
        self._frames[kind] = f"event: {kind}\ndata: {json}\n\n".encode()

    def _wake_readers(self) -> None:
        self._published.set()
        self._published = asyncio.Event()
