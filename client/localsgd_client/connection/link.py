"""The transport under a site's protocol: a thread that keeps one stream open, and mends it."""

import json
import logging
import os
import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import grpc

from localsgd_client.connection.dialer import CallBrokenError, Dialer
from localsgd_client.connection.dialer import Patience as Patience
from localsgd_client.connection.endpoint import Endpoint, RunOverError
from localsgd_client.connection.lanes import Call
from localsgd_client.connection.outgoing import Outgoing
from localsgd_client.connection.overseer import Overseer
from localsgd_client.connection.phases import StreamPhase
from localsgd_client.connection.protocol import (
    DamagedChunkError,
    Frames,
    News,
    SiteProtocol,
)
from localsgd_client.connection.replica import Replica
from localsgd_client.oversight.log import noting_refusals
from localsgd_client.policy import Policy
from localsgd_common import wire
from localsgd_common.errors import NetworkError
from localsgd_common.limits import HEARTBEAT_SECONDS
from localsgd_protos import training_pb2 as pb
from localsgd_protos.secure_pb2 import SumRequest

logger = logging.getLogger("localsgd.client")

# A coordinator exits once its run has finished, so a site that missed the End must not wait long.
FINAL_PATIENCE_SECONDS = 15.0
# On Windows, Ctrl-C does not interrupt a wait on a lock or a queue. It is raised when that ends.
WAIT_SECONDS = 0.2
_CLOSE_SECONDS = 2.0

Outbox = queue.SimpleQueue[Frames | None]


def read_config(
    endpoint: Endpoint, patience: Patience, policy: Policy | None = None
) -> dict[str, Any]:
    """Return the run's `config` table without joining, so a live site of this name carries on."""
    return parse_config(read_welcome(endpoint, patience, policy).config)


@noting_refusals()
def read_welcome(
    endpoint: Endpoint, patience: Patience, policy: Policy | None = None
) -> pb.Welcome:
    with closing(Link(endpoint, patience, Overseer(endpoint, policy or Policy()))) as link:
        welcome = link.receive()
    assert isinstance(welcome, pb.Welcome)
    return welcome


def parse_config(text: str) -> dict[str, Any]:
    return dict(json.loads(text or "{}"))


