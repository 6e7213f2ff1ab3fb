"""Server-sent events. One poll serves all readers, and a slow reader skips to the newest frames."""

import asyncio
import logging
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable

from localsgd_common.errors import StorageError
from localsgd_server.supervision import supervise
from localsgd_server.web import queries
from localsgd_server.web.queries import Reader
from localsgd_server.web.schema import RunIdentity
from localsgd_server.web.view import RunView

logger = logging.getLogger("localsgd.server")

POLL_SECONDS = 1.0


class Feed(ABC):
    """Holds the newest frame of each kind. It does no work while nobody is reading."""

    def __init__(self) -> None:
        self.readers = 0
        self._frames: dict[str, bytes] = {}
        self._published = asyncio.Event()
        self._polling: asyncio.Task[None] | None = None
        self._closed = False

    @abstractmethod
    async def _renew(self) -> None:
        """`_put` the frames that may have changed."""

    async def publish(self) -> None:
        await self._renew()
        self._wake_readers()

    def close(self) -> None:
        self._closed = True
        self._stop_polling()
        self._wake_readers()

    async def frames(self) -> AsyncIterator[bytes]:
        """One reader's stream: every kind of frame at first, then those that have changed."""
        sent: dict[str, bytes] = {}
        self.readers += 1
        try:
            if self.readers == 1 and not self._closed:
                self._polling = asyncio.create_task(
                    supervise("updating open dashboards", self._poll)
                )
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
                self._stop_polling()

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self.publish()

    def _stop_polling(self) -> None:
        if self._polling:
            self._polling.cancel()
        self._polling = None

    def _put(self, kind: str, json: str) -> None:
        self._frames[kind] = f"event: {kind}\ndata: {json}\n\n".encode()

    def _put_clock(self) -> None:
        """The clock changes every time, which lets a reader tell silence from a dead link."""
        self._put("clock", str(time.time()))

    def _wake_readers(self) -> None:
        self._published.set()
        self._published = asyncio.Event()


class RunFeed(Feed):
    def __init__(self, run: RunView, read: Reader, identify: Callable[[], RunIdentity]) -> None:
        super().__init__()
        self._run, self._read, self._identify = run, read, identify
        self._newest = (-1, -1)

    async def _renew(self) -> None:
        recent = {}
        try:
            # An event counts for the timeline too: after a rollback, a round's number comes again.
            if (newest := await self._read(queries.newest)) != self._newest:
                recent["timeline"] = (await self._read(queries.timeline)).model_dump_json()
                recent["log"] = (await self._read(queries.recent_events)).model_dump_json()
            self._newest = newest
        except (sqlite3.Error, ValueError, StorageError) as error:
            # A failing disk is when the status matters most, so it goes out all the same.
            logger.debug("cannot read the history: %s", error)
        self._put("source", self._identify().model_dump_json())
        for kind, json in recent.items():
            self._put(kind, json)
        self._put_clock()
        self._put("status", self._run.status().model_dump_json())
