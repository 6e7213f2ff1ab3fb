"""Updates that must not count, and wild ones that must do no harm."""

import numpy as np
import pytest
from scipy.stats import trim_mean

from harness import wait_for
from localsgd_common.errors import RunFailedError
from localsgd_protos import training_pb2 as pb
from support.raw_client import CHUNK_BYTES, VALUES, play, spec

THREE_CHUNKS = 3 * CHUNK_BYTES // 4


def one(value, values=VALUES):
    return np.r_[np.zeros(values - 1), value]


def many_metrics(count, prefix="m"):
    return [pb.Metric(name=f"{prefix}{index}", value=1) for index in range(count)]


BAD_UPDATES = [
    ("non-finite values in `w`", {"values": one(np.nan)}),
    ("non-finite values in `w`", {"values": one(-np.inf)}),
    ("huge values in `w`", {"values": one(3e38)}),
    ("truncated: 24 bytes, not 32", {"values": np.ones(6)}),
    ("truncated: chunk 0 has 24 bytes", {"values": np.ones(6), "total_bytes": 32}),
    ("oversized: 40 bytes, not 32", {"values": np.ones(10)}),
    ("oversized: chunk 0 has 40 bytes", {"values": np.ones(10), "total_bytes": 32}),
    ("oversized", {"values": one(1), "total_bytes": 2**63}),
    ("fails its checksum", {"values": one(1), "damage": True}),
    ("claims 0 steps", {"values": one(1), "steps": 0}),
    ("out of range", {"values": one(1), "step_sum": np.nan}),
    ("out of range", {"values": one(1), "compute_seconds": -1}),
    ("control variate", {"values": one(1), "correction_norm_squared": np.inf}),
    ("more than 64 metrics", {"values": one(1), "metrics": many_metrics(65)}),
    ("over 128 characters", {"values": one(1), "evaluation": many_metrics(1, "m" * 128)}),
]


def test_each_bad_update_is_refused_by_name_and_its_round_goes_on(begin):
    server, (alice, bob, carol) = begin()
    for round, (reason, update) in enumerate(BAD_UPDATES, 1):
        carol.answer(**update)
        told = carol.expect("rejected")
        assert reason in told.reason
        assert told.diverged == ("values" in reason or "control" in reason)
        assert (play([alice, bob], [1, 3]) == 2 * round).all()
        assert carol.take().counted_round == 0
    wait_for(lambda: len(server.rounds()) == len(BAD_UPDATES))
    for (reason, _), record, event in zip(
        BAD_UPDATES, server.rounds(), server.events("rejected"), strict=True
    ):
        assert [client.name for client in record.clients] == ["alice", "bob"]
        assert reason in record.rejected["carol"]
        assert event.client == "carol" and reason in event.message


@pytest.mark.parametrize("spool_mb", [0, 256])
def test_good_chunks_before_a_bad_one_leave_no_trace(begin, spool_mb):
    _, (alice, bob, carol) = begin(values=THREE_CHUNKS, spool_mb=spool_mb)
    carol.answer(1000 + one(np.nan, THREE_CHUNKS))
    assert "non-finite" in carol.expect("rejected").reason
    assert (play([alice, bob], [1, 3]) == 2).all()

    carol.take()
    carol.move(1000, chunks=slice(2))
    carol.move(1000, chunks=slice(1), upload_id=8)
    assert "truncated: it broke off" in carol.expect("rejected").reason
    assert "repeated" in carol.expect("rejected").reason
    assert (play([alice, bob], [1, 3]) == 4).all()

    carol.take()
    carol.move(1000, chunks=slice(1, None))
    assert "first chunks were never received" in carol.expect("rejected").reason
    assert (play([alice, bob], [1, 3]) == 6).all()


def test_a_repeated_update_counts_once_and_a_stale_one_never(begin):
    server, (alice, bob) = begin(2)
    first = alice.start.ticket
    alice.move(2)
    alice.move(1000, upload_id=8)
    assert "repeated" in alice.expect("rejected").reason
    bob.move(4)
    alice.take(), bob.take()
    assert (alice.model == 3).all()

    alice.move(1000, ticket=first)
    assert "stale" in alice.expect("rejected").reason
    assert (play([alice, bob], [1, 1]) == 4).all()
    assert [event.client for event in server.events("rejected")] == ["alice", "alice"]


def test_a_misshapen_compressed_update_is_refused(begin):
    from localsgd_common.update.codecs import make_codec

    _, (_, _, carol) = begin(values=4096, compression="top-k")
    size = make_codec("top-k", 0.05).size(4096)
    carol.answer(np.frombuffer(b"\x3f" * (size + -size % 8), np.float32))
    assert "misshapen" in carol.expect("rejected").reason


