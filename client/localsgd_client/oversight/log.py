"""A site's own log of one run: what was asked, and what left. Each line is a JSON object."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from localsgd_client.oversight.turn import current_turn, digest_of
from localsgd_client.policy import PolicyError
from localsgd_common.errors import Error, ModelError, NetworkError, RunFailedError, StorageError
from localsgd_common.files import default_state_folder, file_name, flush_file, make_private_folder

FORMAT_VERSION = 1
Entry = dict[str, Any]


class UntrainedError(ModelError):
    """Its message holds nothing of the site's, so an agent tells it to the coordinator."""


def site_folder(state_dir: Path | None, name: str, federation: str) -> Path:
    """Return where a site keeps its records of one federation. Each run has a folder in `runs`."""
    own = file_name(name, f"-{digest_of(federation)[:8]}")
    return (state_dir or default_state_folder()).absolute() / "sites" / own


class RunLog:
    """The agent and the command both add to it, and so the agent learns how the command ended."""

    def __init__(self, folder: Path) -> None:
        self.run_id = folder.name
        self.path = folder / "log.jsonl"

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def add(self, event: str, **fields: object) -> None:
        """Call it before anything leaves, so that nothing leaves without a record."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        line = json.dumps({"format": FORMAT_VERSION, "time": time, "event": event, **fields})
        try:
            make_private_folder(self.path.parent)
            with self.path.open("a+b") as file:
                if file.tell():  # A full disk or a power cut may have left half a line.
                    file.seek(-1, os.SEEK_END)
                    line = line if file.read(1) == b"\n" else "\n" + line
                file.write(line.encode() + b"\n")
                if event != "asked":  # The entry for the answer takes that one to the disk.
                    file.flush()
                    flush_file(file.fileno())
        except OSError as error:
            raise StorageError(f"cannot write the log {self.path}: {error.strerror}") from None

    def read(self, offset: int = 0) -> Iterator[Entry]:
        """Yield the entries from that byte on. A damaged line is an entry that says so."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                try:
                    entry = json.loads(line)
                    is_newer = entry["format"] > FORMAT_VERSION
                    entry |= {"time": str(entry["time"]), "event": str(entry["event"])}
                except (ValueError, LookupError, TypeError, RecursionError):
                    entry, is_newer = {"time": "", "event": "damaged"}, False
                if is_newer:
                    raise StorageError(f"{self.path} was written by a newer localsgd; upgrade it")
                yield entry


@contextmanager
def noting_refusals() -> Iterator[None]:
    """Under an agent, log an error that another start of the command would only meet again."""
    try:
        yield
    except (NetworkError, RunFailedError, StorageError, PolicyError):
        raise  # The first three may pass, and the overseer has logged the last.
    except Error as error:
        with suppress(Error):  # The log may be at fault, and must not hide the cause.
            if turn := current_turn():
                event = "refused" if isinstance(error, UntrainedError) else "error"
                RunLog(turn.folder).add(event, kind=type(error).__name__, reason=str(error))
        raise
