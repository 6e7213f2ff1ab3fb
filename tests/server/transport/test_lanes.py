"""A site on a long and fast link spreads its chunks over more connections, while they last."""

import queue
import threading

import grpc
import pytest
import torch

from harness import PATIENCE, ServerThread, wait_for
from localsgd_client.connection import lanes as site_lanes
from localsgd_client.connection.endpoint import Endpoint
from localsgd_common import wire
from localsgd_common.errors import AccessError
from localsgd_protos import training_pb2 as pb
from localsgd_server.federation.invites import revoke_invite
from localsgd_server.transport import lanes as coordinator_lanes
from support.sites import Site, final_model

SETTINGS = {"clients": 1, "rounds": 3, "local_steps": 1, "grace": PATIENCE}
VALUES = 1_200_000


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    with ServerThread(tmp_path_factory.mktemp("near") / "run", **SETTINGS) as server:
        return final_model(server, [Site(server, "alice", values=VALUES)])


@pytest.fixture
def far(monkeypatch, proxy):
    """A long link, which counts as fast however busy the machine is."""
    monkeypatch.setattr(site_lanes, "FULL_BYTES", 1)
    monkeypatch.setattr(site_lanes, "METERED_FRAMES", 2)
    monkeypatch.setattr(site_lanes, "DOUBT_SECONDS", 0)

    def lay(server):
        line = proxy(server)
        line.up.delay = line.down.delay = 0.01
        return line

    return lay


def has_no_lane_threads():
    return all(thread.name != "localsgd-lanes" for thread in threading.enumerate())


def far_site(server, line, connections):
    site = Site(server, "alice", values=VALUES, hold_at=1, address=line.address).held()
    wait_for(lambda: line.connections == connections, "the lanes")
    return site


@pytest.mark.parametrize(("granted", "connections"), [(8, 9), (2, 9), (0, 2)])
def test_lanes_change_no_bit(tmp_path, monkeypatch, far, expected, granted, connections):
    monkeypatch.setattr(coordinator_lanes, "MAX_LANES", granted)
    pointers, read = set(), coordinator_lanes.Call.read

    async def noting(call):
        pointers.update(call.lanes)
        return await read(call)

    monkeypatch.setattr(coordinator_lanes.Call, "read", noting)
    with ServerThread(tmp_path / "run", **SETTINGS, insecure=False) as server:
        site = far_site(server, line := far(server), connections)
        assert torch.equal(final_model(server, [site.release()]), expected)
    assert (len(pointers), line.connections) == (granted, connections)
    wait_for(has_no_lane_threads, "the lanes' threads")


def test_a_near_coordinator_that_is_slow_to_answer_at_first_gets_no_lanes(
    tmp_path, monkeypatch, far, proxy
):
    def seem_far(call):
        call._round_trip = 0.05

    monkeypatch.setattr(site_lanes.Call, "_time_round_trip", seem_far)
    monkeypatch.setattr(site_lanes, "DOUBT_SECONDS", PATIENCE)
    with ServerThread(tmp_path / "run", **SETTINGS) as server:
        line = proxy(server)
        site = Site(server, "alice", values=VALUES, hold_at=1, address=line.address).held()
        wait_for(has_no_lane_threads, "the probes")
        final_model(server, [site.release()])
    assert line.connections == 1


def test_sites_share_the_lanes_and_a_revoked_one_gives_its_own_back(tmp_path, monkeypatch, far):
    opened, grantors, open_call = [], [], coordinator_lanes.Lanes.open

    def noting(lanes, *arguments):
        grantors.append(lanes)
        opened.append(call := open_call(lanes, *arguments))
        return call

    monkeypatch.setattr(coordinator_lanes, "MAX_LANES", 8)
    monkeypatch.setattr(coordinator_lanes.Lanes, "open", noting)
    with ServerThread(tmp_path / "run", **SETTINGS | {"clients": 2}, insecure=False) as server:
        line = far(server)
        options = {"values": VALUES, "hold_at": 1, "address": line.address}
        alice, bob = (Site(server, name, **options) for name in ("alice", "bob"))
        wait_for(lambda: [len(call.lanes) for call in opened] == [4, 4], "equal shares")
        bob.held()
        revoke_invite(server.directory, "bob")
        wait_for(lambda: grantors[0].granted == 4, "bob's lanes")
        with pytest.raises(AccessError, match="revoked"):
            bob.release().done.result(PATIENCE)
        alice.leave()
        wait_for(lambda: grantors[0].granted == 0 and has_no_lane_threads(), "alice's lanes")


@pytest.mark.parametrize("way", ["up", "down"])
def test_a_lane_that_breaks_in_a_transfer_costs_a_reconnect(tmp_path, far, expected, way):
    with ServerThread(tmp_path / "run", **SETTINGS) as server:
        site = far_site(server, line := far(server), 9)
        getattr(line, way).after(2e6, lambda: line.cut(newest_only=True))
        assert torch.equal(final_model(server, [site.release()]), expected)
        assert line.connections > 9


def test_a_site_gets_new_lanes_from_a_restarted_coordinator(tmp_path, far, expected):
    with ServerThread(tmp_path / "run", **SETTINGS) as server:
        site = far_site(server, line := far(server), 9)
        server.stop()
        server.start()
        assert torch.equal(final_model(server, [site.release()]), expected)
        assert line.connections >= 18


def test_only_a_streams_own_site_gets_its_lanes_and_each_only_once(tmp_path):
    def call(method, metadata, *frames):
        outboxes.append(outbox := queue.SimpleQueue())
        for frame in frames:
            outbox.put(frame)
        start = channel.stream_stream(f"/{wire.SERVICE}/{method}")
        calls.append(start(iter(outbox.get, None), metadata=(*metadata, (wire.STREAM_KEY, "s"))))
        return calls[-1]

    def lane(metadata, number):
        return next(call(wire.LANE_METHOD, (*metadata, (wire.LANE_KEY, number))), None)

    calls, outboxes = [], []
    with ServerThread(tmp_path / "run", **SETTINGS, insecure=False) as server:
        alice, bob = (Endpoint.parse(server.invite(n), None, False) for n in ("alice", "bob"))
        with alice.open_channel([]) as channel:
            hello = pb.ClientMessage(hello=pb.Hello(protocol=pb.PROTOCOL_VERSION))
            session = call(wire.METHOD, alice.metadata, hello.SerializeToString())
            assert pb.ServerMessage.FromString(next(session)).HasField("welcome")
            with pytest.raises(grpc.RpcError, match="needs an invite"):
                lane((), "1")
            assert lane(bob.metadata, "1") is None
            assert lane(alice.metadata, "1") == pb.ServerMessage(lane=1).SerializeToString()
            assert [lane(alice.metadata, number) for number in ("1", "9", "x")] == [None] * 3
            outboxes[0].put(wire.LANE_POINTERS[2])
            assert "not open" in pb.ServerMessage.FromString(next(session)).end.reason
            for outbox in outboxes:
                outbox.put(None)
