"""`Access` on a real port, in front of a service that only answers with the caller's name."""

import asyncio
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from localsgd_client.connection.endpoint import Endpoint
from localsgd_common.settings import Settings
from localsgd_server.federation.access import Access
from localsgd_server.federation.interceptor import Gate


@contextmanager
def door(directory, **settings):
    events = []
    access = Access(
        directory, Settings(**{"listen": "127.0.0.1:0"} | settings), lambda *e: events.append(e)
    )

    async def who(_request, context):
        return (await access.identify(context)).encode()

    async def start():
        server = grpc.aio.server(interceptors=[Gate(access)], options=[("grpc.so_reuseport", 0)])
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
        methods = {"Who": grpc.unary_unary_rpc_method_handler(who)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Door", methods)])
        address = access.bind(server)
        await server.start()
        return server, address

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        server, address = asyncio.run_coroutine_threadsafe(start(), loop).result()
        try:
            yield SimpleNamespace(address=address, port=address.rpartition(":")[2], events=events)
        finally:
            asyncio.run_coroutine_threadsafe(server.stop(0), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        access.close()


def knock(endpoint, metadata=None):
    """Return the name under which `endpoint` (or an invite) is let in, or else the diagnosis."""
    if not isinstance(endpoint, Endpoint):
        endpoint = Endpoint(endpoint.name, endpoint.address, endpoint)
    with endpoint.open_channel([("grpc.use_local_subchannel_pool", 1)]) as channel:
        try:
            sent = endpoint.metadata if metadata is None else metadata
            return channel.unary_unary("/Door/Who")(b"", 30, sent).decode()
        except grpc.RpcError as error:
            return endpoint.diagnose(error)
