"""Keeps one run going in a process: the coordinator's loop, and the chores beside it."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from localsgd_common.limits import HEARTBEAT_SECONDS
from localsgd_common.status import Status
from localsgd_protos import training_pb2 as pb
from localsgd_server.run.status import LiveRun
from localsgd_server.storage.recorder import STORAGE_ERRORS
from localsgd_server.storage.tensorboard_log import mirror_to_tensorboard

logger = logging.getLogger("localsgd.server")


class RunDriver:
    """Start its `chores`, and then call `train`."""

    def __init__(self, view: LiveRun) -> None:
        self.view = view
        self.status = view.status()
        self._coordinator = view.coordinator
        self._folder = view.coordinator.folder
        shown = json.loads(self._folder.history.document("status") or "{}").get("state")
        self._had_finished = self._folder.progress.delivered and shown == "finished"

    def read_status(self) -> Status:
        """Return a status at most a quarter of a second old. Any thread may call this."""
        return self.status

    def announce(self, will_train: bool) -> None:
        """Say what this start does: begin, resume, or nothing. Store the first status."""
        coordinator, folder = self._coordinator, self._folder
        if not will_train:
            ignored = ", ".join(f"`{name}`" for name in folder.changed)
            logger.warning(
                "the run in %s had already ended after round %d, so nothing is trained%s; raise "
                "`rounds` to extend it, or use a new folder",
                folder.directory,
                coordinator.committed,
                f" and the new {ignored} is not stored" if ignored else "",
            )
        elif coordinator.learner:
            coordinator.recorder.note(
                "resumed", None, f"resumed after round {coordinator.committed}"
            )
        else:
            coordinator.recorder.note("started", None, f"started a run in {folder.directory}")
        if coordinator.pause:
            logger.warning("the run is still paused: %s", coordinator.pause.reason)
        if not self._had_finished:
            folder.history.put_document("status", self.status.model_dump_json())

    def chores(self) -> dict[str, Callable[[], Awaitable[None]]]:
        """Return the tasks that must run for as long as the run is served, by what they do."""
        chores: dict[str, Callable[[], Awaitable[None]]] = {
            "keeping deadlines": self._coordinator.keep_time,
            "sending heartbeats": self._send_heartbeats,
            "storing the status": self._keep_status,
            "watching the history": self._watch_history,
        }
        if self._folder.settings.tensorboard:
            chores["writing for TensorBoard"] = partial(mirror_to_tensorboard, self.view.directory)
        return chores

    async def train(self, stop: asyncio.Event | None = None) -> bool:
        """Return True when the run has finished, or False once `stop` has suspended it."""
        coordinator = self._coordinator

        async def suspend_on_request() -> None:
            await (stop or asyncio.Event()).wait()
            coordinator.suspend()
            # A commit may end first, unless it is stuck on a full disk.
            while not coordinator.recorder.problem:
                await asyncio.sleep(0.1)
            training.cancel()

        training = asyncio.create_task(coordinator.run())
        watcher = asyncio.create_task(suspend_on_request())
        try:
            await asyncio.wait([training])
            if not training.cancelled():
                training.result()
        finally:
            training.cancel()
            watcher.cancel()
            await self.store_status()
        return coordinator.machine.ending is not None

    def abandon(self, reason: str) -> None:
        """Fail a run that `train` has suspended. Its folder can still be resumed."""
        self._coordinator.recorder.note("failed", None, reason)
        self._coordinator.sessions.end(pb.End(cause=pb.End.FAILED, reason=reason))

    async def store_status(self) -> None:
        self.status, history = self.view.status(), self._folder.history
        if not self._had_finished:
            with suppress(*STORAGE_ERRORS):
                history.put_document("status", self.status.model_dump_json())
                await asyncio.to_thread(history.flush)

    async def _keep_status(self) -> None:
        stored, stored_at = self.status, time.monotonic()
        while True:
            await asyncio.sleep(0.25)
            self.status = self.view.status()
            due = self.status != stored and time.monotonic() > stored_at + 1
            if due or self.status.state != stored.state:
                stored, stored_at = self.status, time.monotonic()
                await self.store_status()

    async def _send_heartbeats(self) -> None:
        """These also spare a site with a slow upload any cause to ping."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            state, reason = self.view.state()
            held_up = state in ("waiting", "paused")
            self._coordinator.sessions.send_heartbeats(reason if held_up else None)

    async def _watch_history(self) -> None:
        recorder = self._coordinator.recorder
        while True:
            await asyncio.sleep(1)
            if await recorder.persist("the history", self._folder.history.heal):
                message = "history.db was deleted or replaced, and has been written back"
                recorder.note("storage", None, message)
