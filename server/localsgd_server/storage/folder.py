"""A run's folder: its lock, its settings, and how far the run has got."""

import json
import secrets
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from localsgd_common.errors import SettingsError, StorageError
from localsgd_common.settings import Settings, parse_settings
from localsgd_common.settings.fields import Lifetime, lifetime
from localsgd_common.settings.sources import parse_fields
from localsgd_server.storage import models
from localsgd_server.storage.checkpoints import Checkpoints
from localsgd_server.storage.given import (
    ROUND_LENGTHS,
    check_given,
    check_steps_can_change,
    complete,
)
from localsgd_server.storage.history import History
from localsgd_server.storage.lock import lock_folder
from localsgd_server.storage.queue import is_hub
from localsgd_server.storage.resuming import document, has_started, is_extended, is_fixed


class Ending(BaseModel):
    """Training is over, until a restart asks for more."""

    reason: str
    round: int
    rounds: int
    delivered: bool = False
    """The sites have had the final model."""
    absent: list[str] = []
    """The sites that the final model lacks."""
    incomplete: bool = False
    """Not every site saw the run through, and `reason` names them."""


class Pause(BaseModel):
    reason: str
    blew_up: bool = False


class Progress(BaseModel):
    """What a run knows of itself beside its rounds. Each field is a document of the history."""

    ending: Ending | None = None
    pause: Pause | None = None
    gather: bool = False
    """The run had ended and its sites have gone, so it waits for them as a new run does."""
    rollbacks: int = 0
    discard_after: int | None = None
    """Later rounds are being deleted. Whoever opens the folder next finishes that."""
    extended_after: int = -1
    """The round after which a run that had ended was given more to do."""
    called_back: int = 0
    """The last round that the user's `on_round` has dealt with."""

    @property
    def delivered(self) -> bool:
        return self.ending is not None and self.ending.delivered


