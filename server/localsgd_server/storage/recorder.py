"""Writing to the run folder when the disk may be full."""

import asyncio
import logging
import sqlite3
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from localsgd_common.status import Event, EventKind
from localsgd_server.storage.history import History

logger = logging.getLogger("localsgd.server")

RETRY_SECONDS = 1.0
MAX_UNWRITTEN_EVENTS = 10_000
STORAGE_ERRORS = (OSError, sqlite3.DatabaseError)
_FAULTS = ("lost", "late", "refused", "revoked", "rejected", "storage", "rollback")

Result = TypeVar("Result")


class Recorder:
    """Writes events to the log and the history, and retries other writes until they succeed."""

    def __init__(self, history: History) -> None:
        self.history = history
        self._problems: dict[object, str] = {}
        self._unwritten: deque[Event] = deque(maxlen=MAX_UNWRITTEN_EVENTS)

    @property
    def problem(self) -> str | None:
        """Why a write is being held up, if one is."""
        return next(iter(self._problems.values()), None)

    def note(
        self, kind: EventKind, client: str | None, message: str, *, warn: bool = False
    ) -> None:
        """Log an event and record it. On a full disk it is recorded with a later one."""
        level = logging.WARNING if warn or kind in _FAULTS else logging.INFO
        if kind != "failed":  # That one is raised, and so reaches the user once.
            text = f"{client}: {message}" if client else message
            logger.log(level, "%s", text, extra={"fields": {"event": kind, "client": client}})
        self._unwritten.append(Event(time=time.time(), kind=kind, client=client, message=message))
        with suppress(*STORAGE_ERRORS):
            while self._unwritten:
                self.history.add_event(self._unwritten[0])
                self._unwritten.popleft()

    async def persist(
        self, what: str, write: Callable[[], Result], *, in_thread: bool = False
    ) -> Result:
        """Call `write` until the disk takes it. The run is paused meanwhile."""
        try:
            while True:
                try:
                    result = await asyncio.to_thread(write) if in_thread else write()
                    break
                except STORAGE_ERRORS as error:
                    problem = f"cannot write {what}: {getattr(error, 'strerror', None) or error}"
                    if not self._problems:
                        self.note("storage", None, f"{problem}; paused until it can be written")
                    self._problems[write] = problem
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            was_held_up = self._problems.pop(write, None)
        if was_held_up and not self._problems:
            self.note("storage", None, f"wrote {what}; the run goes on")
        return result
