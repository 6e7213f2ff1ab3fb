"""The transport: other versions, Ctrl-C, and what a site logs while it waits."""

import _thread
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import pytest

from harness import PATIENCE, ServerThread, free_port, wait_for
from localsgd_client.connection import link as transport
from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.connection.link import Link, Patience, StandstillLog
from localsgd_client.connection.replica import Replica
from localsgd_common import wire
from localsgd_common.errors import NetworkError, ProtocolError
from localsgd_common.model.framing import Framings
from localsgd_common.model.layout import Layout
from localsgd_protos import training_pb2 as pb
from support.raw_client import spec

# The first words of protocol 1 are spelt out in bytes, so they hold whatever the .proto becomes.
HELLO_1 = b"\x1a\x02\x08\x01"


def refusal_1(protocol):
    reason = b"the client speaks protocol %d and the coordinator 1; " % protocol
    reason += b"install the same localsgd on both"
    return bytes([0x3A, len(reason) + 4, 0x08, 4, 0x12, len(reason)]) + reason


@contextmanager
def link_to(session, patience=PATIENCE):
    """Link to a coordinator that is only `session`, a generator of frames."""
    server = grpc.server(ThreadPoolExecutor(2))
    methods = {"Session": grpc.stream_stream_rpc_method_handler(session)}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("localsgd.Training", methods)]
    )
    endpoint = Endpoint("alice", f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", None)
    server.start()
    try:
        with closing(Link(endpoint, Patience(PATIENCE, patience))) as link:
            yield link
    finally:
        server.stop(0)


def joining(*frames):
    """Return a session that lets the site join, sends `frames` and hangs up, but only once."""
    unsent = [frames]

    def session(requests, _context):
        if unsent:
            yield pb.ServerMessage(welcome=pb.Welcome()).SerializeToString()
            next(requests), next(requests)
            yield pb.ServerMessage(joined=True).SerializeToString()
            yield from unsent.pop()

    return session


def join(link):
    link.receive()
    link.join(pb.Join(), Replica(Framings(Layout(pb.Layout(tensors=[spec()])), None)))


def model(task, go):
    start = pb.Start(plan=pb.Plan(task=task), transfer=pb.Start.SNAPSHOT)
    return wire.pack(pb.ServerMessage(start=start, go=go), [memoryview(bytes(32))], 0)


def test_a_site_of_protocol_1_is_refused_in_words_that_it_can_read(tmp_path):
    with ServerThread(tmp_path / "run") as server:
        endpoint = Endpoint("alice", server.address, None)
        with endpoint.open_channel([]) as channel:
            session = channel.stream_stream("/localsgd.Training/Session")
            [frame] = session(iter([HELLO_1]), PATIENCE, endpoint.metadata)
    assert (frame[0], frame[2:5]) == (0x3A, b"\x08\x04\x12")
    assert b"protocol 1 and the coordinator %d; install the same" % pb.PROTOCOL_VERSION in frame


def test_the_refusal_of_a_coordinator_of_protocol_1_is_shown():
    def session(requests, _context):
        hello = next(requests)
        assert (hello[0], hello[2]) == (HELLO_1[0], HELLO_1[2])
        yield refusal_1(hello[3])

    message = f"protocol {pb.PROTOCOL_VERSION} and the coordinator 1; install the same"
    with link_to(session) as link, pytest.raises(ProtocolError, match=message):
        link.receive()


def test_ctrl_c_ends_a_wait_even_where_no_signal_interrupts_it():
    """`interrupt_main` wakes no lock, and nor does Ctrl-C on Windows."""
    endpoint = Endpoint("alice", f"127.0.0.1:{free_port()}", None)
    with closing(Link(endpoint, Patience(1e6))) as link, pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, _thread.interrupt_main).start()
        link.receive()
    assert not link._thread.is_alive()


def test_a_site_with_the_final_model_does_not_wait_long_for_the_end(monkeypatch, caplog):
    monkeypatch.setattr(transport, "FINAL_PATIENCE_SECONDS", 0)
    with link_to(joining(model(pb.Plan.FINISH, go=True))) as link:
        join(link)
        assert link.receive().plan.task == pb.Plan.FINISH
        assert link.receive() == pb.End(cause=pb.End.FINISHED)
    assert "never confirmed the end" in caplog.text


def test_a_final_model_that_was_taken_back_is_no_ending():
    session = joining(model(pb.Plan.FINISH, go=True), model(pb.Plan.TRAIN, go=False))
    with link_to(session, 0) as link, pytest.raises(NetworkError, match="`reconnect_timeout`"):
        join(link)
        while not isinstance(link.receive(), pb.End):
            pass


def test_a_site_warns_of_each_new_reason_why_the_run_stands_still(caplog):
    reasons = ["waiting for bob", "waiting for bob", "paused"]
    frames = [pb.ServerMessage(waiting=reason).SerializeToString() for reason in reasons]
    with link_to(joining(*frames)) as link:
        join(link)
        wait_for(lambda: "paused" in caplog.text)
    warnings = [text for _, level, text in caplog.record_tuples if level == logging.WARNING]
    assert warnings[:2] == ["waiting for bob", "paused"]


def test_reasons_do_not_flood_the_log_and_the_last_one_appears(caplog):
    now = 0
    log = StandstillLog(lambda: now)
    for now in range(1000):
        log.note(f"reason {min(now, 99)}")
    assert caplog.messages == [f"reason {number}" for number in (0, 1, 2, 3, 4, 99)]
    log.note("")
    log.note("reason 99")
    assert len(caplog.messages) == 7
