"""An operator's rollback, of a run whose coordinator has stopped."""

import time
from contextlib import closing
from pathlib import Path

from localsgd_common.errors import StorageError
from localsgd_common.status import Event
from localsgd_server.storage import models
from localsgd_server.storage.folder import RunFolder
from localsgd_server.storage.history import History
from localsgd_server.storage.queue import Queue, hub_of
from localsgd_server.storage.recorder import STORAGE_ERRORS
from localsgd_server.storage.stored_status import is_running


def roll_back(directory: Path, at_most: int) -> tuple[int, int]:
    """Go back to the latest kept round up to `at_most`. Return the round before, and after."""
    History(directory).close()  # Opening a `RunFolder` would make a run where there is none.
    if is_running(directory):
        raise StorageError(f"a coordinator is using {directory}; stop it first, as with Ctrl-C")
    try:
        with closing(RunFolder(directory, {})) as folder:
            kept = folder.checkpoints.rounds()
            before = max([folder.history.last_round(), *kept])
            round = models.read_round(directory, at_most, trained_only=True).provenance.round
            if folder.checkpoints.pending_round() == before + 1 and not folder.progress.ending:
                before += 1  # A round that waits for its secure sum to be unmasked is given up too.
            if round < before:
                pause = folder.progress.pause
                folder.roll_back(round, None if pause and pause.blew_up else pause)
                message = f"the operator took the run back from round {before} to round {round}"
                event = Event(time=time.time(), kind="rollback", client=None, message=message)
                folder.history.add_event(event)
                _tell_hub(directory, round, message)
            return before, round
    except STORAGE_ERRORS as error:
        raise StorageError(f"cannot take the run in {directory} back: {error}") from error


def _tell_hub(directory: Path, round: int, reason: str) -> None:
    """A hub's run that had finished no longer has, and is as one that was cancelled."""
    if hub := hub_of(directory):
        with closing(Queue(hub)) as queue:
            if run := queue.find(directory.resolve().name):
                queue.update(
                    run, run.state, state="cancelled" if run.is_over else run.state, reason=reason,
                    round=round, metrics={}, best_round=None, incomplete=False,
                )  # fmt: skip