class RunFolder:
    """Held by one process at a time. Opening it stores nothing; `take_up` does."""

    def __init__(
        self,
        directory: Path,
        given: Mapping[str, Any],
        custom: Collection[str] = (),
        run_id: str | None = None,
    ) -> None:
        """Open or create the folder.

        `given` is what the user set for this start, and `custom` names the settings for which
        they passed functions of their own. A new run takes `run_id`, if one is given.
        """
        self.directory = directory
        if not directory.exists():
            check_given(complete(given), given, custom)  # A mistake leaves no folder behind.
        if is_hub(directory):
            raise StorageError(f"{directory} is a hub; `localsgd hub --dir {directory}` starts it")
        lock = lock_folder(directory)
        with ExitStack() as stack:
            stack.callback(lock.release)
            self.history = stack.enter_context(closing(History(directory, create=True)))
            self.checkpoints = stack.enter_context(closing(Checkpoints(directory)))
            self.run_id: str = document(self.history, "run_id") or run_id or secrets.token_hex(8)
            stored = {name: document(self.history, name) for name in Progress.model_fields}
            self.progress = Progress(**{k: v for k, v in stored.items() if v is not None})
            self._discard_later_rounds()
            self._custom = custom
            self.changed: list[str] = []
            """The remembered settings to which this start gives other values."""
            self.settings = self._merge(given)
            check_given(self.settings, given, custom)
            self.close = stack.pop_all().close

    def take_up(self) -> bool:
        """Begin or carry on the run under this start's settings.

        If the run has ended and they ask for no more training, store nothing and return False.
        """
        self._require_same_parts()
        ending, pause, done = self.progress.ending, self.progress.pause, self.history.last_round()
        if ending and self.history.document("layout"):
            if not is_extended(self.changed, self.settings.rounds, ending.rounds, done):
                own = {k: v for k, v in self.settings if lifetime(k) is Lifetime.PER_START}
                self.settings = parse_settings(document(self.history, "settings") | own)
                return False
            self.reopen(done, extended_after=done, pause=None)
        elif ending:
            self.record(ending=None, pause=None)
        elif pause and pause.blew_up and self.changed:
            self.record(pause=None)  # The operator has done what the pause asked for.
        self._remember(self.settings)
        return True

    def record(self, *, flush: bool = True, **changes: Any) -> None:
        """Change fields of `progress`, all or none."""
        with self.history.transaction():
            for name, value in changes.items():
                self.history.put_document(name, to_json(value).decode())
        if flush:
            self.history.flush()
        self.progress = self.progress.model_copy(update=changes)

    def change(self, changes: Mapping[str, Any], under_way: int) -> None:
        """Change settings during round `under_way`. Names in `config` are merged into it."""
        now, changes = self.settings, dict(changes)
        if "local_steps" in changes:
            check_steps_can_change(dict(now))
        if "config" in changes:
            changes["config"] = now.config | changes["config"]
        settings = parse_settings(now.model_dump() | changes)
        if settings.rounds < under_way:
            raise SettingsError(f"round {under_way} is under way; `rounds` cannot be less")
        self._remember(settings)

    def roll_back(self, round: int, pause: Pause | None) -> None:
        """Discard every round after `round`, which must be a kept one."""
        if self.progress.discard_after is None:
            self.reopen(round, rollbacks=self.progress.rollbacks + 1, pause=pause)
        self._discard_later_rounds()

    def reopen(self, round: int, **changes: Any) -> None:
        """Make `round` the last one of a run that has not ended."""
        progress = self.progress
        if progress.ending:
            changes |= {"ending": None, "gather": progress.delivered}
        changes.setdefault("extended_after", min(progress.extended_after, round))
        self.record(discard_after=round, called_back=min(progress.called_back, round), **changes)
        self._discard_later_rounds()

    def _discard_later_rounds(self) -> None:
        if (round := self.progress.discard_after) is not None:
            self.checkpoints.discard_after(round)
            self.history.forget_after(round)
            models.set_results_aside(self.directory, round)
            self.record(discard_after=None)

    def _remember(self, settings: Settings) -> None:
        parts = {part: part in self._custom for part in ("aggregate", "outer")}
        with self.history.transaction():
            self.history.put_document("run_id", json.dumps(self.run_id))
            self.history.put_document("settings", settings.model_dump_json())
            self.history.put_document("given", json.dumps(self._given))
            self.history.put_document("custom_parts", json.dumps(parts))
        self.settings = settings

    def _require_same_parts(self) -> None:
        """The folder cannot hold a user's own functions, only which of them the run began with."""
        stored = document(self.history, "custom_parts") if self.history.document("layout") else None
        for part, own in (stored or {}).items():
            if own != (part in self._custom):
                raise SettingsError(
                    f"the run in {self.directory} was started {'with' if own else 'without'} its "
                    f"own `{part}` function; resume it the same way"
                )

    def _merge(self, given: Mapping[str, Any]) -> Settings:
        """Keep what the run had, except where this command differs from the last one."""
        if not has_started(self.history) or document(self.history, "settings") is None:
            settings = complete(given)
            self._given = settings.model_dump(mode="json", include=set(given))
            return settings
        stored = parse_fields(document(self.history, "settings")).model_dump(mode="json")
        kept = {k: v for k, v in stored.items() if lifetime(k) is not Lifetime.PER_START}
        asked = parse_fields(given).model_dump(mode="json", include=set(given))
        has_best = (self.directory / models.BEST_MODEL).exists()
        for key, value in asked.items():
            if is_fixed(key, has_best) and value != stored[key]:
                raise SettingsError(
                    f"`{key}` is {stored[key]!r} in {self.directory}, and cannot change to "
                    f"{value!r} during a run; use a new folder"
                )
        earlier = document(self.history, "given") or {}
        self._given = earlier | asked
        changed = _differences(asked, {k: v for k, v in earlier.items() if k in kept})
        if "config" in changed:
            table = _differences(changed["config"], earlier.get("config", {}))
            changed["config"] = kept["config"] | table
        # Asking for one way to set the length of a round drops the way that the run had.
        if lengths := ROUND_LENGTHS & changed.keys():
            for key in ROUND_LENGTHS - lengths - asked.keys():
                changed[key] = Settings.model_fields[key].default
                self._given.pop(key, None)
        settings = complete(kept | changed)
        self.changed = [key for key in _differences(changed, kept) if key in kept]
        if settings.rounds < (done := self.history.last_round()):
            raise SettingsError(f"`rounds` is {settings.rounds}, but the run has done {done}")
        return settings


def _differences(new: Mapping[str, Any], old: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in new.items() if key not in old or old[key] != value}
