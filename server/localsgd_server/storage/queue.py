"""HUB/queue.db: a hub's runs, in the order of their turns.

The hub and the commands share it, so runs can be queued and cancelled while no hub is running.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from localsgd_common.errors import StorageError
from localsgd_common.hub import QueuedRun, QueueState
from localsgd_server.storage import history

FORMAT_VERSION = 1
FILE_NAME = "queue.db"

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS runs (
    name TEXT PRIMARY KEY COLLATE NOCASE, run_id TEXT UNIQUE,
    state TEXT, position INTEGER, json TEXT
);
CREATE INDEX IF NOT EXISTS runs_by_state ON runs (state);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


def is_hub(directory: Path) -> bool:
    return (directory / FILE_NAME).exists()


def run_folder(directory: Path, name: str) -> Path:
    """`name` must be that of a queued run, which makes it safe as part of a path."""
    return directory / "runs" / name


def hub_of(folder: Path) -> Path | None:
    """Return the hub in which a run's folder lies, if any."""
    folder = folder.resolve()
    hub = folder.parent.parent
    return hub if is_hub(hub) and run_folder(hub, folder.name) == folder else None


class Queue:
    """One connection. Names that differ only in case are the same, as on some file systems."""

    def __init__(self, directory: Path, *, create: bool = False) -> None:
        self.directory = directory
        self._parsed: dict[str, tuple[str, QueuedRun]] = {}
        """Each run as it was last read. A dashboard lists them all, beside a run that trains."""
        if (directory / history.FILE_NAME).exists():
            raise StorageError(
                f"{directory} is the folder of one run; a hub can take over its invites with "
                f"`localsgd hub --dir HUB --invites-from {directory}`"
            )
        if not (create or is_hub(directory)):
            raise StorageError(f"{directory} holds no hub; `localsgd hub` starts one")
        with self._storage():
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            # The rollback journal, unlike the log, lets a read-only copy be read.
            self._database = sqlite3.connect(
                directory / FILE_NAME, 30, isolation_level=None, check_same_thread=False
            )
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise StorageError(f"{directory} was written by a newer localsgd; upgrade it")
            self._database.execute("PRAGMA fullfsync = ON")
            if version == 0:
                self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def runs(self) -> list[QueuedRun]:
        return self._select("1")

    def pending(self) -> list[QueuedRun]:
        return self._select("state IN ('queued', 'running')")

    def find(self, name: str) -> QueuedRun | None:
        return next(iter(self._select("name = ?", ascii(name)[1:-1])), None)

    def find_by_id(self, run_id: str) -> QueuedRun | None:
        return next(iter(self._select("run_id = ?", run_id)), None)

    def folder(self, name: str) -> Path | None:
        """Return the folder of a run that has begun, or None for any other name."""
        run = self.find(name)
        folder = run_folder(self.directory, run.name) if run and run.name == name else None
        return folder if folder and (folder / history.FILE_NAME).exists() else None

    def next_position(self) -> int:
        with self._storage():
            return (
                int(self._database.execute("SELECT max(position) FROM runs").fetchone()[0] or 0) + 1
            )

    def put(self, run: QueuedRun) -> None:
        row = [run.name, run.run_id, run.state, run.position, run.model_dump_json()]
        with self._storage():
            self._database.execute("REPLACE INTO runs VALUES (?, ?, ?, ?, ?)", row)

    def update(self, seen: QueuedRun, *states: QueueState, **changes: Any) -> QueuedRun | None:
        """Change a run and return it, unless it has left these states or been queued anew."""
        with self.transaction():
            run = self.find(seen.name)
            if run is None or run.state not in states or run.position != seen.position:
                return None
            if (changed := run.model_copy(update=changes)) != run:
                self.put(changed)
            return changed

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make the calls inside count together or not at all, with no other writer between."""
        with self._storage():
            self._database.execute("BEGIN IMMEDIATE")
            with self._database:
                yield

    def _select(self, condition: str, *values: str) -> list[QueuedRun]:
        query = f"SELECT name, json FROM runs WHERE {condition} ORDER BY position"
        with self._storage():
            rows = self._database.execute(query, values).fetchall()
        for name, text in rows:
            if name not in self._parsed or self._parsed[name][0] != text:
                self._parsed[name] = text, QueuedRun.model_validate_json(text)
        return [self._parsed[name][1] for name, _ in rows]

    @contextmanager
    def _storage(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise StorageError(f"cannot use {self.directory / FILE_NAME}: {error}") from None
