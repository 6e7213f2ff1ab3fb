"""The site's state machine, fed by hand."""

import pytest

from localsgd_client.connection.outgoing import Outgoing
from localsgd_client.connection.protocol import DamagedChunkError, SiteProtocol, StreamPhase
from localsgd_client.connection.replica import Replica
from localsgd_common import wire
from localsgd_common.errors import ProtocolError, RunFailedError
from localsgd_common.model.framing import Framings
from localsgd_common.model.layout import Layout
from localsgd_protos import training_pb2 as pb
from support.raw_client import CHUNK_BYTES, spec

FRAMINGS = Framings(Layout(pb.Layout(tensors=[spec(shape=[CHUNK_BYTES // 2])])), None)
CHUNK = memoryview(bytes(CHUNK_BYTES))
UPDATE = Outgoing(FRAMINGS.snapshot, lambda _: [CHUNK])
FINISHED = pb.End(cause=pb.End.FINISHED)


class Script:
    """The coordinator's half, for a model of two chunks."""

    def __init__(self):
        self.site = SiteProtocol("alice", 1)
        self.site.connect()
        self.say(welcome=pb.Welcome(run_id="run"))
        self.site.take()
        self.site.join(pb.Join(), Replica(FRAMINGS))
        self.say(joined=True)

    def say(self, chunk=None, **fields):
        message = pb.ServerMessage(**fields)
        frame = message.SerializeToString() if chunk is None else wire.pack(message, [CHUNK], chunk)
        return parse(self.site.receive(frame))

    def start(self, ticket, task=pb.Plan.TRAIN, round=1, go=True):
        plan = pb.Plan(task=task, round=round)
        start = pb.Start(plan=plan, ticket=ticket, version=ticket, transfer=pb.Start.SNAPSHOT)
        self.say(0, start=start)
        self.say(1, go=go)

    def answer(self, ticket, outgoing=UPDATE):
        return parse(self.site.answer(pb.Report(ticket=ticket, upload_id=7), outgoing))

    def reconnect(self, **welcome):
        self.site.lose()
        self.site.connect()
        [message] = self.say(welcome=pb.Welcome(**{"run_id": "run"} | welcome))
        self.say(joined=True)
        return message.join


def parse(frames):
    return [wire.unpack(pb.ClientMessage, frame)[0] for frame in frames]


@pytest.fixture
def script():
    return Script()


def test_an_answer_is_kept_until_the_next_go_and_resumed_where_it_was_cut(script):
    script.start(1)
    script.site.take()
    assert len(script.answer(1)) == 2
    script.start(2, go=False)
    assert script.site.take() is None
    join = script.reconnect(config='{"lr": 1}', correction="proximal")
    assert (join.ticket, join.upload_id, join.stepping) == (1, 7, False)
    [rest] = script.say(wanted=pb.Wanted(upload_id=7, upload_chunks=1))
    assert rest.report.first_chunk == 1


def test_an_answer_that_crosses_a_wanted_goes_once(script):
    script.start(1)
    script.site.take()
    assert script.reconnect().stepping
    assert len(script.answer(1)) == 2
    assert script.say(wanted=pb.Wanted()) == []


def test_work_whose_model_was_overwritten_never_counts_even_under_the_same_ticket(script):
    script.start(1)
    script.site.take()
    script.start(2, go=False)
    assert script.site.interrupted
    assert script.reconnect().ticket == 0
    script.start(1)
    assert script.answer(1) == []
    assert script.site.take().ticket == 1
    assert not script.site.interrupted
    assert len(script.answer(1)) == 2


def test_an_upload_stops_reading_the_weights_once_the_trainer_may_change_them(script):
    script.start(1)
    script.site.take()
    frames = script.site.answer(pb.Report(ticket=1), UPDATE)
    next(frames)
    assert script.site.transfer == ("upload", 0, 2 * CHUNK_BYTES)
    script.start(2)
    assert list(frames) == []


def test_a_damaged_chunk_is_asked_for_again(script):
    script.say(0, start=pb.Start(version=5, transfer=pb.Start.SNAPSHOT))
    with pytest.raises(DamagedChunkError):
        script.say(0, go=True)
    join = script.reconnect()
    assert (join.holds, join.partial_version, join.partial_chunks) == (0, 5, 1)


def test_training_may_follow_a_final_model_and_go_back_to_an_earlier_round(script):
    script.start(1, pb.Plan.FINISH, round=9)
    script.site.take()
    [receipt] = script.answer(1, None)
    assert receipt.report.total_bytes == 0
    assert script.site.has_final_model
    script.start(2, round=4, go=False)
    assert not script.site.has_final_model
    script.say(go=True)
    assert script.site.take().plan.round == 4
    with pytest.raises(RunFailedError, match="without a final model"):
        script.say(end=FINISHED)


def test_a_slow_trainer_skips_to_the_final_model_and_takes_it_before_the_end(script):
    script.start(1)
    script.start(2, pb.Plan.FINISH)
    script.say(end=FINISHED)
    assert script.site.stream is StreamPhase.CLOSED
    assert script.site.take().ticket == 2
    assert script.answer(2, None) == []
    assert script.site.take() == script.site.take() == FINISHED


@pytest.mark.parametrize(
    "message", [{"go": True}, {"chunk": 0}, {"joined": True}, {"welcome": pb.Welcome()}]
)
def test_a_message_out_of_turn_raises(script, message):
    with pytest.raises(ProtocolError, match="out of turn, with the site in the run"):
        script.say(**message)


@pytest.mark.parametrize("term", [{"compression": "int8"}, {"frozen_stay": True}])
def test_a_restart_that_changes_the_bytes_of_a_transfer_stops_the_site(script, term):
    with pytest.raises(RunFailedError, match=next(iter(term))):
        script.reconnect(**term)
