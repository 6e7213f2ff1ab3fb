"""One run within a federation: its folder, its coordinator, and the services that sites call."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from localsgd_common.errors import StorageError
from localsgd_common.limits import MAX_REASON
from localsgd_protos import training_pb2 as pb
from localsgd_protos.standby_pb2 import Offer, SiteState
from localsgd_server.federation.admission import Admission, Context
from localsgd_server.learning.learner import CustomParts
from localsgd_server.nocode.schema_service import Run, SchemaService, add_schema_service
from localsgd_server.nocode.study import Study
from localsgd_server.run.coordinator import AfterRound, Coordinator
from localsgd_server.run.driver import RunDriver
from localsgd_server.run.status import LiveRun
from localsgd_server.storage.folder import RunFolder
from localsgd_server.storage.models import adopt_card, read_model
from localsgd_server.storage.recorder import STORAGE_ERRORS
from localsgd_server.storage.tensorboard_log import require_tensorboard
from localsgd_server.supervision import supervise
from localsgd_server.transport.service import RUN_CLOSED, TrainingService

FAREWELL_SECONDS = 2.0
STALLED_DOWNLOAD_SECONDS = 30.0
_GIVEN_UP = {
    SiteState.DECLINED: "declined the run",
    SiteState.FAILED: "failed",
    SiteState.EXITED: "has stopped",
}


@dataclass(frozen=True)
class Placement:
    """What a hub says of a run, beside its settings."""

    run_id: str
    turn: str
    sites: frozenset[str]
    task: str


class HostedRun(RunDriver):
    """Get one from `open_run`, and put it on the network with `Federation.hosting`."""

    def __init__(
        self, view: LiveRun, will_train: bool, placement: Placement | None, study: Study | None
    ) -> None:
        super().__init__(view)
        self.run_id, self.note = self._folder.run_id, self._coordinator.recorder.note
        self.turn = placement.turn if placement else f"{self.run_id}-{self._endings()}"
        self.address = self.url = ""
        """Where its sites connect and where its dashboard is, if it is the only run."""
        self.given_up: dict[str, str] = {}
        """The standing sites that will not start their command again, and why."""
        self._will_train, self._placement, self._study = will_train, placement, study
        self._services: list[grpc.GenericRpcHandler] = []
        self._restarts: dict[str, int] = {}

    @property
    def ending(self) -> pb.End | None:
        """How the run has ended. A restart knows that a moment before its coordinator does."""
        stored = self._folder.progress.ending
        delivered = stored and stored.delivered and pb.End(reason=stored.reason)
        return self._coordinator.machine.ending or delivered or None

    def has_site(self, name: str) -> bool:
        return self._placement is None or name in self._placement.sites

    def offer(self) -> Offer:
        task = self._placement.task if self._placement else ""
        name, welcome = self.view.directory.absolute().name, self._coordinator.sessions.welcome()
        return Offer(
            turn=self.turn, name=name.encode(errors="replace").decode(), task=task, run=welcome
        )

    def hear(self, name: str, state: SiteState) -> None:
        """Take in what a standing site says of this turn."""
        reason = state.reason[:MAX_REASON]
        if self._restarts.get(name, 0) < state.restarts:
            self._restarts[name] = state.restarts
            self.note("lost", name, f"is starting its command again: {reason}")
        if state.activity not in _GIVEN_UP:
            self.given_up.pop(name, None)
        elif name not in self.given_up:
            self.given_up[name] = ": ".join(filter(None, [_GIVEN_UP[state.activity], reason]))
            self.note("left", name, self.given_up[name], warn=True)
        if name in self.given_up:
            self._coordinator.sessions.expect_no_more(name)

    def last_refusal(self) -> str | None:
        """Why a site that has given up was last turned away, which its agent cannot know."""
        query = (
            "SELECT client, message FROM events WHERE kind = 'refused' ORDER BY id DESC LIMIT 99"
        )
        refusals = self._folder.history.database.execute(query).fetchall()
        found = (f"{name} was refused: {why}" for name, why in refusals if name in self.given_up)
        return next(found, None)

    # As much of a gRPC server as the services need, since a real one cannot drop a service.

    def add_generic_rpc_handlers(self, services: Iterable[grpc.GenericRpcHandler]) -> None:
        self._services += services

    def service(self, call: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        return next(filter(None, (service.service(call) for service in self._services)), None)

    @asynccontextmanager
    async def serving(self, admission: Admission) -> AsyncIterator[None]:
        """Make the services and keep the chores going. Leaving ends every call to the run."""
        coordinator, folder, is_open = self._coordinator, self._folder, True

        async def identify(context: Context) -> str:
            if not is_open:
                await context.abort(*RUN_CLOSED)
            return await admission.identify(context)

        training = TrainingService(coordinator.sessions, admission)
        training.add_to(self)
        if self._study:
            machine = coordinator.machine
            run = Run(coordinator.sessions.welcome, machine.excuse, machine.roster.is_unprotected)
            with _opening(folder.directory):
                schema = SchemaService(self._study, folder.history, identify, self.note, run)
            add_schema_service(self, schema)
            self.view.earlier_reason = lambda: schema.waiting_reason
        chores = self.chores() | {"expelling revoked sites": training.expel_revoked}
        report = partial(self.note, "control", None, warn=True)
        tasks = [asyncio.create_task(supervise(*chore, report)) for chore in chores.items()]
        try:
            yield
        finally:
            is_open = False
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await training.close()

    def begin(self) -> None:
        with _opening(self._folder.directory):
            self.announce(self._will_train)

    async def see_sites_off(self) -> None:
        """No round waits for a late site, but it may fetch the final model while that moves."""
        if not self._coordinator.machine.ending:
            return  # The sites will reconnect.
        connections = self._coordinator.sessions.connections.values()
        sent, moved_at = -1, time.monotonic()
        while open_ones := [each for each in connections if each.stream]:
            if sent != (sent := sum(each.bytes_down for each in connections)):
                moved_at = time.monotonic()
            downloading = any(each.download_progress < 1 for each in open_ones)
            patience = STALLED_DOWNLOAD_SECONDS if downloading else FAREWELL_SECONDS
            if time.monotonic() > moved_at + patience:
                return
            await asyncio.sleep(0.01)

    def _endings(self) -> int:
        query = "SELECT count(*) FROM events WHERE kind IN ('finished', 'failed')"
        return int(self._folder.history.database.execute(query).fetchone()[0])


@contextmanager
def open_run(
    directory: Path,
    given: Mapping[str, Any],
    parts: CustomParts | None = None,
    after_round: AfterRound | None = None,
    placement: Placement | None = None,
) -> Iterator[HostedRun]:
    """Open or resume the run in `directory`, with the settings that the user has `given`."""
    with ExitStack() as stack:
        with _opening(directory):
            parts, run_id = parts or CustomParts(), placement.run_id if placement else None
            folder = RunFolder(directory, given, parts.names(), run_id)
            stack.callback(folder.close)
            if folder.settings.tensorboard:
                require_tensorboard()
            if folder.settings.init and not folder.history.document("layout"):
                read_model(folder.settings.init)
            will_train, study = folder.take_up(), None
            if folder.settings.no_code:
                adopt_card(folder.history, folder.settings.init)
                study = Study(folder.settings, folder.history)
            coordinator = Coordinator(folder, parts, after_round, study.terms if study else None)
            stack.callback(coordinator.sessions.close)
            run = HostedRun(LiveRun(coordinator), will_train, placement, study)
        yield run


@contextmanager
def _opening(directory: Path) -> Iterator[None]:
    try:
        yield
    except STORAGE_ERRORS as error:
        raise StorageError(f"cannot open the run in {directory}: {error}") from error
