"""What an agent keeps on disk: its present turn, a person's decision, and a folder for each run."""

import json
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

import filelock
from pydantic import BaseModel

from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.oversight.log import RunLog, site_folder
from localsgd_client.oversight.turn import digest_of
from localsgd_common.errors import StorageError
from localsgd_common.files import default_state_folder, make_private_folder, write_private

FORMAT_VERSION = 1
KEPT_UNFINISHED = 5
"""How many stopped runs keep their optimizer state, in case they are resumed."""
Activity = Literal["ASKING", "RUNNING", "DECLINED", "FAILED", "EXITED"]


class _Document(BaseModel):
    format: int = FORMAT_VERSION


class Record(_Document):
    """The turn that the agent is in, from its offer until the coordinator says that it is over."""

    turn: str
    run_id: str
    name: str
    task: str
    terms: dict[str, Any]
    activity: Activity = "RUNNING"
    reason: str = ""
    restarts: int = 0
    is_approved: bool = False

    @property
    def code(self) -> str:
        """Names this very offer, so that an approval can count for no other."""
        return digest_of([self.turn, self.name, self.task, self.terms])[:16]


class Decision(_Document):
    code: str
    is_approved: bool


Document = TypeVar("Document", bound=_Document)


class SiteFolder:
    def __init__(self, state_dir: Path | None, endpoint: Endpoint) -> None:
        self.state_dir = (state_dir or default_state_folder()).absolute()
        self._name = endpoint.name
        self._with_private: set[Path] = set()
        self.path = site_folder(state_dir, endpoint.name, endpoint.federation or endpoint.address)

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Be the site's one agent."""
        lock = filelock.FileLock(self.path / "agent.lock", timeout=1)
        try:
            make_private_folder(self.path)
            lock.acquire()
        except filelock.Timeout:
            raise StorageError(f"another `localsgd site` is running for {self._name}") from None
        except OSError as error:
            raise StorageError(
                f"cannot keep state in {self.path}: {error.strerror}; give another --state-dir"
            ) from None
        try:
            for lease in self.path.glob("*.lease"):
                lease.unlink(missing_ok=True)
            yield
        finally:
            lock.release()

    def new_lease(self) -> Path:
        return self.path / f"{secrets.token_hex(8)}.lease"

    def run(self, run_id: str) -> Path:
        return self.path / "runs" / run_id

    def logs(self) -> list[RunLog]:
        return [RunLog(path.parent) for path in self.path.glob("runs/*/log.jsonl")]

    def record(self) -> Record | None:
        return self._read("turn.json", Record)

    def keep(self, record: Record | None) -> None:
        self._write("turn.json", record)

    def decide(self, decision: Decision | None) -> None:
        self._write("decision.json", decision)

    def decision(self) -> Decision | None:
        return self._read("decision.json", Decision)

    def clear_states(self, busy: Collection[str]) -> None:
        """Delete the optimizer state of finished runs, and of all but the last few that stopped.

        State with private tensors stays, and so does that of the `busy` runs.
        """
        folders = {path.parent for path in self.path.glob("runs/*/*.pt")} - self._with_private
        stopped: list[tuple[str, Path]] = []
        for folder in (each for each in folders if each.name not in busy):
            last, private = {"event": "", "time": ""}, set[object]()
            for entry in RunLog(folder).read():
                if entry["event"] in ("offered", "finished", "stopped"):
                    last = entry
                elif entry["event"] in ("joined", "damaged"):
                    private.add(entry.get("private"))
            if private != {0}:
                self._with_private.add(folder)
            elif last["event"] == "finished":
                _delete_state(folder)
            else:
                stopped.append((last["time"], folder))
        for _, folder in sorted(stopped)[:-KEPT_UNFINISHED]:
            _delete_state(folder)

    def _read(self, name: str, kind: type[Document]) -> Document | None:
        path = self.path / name
        try:
            found = json.loads(path.read_bytes())
            if found["format"] > FORMAT_VERSION:
                raise StorageError(f"{path} was written by a newer localsgd; upgrade it")
            return kind.model_validate(found)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StorageError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, RecursionError):
            raise StorageError(f"{path} is damaged; delete it to take the run up afresh") from None

    def _write(self, name: str, document: _Document | None) -> None:
        path = self.path / name
        try:
            if document is None:
                path.unlink(missing_ok=True)
            else:
                write_private(path, document.model_dump_json().encode())
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error.strerror}") from None


def _delete_state(folder: Path) -> None:
    # A command that was killed may have left a temporary file too.
    patterns = ("*.pt", "*.sent", "*.tensors", "*.bookmark", ".*.partial")
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        with suppress(OSError):
            path.unlink()
