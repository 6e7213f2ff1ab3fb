"""Keeps strangers from every gRPC method, before a byte of their request is read.

gRPC receives a unary request whole before it calls the method, so a check inside the method would
let anyone park megabytes in the coordinator by sending all but the last byte.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest

from localsgd_server.federation.access import Access

SERVER_OPTIONS = (
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.max_connection_idle_ms", 30_000),  # Idle means without a call, which no client is.
)

_HEALTH = "/grpc.health.v1.Health/"


class Gate(grpc.aio.ServerInterceptor):
    def __init__(self, access: Access) -> None:
        self._access = access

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
        if self._access.accepts(handler_call_details.invocation_metadata):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, _requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        await self._access.identify(context)


def _without_request(check: Any) -> Any:
    """Answer for the coordinator as a whole, whichever service the unread request names."""

    async def answer(_requests: object, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        return await check.unary_unary(HealthCheckRequest(), context)

    return grpc.stream_unary_rpc_method_handler(answer, None, check.response_serializer)
