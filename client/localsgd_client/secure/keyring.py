"""What a site must remember for secure sums: its identity, its peers', and its last shares."""

import base64
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, TypeVar

import filelock
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import BaseModel, ConfigDict, ValidationError

from localsgd_common.errors import StorageError
from localsgd_common.files import (
    default_state_folder,
    file_name,
    make_private_folder,
    write_private,
)
from localsgd_common.secure.masks import digest

FORMAT_VERSION = 1


class _Document(BaseModel):
    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    format: int = FORMAT_VERSION


class _Identity(_Document):
    key: bytes


class _Peers(_Document):
    keys: dict[str, bytes] = {}


class Pledge(_Document):
    """A site's part in the last sum that it masked an update for."""

    attempt: bytes
    context: bytes
    identities: dict[str, bytes]
    """Of the cohort, in name order."""
    threshold: int
    least: int
    shares: list[tuple[bytes, bytes]]
    """For each site of the cohort, a share of its mask key and a share of its seed."""
    survivors: list[str] | None = None
    """Once they are signed, only one of each two shares is kept."""


Document = TypeVar("Document", bound=_Document)


class Store(Protocol):
    """Where documents last. A dict will do for a site that is only simulated."""

    def get(self, name: str, /) -> bytes | None: ...

    def setdefault(self, name: str, content: bytes, /) -> bytes: ...

    def __setitem__(self, name: str, content: bytes, /) -> None: ...


class FolderStore:
    """Files that only their owner can read, each on disk by the time that it has been set."""

    def __init__(self, *folders: Path | None) -> None:
        """The first is written to. What it lacks may be in the others, or in the default folder."""
        self._folders = [*filter(None, folders), default_state_folder()]

    def get(self, name: str) -> bytes | None:
        for folder in self._folders:
            try:
                return (folder / name).read_bytes()
            except OSError as error:
                if folder == self._folders[0] and not isinstance(error, FileNotFoundError):
                    raise StorageError(f"cannot read {folder / name}: {error.strerror}") from None
        return None

    def setdefault(self, name: str, content: bytes) -> bytes:
        self._write(name, content, keep=True)
        return self.get(name) or content

    def __setitem__(self, name: str, content: bytes) -> None:
        self._write(name, content, keep=False)

    def _write(self, name: str, content: bytes, *, keep: bool) -> None:
        path = self._folders[0] / name
        try:
            make_private_folder(path.parent)
            if not keep:
                return write_private(path, content)
            with filelock.FileLock(path.with_name(f"{name}.lock")):
                if not path.exists():
                    write_private(path, self.get(name) or content)
        except OSError as error:
            raise StorageError(
                f"cannot write {path}: {error.strerror}; secure aggregation needs a `state_dir` "
                "that lasts"
            ) from None


class Keyring:
    """A site has one identity for all its runs, and one list of peers for each `federation`."""

    def __init__(self, store: Store, name: str, federation: str) -> None:
        self.name = name
        self._store = store
        federation = digest("peers", federation.encode()).hex()[:16]
        self._peers_file = file_name(name, f"-{federation}.peers")
        self._key_file = file_name(name, ".identity")
        fresh = _Identity(key=secrets.token_bytes(32)).model_dump_json().encode()
        stored = _parse(_Identity, self._key_file, store.setdefault(self._key_file, fresh))
        try:
            self._key = Ed25519PrivateKey.from_private_bytes(stored.key)
        except ValueError:
            raise StorageError(f"{self._key_file} is damaged; restore it") from None
        self.identity = self._key.public_key().public_bytes_raw()

    def sign(self, statement: bytes) -> bytes:
        return self._key.sign(statement)

    def members(self) -> dict[str, bytes]:
        """Return the identities of this site and of every peer that it has met.

        They are read each time, so that `forget` in another process reaches a running site.
        """
        content = self._store.get(self._peers_file) or b"{}"
        return _parse(_Peers, self._peers_file, content).keys | {self.name: self.identity}

    def remember(self, members: Mapping[str, bytes]) -> None:
        peers = {name: key for name, key in members.items() if name != self.name}
        self._store[self._peers_file] = _Peers(keys=peers).model_dump_json().encode()

    def forget(self, name: str) -> None:
        """Accept whatever key this peer next shows."""
        self.remember({each: key for each, key in self.members().items() if each != name})

    def pledge(self, run_id: str) -> Pledge | None:
        content = self._store.get(file := self._pledge_file(run_id))
        return None if content is None else _parse(Pledge, file, content)

    def keep(self, run_id: str, pledge: Pledge) -> None:
        self._store[self._pledge_file(run_id)] = pledge.model_dump_json().encode()

    def _pledge_file(self, run_id: str) -> str:
        return file_name(self.name, f"-{run_id}.pledge")


def fingerprint(members: Mapping[str, bytes]) -> str:
    """Return 120 bits that stand for these sites and their keys, in groups that are easy to say."""
    parts = (part for name in sorted(members) for part in (name.encode(), members[name]))
    letters = base64.b32encode(digest("fingerprint", *parts)[:15]).decode()
    return "-".join(letters[start : start + 4] for start in range(0, len(letters), 4))


def _parse(kind: type[Document], file: str, content: bytes) -> Document:
    try:
        if _Document.model_validate_json(content).format > FORMAT_VERSION:
            raise StorageError(f"{file} was written by a newer localsgd; upgrade it")
        return kind.model_validate_json(content)
    except ValidationError:
        raise StorageError(f"{file}, in this site's state folder, is damaged; restore it") from None
