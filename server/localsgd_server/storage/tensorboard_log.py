"""Copy the history into TensorBoard event files as it grows, away from the training path."""

import asyncio
import importlib.util
import logging
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path

from localsgd_common.errors import SettingsError, StorageError
from localsgd_server.storage.history import History

logger = logging.getLogger("localsgd.server")

FOLDER_NAME = "tensorboard"
POLL_SECONDS = 2.0
CLIENT_CURVES = 16
"""A round with more clients than this gets no curves per client."""
_BATCH = 200

Scalars = dict[str, float | None]


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise SettingsError("`tensorboard` is set, but not installed: pip install tensorboard")


async def mirror_to_tensorboard(directory: Path) -> None:
    """Run until cancelled, and write what is left before giving way."""
    stop = threading.Event()
    thread = threading.Thread(target=_mirror, args=[directory, stop], name="tensorboard")
    thread.start()
    try:
        await asyncio.Future()
    finally:
        stop.set()
        await asyncio.to_thread(thread.join)


def _mirror(directory: Path, stop: threading.Event) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder = directory / FOLDER_NAME
    try:
        # The history is the record. Writing it out afresh neither loses nor repeats a round,
        # whenever the last coordinator was killed.
        folder.mkdir(exist_ok=True)
        for stale in folder.glob("events.out.tfevents.*.localsgd"):
            with suppress(PermissionError):  # On Windows, TensorBoard may have it open.
                stale.unlink()
        path = folder / f"events.out.tfevents.{time.time_ns()}.localsgd"
        with closing(History(directory)) as history, path.open("wb") as file:
            writer = RecordWriter(file)
            header = Event(wall_time=time.time(), file_version="brain.Event:2")
            writer.write(header.SerializeToString())
            follower = _Follower(history)
            stopping = False
            while not stopping:
                stopping = stop.wait(POLL_SECONDS)
                for step, wall_time, scalars in follower.news():
                    values = [
                        Summary.Value(tag=tag, simple_value=value)
                        for tag, value in scalars.items()
                        if value is not None
                    ]
                    event = Event(step=step, wall_time=wall_time, summary=Summary(value=values))
                    writer.write(event.SerializeToString())
                file.flush()
    except (OSError, sqlite3.Error, StorageError) as error:
        logger.warning("TensorBoard files are no longer written: %s", error)


class _Follower:
    def __init__(self, history: History) -> None:
        self._history = history
        self._round = 0
        self._evaluation = -1
        self._evaluation_tags: set[str] = set()

    def news(self) -> Iterator[tuple[int, float, Scalars]]:
        """The step, time and values of each round and evaluation that has not been seen yet."""
        last = self._history.last_round()
        while self._round < last and (records := self._history.rounds(self._round, _BATCH)):
            for record in records:
                clients = {client.name: client.metrics for client in record.clients}
                scalars = _tagged("train", record.metrics, clients) | {
                    "round/seconds": record.seconds,
                    "round/local_steps": record.local_steps,
                    "round/clients": len(record.clients),
                    "round/drift": record.drift,
                    "round/heterogeneity": record.heterogeneity,
                }
                yield record.round, record.finished_at, scalars
                self._round = record.round
        # The newest evaluation is read again, since central and clients' metrics come apart.
        after = self._evaluation - 1
        while evaluations := self._history.evaluations(after, _BATCH):
            for evaluation in evaluations:
                scalars = _tagged("evaluation", evaluation.metrics, evaluation.clients)
                written = self._evaluation_tags if evaluation.round == self._evaluation else set()
                after = self._evaluation = evaluation.round
                self._evaluation_tags = set(scalars)
                if fresh := {tag: value for tag, value in scalars.items() if tag not in written}:
                    evaluated = self._history.rounds(evaluation.round - 1, limit=1)
                    wall_time = evaluated[0].finished_at if evaluated else time.time()
                    yield evaluation.round, wall_time, fresh


def _tagged(group: str, overall: Scalars, clients: Mapping[str, Scalars]) -> Scalars:
    scalars = {f"{group}/{name}": value for name, value in overall.items()}
    if len(clients) <= CLIENT_CURVES:
        for client, metrics in clients.items():
            scalars |= {f"{group} by client/{name}/{client}": v for name, v in metrics.items()}
    return scalars
