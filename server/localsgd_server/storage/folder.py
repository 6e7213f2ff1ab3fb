"""A run's folder: its lock, and the settings that it remembers between starts."""

import json
import secrets
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import filelock
from pydantic import BaseModel

from localsgd_common.errors import SettingsError, StorageError
from localsgd_common.nocode.defaults import nocode_defaults
from localsgd_common.settings import Settings, parse_settings
from localsgd_common.settings.algorithms import choose_algorithm
from localsgd_common.settings.fields import Lifetime, lifetime
from localsgd_server.storage.history import History
from localsgd_server.storage.models import BEST_MODEL

NOT_REMEMBERED, FIXED, PICK_THE_BEST = (
    [name for name in Settings.model_fields if lifetime(name) is kind]
    for kind in (Lifetime.PER_START, Lifetime.FIXED, Lifetime.FIXED_BY_BEST)
)


class Ending(BaseModel):
    """Training is over, until `rounds` is raised."""

    reason: str
    round: int
    rounds: int
    delivered: bool = False
    """The clients have had the final model."""


class RunFolder:
    """Held by one coordinator at a time."""

    def __init__(self, directory: Path, given: Mapping[str, Any]) -> None:
        """Open or create the folder. `given` is what the user set for this start."""
        self.directory = directory
        if not directory.exists():
            _complete(given)  # A wrong setting should leave no folder behind.
        self._lock = filelock.FileLock(directory / "lock", timeout=2, thread_local=False)
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise StorageError(f"another coordinator is using {directory}") from None
        except OSError as error:
            raise StorageError(f"cannot use {directory} for a run: {error.strerror}") from None
        with ExitStack() as stack:
            stack.callback(self._lock.release)
            self.history = stack.enter_context(closing(History(directory, create=True)))
            self.settings = self._merge(given)
            self.run_id: str = self._read("run_id") or secrets.token_hex(8)
            self.close = stack.pop_all().close

    def require_same_parts(self, **custom: bool) -> None:
        """The folder cannot hold a user's own functions, only which of them the run began with."""
        stored = self._read("custom_parts") if self.history.document("layout") else None
        for part, own in (stored or {}).items():
            if own != custom[part]:
                raise SettingsError(
                    f"the run in {self.directory} was started {'with' if own else 'without'} its "
                    f"own `{part}` function; resume it the same way"
                )
        self.history.put_document("custom_parts", json.dumps(custom))

    def remember(self, settings: Settings) -> None:
        """Store the settings in force, which may have been changed through the REST API."""
        self.history.put_document("run_id", json.dumps(self.run_id))
        self.history.put_document("settings", settings.model_dump_json())
        self.history.put_document("given", json.dumps(self._given))
        self.settings = settings

    @property
    def ending(self) -> Ending | None:
        stored = self._read("ending")
        return Ending.model_validate(stored) if stored else None

    @ending.setter
    def ending(self, ending: Ending | None) -> None:
        self.history.put_document("ending", ending.model_dump_json() if ending else "null")
        self.history.flush()

    def _read(self, name: str) -> Any:
        return json.loads(self.history.document(name) or "null")

    def _merge(self, given: Mapping[str, Any]) -> Settings:
        """Keep what the run had, except where this command differs from the last one."""
        started = self.history.document("layout") or self.history.document("model_card")
        stored = self._read("settings") if started else None
        if stored is None:
            settings = _complete(given)
            self._given = settings.model_dump(mode="json", include=set(given))
            return settings
        kept = {key: value for key, value in stored.items() if key not in NOT_REMEMBERED}
        asked = parse_settings(kept | dict(given)).model_dump(mode="json", include=set(given))
        picked = PICK_THE_BEST if (self.directory / BEST_MODEL).exists() else ()
        for key in (*FIXED, *picked):
            if key in asked and asked[key] != stored[key]:
                raise SettingsError(
                    f"`{key}` is {stored[key]!r} in {self.directory}, and cannot change to "
                    f"{asked[key]!r} during a run; use a new folder"
                )
        earlier = self._read("given") or {}
        self._given = earlier | asked
        changed = {
            key: value
            for key, value in asked.items()
            if key not in kept or key not in earlier or earlier[key] != value
        }
        settings = _complete(kept | changed)
        if settings.rounds < (done := self.history.last_round()):
            raise SettingsError(f"`rounds` is {settings.rounds}, but the run has done {done}")
        return settings


def _complete(given: Mapping[str, Any]) -> Settings:
    settings = parse_settings(nocode_defaults(given) | dict(given))
    choose_algorithm(settings)
    return settings
