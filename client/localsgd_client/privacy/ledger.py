"""The lasting record of all that one data set has given away.

Forgetting would void the guarantee, so every doubt is resolved by counting more. A ledger is kept
in the user's state folder, which outlives a change of `state_dir`, and also in `state_dir`, which
outlives a container, and in an agent's folder, which outlives each run. What any copy holds counts.
"""

import json
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import filelock
from pydantic import BaseModel, Field

from localsgd_client.oversight.turn import current_turn
from localsgd_common.errors import PrivacyError, StorageError
from localsgd_common.files import flush_folder, make_private_folder, write_private

FORMAT_VERSION = 1
FOLDER = "privacy"
Share = Annotated[float, Field(gt=0, le=1)]


class Entry(BaseModel):
    """Releases of a sum over a Poisson sample, with Gaussian noise."""

    run: str
    rate: Share
    """The chance that any one person is in a sample."""
    noise: float = Field(gt=0, allow_inf_nan=False)
    """Its standard deviation, in units of the most that one person can add to the sum."""
    steps: int = Field(ge=0)


class Count(BaseModel):
    """A release of the number of people, with Laplace noise."""

    people: int
    shown: int = Field(ge=1)
    epsilon: float = Field(gt=0, allow_inf_nan=False)


class _Contents(BaseModel):
    format: int
    data: str
    last_run: str
    first_plan: tuple[Share, Share] | None
    entries: dict[str, Entry]
    """By a random key, as are `counts`, so that two copies can be merged."""
    counts: dict[str, Count]


class Ledger:
    """Lives in memory alone until `open`. From then on no other process can use it."""

    def __init__(self, data: str = "", run: str = "") -> None:
        self.data, self.run = data, run
        self.entries: dict[str, Entry] = {}
        self.counts: dict[str, Count] = {}
        self.first_plan: tuple[float, float] | None = None
        """The first entry's rate, and its share of the budget."""
        self.paths: list[Path] = []
        self._last: Entry | None = None
        self._has_changed = False
        self._locks = ExitStack()

    def open(self, home: Path, state_dir: Path | None, *, is_named: bool) -> None:
        """Lock and read every copy. Unless the user `is_named` the data, the name is a guess."""
        turn = current_turn()
        folders = filter(None, (state_dir, turn.state_dir if turn else None, home))
        try:
            for folder in dict.fromkeys(each.resolve() for each in folders):
                try:
                    self._lock(folder / FOLDER)
                except OSError as error:
                    if not self.paths:  # A container's home may be read-only.
                        raise StorageError(
                            f"cannot keep a privacy ledger in {folder}: {error.strerror}; give "
                            "another folder as `state_dir`"
                        ) from None
                self._take_in(self._path_in(folder / FOLDER))
            if not (is_named or self.entries or self.counts):
                self._require_new_data([path.parent for path in self.paths])
        except BaseException:
            self.close()
            raise
        self._has_changed = bool(self.entries or self.counts)  # One of the copies may be behind.

    def add(self, rate: float, noise: float) -> None:
        """Count one release. It must be flushed before it leaves."""
        last = self._last
        if last is None or (last.rate, last.noise) != (rate, noise):
            last = self._last = Entry(run=self.run, rate=rate, noise=noise, steps=0)
            self.entries[secrets.token_hex(8)] = last
        last.steps += 1
        self._has_changed = True

    def add_count(self, people: int, shown: int, epsilon: float) -> None:
        self.counts[secrets.token_hex(8)] = Count(people=people, shown=shown, epsilon=epsilon)
        self._has_changed = True

    def require_steps(self, counted: int) -> None:
        """Raise if the coordinator has `counted` more of this site's steps than are on record."""
        if counted > sum(each.steps for each in self.entries.values() if each.run == self.run):
            raise PrivacyError(
                f"this site has trained in this run, but the ledger of `{self.data}` lacks those "
                "steps; restore it, or give the same `data` and `state_dir` as before, and in a "
                "container keep `state_dir` on a volume. If it trained without `privacy`, only a "
                "new run can have a guarantee"
            )

    def flush(self) -> None:
        if not (self._has_changed and self.paths):
            return
        contents = _Contents(
            format=FORMAT_VERSION,
            data=self.data,
            last_run=self.run,
            first_plan=self.first_plan,
            entries=self.entries,
            counts=self.counts,
        )
        for path in self.paths:
            try:
                write_private(path, contents.model_dump_json(indent=1).encode())
            except OSError as error:
                raise StorageError(
                    f"cannot write the privacy ledger {path}, so nothing is sent: {error.strerror}"
                ) from None
        self._has_changed = False

    def close(self) -> None:
        with self._locks:
            self.flush()

    def _path_in(self, folder: Path) -> Path:
        return folder / f"{quote(self.data.casefold(), safe='')}.json"

    def _lock(self, folder: Path) -> None:
        if not folder.is_dir():
            make_private_folder(folder)
            flush_folder(folder.parent)
        path = self._path_in(folder)
        try:
            # The short wait outlasts a look by `_is_in_use`.
            self._locks.enter_context(_lock_of(path).acquire(timeout=1))
        except filelock.Timeout:
            raise PrivacyError(
                f"another run is spending the privacy budget of `{self.data}` ({path}); let it "
                "end, or, for other people, name a new ledger with `Privacy(data=…)` or --ledger"
            ) from None
        self.paths.append(path)

    def _take_in(self, path: Path) -> None:
        if contents := _read(path):
            self.counts |= contents.counts
            self.first_plan = self.first_plan or contents.first_plan
            for key, entry in contents.entries.items():
                if key not in self.entries or entry.steps > self.entries[key].steps:
                    self.entries[key] = entry

    def _require_new_data(self, folders: Sequence[Path]) -> None:
        """The coordinator chooses a site's name, so a new name must not bring a new budget.

        Only a site that is in this same run at this moment is sure to have other data.
        """
        for path in sorted(path for folder in folders for path in folder.glob("*.json")):
            if path in self.paths or not (other := _read(path)):
                continue
            if not (_is_in_use(path) and other.last_run == self.run):
                raise PrivacyError(
                    f"`{other.data}` has spent a privacy budget here ({path}), and `{self.data}` "
                    f"may hold the same people; if so give `Privacy(data={other.data!r})`, and "
                    f"if not, `Privacy(data={self.data!r})`"
                )


def _lock_of(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path.with_suffix(".lock"), thread_local=False)


def _is_in_use(path: Path) -> bool:
    try:
        with _lock_of(path).acquire(timeout=0):
            return False
    except filelock.Timeout:
        return True


def _read(path: Path) -> _Contents | None:
    try:
        found = json.loads(path.read_bytes())
        if found["format"] > FORMAT_VERSION:
            raise StorageError(f"{path} was written by a newer localsgd; upgrade it")
        return _Contents.model_validate(found)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StorageError(
            f"cannot read the privacy ledger {path}: {error.strerror}; if that is not this user's "
            "state folder, set HOME or XDG_STATE_HOME"
        ) from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise StorageError(
            f"the privacy ledger {path} is damaged; restore it from its other copy or a backup, "
            "since deleting it would forget what this data has spent"
        ) from None