def test_a_rejection_lost_with_its_stream_is_told_again(begin):
    server, (_, _, carol) = begin()
    carol.answer(one(np.nan))
    wait_for(lambda: server.events("rejected"))
    carol.drop()
    told = carol.join(ticket=carol.start.ticket, upload_id=7).expect("rejected")
    assert told.diverged and told.upload_id == 7


def test_a_needed_client_is_asked_again_and_then_the_run_fails_at_once(begin):
    server, (alice, bob) = begin(2)
    alice.move(2)
    bob.answer(one(np.nan))
    bob.expect("rejected")
    assert bob.take().plan.round == 1
    bob.move(4)
    alice.take()
    assert (alice.model == 3).all()

    for _ in range(3):
        assert bob.take().plan.round == 2
        bob.answer(one(np.nan))
        bob.expect("rejected")
    for client in (alice, bob):
        end = client.expect("end")
        assert end.cause == pb.End.FAILED and "bob were rejected 3 times" in end.reason
    with pytest.raises(RunFailedError):
        server.wait()
    assert server.status()["state"] == "failed"

    server.stop()
    server.start()
    alice.drop()
    assert alice.join().take().plan.round == 2 and (alice.model == 3).all()


def test_a_client_that_used_up_its_attempts_is_asked_again_once_it_restarts(begin, raw):
    server, (alice, bob, carol) = begin(grace=0.1)
    alice.move(1), carol.drop()
    for attempt in range(3):
        assert attempt == 0 or bob.take()
        bob.answer(one(np.nan))
        bob.expect("rejected")
    assert server.status()["reason"].endswith("waiting for bob, carol")
    bob.drop()
    mended = raw(server, "bob").join()
    mended.expect("rejected"), mended.take()
    assert (play([mended], [3]) == 2).all()


def test_a_mask_may_keep_its_infinities_but_no_buffer_may_gain_one(begin):
    tensors = [spec(shape=[2]), spec("mask", [2], kind=pb.TensorSpec.BUFFER)]
    _, (alice, bob, carol) = begin(tensors=tensors, initial=[0, 0, 0, -np.inf])
    carol.answer([0, 0, np.inf, -np.inf])
    assert "non-finite values in `mask`" in carol.expect("rejected").reason
    assert play([alice, bob], [1, 3]).tolist() == [2, 2, 2, -np.inf]


def test_a_bad_last_report_does_not_cost_its_sender_the_end(begin):
    server, (alice, bob) = begin(2, rounds=1)
    play([alice, bob], [1, 3])
    alice.answer(evaluation=[pb.Metric(name="loss", value=5)])
    bob.answer(evaluation=many_metrics(65))
    assert alice.expect("end").cause == bob.expect("end").cause == pb.End.FINISHED
    assert server.evaluations()[-1].metrics == {"loss": 5}


def clipped_mean(changes, weights, limit=None):
    norms = np.linalg.norm(changes, axis=1)
    factors = np.minimum(1, (limit or np.median(norms)) / norms)
    return np.average(changes * factors[:, None], axis=0, weights=weights)


@pytest.mark.parametrize(
    ("settings", "clients", "reference"),
    [
        ({"aggregate": "median"}, 5, lambda changes, _: np.median(changes, axis=0)),
        ({"aggregate": "median"}, 4, lambda changes, _: np.median(changes, axis=0)),
        ({"aggregate": "trimmed-mean"}, 5, lambda changes, _: trim_mean(changes, 0.2)),
        ({"aggregate": "clipped-mean"}, 5, clipped_mean),
        ({"aggregate": "clipped-mean", "clip": 700}, 4, lambda *a: clipped_mean(*a, 700)),
    ],
)
def test_robust_aggregates_match_numpy_and_shrug_off_a_wild_client(
    begin, settings, clients, reference
):
    values, examples = CHUNK_BYTES // 4 + 70_000, [10, 20, 30, 40, 50][:clients]
    changes = np.random.default_rng(0).normal(size=(clients, values))
    changes = (changes * np.array([1, 1e12, 2, 0.5, 1.5])[:clients, None]).astype(np.float32)
    _, members = begin(clients, values, examples=examples, spool_mb=3, guard=False, **settings)
    model = play(members, changes)
    np.testing.assert_allclose(model, reference(changes.astype(float), examples), atol=1e-4)
    assert abs(model).max() < 10
