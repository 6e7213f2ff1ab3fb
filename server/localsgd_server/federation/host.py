"""Puts a coordinator on the network: gRPC for its clients, and HTTP for its operator."""

import asyncio
import json
import logging
import math
import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from localsgd_common.errors import StorageError
from localsgd_common.status import Status
from localsgd_server.federation.port import SitePort
from localsgd_server.learning.learner import CustomParts
from localsgd_server.nocode.schema_service import add_schema_service
from localsgd_server.run.coordinator import AfterRound, Coordinator
from localsgd_server.run.status import LiveRun
from localsgd_server.storage.folder import RunFolder
from localsgd_server.storage.models import read_model
from localsgd_server.storage.recorder import STORAGE_ERRORS
from localsgd_server.storage.tensorboard_log import mirror_to_tensorboard, require_tensorboard
from localsgd_server.transport.connection import Peer
from localsgd_server.transport.service import TrainingService
from localsgd_server.web.serve import serve_http

logger = logging.getLogger("localsgd.server")

FAREWELL_SECONDS = 2.0
STALLED_DOWNLOAD_SECONDS = 30.0


@dataclass
class Served:
    """A coordinator that is listening."""

    view: LiveRun
    address: str
    url: str
    status: Status

    def read_status(self) -> Status:
        """Return a status at most a quarter of a second old. Any thread may call this."""
        return self.status

    async def train(self, stop: asyncio.Event | None = None) -> bool:
        """Return True when the run has finished, or False once `stop` has suspended it."""
        coordinator = self.view.coordinator

        async def suspend_on_request() -> None:
            await (stop or asyncio.Event()).wait()
            coordinator.suspend()
            # A commit may end first, unless it is stuck on a full disk.
            while not coordinator.journal.problem:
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
        return coordinator.desk.ending is not None

    async def store_status(self) -> None:
        self.status, history = self.view.status(), self.view.coordinator.folder.history
        with suppress(*STORAGE_ERRORS):
            history.put_document("status", self.status.model_dump_json())
            await asyncio.to_thread(history.flush)

    async def keep_status(self) -> None:
        stored, stored_at = self.status, time.monotonic()
        while True:
            await asyncio.sleep(0.25)
            self.status = self.view.status()
            due = self.status != stored and time.monotonic() > stored_at + 1
            if due or self.status.state != stored.state:
                stored, stored_at = self.status, time.monotonic()
                await self.store_status()


@asynccontextmanager
async def serve(
    directory: Path,
    given: Mapping[str, Any],
    parts: CustomParts | None = None,
    after_round: AfterRound | None = None,
) -> AsyncIterator[Served]:
    """Open or resume the run in `directory`, with the settings that the user has `given`."""
    async with AsyncExitStack() as stack:
        try:
            folder = RunFolder(directory, given)
            stack.callback(folder.close)
            settings = folder.settings
            if settings.tensorboard:
                require_tensorboard()
            if settings.init and not folder.history.document("layout"):
                read_model(settings.init)
            parts = parts or CustomParts()
            folder.require_same_parts(aggregate=bool(parts.aggregate), outer=bool(parts.outer))
            coordinator = Coordinator(folder, parts, after_round)
            stack.callback(coordinator.desk.intake.close)
            stack.callback(coordinator.checkpoints.close)
            view, note = LiveRun(coordinator), coordinator.journal.note
            port = SitePort(directory, settings, note)
            stack.callback(port.close)

            server = port.server
            training = TrainingService(coordinator.desk, port.admission, folder.run_id)
            training.add_to(server)
            if settings.target or settings.model:
                schema = add_schema_service(
                    server,
                    settings,
                    folder.history,
                    port.admission.identify,
                    note,
                    coordinator.rounds.excuse,
                )
                view.earlier_reason = lambda: schema.waiting_reason
            coordinator.load()
            folder.remember(settings)
            url = await stack.enter_async_context(serve_http(view, settings, port.http_token))
            address = await port.start()
            stack.push_async_callback(_stop, server, coordinator)
            served = Served(view, address, url, view.status())
            folder.history.put_document("status", served.status.model_dump_json())
            folder.history.put_document("endpoints", json.dumps({"grpc": address, "http": url}))
        except STORAGE_ERRORS as error:
            raise StorageError(f"cannot open the run in {directory}: {error}") from error
        coordinator.announce()
        logger.info("clients connect to %s; watch the run at %s", address, url)

        chores = [training.expel_revoked(), training.keep_talking(), served.keep_status()]
        if settings.tensorboard:
            chores.append(mirror_to_tensorboard(directory))
        tasks = [asyncio.create_task(chore) for chore in chores]
        try:
            yield served
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await served.store_status()


async def _await_downloads(peers: Collection[Peer]) -> None:
    """No round waits for a late client, but it may fetch the final model while that moves."""
    sent, deadline = -1, math.inf
    while any(p.stream and p.download_progress < 1 for p in peers) and time.monotonic() < deadline:
        if sent != (sent := sum(peer.bytes_down for peer in peers)):
            deadline = time.monotonic() + STALLED_DOWNLOAD_SECONDS
        await asyncio.sleep(0.1)


async def _stop(server: grpc.aio.Server, coordinator: Coordinator) -> None:
    if coordinator.desk.ending:
        await _await_downloads(coordinator.desk.peers.values())
    # Clients of a run that has ended need their last message. Any others will reconnect.
    await server.stop(FAREWELL_SECONDS if coordinator.desk.ending else None)
