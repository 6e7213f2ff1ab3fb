"""What outlasts a run: the port, the invites and the standing sites. One run is open at most."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from localsgd_common import wire
from localsgd_common.invite import RUN_KEY
from localsgd_common.settings import Settings
from localsgd_common.status import EventKind
from localsgd_protos import training_pb2 as pb
from localsgd_protos.standby_pb2 import Notice, SiteState
from localsgd_server.federation.admission import Context, claimed_name
from localsgd_server.federation.hosted import FAREWELL_SECONDS, HostedRun
from localsgd_server.federation.port import SitePort
from localsgd_server.federation.standby import StandbyService

logger = logging.getLogger("localsgd.server")

Lookup = Callable[[str, str], pb.End | str]
"""From a site and the id of a run that is not open: how it ended, or else its next turn."""

NO_SUCH_RUN = pb.End(cause=pb.End.FAILED, reason="the coordinator now serves a different run")


class Federation(grpc.GenericRpcHandler):
    """Passes each call to the open run. To a site that is not part of it, no run is open."""

    def __init__(
        self, directory: Path, settings: Settings, look_up: Lookup = lambda site, id: NO_SUCH_RUN
    ) -> None:
        self.run: HostedRun | None = None
        self.port = SitePort(directory, settings, self._note)
        self.standby = StandbyService(self.port.admission, self._notice_for)
        self.standby.add_to(self.port.server)
        self.port.server.add_generic_rpc_handlers([self])
        self._look_up = look_up

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        """Start the port, and yield its address."""
        address = await self.port.start()
        try:
            yield address
        finally:
            self.standby.close()
            # Sites of a run that has ended need their last message. Any others will reconnect.
            await self.port.server.stop(FAREWELL_SECONDS if self.run and self.run.ending else None)

    @asynccontextmanager
    async def hosting(self, run: HostedRun) -> AsyncIterator[None]:
        """Make `run` the open one."""
        async with run.serving(self.port.admission):
            self.run = run
            self.standby.announce()
            try:
                yield
            finally:
                self.port.admission.flush()
                self.run = None

    async def see_off(self, run: HostedRun) -> None:
        """Let the sites of a run that has ended have their last messages."""
        self.standby.announce()
        await run.see_sites_off()
        deadline = time.monotonic() + FAREWELL_SECONDS
        while run.ending and not self.standby.all_told() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        await run.store_status()

    def service(
        self, handler_call_details: grpc.HandlerCallDetails
    ) -> "grpc.RpcMethodHandler[Any, Any] | None":
        metadata = handler_call_details.invocation_metadata
        name, wanted = claimed_name(metadata), str(dict(metadata or ()).get(RUN_KEY, ""))
        if (run := self._run_of(name)) and wanted in ("", run.run_id):
            return run.service(handler_call_details)
        is_training = handler_call_details.method == f"/{wire.SERVICE}/{wire.METHOD}"
        return grpc.stream_stream_rpc_method_handler(partial(self._turn_away, wanted, is_training))

    def _run_of(self, name: str) -> HostedRun | None:
        return self.run if self.run and self.run.has_site(name) else None

    async def _turn_away(self, wanted: str, is_training: bool, _: object, context: Context) -> None:
        name = await self.port.admission.identify(context)
        ending = self._look_up(name, wanted) if wanted else None
        if not isinstance(ending, pb.End):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "no run is open for this site")
        elif is_training:  # A site may have the final model, and have missed only this message.
            await context.read()
            await context.write(pb.ServerMessage(end=ending).SerializeToString())
        else:
            await context.abort(
                grpc.StatusCode.PERMISSION_DENIED, f"the run is over: {ending.reason}"
            )

    def _notice_for(self, name: str, state: SiteState) -> Notice:
        run, notice = self._run_of(name), Notice()
        if run and not run.ending:
            notice.offer.CopyFrom(run.offer())
            if state.turn == run.turn:
                run.hear(name, state)
        if state.turn:
            is_open = run and run.run_id == state.run_id
            now = (run.ending or run.turn) if run and is_open else self._look_up(name, state.run_id)
            if isinstance(now, pb.End):
                notice.outcome = Notice.STOPPED if now.cause else Notice.FINISHED
                notice.outcome_of, notice.reason = state.turn, now.reason
            elif now != state.turn:
                notice.outcome, notice.outcome_of = Notice.STOPPED, state.turn
                notice.reason = "the run will have another turn"
        return notice

    def _note(self, kind: EventKind, client: str | None, message: str) -> None:
        if self.run and (client is None or self.run.has_site(client)):
            self.run.note(kind, client, message)
        else:
            logger.warning("%s", message)
