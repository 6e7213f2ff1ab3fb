"""Calling a coordinator that may not be up yet, or may go away for a while."""

import logging
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import grpc

from localsgd_client.connection.endpoint import Endpoint
from localsgd_common import wire
from localsgd_common.errors import Error, NetworkError
from localsgd_common.text import printable

logger = logging.getLogger("localsgd.client")

Result = TypeVar("Result")

REMIND_SECONDS = 30.0
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 1.0
_OPTIONS = [
    *wire.CHANNEL_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),  # Sites in one process must not share a connection.
    ("grpc.enable_retries", 0),  # Retries would keep a copy of what has been sent.
]


@dataclass(frozen=True)
class Patience:
    """Seconds to keep trying, before the first contact and after a break."""

    connect: float
    reconnect: float | None = None
    """None lets `connect` hold for both."""


class CallBrokenError(Exception):
    """A call ended too early without an error from gRPC, and another may succeed."""


class Dialer:
    """Repeats a call, each time on a new connection, until it returns or patience runs out.

    `unknown_call` is the error to raise if a server answers, but does not know the call.
    """

    def __init__(self, endpoint: Endpoint, patience: Patience, unknown_call: Error) -> None:
        # An agent ends its command when the run is over, so until then there is reason to wait.
        self.patience = Patience(math.inf) if endpoint.turn and patience.connect else patience
        self.heard = False
        """The call sets this when the coordinator speaks, which renews the patience."""
        self._endpoint = endpoint
        self._unknown_call = unknown_call
        self._had_contact = False
        self._silent_since = time.monotonic()
        self._remind_at = 0.0

    def keep_calling(
        self, call: Callable[[grpc.Channel], Result], sleep: Callable[[float], object] = time.sleep
    ) -> Result:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            self.heard = False
            try:
                with self.open_channel() as channel:
                    return call(channel)
            except CallBrokenError as error:
                cause = str(error)
            except grpc.RpcError as error:
                if fatal := self._diagnose(error):
                    raise fatal from None
                cause = printable(error.details() or "no answer").rpartition(": ")[2]
            if self.heard:
                self._had_contact, self._silent_since = True, time.monotonic()
                pause = _FIRST_PAUSE_SECONDS
            self._require_patience(cause)
            sleep(pause * random.uniform(0.5, 1.0))  # So that sites do not all return at once.
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def open_channel(self) -> grpc.Channel:
        return self._endpoint.open_channel(_OPTIONS)

    def _diagnose(self, error: grpc.RpcError) -> Error | None:
        # A coordinator that was reached before may be restarting behind a reverse proxy.
        if error.code() == grpc.StatusCode.UNIMPLEMENTED and not self._had_contact:
            return self._unknown_call
        return self._endpoint.diagnose(error)

    def _require_patience(self, cause: str) -> None:
        now, route = time.monotonic(), self._endpoint.route
        waited, limit, setting = now - self._silent_since, self.patience.connect, "connect_timeout"
        if self._had_contact and self.patience.reconnect is not None:
            limit, setting = self.patience.reconnect, "reconnect_timeout"
        if waited >= limit:
            raise NetworkError(
                f"cannot reach the coordinator at {route} ({cause}); gave up after "
                f"{waited:.0f} s, which `{setting}` sets"
            )
        if waited > 1 and now >= self._remind_at:
            self._remind_at = now + REMIND_SECONDS
            logger.warning("waiting for the coordinator at %s (%s)", route, cause)
