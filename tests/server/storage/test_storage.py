"""A full disk, and files that are damaged or gone."""

import shutil
import subprocess
from contextlib import closing, suppress

import pytest
import torch
from safetensors.torch import load_file

from harness import ServerThread, wait_for
from localsgd_common.errors import StorageError
from localsgd_common.limits import MAX_TENSORS
from localsgd_protos import training_pb2 as pb
from localsgd_server.storage import uncached
from localsgd_server.storage.checkpoints import Checkpoints
from support.raw_client import play, spec
from support.sites import Site, final_model


class Disk:
    def __init__(self, path):
        self.path, self._ballast = path, path / "ballast"

    def fill(self):
        with self._ballast.open("ab", buffering=0) as file, suppress(OSError):
            while True:
                file.write(bytes(1 << 16))

    def free(self):
        self._ballast.unlink()


@pytest.fixture
def disk(tmp_path):
    path = tmp_path / "disk"
    path.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", path]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted here")
    yield Disk(path)
    subprocess.run(["umount", "--lazy", path], check=True)


def paused_for(server):
    status = server.status()
    return status["state"] == "paused" and status["reason"]


@pytest.mark.parametrize(
    ("full_at", "values", "settings", "what"),
    [
        (0, 8, {}, "round 1"),
        (0, 400_000, {}, "round 1"),
        (0, 400_000, {"spool_mb": 0}, "an upload"),
        (0, 600_000, {}, "round 1"),  # Its checkpoint is written past the cache.
        (3, 8, {}, "the history"),
    ],
)
def test_a_full_disk_pauses_the_run_and_loses_nothing(
    tmp_path, disk, full_at, values, settings, what
):
    settings = settings | {"rounds": 8, "local_steps": 2, "algorithm": "fedavgm"}
    with ServerThread(tmp_path / "undisturbed", **settings) as server:
        expected = final_model(server, [Site(server, n, values=values) for n in ("alice", "bob")])
    with ServerThread(disk.path / "run", **settings) as server:
        sites = [Site(server, n, values=values, hold_at=full_at) for n in ("alice", "bob")]
        for site in sites:
            site.held()
        disk.fill()
        for site in sites:
            site.release()
        assert wait_for(lambda: paused_for(server)).startswith(f"cannot write {what}")
        disk.free()
        assert torch.equal(final_model(server, sites), expected)
        assert [len(record.clients) for record in server.rounds()] == [2] * 8
        assert "paused until it can be written" in server.events("storage")[0].message


def test_a_coordinator_on_a_full_disk_can_be_stopped_and_resumed(disk):
    with ServerThread(disk.path / "run", rounds=4, local_steps=2) as server:
        sites = [Site(server, name, hold_at=0) for name in ("alice", "bob")]
        for site in sites:
            site.held()
        disk.fill()
        for site in sites:
            site.release()
        wait_for(lambda: paused_for(server))
        server.stop()
        with pytest.raises(StorageError, match=r"full|No space|I/O error"):
            server.start()
        disk.free()
        final_model(server.start(), sites)
        assert all(site.steps == dict.fromkeys(range(4), 2) for site in sites)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "weights": lambda path: flip(path, 4100),
    "header": lambda path: flip(path, 3),
    "round": lambda path: flip(path, path.read_bytes().index(b'"round":"4"') + 9),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:4200]),
    "empty": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
}


def checkpoint_of(server, round):
    paths = (server.directory / "checkpoints").iterdir()
    return next(path for path in paths if b'"round":"%d"' % round in path.read_bytes()[:4096])


@pytest.fixture
def stopped(begin):
    """A run that has committed four rounds, each of which added 1 to the model."""
    server, (alice,) = begin(1)
    for _ in range(4):
        play([alice], [1])
    server.stop()
    alice.drop()
    return server, alice


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_it_used(stopped, damage):
    server, alice = stopped
    DAMAGE[damage](checkpoint_of(server, 4))
    server.start()
    assert "round 4 is damaged; using round 3" in server.events("storage")[0].message
    assert len(server.rounds()) == 3
    assert alice.join().take().plan.round == 4 and (alice.model == 3).all()
    assert (play([alice], [10]) == 13).all()


