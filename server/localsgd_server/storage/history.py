"""The run's SQLite file: rounds, evaluations, events and a few named JSON documents."""

import sqlite3
from pathlib import Path

from localsgd_common.errors import StorageError
from localsgd_common.files import flush_file
from localsgd_common.status import Evaluation, Event, RoundRecord

FORMAT_VERSION = 1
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


class History:
    """One connection. The coordinator writes; any number of readers may open their own."""

    def __init__(self, directory: Path, *, create: bool = False) -> None:
        path = directory / FILE_NAME
        self._log = directory / f"{FILE_NAME}-wal"
        if not create and not path.exists():
            raise StorageError(f"{directory} holds no run")
        try:
            self.database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            (version,) = self.database.execute("PRAGMA user_version").fetchone()
            if version == 0 and create:
                self.database.execute("PRAGMA journal_mode = WAL")
                self.database.executescript(_SCHEMA)
            elif version == 0:
                raise StorageError(f"{directory} holds no run")
            elif version > FORMAT_VERSION:
                raise StorageError(f"{directory} was written by a newer localsgd; upgrade it")
            # The checkpoint is what makes a round durable, so a row needs no flush of its own.
            self.database.execute("PRAGMA synchronous = NORMAL")
        except sqlite3.Error as error:
            raise StorageError(f"cannot open {path}: {error}") from error

    def close(self) -> None:
        self.database.close()

    def flush(self) -> None:
        """Make everything written so far survive a power cut. Any thread may call this."""
        # SQLite's own checkpoint would do too, but it makes the next write flush as well.
        with self._log.open("rb+") as log:
            flush_file(log.fileno())

    def document(self, name: str) -> str | None:
        row = self.database.execute("SELECT json FROM documents WHERE name = ?", [name]).fetchone()
        return row[0] if row else None

    def put_document(self, name: str, json: str) -> None:
        self.database.execute("REPLACE INTO documents VALUES (?, ?)", [name, json])

    def add_round(self, record: RoundRecord) -> None:
        row = [record.round, record.model_dump_json()]
        self.database.execute("REPLACE INTO rounds VALUES (?, ?)", row)

    def add_evaluation(self, evaluation: Evaluation) -> None:
        row = [evaluation.round, evaluation.model_dump_json()]
        self.database.execute("REPLACE INTO evaluations VALUES (?, ?)", row)

    def add_event(self, event: Event) -> None:
        row = [event.time, event.kind, event.client, event.message]
        self.database.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?)", row)

    def forget_after(self, last_round: int) -> None:
        """Drop rounds whose checkpoint was damaged, since they will be run again."""
        self.database.execute("DELETE FROM rounds WHERE round > ?", [last_round])
        self.database.execute("DELETE FROM evaluations WHERE round > ?", [last_round])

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
