"""The few numbers from which a restarted site finds its place in its data and its schedule."""

import logging
from typing import Any

from localsgd_client.training.saved_state import StateFile
from localsgd_common.errors import StorageError

logger = logging.getLogger("localsgd.client")


class Bookmark:
    """The coordinator counts steps. This says how the script's loop turns steps into the rest.

    Most of it is learnt once, so the file is seldom written. A loop that takes one step for each
    batch of `run.batches`, with no scheduler, needs no file at all.
    """

    def __init__(self) -> None:
        self._values: dict[str, Any] = {"batches_per_step": 1.0, "steps_per_epoch": 0.0}
        self._file: StateFile | None = None
        self._has_changed = False

    def open(self, file: StateFile) -> dict[str, Any]:
        """Return what `file` holds, and write to it from now on. One rank does this for all."""
        self._file = file
        try:
            return file.load() or {}
        except StorageError as error:
            logger.warning("%s", error)
            return {}

    def restore(self, values: dict[str, Any]) -> None:
        self._values |= values

    def __getitem__(self, key: str) -> Any:
        return self._values.get(key)

    def __setitem__(self, key: str, value: object) -> None:
        if self._values.get(key) != value:
            self._values[key], self._has_changed = value, True

    def write(self) -> None:
        if self._has_changed and self._file:
            self._has_changed = False
            try:
                self._file.save(self._values)
            except StorageError as error:  # Training is none the worse, so it goes on.
                logger.warning("a restart will have to guess its place: %s", error)
                self._file = None
