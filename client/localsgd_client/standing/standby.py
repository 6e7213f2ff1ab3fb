"""An agent's stream to the coordinator, which a thread keeps open for ever."""

import logging
import math
import queue
import secrets
import threading
from collections.abc import Iterator

import grpc

from localsgd_client.connection.dialer import REMIND_SECONDS, CallBrokenError, Dialer, Patience
from localsgd_client.connection.endpoint import Endpoint
from localsgd_common.errors import AccessError, Error, NetworkError
from localsgd_common.limits import HEARTBEAT_SECONDS
from localsgd_protos.standby_pb2 import Notice, SiteState
from localsgd_protos.training_pb2 import PROTOCOL_VERSION

logger = logging.getLogger("localsgd.site")

_METHOD = "/localsgd.standby.Standby/Stand"
_DISMISSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.ABORTED,
)
Outbox = queue.SimpleQueue[bool]


class DismissedError(AccessError):
    """The coordinator itself has turned the agent away, so calling again is of no use."""


class Standby:
    """Each message is its sender's whole state, so only the latest of either kind is kept."""

    def __init__(self, endpoint: Endpoint, state: SiteState) -> None:
        self._endpoint, self._state = endpoint, state
        self._instance = secrets.randbits(64)
        unknown_call = NetworkError(
            f"{endpoint.address} is not a coordinator, or one too old for `localsgd site`"
        )
        self._dialer = Dialer(endpoint, Patience(math.inf), unknown_call)
        self._outbox = Outbox()
        self._latest: Notice | BaseException | None = None
        self._has_news, self._closing = threading.Event(), threading.Event()
        self._call: grpc.RpcContext | None = None
        self._thread = threading.Thread(target=self._keep_connected, name="standby", daemon=True)
        self._thread.start()

    def tell(self, state: SiteState) -> None:
        if state != self._state:
            self._state = state
            self._outbox.put(True)

    def receive(self, seconds: float) -> Notice | None:
        """Return a new notice if one comes in time. Raise if the agent has been turned away."""
        if not self._has_news.wait(seconds):
            return None
        self._has_news.clear()
        if isinstance(latest := self._latest, BaseException):
            raise latest
        return latest

    def close(self) -> None:
        self._closing.set()
        if self._call:
            self._call.cancel()
        self._thread.join(2)

    def _post(self, news: Notice | BaseException) -> None:
        self._latest = news
        self._has_news.set()

    def _keep_connected(self) -> None:
        while not self._closing.is_set():
            try:
                self._dialer.keep_calling(self._converse, self._closing.wait)
            except BaseException as error:
                # What would show a mistake at the start is later a fault on the way, and may pass.
                may_pass = isinstance(error, Error) and not isinstance(error, DismissedError)
                if not (may_pass and self._latest):
                    return self._post(error)
                logger.warning("%s; trying again", error)
                self._closing.wait(REMIND_SECONDS)
        return None

    def _converse(self, channel: grpc.Channel) -> None:
        if self._closing.is_set():
            return
        stand: grpc.StreamStreamMultiCallable[SiteState, Notice]
        stand = channel.stream_stream(_METHOD, SiteState.SerializeToString, Notice.FromString)
        self._outbox = outbox = Outbox()
        self._call = call = stand(self._states(outbox), metadata=self._endpoint.metadata)
        try:
            for notice in call:
                if not self._dialer.heard:
                    logger.info(
                        "standing by at %s as %s", self._endpoint.route, self._endpoint.name
                    )
                self._dialer.heard = True
                self._post(notice)
            raise CallBrokenError("it closed the stream")
        except grpc.RpcError as error:
            if error.code() in _DISMISSALS:
                address, name = self._endpoint.address, self._endpoint.name
                raise DismissedError(f"{address} refused {name}: {error.details()}") from None
            raise
        finally:
            outbox.put(False)
            call.cancel()

    def _states(self, outbox: Outbox) -> Iterator[SiteState]:
        goes_on = True
        while goes_on:
            state = SiteState(protocol=PROTOCOL_VERSION, instance=self._instance)
            state.MergeFrom(self._state)
            yield state
            try:
                goes_on = outbox.get(timeout=HEARTBEAT_SECONDS)
            except queue.Empty:
                continue
