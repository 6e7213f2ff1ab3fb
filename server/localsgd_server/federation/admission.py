"""The coordinator's check of each gRPC call against the invites."""

import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Any
from urllib.parse import unquote

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest

from localsgd_common.invite import NAME_KEY, SECRET_KEY, SECRET_SCHEME
from localsgd_common.limits import CLIENT_NAME, CLIENT_NAME_RULE
from localsgd_common.status import EventKind
from localsgd_server.federation.access_folder import AccessFolder

logger = logging.getLogger("localsgd.server")

Note = Callable[[EventKind, str | None, str], None]
Context = grpc.aio.ServicerContext[Any, Any]
Remote = tuple[str, int]
"""The far end of a connection: an IP address and a port."""

REFUSALS_RECORDED_PER_MINUTE = 10
_HEALTH = "/grpc.health.v1.Health/"


class Admission(grpc.aio.ServerInterceptor):
    """Tells invited sites from strangers, and keeps strangers from every method but health.

    It is an interceptor because gRPC receives a unary request whole before it calls the method,
    so a check there alone would let anyone park megabytes by sending all but the last byte.
    """

    def __init__(self, folder: AccessFolder, insecure: bool, note: Note) -> None:
        self._folder = folder
        self._insecure = insecure
        self._refusals = _Refusals(note)
        self.open_calls: Counter[Remote] = Counter()
        """How many admitted calls each connection carries. A stranger's connection is absent."""

    def flush(self) -> None:
        """Record how many refusals have been left out."""
        self._refusals.flush()

    def announce(self) -> None:
        """Say who may join, since a restored folder may have forgotten a revocation."""
        if self._insecure:
            logger.info("admitted: anyone who reaches the port, because `insecure` is set")
        else:
            names = ", ".join(sorted(self._folder.invited()))
            logger.info("admitted: %s", names or "nobody yet; `localsgd invite NAME` admits a site")

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        if method == _HEALTH + "Check":
            return _without_request(await continuation(handler_call_details))
        if method.startswith(_HEALTH):
            return None  # Unimplemented: `Watch` would let a stranger hold a stream for ever.
        if self._objection(*_claim(handler_call_details.invocation_metadata)) is None:
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def identify(self, context: Context) -> str:
        """Return the caller's name, or end its call."""
        name, secret = _claim(context.invocation_metadata())
        remote = _remote(context)
        if (reason := self._objection(name, secret)) is not None:
            # A stranger's claim is no ground for putting an event under a client's name.
            holder = self._folder.holder(secret) if secret else None
            caller = f"{name or 'a caller'} at {remote[0]}"
            self._refusals.add(holder.name if holder else None, f"refused {caller}: {reason}")
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)
        self.open_calls[remote] += 1
        context.add_done_callback(lambda _: self._end_call(remote))  # type: ignore[arg-type]
        return name

    def objection(self, name: str, context: Context) -> str | None:
        """Return why the invite with which a stream was opened no longer holds, if so."""
        return self._objection(name, _claim(context.invocation_metadata())[1])

    async def _refuse(self, _requests: object, context: Context) -> None:
        await self.identify(context)

    def _end_call(self, remote: Remote) -> None:
        self.open_calls[remote] -= 1
        if not self.open_calls[remote]:
            del self.open_calls[remote]

    def _objection(self, name: str, secret: str | None) -> str | None:
        if self._insecure:
            if secret is not None:  # It came through a TLS proxy, and believes that it is checked.
                return "the coordinator runs with `insecure`, and so takes no invites"
            return None if name else f"a client needs a name of {CLIENT_NAME_RULE}"
        if secret is None:
            return "this run needs an invite, which `localsgd invite` makes"
        holder = self._folder.holder(secret)
        if holder is None:
            return "the invite is not one of this run's"
        if holder.revoked:
            return "the invite has been revoked"
        if holder.expired:
            return "the invite has expired"
        return None if holder.name == name else "the invite is for another name"


def _without_request(check: Any) -> Any:
    """Answer for the coordinator as a whole, whichever service the unread request names."""

    async def answer(_requests: object, context: Context) -> Any:
        return await check.unary_unary(HealthCheckRequest(), context)

    return grpc.stream_unary_rpc_method_handler(answer, None, check.response_serializer)


def claimed_name(metadata: Iterable[Any] | None) -> str:
    """Return the name in a call's metadata, which is true once the call has been admitted."""
    return _claim(metadata)[0]


def _claim(pairs: Iterable[Any] | None) -> tuple[str, str | None]:
    """Return the name, empty unless it is well formed, and the secret that a call carries."""
    metadata = dict(pairs or ())
    name = metadata.get(NAME_KEY, b"").decode(errors="replace")
    secret = metadata.get(SECRET_KEY)
    secret = secret and secret.removeprefix(SECRET_SCHEME)
    return name if CLIENT_NAME.fullmatch(name) else "", secret


def _remote(context: Context) -> Remote:
    """Parse gRPC's name for the caller, such as `ipv6:%5B::1%5D:54321`."""
    host, _, port = unquote(context.peer()).partition(":")[2].rpartition(":")
    return host.strip("[]").partition("%")[0], int(port or 0)


class _Refusals:
    """Records refusals without letting a stranger fill the history."""

    def __init__(self, note: Note) -> None:
        self._note = note
        self._minute_ends = 0.0
        self._recorded: set[str] = set()
        self._left_out = 0

    def add(self, client: str | None, message: str) -> None:
        if time.monotonic() > self._minute_ends:
            self.flush()
        if message in self._recorded or len(self._recorded) >= REFUSALS_RECORDED_PER_MINUTE:
            self._left_out += 1
        else:
            self._recorded.add(message)
            self._note("refused", client, message)

    def flush(self) -> None:
        if self._left_out:
            self._note("refused", None, f"refused {self._left_out} more calls within one minute")
        self._minute_ends = time.monotonic() + 60
        self._recorded.clear()
        self._left_out = 0
