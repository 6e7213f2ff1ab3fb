"""A real `SitePort`, in front of a service that only answers with the caller's name."""

import asyncio
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager
from types import SimpleNamespace

import grpc

from harness import in_thread
from localsgd_client.connection.endpoint import Endpoint
from localsgd_common.settings import Settings
from localsgd_server.federation.port import SitePort


@contextmanager
def door(directory, **settings):
    events, listening = [], Future()
    settings = Settings(**{"listen": "127.0.0.1:0"} | settings)

    async def serve():
        async def who(_request, context):
            return (await port.admission.identify(context)).encode()

        with closing(SitePort(directory, settings, lambda *event: events.append(event))) as port:
            methods = {"Who": grpc.unary_unary_rpc_method_handler(who)}
            service = grpc.method_handlers_generic_handler("Door", methods)
            port.server.add_generic_rpc_handlers([service])
            listening.set_result(await port.start())
            await asyncio.wrap_future(stop)
            await port.server.stop(0)

    stop = Future()
    serving = in_thread(asyncio.run, serve())
    wait([listening, serving], return_when=FIRST_COMPLETED)
    address = (listening if listening.done() else serving).result()
    try:
        yield SimpleNamespace(address=address, port=address.rpartition(":")[2], events=events)
    finally:
        stop.set_result(None)
        serving.result()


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
