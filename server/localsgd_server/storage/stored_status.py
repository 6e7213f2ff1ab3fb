"""A run's status from its folder, whether its coordinator is alive, has exited or was killed."""

import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

import filelock

from localsgd_common.errors import StorageError
from localsgd_common.status import Metrics, Status
from localsgd_server.storage.history import History

NOT_RUNNING = "the coordinator is not running; start it again to resume"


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
        except (sqlite3.Error, ValueError) as error:
            raise StorageError(f"the history in {directory} is damaged: {error}") from error
    if not running:
        _mark_stopped(status)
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


def latest_metrics(logged: Metrics, evaluated: Metrics) -> Metrics:
    """Evaluation keeps its names. A logged metric of the same name becomes `train_<name>`."""
    renamed = {f"train_{name}" if name in evaluated else name: v for name, v in logged.items()}
    return renamed | evaluated


def _catch_up(status: Status, history: History) -> None:
    """The document is written about once a second, and rounds may come faster."""
    (evaluated,) = history.database.execute("SELECT max(round) FROM evaluations").fetchone()
    for evaluation in history.evaluations((evaluated or 0) - 1):
        status.evaluation = evaluation
    logged: Metrics = {}
    for record in history.rounds(max(history.last_round() - 1, status.round), limit=1):
        if status.state in ("waiting", "training"):
            status.state, status.reason = "training", ""  # What it waited for has come.
        status.round = record.round
        status.local_steps = record.local_steps
        status.drift = record.drift
        status.heterogeneity = record.heterogeneity
        status.heterogeneity_biased = record.heterogeneity_biased
        status.advice = record.advice
        logged = record.metrics
        counted = {client.name for client in record.clients}
        for client in status.clients:
            if client.name in counted:
                client.last_round = record.round
    status.metrics |= latest_metrics(logged, status.evaluation.metrics if status.evaluation else {})


def _mark_stopped(status: Status) -> None:
    if status.state not in ("finished", "failed"):
        status.state, status.reason = "paused", NOT_RUNNING
    status.estimated_finish = None
    for client in status.clients:
        client.progress = None
        if client.state not in ("finished", "left"):
            client.state = "finished" if status.state == "finished" else "lost"