class Link:
    """A site's connection. The trainer calls `receive`, `join` once, and `answer` for each Start.

    One lock guards the protocol and the outbox, so frames leave in the order of their events.
    """

    def __init__(
        self, endpoint: Endpoint, patience: Patience, overseer: Overseer | None = None
    ) -> None:
        # A DataLoader's workers never use the connection. gRPC's handlers would print a line at
        # each fork, and are known to crash or hang the child (grpc/grpc#32992, #22624).
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        self.endpoint = endpoint
        unknown_call = NetworkError(f"{endpoint.address} is not a coordinator")
        self._dialer = Dialer(endpoint, patience, unknown_call)
        self._patience = self._dialer.patience
        self._protocol = SiteProtocol(endpoint.name, secrets.randbits(64))
        self._protocol.check_run = (overseer or Overseer(endpoint, Policy())).check_run
        self._lock = threading.Lock()
        self._outbox: Outbox = queue.SimpleQueue()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        """Wakes the trainer when the protocol has news."""
        self._cancel: Callable[[], object] = lambda: None
        self._closing = threading.Event()
        self._attendant: threading.Thread | None = None
        self._has_joined = False
        self._standstills = StandstillLog()
        self._thread = threading.Thread(target=self._keep_connected, name="localsgd", daemon=True)
        self._thread.start()
        wire.keep_freed_chunks()

    @property
    def interrupted(self) -> bool:
        """Whether the round under way no longer matters, and `receive` will say what follows."""
        return self._protocol.interrupted

    @property
    def offered(self) -> pb.Start | None:
        """The Start that waits for the trainer, if one does."""
        return self._protocol.offered

    @property
    def has_ended(self) -> bool:
        return self._protocol.stream is StreamPhase.CLOSED

    @property
    def holds_update(self) -> bool:
        """Whether the weights and the global model are still those of the last answer."""
        return self._protocol.holds_update

    @property
    def transfer(self) -> tuple[str, int, int] | None:
        """The direction, bytes done and bytes in all of a transfer under way."""
        return self._protocol.transfer

    def receive(self) -> News:
        """Wait for what the coordinator has to say next. Raise if the link has failed."""
        while self._attendant and self._attendant.is_alive():
            self._attendant.join(WAIT_SECONDS)
        while True:
            with self._lock:
                if (news := self._protocol.take()) is not None:
                    return news
            with suppress(queue.Empty):
                self._bell.get(timeout=WAIT_SECONDS)

    def keep_model(self) -> None:
        """Have the next download set the model aside, as the trainer may still go back to it."""
        self._protocol.keeps_model = True

    def attend_meanwhile(self, attend: Callable[[Any], None]) -> None:
        """Pass all news up to the next Start to `attend`, in a thread. `receive` waits for that.

        So a secure sum waits for no step of the trainer's, however long.
        """
        self._attendant = threading.Thread(target=self._attend, args=[attend], daemon=True)
        self._attendant.start()

    def join(self, join: pb.Join, replica: Replica) -> None:
        """Enter the run. Each global model arrives in `replica`."""
        with self._lock:
            self._send(self._protocol.join(join, replica))

    def answer(self, report: pb.Report, outgoing: Outgoing | None) -> None:
        """Send an update now, and again whenever a restarted coordinator wants it."""
        report.upload_id = secrets.randbits(63) + 1
        with self._lock:
            self._send(self._protocol.answer(report, outgoing))

    def reply(self, step: SumRequest, report: pb.Report, outgoing: Outgoing | None) -> None:
        """Answer a step of a secure sum."""
        with self._lock:
            self._send(self._protocol.reply(step, report, outgoing))

    def close(self) -> None:
        """Leave the run, so that no round waits for this site."""
        with self._lock:
            self._send(farewell := self._protocol.leave())
            self._outbox.put(None)
        self._closing.set()
        if farewell:
            self._thread.join(_CLOSE_SECONDS)
        self._cancel()
        self._thread.join(_CLOSE_SECONDS)

    def _send(self, frames: Frames) -> None:
        if frames:
            self._outbox.put(frames)

    def _attend(self, attend: Callable[[Any], None]) -> None:
        try:
            while True:
                with self._lock:
                    if self.offered or self.has_ended:
                        return
                    news = self._protocol.take()
                if news is not None:
                    attend(news)
                    continue
                with suppress(queue.Empty):
                    self._bell.get(timeout=WAIT_SECONDS)
        except Exception as error:
            self._conclude(error)

    # The link's thread

    def _keep_connected(self) -> None:
        try:
            self._dialer.keep_calling(self._converse, self._closing.wait)
        except BaseException as error:
            if isinstance(error, NetworkError | RunOverError) and self._protocol.has_final_model:
                logger.warning("the coordinator sent the final model, but never confirmed the end")
                self._conclude(pb.End(cause=pb.End.FINISHED))
            else:
                self._conclude(error)

    def _conclude(self, outcome: pb.End | BaseException) -> None:
        with self._lock:
            self._protocol.conclude(outcome)
        self._bell.put(None)

    def _converse(self, channel: grpc.Channel) -> None:
        """Serve one stream. Return if the site is out of the run, and raise if the stream broke."""
        protocol = self._protocol
        with self._lock:
            if protocol.stream is StreamPhase.CLOSED:
                return
            self._outbox = outbox = Outbox()
            self._send(protocol.connect())
            frames = self._drain(outbox)
            call = Call(channel, self._dialer.open_channel, self.endpoint.metadata, frames)
            self._cancel = call.cancel
        try:
            for frame in call:
                self._read(frame)
                # After leaving, the stream stays until the coordinator has read the farewell.
                if self.has_ended and not self._closing.is_set():
                    return
            raise CallBrokenError("it closed the stream")
        except DamagedChunkError as error:
            raise CallBrokenError(error) from None
        except (grpc.RpcError, CallBrokenError):
            if not self.has_ended:
                raise
        finally:
            with self._lock:
                protocol.lose()
                outbox.put(None)
            call.cancel()
            self._dialer.patience = self._patience
            if protocol.has_final_model:
                self._dialer.patience = replace(self._patience, reconnect=FINAL_PATIENCE_SECONDS)

    def _read(self, frame: bytes) -> None:
        protocol, self._dialer.heard = self._protocol, True
        with self._lock:
            self._send(protocol.receive(frame))
            must_wake = protocol.has_news and self._bell.empty()
        if must_wake:
            self._bell.put(None)
        if not self._has_joined and protocol.stream is StreamPhase.JOINED:
            self._has_joined = True
            logger.info("joined the run at %s as %s", self.endpoint.route, self.endpoint.name)
        self._standstills.note(protocol.waiting)

    # gRPC's sending thread

    def _drain(self, outbox: Outbox) -> Iterator[bytes]:
        try:
            while (frames := self._next_frames(outbox)) is not None:
                yield from frames
        except Exception as error:  # gRPC would only log it.
            self._conclude(error)

    def _next_frames(self, outbox: Outbox) -> Frames | None:
        try:
            return outbox.get(timeout=HEARTBEAT_SECONDS)
        except queue.Empty:
            with self._lock:
                return self._protocol.heartbeat() if outbox.empty() else ()


class StandstillLog:
    """Logs why the run stands still whenever the reason changes, but only so often."""

    LINES, SECONDS = 5, 150.0

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._logged = ""
        self._times: deque[float] = deque(maxlen=self.LINES)

    def note(self, reason: str) -> None:
        """Call it at each heartbeat too, so that a reason that was held back appears later."""
        if not reason:
            self._logged = ""
        if reason == self._logged:
            return
        now = self._clock()
        if len(self._times) < self.LINES or now - self._times[0] >= self.SECONDS:
            self._times.append(now)
            self._logged = reason
            logger.warning("%s", reason)  # Python shows warnings even if logging is not set up.
