"""The `access` folder of a run or a hub: its identity, its HTTP token and who is invited.

The coordinator and the `invite` and `revoke` commands share it, and any of them may be first.
"""

import hashlib
import os
import secrets
import socket
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from localsgd_common.address import is_wildcard, join_address, split_address
from localsgd_common.errors import StorageError
from localsgd_common.files import write_private
from localsgd_server.federation.authority import as_pem, new_identity, read_certificates

FORMAT_VERSION = 2
FOLDER_NAME = "access"
DEFAULT_PORT = 50051

# Each takes the file to the next version.
_UPGRADES = (
    """
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE invites (digest BLOB PRIMARY KEY, name TEXT NOT NULL, made REAL, revoked REAL);
CREATE UNIQUE INDEX valid_invites ON invites (name) WHERE revoked IS NULL;
PRAGMA user_version = 1;
COMMIT;
""",
    "BEGIN; ALTER TABLE invites ADD expires REAL; PRAGMA user_version = 2; COMMIT;",
)


class Holder(NamedTuple):
    """Whom a secret was given to."""

    name: str
    revoked: bool
    expired: bool


class AccessFolder:
    """Opens the folder, and makes whatever it lacks."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / FOLDER_NAME
        self.identity_file = self.path / "coordinator.pem"
        self.token_file = self.path / "token"
        self._address_file = self.path / "address"
        self._heir_file = self.path / "hub"
        with self._storage():
            # A parent would not get the mode, and this one will hold the weights.
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.mkdir(mode=0o700, exist_ok=True)
            with FileLock(self.path / "lock"):
                self._database = self._open_database()
                if not self.identity_file.exists():
                    write_private(self.identity_file, new_identity())
                    # A copy without the key, for proxies and health checkers.
                    write_private(self.path / "authority.pem", self.authority().encode())
                if not self.token_file.exists():
                    write_private(self.token_file, secrets.token_hex(32).encode() + b"\n")

    def close(self) -> None:
        self._database.close()

    def authority(self) -> str:
        return as_pem(read_certificates(self.identity_file)[-1:]).decode()

    def token(self) -> str:
        with self._storage():
            token = self.token_file.read_text("utf-8-sig").strip()
        if len(token) < 16:
            raise StorageError(f"{self.token_file} is too short; delete it to get a new token")
        return token

    def remember_address(self, address: str) -> None:
        with self._storage():
            write_private(self._address_file, address.encode())

    def likely_address(self) -> str:
        """Where clients reach the coordinator, going by where it last listened."""
        host, port = "0.0.0.0", DEFAULT_PORT
        with self._storage():
            if self._address_file.exists():
                host, port = split_address(self._address_file.read_text("utf-8"))
        return join_address(socket.gethostname() if is_wildcard(host) else host, port)

    def holder(self, secret: str) -> Holder | None:
        query = (
            "SELECT name, revoked IS NOT NULL, (expires <= ?) IS 1 FROM invites WHERE digest = ?"
        )
        row = self._database.execute(query, [time.time(), _digest(secret)]).fetchone()
        return Holder(*row) if row else None

    def invited(self) -> list[str]:
        query = "SELECT name FROM invites WHERE revoked IS NULL AND (expires <= ?) IS NOT 1"
        return [name for (name,) in self._database.execute(query, [time.time()])]

    def take_over(self, other: "AccessFolder") -> None:
        """Take the identity and the invites of `other`, in place of this folder's own."""
        with self._storage():
            # In this order, a crash between the two leaves a folder that can do it again.
            write_private(self.identity_file, other.identity_file.read_bytes())
            write_private(self.path / "authority.pem", self.authority().encode())
            other._database.backup(self._database)

    def name_heir(self, directory: Path) -> None:
        """Remember the hub that has taken these invites over. A read-only copy need not."""
        with suppress(OSError):
            write_private(self._heir_file, os.fsencode(directory.resolve()))

    def heir(self) -> Path | None:
        """Return that hub, if it is still there."""
        with suppress(FileNotFoundError):
            hub = Path(os.fsdecode(self._heir_file.read_bytes()))
            theirs, ours = hub / FOLDER_NAME / self.identity_file.name, self.identity_file
            if theirs.read_bytes() == ours.read_bytes() and not theirs.samefile(ours):
                return hub
        return None

    def has_invited(self) -> bool:
        """Whether it has ever made an invite."""
        return self._database.execute("SELECT 1 FROM invites").fetchone() is not None

    @contextmanager
    def change(self) -> Iterator[None]:
        """Make the calls to `add` and `revoke` inside count together or not at all."""
        with self._storage(), self._database:
            yield

    def add(self, name: str, secret: str, expires: float | None = None) -> None:
        row = [_digest(secret), name, time.time(), expires]
        self._database.execute("INSERT INTO invites VALUES (?, ?, ?, NULL, ?)", row)

    def revoke(self, name: str) -> bool:
        """Return whether `name` had an invite that was not revoked, though it may have expired."""
        query = "UPDATE invites SET revoked = ? WHERE name = ? AND revoked IS NULL"
        return self._database.execute(query, [time.time(), name]).rowcount > 0

    def _open_database(self) -> sqlite3.Connection:
        database = sqlite3.connect(self.path / "invites.db", timeout=30, check_same_thread=False)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise StorageError(f"{self.path} was written by a newer localsgd; upgrade it")
        database.execute("PRAGMA fullfsync = ON")  # On macOS a power cut could undo a revocation.
        for script in _UPGRADES[version:]:
            database.executescript(script)
        return database

    @contextmanager
    def _storage(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError, sqlite3.Error) as error:
            raise StorageError(f"cannot use {self.path}: {error}") from None


def _digest(secret: str) -> bytes:
    """A secret is 256 random bits, so its hash needs neither salt nor stretching."""
    return hashlib.sha256(secret.encode()).digest()
