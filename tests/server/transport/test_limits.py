"""Whatever passes a stated limit is refused by name, and the run goes on."""

import resource

import grpc
import pytest
import torch

from harness import ServerThread, wait_for
from localsgd_common import limits
from localsgd_common.errors import Error
from localsgd_protos import training_pb2 as pb
from support.raw_client import play, spec


def refusal(client, **claims):
    client.connect(**claims).expect("welcome")
    return client.expect("end").reason


def test_models_past_a_limit_are_refused_before_memory_is_set_aside(tmp_path, raw):
    cases = {
        "`max_model_mb` is 16,000": [spec(shape=[5 * 10**9])],
        "max_model_mb": [spec(shape=[2**62, 2**62])],
        "the limit is 20,000": [spec(f"w{index}") for index in range(limits.MAX_TENSORS + 1)],
        "has 513 characters; the limit is 512": [spec("w" * (limits.MAX_TENSOR_NAME + 1))],
        "has 17 dimensions; the limit is 16": [spec(shape=[1] * (limits.MAX_DIMENSIONS + 1))],
        "negative size": [spec(shape=[-4, -4])],
    }
    with ServerThread(tmp_path / "run") as server:
        peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for reason, tensors in cases.items():
            assert reason in refusal(raw(server, "alice", tensors=tensors))
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < peak_kb + 200_000
        assert server.call(lambda view: view.coordinator.sessions.framings) is None
        raw(server, "alice").join()


def test_a_site_is_told_the_value_and_the_limit(tmp_path):
    def join(name="alice", examples=1):
        server.join(name, model, torch.optim.SGD(model.parameters()), examples=examples)

    model = torch.nn.Linear(500, 500)
    with ServerThread(tmp_path / "run", max_model_mb=1) as server:
        with pytest.raises(Error, match=r"1,002,000 bytes.*`max_model_mb` is 1;.*at least 2"):
            join()
        with pytest.raises(Error, match=f"to 1,000,000,000,000,000, not {10**16}"):
            join(examples=10**16)
        with pytest.raises(Error, match=r"of 65 characters.*up to 64"):
            join("a" * 65)


def test_zero_examples_and_a_broadcastable_shape_are_refused(begin, raw):
    server, members = begin(2)
    assert "`examples` is 0; it must be 1 to" in refusal(raw(server, "zed", examples=0))
    assert "`w` has shape (1, 8)" in refusal(raw(server, "zed", tensors=[spec(shape=[1, 8])]))
    assert (play(members, [1, 3]) == 2).all()


def test_one_client_too_many_is_refused_but_a_member_may_return(begin, raw, monkeypatch):
    monkeypatch.setattr("localsgd_server.run.sessions.MAX_CLIENTS", 2)
    server, (_, bob) = begin(2, grace=100)
    assert "already has 2 clients" in refusal(raw(server, "carol"))
    bob.drop()
    assert bob.join().take().plan.round == 1


def test_a_flood_of_messages_ends_the_senders_stream(begin):
    server, (alice, bob, carol) = begin()
    for _ in range(100 * limits.MAX_UNASKED_MESSAGES_PER_SECOND):
        carol.send(pong=True)
    assert "100 unasked messages" in carol.expect("end").reason
    assert (play([alice, bob], [1, 3]) == 2).all()
    assert server.events("refused")[0].client == "carol"


def test_a_message_past_the_size_limit_is_not_read(begin):
    _, (alice, bob, carol) = begin(grace=0.1)
    carol.send(data=bytes(limits.MAX_MESSAGE_BYTES + 1))
    with pytest.raises(grpc.RpcError) as refused:
        carol.next()
    assert refused.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert (play([alice, bob], [1, 3]) == 2).all()


def test_ever_new_metric_names_stop_being_kept(begin):
    server, (alice,) = begin(1)
    for round in range(4):
        names = [f"m{round}_{index}" for index in range(limits.MAX_METRICS)]
        alice.move(1, metrics=[pb.Metric(name=name, value=1) for name in names])
        alice.take()
    wait_for(lambda: len(server.rounds()) == 4)
    kept = {name for record in server.rounds() for name in record.metrics}
    assert len(kept) == 2 * limits.MAX_METRICS
    assert (alice.model == 4).all()
