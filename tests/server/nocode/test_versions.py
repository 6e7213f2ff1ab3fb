"""No-code sites and coordinators of 0.1.0 are refused before a summary counts.

That version's messages are spelt out in bytes, so they hold whatever the .proto becomes.
"""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness import PATIENCE, ServerThread
from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.nocode.agreement import Negotiation
from localsgd_common.errors import ProtocolError
from localsgd_common.nocode.schema import Summary

SERVICE = "localsgd.schema.v1.Schema"


@pytest.mark.parametrize(("method", "sent"), [("GetPlan", b""), ("Agree", b"\x0a\x02{}")])
def test_an_old_site_is_refused(tmp_path, method, sent):
    with ServerThread(tmp_path / "run", target="died") as server:
        endpoint = Endpoint.parse(server.address, "alice", True)
        with endpoint.open_channel([]) as channel, pytest.raises(grpc.RpcError) as refusal:
            next(channel.unary_stream(f"/{SERVICE}/{method}")(sent, PATIENCE, endpoint.metadata))
        (event,) = server.events("refused")
    assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED  # It shows this one's words.
    assert refusal.value.details() == event.message
    assert event.message.startswith("the client speaks protocol 1 and the coordinator")


def test_an_old_coordinator_gets_no_summary(stack):
    server = grpc.server(ThreadPoolExecutor(1))
    methods = {"GetPlan": grpc.unary_unary_rpc_method_handler(lambda *_: b"\x0a\x04died")}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
    endpoint = Endpoint("alice", f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", None)
    server.start()
    stack.callback(server.stop, 0)
    with pytest.raises(ProtocolError, match="and the coordinator 1; install the same localsgd"):
        Negotiation(endpoint, PATIENCE).agree(Summary())
