"""A run's status from its folder, whether its coordinator is alive, has exited or was killed."""

import json
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

import filelock

from localsgd_common.errors import StorageError
from localsgd_common.hub import QueuedRun
from localsgd_common.status import Status
from localsgd_server.storage.figures import Figures
from localsgd_server.storage.history import History

NOT_RUNNING = "the coordinator is not running; start it again to resume"
_COUNTED_ROUNDS = """
SELECT json_extract(site.value, '$.name'), max(round), count(*)
FROM rounds, json_each(rounds.json, '$.clients') AS site GROUP BY 1
"""


def read_status(directory: Path) -> Status:
    with closing(History(directory)) as history:
        # In this order, a coordinator that exits just now has written its last status.
        running = is_running(directory)
        try:
            document = history.document("status")
            if document is None:
                raise StorageError(f"the run in {directory} has not started yet")
            status = Status.model_validate_json(document)
            _catch_up(status, history)
            if not running:
                _mark_stopped(status, history)
        except (sqlite3.Error, ValueError) as error:
            raise StorageError(f"the history in {directory} is damaged: {error}") from error
    return status


def status_in_queue(run: QueuedRun, directory: Path | None) -> Status:
    """Return the status of a hub's run that is not open. One that was cancelled has `failed`."""
    status = Status(
        state="waiting", reason="", round=run.round, rounds=run.rounds, local_steps=0,
        algorithm=str(run.settings.get("algorithm", "")), run_id=run.run_id, metrics={}, clients=[],
    )  # fmt: skip
    try:
        status = read_status(directory) if directory else status
    except StorageError as error:  # It may have failed before it stored anything.
        status.reason = str(error)
    if run.state == "queued":
        status.state, status.reason = "waiting", run.reason or "it waits for its turn"
    elif run.state in ("failed", "cancelled"):
        status.state, status.reason = "failed", run.reason or run.state
    elif run.state == "finished" and status.state != "finished":
        status.state, status.reason = "finished", status.reason or run.reason
    return status


def is_running(directory: Path) -> bool:
    """Whether a coordinator holds the folder, which may be read-only."""
    path = directory / "lock"
    try:
        if sys.platform != "win32":
            import fcntl

            # filelock takes the same kind of lock, but opens the file for writing.
            with path.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        else:
            # The short wait tells a coordinator from another probe.
            with suppress(PermissionError), filelock.FileLock(path, 0.02, poll_interval=0.005):
                pass
    except (BlockingIOError, filelock.Timeout):
        return True
    except FileNotFoundError:
        pass
    except OSError as error:
        raise StorageError(f"cannot tell whether {directory} is in use: {error}") from error
    return False


def counted_rounds(history: History) -> dict[str, tuple[int, int]]:
    """Return for each site the last round in which its update counted, and in how many it did."""
    return {name: (last, n) for name, last, n in history.database.execute(_COUNTED_ROUNDS)}


def _catch_up(status: Status, history: History) -> None:
    """The document is written about once a second, and rounds may come faster."""
    last = history.rounds(history.last_round() - 1, limit=1)
    (evaluated,) = history.database.execute("SELECT max(round) FROM evaluations").fetchone()
    if status.rollbacks != (rollbacks := json.loads(history.document("rollbacks") or "0")):
        status.rollbacks = rollbacks
        _wind_back(status, min(status.round, history.last_round()), history)
    figures = Figures()
    figures.resume(last[0] if last else None, status)
    for evaluation in history.evaluations((evaluated or 0) - 1):
        figures.add_evaluation(evaluation)
    figures.fill(status)
    if last and (record := last[0]).round > status.round:
        if status.state in ("waiting", "training"):
            status.state, status.reason = "training", ""  # What it waited for has come.
        status.round, status.local_steps = record.round, record.local_steps
        counted = {client.name for client in record.clients}
        for client in status.clients:
            if client.name in counted:
                client.last_round = record.round


def _wind_back(status: Status, round: int, history: History) -> None:
    """Remove what the status says of rounds that a rollback has since discarded."""
    status.state, status.reason, status.round = "waiting", "", round
    status.metrics, status.coverage, status.in_force, status.decision = {}, {}, [], None
    status.kept_rounds = [kept for kept in status.kept_rounds if kept <= round]
    status.complete_round = None
    if (status.best_round or 0) > round:
        status.best_round = None
    counted = counted_rounds(history)
    for client in status.clients:
        client.last_round, count = counted.get(client.name, (0, 0))
        client.state, client.rounds_missed = "lost", min(client.rounds_missed, round - count)


def _mark_stopped(status: Status, history: History) -> None:
    if status.state not in ("finished", "failed"):
        pause = json.loads(history.document("pause") or "null")
        reasons = [pause["reason"], NOT_RUNNING] if pause else [NOT_RUNNING]
        status.state, status.reason = "paused", "; ".join(reasons)
    status.estimated_finish = None
    for client in status.clients:
        client.progress = None
        if client.state not in ("finished", "left", "excluded"):
            client.state = "lost"