def test_live_clients_follow_a_run_back_to_its_last_whole_checkpoint(tmp_path):
    settings = {"clients": 3, "rounds": 6, "algorithm": "scaffnew", "compression": "int8"}
    with ServerThread(tmp_path / "run", **settings) as server:
        sites = [Site(server, name, hold_at=4) for name in ("alice", "bob", "carol")]
        for site in sites:
            site.held()
        server.stop()
        DAMAGE["weights"](checkpoint_of(server, 4))
        server.start()
        for site in sites:
            site.release()
        final_model(server, sites)
        assert [len(record.clients) for record in server.rounds()] == [3] * 6


def test_a_run_is_never_started_afresh_over_what_is_left_of_one(stopped, tmp_path):
    server, _ = stopped
    copy = shutil.copytree(server.directory, tmp_path / "copy")
    for path in (server.directory / "checkpoints").iterdir():
        DAMAGE["weights"](path)
    with pytest.raises(StorageError, match="every checkpoint"):
        server.start()

    (copy / "history.db").write_bytes(b"not a database" * 100)
    with pytest.raises(StorageError, match=r"history\.db"):
        ServerThread(copy).start()
    (copy / "history.db").unlink()
    with pytest.raises(StorageError, match="its history is gone"):
        ServerThread(copy).start()


def test_a_history_damaged_in_the_middle_is_named(stopped):
    server, _ = stopped
    path = server.directory / "history.db"
    data = path.read_bytes()
    path.write_bytes(data[:4096] + b"\xff" * (len(data) - 4096))
    with pytest.raises(StorageError, match="malformed"):
        server.start()


def test_checkpoints_that_are_deleted_during_a_run_are_written_anew(begin):
    server, (alice,) = begin(1)
    for _ in range(4):
        play([alice], [1])
    shutil.rmtree(server.directory / "checkpoints")
    play([alice], [1])
    server.stop()
    alice.drop()
    server.start()
    assert alice.join().take().plan.round == 6


def test_damaged_frozen_weights_are_found_at_the_start(begin):
    tensors = [spec(shape=[2]), spec("base", [2], kind=pb.TensorSpec.FROZEN)]
    server, _ = begin(1, tensors=tensors, initial=[0, 0, 5, 6])
    server.stop()
    DAMAGE["weights"](server.directory / "checkpoints" / "frozen.safetensors")
    with pytest.raises(StorageError, match=r"frozen\.safetensors is damaged"):
        server.start()


def test_a_checkpoint_with_a_sketch_for_as_many_matrices_as_a_model_may_have_opens(tmp_path):
    state = {f"outer.sketch.{place}": torch.ones(1, 2) for place in range(MAX_TENSORS)}
    with closing(Checkpoints(tmp_path)) as checkpoints:
        checkpoints.save(1, state, pinned=(), series=0)
        assert checkpoints.latest(load=False)[1].keys() == state.keys()


def test_a_slot_stays_a_safetensors_file_as_its_rounds_change_in_size(tmp_path):
    with closing(Checkpoints(tmp_path)) as checkpoints:
        for round, (count, size) in enumerate([(3, 3_000_001), (200, 7), (1, 1 << 20), (2, 5)] * 2):
            state = {f"t{place}": torch.rand(size) for place in range(count)}
            checkpoints.save(round, state, pinned=(), series=1)
            torch.testing.assert_close(checkpoints.latest(), (round, state), rtol=0, atol=0)
            assert all(load_file(path) for path in checkpoints.folder.iterdir())


def test_a_checkpoint_goes_through_the_cache_if_direct_writes_are_refused(tmp_path, monkeypatch):
    """A disk whose blocks exceed a page refuses them, as any does from memory that is askew."""
    allocate, state = uncached.allocate, {"weights": torch.rand(3_000_001)}
    monkeypatch.setattr(uncached, "allocate", lambda size: allocate(size + 1)[1:])
    with closing(Checkpoints(tmp_path)) as checkpoints:
        checkpoints.save(1, state, pinned=(), series=1)
        torch.testing.assert_close(checkpoints.latest(), (1, state), rtol=0, atol=0)
