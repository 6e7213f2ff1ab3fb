"""The run's SQLite file: rounds, evaluations, events and a few named JSON documents.

SQLite keeps the newest rows in a log beside the file, `history.db-wal`, with an index of it in
`history.db-shm`. It removes both when the last writer closes, so a kill leaves them behind.
"""

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from localsgd_common.errors import StorageError
from localsgd_common.files import flush_file, replacing
from localsgd_common.status import Evaluation, Event, RoundRecord

FORMAT_VERSION = 2
"""The tables are those of version 1, whose readers would misread this version's checkpoints."""
FILE_NAME = "history.db"

_SCHEMA = f"""
BEGIN;
CREATE TABLE rounds (round INTEGER PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE evaluations (round INTEGER PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE events (id INTEGER PRIMARY KEY, time REAL, kind TEXT, client TEXT, message TEXT);
CREATE INDEX events_by_kind ON events (kind, id);
CREATE TABLE documents (name TEXT PRIMARY KEY, json TEXT NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class _Files(NamedTuple):
    """The inodes that the three names lead to, and when the main file was last written."""

    main: int | None
    log: int | None
    log_index: int | None
    written: int | None


class History:
    """One connection. The coordinator's has `create`; any number of others may read beside it."""

    def __init__(self, directory: Path, *, create: bool = False) -> None:
        self._path = directory / FILE_NAME
        self._log = directory / f"{FILE_NAME}-wal"
        self._log_index = directory / f"{FILE_NAME}-shm"
        self._is_owner = create
        self._writing = threading.RLock()
        if not create and not self._path.exists():
            raise StorageError(f"{directory} holds no run")
        try:
            self._connect(to_write=create)
        except sqlite3.Error as error:
            raise StorageError(f"cannot open {self._path}: {error}") from error

    @property
    def database(self) -> sqlite3.Connection:
        """The connection. A reader's moves on to the new file after the coordinator's `heal`."""
        if not self._is_owner and _inode(self._log) not in (None, self._files.log):
            self._connect(to_write=False)
        return self._database

    def close(self) -> None:
        with suppress(OSError, sqlite3.Error, StorageError):
            self.heal()
        self._database.close()

    def flush(self) -> None:
        """Make everything written so far survive a power cut. Any thread may call this."""
        # SQLite's own checkpoint would do too, but it makes the next write flush as well.
        # A log that has been deleted is made up for by `heal`.
        with suppress(FileNotFoundError), self._log.open("rb+") as log:
            flush_file(log.fileno())

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make the writes inside count together or not at all. An inner one joins the outer."""
        with self._writing:
            if self._database.in_transaction:
                yield
                return
            self._execute("BEGIN IMMEDIATE")
            try:
                yield
                self._execute("COMMIT")
            finally:
                self._database.rollback()

    def heal(self) -> bool:
        """Write the file back if it was deleted or replaced, and return whether it had been.

        Otherwise this costs four `stat` calls. It raises what a write would if the disk fails,
        and may then be called again. `StorageError` means that the file was overwritten in place,
        which took rows that the connection no longer had in memory.
        """
        with self._writing:
            if not self._is_owner or self._database.in_transaction:
                return False
            if (found := self._look()) == self._files:
                return False
            with replacing(self._path) as temporary:
                self._copy_to(temporary)
                if found.main not in (None, self._files.main):  # It may be someone's only backup.
                    self._path.replace(self._path.with_name(f"{FILE_NAME}.replaced"))
                self._log.unlink(missing_ok=True)
                self._log_index.unlink(missing_ok=True)
            # SQLite sees that the old connection's file has moved, and leaves the new log alone.
            old = self._database
            self._connect(to_write=True)
            old.close()
            return True

    def document(self, name: str) -> str | None:
        row = self.database.execute("SELECT json FROM documents WHERE name = ?", [name]).fetchone()
        return row[0] if row else None

    def put_document(self, name: str, json: str) -> None:
        self._write("REPLACE INTO documents VALUES (?, ?)", [name, json])

    def add_round(self, record: RoundRecord) -> None:
        row = [record.round, record.model_dump_json()]
        self._write("REPLACE INTO rounds VALUES (?, ?)", row)

    def add_evaluation(self, evaluation: Evaluation) -> None:
        row = [evaluation.round, evaluation.model_dump_json()]
        self._write("REPLACE INTO evaluations VALUES (?, ?)", row)

    def add_event(self, event: Event) -> None:
        row = [event.time, event.kind, event.client, event.message]
        self._write("INSERT INTO events VALUES (NULL, ?, ?, ?, ?)", row)

    def forget_after(self, last_round: int) -> None:
        """Drop the rounds after this one, which will be run again."""
        self._write("DELETE FROM rounds WHERE round > ?", [last_round])
        self._write("DELETE FROM evaluations WHERE round > ?", [last_round])

    def last_round(self) -> int:
        return self.database.execute("SELECT max(round) FROM rounds").fetchone()[0] or 0

    def rounds(self, after: int = 0, limit: int = -1) -> list[RoundRecord]:
        query = "SELECT json FROM rounds WHERE round > ? ORDER BY round LIMIT ?"
        rows = self.database.execute(query, [after, limit])
        return [RoundRecord.model_validate_json(json) for (json,) in rows]

    def evaluations(self, after: int = -1, limit: int = -1) -> list[Evaluation]:
        query = "SELECT json FROM evaluations WHERE round > ? ORDER BY round LIMIT ?"
        rows = self.database.execute(query, [after, limit])
        return [Evaluation.model_validate_json(json) for (json,) in rows]

    def events(self, after: int = 0, limit: int = -1) -> list[Event]:
        query = "SELECT * FROM events WHERE id > ? ORDER BY id LIMIT ?"
        rows = self.database.execute(query, [after, limit])
        return [Event(**dict(zip(Event.model_fields, row, strict=True))) for row in rows]

    def _connect(self, *, to_write: bool) -> None:
        options = "mode=rwc" if self._is_owner else "mode=rw" if to_write else self._how_to_read()
        uri = f"file:{quote(bytes(self._path), safe='')}?{options}"
        database = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
        try:
            if "vfs" in options:
                database.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._is_outdated = self._prepare(database) < FORMAT_VERSION
        except BaseException:
            database.close()
            raise
        self._database, self._may_write, self._files = database, to_write, self._look()

    def _how_to_read(self) -> str:
        """Return the options of the URI with which a reader sees every row and harms none."""
        if os.access(self._path.parent, os.W_OK) and os.access(self._path, os.W_OK):
            # Only `rw` clears away a log that it had to make, but it would also move the
            # coordinator's log into a file that has just been swapped in.
            return "mode=ro" if self._log.exists() else "mode=rw"
        if not self._log.exists():
            return "immutable=1"
        if self._log_index.exists():
            return "mode=ro"
        # With an exclusive lock, which this VFS only pretends to take, the index is in memory.
        return f"mode=ro&vfs={'win32' if os.name == 'nt' else 'unix'}-none"

    def _prepare(self, database: sqlite3.Connection) -> int:
        """Check the format, make the tables of a new file, and return the format's version."""
        version: int = database.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise StorageError(f"{self._path.parent} was written by a newer localsgd; upgrade it")
        if self._is_owner:
            database.execute("PRAGMA journal_mode = WAL")  # A copy by `VACUUM INTO` has lost it.
            if version == 0:
                database.executescript(_SCHEMA)
            database.execute("SELECT 1 FROM documents LIMIT 0")  # The first read makes the log.
        elif version == 0:
            raise StorageError(f"{self._path.parent} holds no run")
        # The checkpoint is what makes a round durable, so a row needs no flush of its own.
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute("PRAGMA fullfsync = ON")  # Or macOS may lose rows as they leave the log.
        if not self._is_owner:
            database.execute("PRAGMA wal_autocheckpoint = 0")  # `heal` would take it for damage.
        return version or FORMAT_VERSION

    def _write(self, statement: str, values: Sequence[object]) -> None:
        with self._writing:
            if self._is_owner and self._is_outdated:
                self._execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                self._is_outdated = self._database.in_transaction  # That may be rolled back.
            self._execute(statement, values)

    def _execute(self, statement: str, values: Sequence[object] = ()) -> None:
        """Run a statement that may change the main file, and tell that from others' changes."""
        if not self._may_write:
            self._connect(to_write=True)
        was_untouched = _written(self._path) == self._files.written
        try:
            self._database.execute(statement, values)
        finally:
            if was_untouched:
                self._files = self._files._replace(written=_written(self._path))

    def _look(self) -> _Files:
        inodes = _inode(self._path), _inode(self._log), _inode(self._log_index)
        return _Files(*inodes, _written(self._path))

    def _copy_to(self, path: Path) -> None:
        with closing(sqlite3.connect(path)) as copy:
            try:
                self._database.backup(copy)
                is_whole = copy.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",)
            except sqlite3.OperationalError:  # The disk's fault, which may pass.
                raise
            except sqlite3.DatabaseError:
                is_whole = False
        if not is_whole:
            raise StorageError(
                f"{self._path} was overwritten while in use; stop the coordinator, delete "
                f"{self._log.name} and {self._log_index.name}, and restore it from a backup"
            )


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def _written(path: Path) -> int | None:
    """Windows updates this time late, and lets nobody replace a file that is open."""
    try:
        return None if os.name == "nt" else path.stat().st_mtime_ns
    except OSError:
        return None
