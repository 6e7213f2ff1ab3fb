"""Under compression, a site that has sat out rounds gets their patches in place of a snapshot."""

import pytest
import torch

from harness import PATIENCE, ServerThread
from localsgd_client.connection.replica import Replica
from localsgd_common import wire
from localsgd_common.model.framing import Framings
from localsgd_common.model.layout import Layout, allocate
from localsgd_common.update.codecs import make_codec
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.global_model import GlobalModel
from localsgd_server.transport.connection import Connection, Stream
from localsgd_server.transport.download import Publication, new_version
from support.raw_client import spec
from support.sites import Site, final_model

VALUES = 2_200_000
"""An int4 patch then has two chunks, and three with the control variates."""


class Rounds:
    """A model that moves at random, and one site that takes it only when it is told to."""

    def __init__(self, codec="int4"):
        layout = Layout(pb.Layout(tensors=[spec(shape=[VALUES])]))
        self.framings = Framings(layout, make_codec(codec, 0.01), ["controls"])
        self.model = GlobalModel(self.framings, allocate(self.framings.snapshot.nbytes), None)
        self.replica, self.connection = Replica(self.framings), Connection("alice", lambda _: None)
        self.publication, self.kept = Publication(self.model, new_version()), []
        self.publication.release()
        self.reconnect()
        self.download()

    def reconnect(self):
        self.replica.describe(join := pb.Join())
        self.connection.attach(Stream(lambda: None), join)

    def commit(self, *sections):
        self.kept = self.publication.patches_to_keep([self.connection])
        for vector in (self.model.parameters, *(self.model.sections[name] for name in sections)):
            vector += torch.rand(VALUES)
        self.model.publish(sections)
        previous = self.publication.version
        self.publication = Publication(self.model, new_version(), previous, sections, self.kept)
        self.publication.release()

    def download(self, frames=None):
        """Take that many frames, or all. Return the bytes that came."""
        self.publication.send(self.connection, pb.Start())
        size = 0
        for frame in list(self.connection.stream.outbox.get_nowait())[:frames]:
            message, data = wire.unpack(pb.ServerMessage, frame)
            if message.HasField("start"):
                self.replica.begin(message.start)
            assert not data or self.replica.add(message, data)
            if message.go:
                self.replica.complete()
                assert torch.equal(self.replica.data, self.model.published)
            size += len(data)
        assert (self.replica.version == self.publication.version) == (frames is None)
        return size

    def patch_bytes(self, *sections):
        return self.framings.change(sections).nbytes


@pytest.mark.parametrize("frames", [1, 2, 4, 6])
def test_a_cut_series_of_patches_goes_on_even_after_another_round(frames):
    run = Rounds()
    run.commit(), run.commit("controls"), run.commit()
    before = run.download(frames)
    run.reconnect()
    run.commit()
    assert before + run.download() == 3 * run.patch_bytes() + run.patch_bytes("controls")


def test_a_site_that_is_asked_twice_before_go_applies_no_patch_twice():
    run = Rounds()
    run.commit(), run.commit()
    run.publication.durable = False
    assert run.download(4) == 2 * run.patch_bytes()
    run.publication.durable = True
    assert run.download() == run.patch_bytes()


def test_patches_are_kept_only_for_a_site_that_they_would_save_bytes():
    run, kept = Rounds("int8"), []
    for _ in range(5):
        run.commit("controls")
        kept.append(len(run.kept))
    assert max(kept) == 3 and kept[0] == kept[-1] == 0
    assert run.download() == run.framings.snapshot.nbytes
    for _ in range(2):
        run.commit()
        assert (run.kept, run.download()) == ([], run.patch_bytes())


@pytest.mark.parametrize("algorithm", ["local-sgd", "scaffold"])
def test_sampled_sites_end_with_the_same_bits_for_one_snapshot_each(tmp_path, algorithm):
    settings = {"clients": 4, "clients_per_round": 1, "rounds": 8, "local_steps": 1}
    settings |= {"algorithm": algorithm, "compression": "top-k", "top_k": 0.01, "grace": PATIENCE}
    with ServerThread(tmp_path / "run", **settings) as server:
        final_model(server, [Site(server, name, values=50_000) for name in "abcd"])
        snapshot = server.call(lambda view: view.coordinator.sessions.framings.snapshot.nbytes)
        assert all(0 < each["bytes_down"] < 1.2 * snapshot for each in server.status()["clients"])
