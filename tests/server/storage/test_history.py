"""The history file: restored, deleted, replaced, and of an older format."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from harness import ROOT
from localsgd_common.errors import StorageError
from localsgd_common.status import Event
from localsgd_server.storage.history import History

NAMES = ("history.db", "history.db-wal", "history.db-shm")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="open files cannot be deleted")


@pytest.fixture
def history(tmp_path, stack):
    return stack.enter_context(closing(History(tmp_path, create=True)))


def note(history, numbers, size=1):
    for number in numbers:
        history.add_event(Event(time=number, kind="joined", client=None, message="x" * size))


def noted(history):
    return [event.time for event in history.events()]


def stored(directory):
    with closing(History(directory)) as history:
        return noted(history)


def version(directory):
    with closing(sqlite3.connect(directory / "history.db")) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


def test_a_run_restored_from_vacuum_into_resumes(begin, tmp_path):
    server, (alice,) = begin(1)
    with closing(History(server.directory)) as history:
        history.database.execute("VACUUM INTO ?", [str(tmp_path / "copy.db")])
    server.stop()
    alice.drop()
    (tmp_path / "copy.db").replace(server.directory / "history.db")
    server.start()
    assert alice.join().take().plan.round == 1
    assert (server.directory / "history.db-wal").exists()


@posix_only
@pytest.mark.parametrize("deleted", [NAMES[:1], NAMES[1:2], NAMES[2:], NAMES])
def test_deleted_files_are_written_back_and_readers_follow(history, tmp_path, stack, deleted):
    reader = stack.enter_context(closing(History(tmp_path)))
    note(history, range(500), size=20_000)  # More than the log and the cache hold.
    assert not history.heal()
    for name in deleted:
        (tmp_path / name).unlink()
    note(history, [500])
    history.flush()
    assert history.heal()
    note(history, [501])
    assert not history.heal()
    assert noted(reader) == stored(tmp_path) == list(range(502))
    assert stored(shutil.copytree(tmp_path, tmp_path / "as if killed")) == list(range(502))


@posix_only
def test_a_file_moved_over_the_history_is_set_aside_whoever_reads_it(history, tmp_path):
    note(history, range(5))
    history.database.execute("VACUUM INTO ?", [str(tmp_path / "old.db")])
    old = (tmp_path / "old.db").read_bytes()
    note(history, range(5, 10))
    (tmp_path / "old.db").replace(tmp_path / "history.db")
    look = "import pathlib, localsgd_server.storage.history as h; h.History(pathlib.Path()).close()"
    subprocess.run([sys.executable, "-c", look], cwd=tmp_path, check=True)
    note(history, [10])
    assert history.heal()
    assert stored(tmp_path) == list(range(11))
    assert (tmp_path / "history.db.replaced").read_bytes() == old


@posix_only
def test_a_history_overwritten_in_place_is_whole_or_called_lost(history, tmp_path):
    note(history, range(5))
    (tmp_path / "history.db").write_bytes(b"junk" * 2000)
    assert history.heal()
    assert stored(tmp_path) == list(range(5))

    note(history, range(500), size=20_000)
    (tmp_path / "history.db").write_bytes(b"junk" * 2000)
    with pytest.raises(StorageError, match="overwritten while in use"):
        history.heal()


@posix_only
def test_a_deletion_just_before_the_end_loses_nothing(history, tmp_path):
    note(history, [1])
    (tmp_path / "history.db").unlink()
    history.close()
    assert stored(tmp_path) == [1]
    assert [path.name for path in tmp_path.iterdir()] == ["history.db"]


def test_writes_in_a_transaction_count_together(history, tmp_path):
    with pytest.raises(ZeroDivisionError), history.transaction():
        with history.transaction():
            note(history, [1])
        raise ZeroDivisionError
    with history.transaction():
        note(history, [2, 3])
        assert stored(tmp_path) == []
    assert stored(tmp_path) == [2, 3]


def test_only_a_coordinators_write_raises_the_format(tmp_path):
    shutil.copy(ROOT / "tests/fixtures/0.1.0/run/history.db", tmp_path)
    with closing(History(tmp_path, create=True)) as history, closing(History(tmp_path)) as command:
        note(command, [1])
        with pytest.raises(ZeroDivisionError), history.transaction():
            note(history, [2])
            raise ZeroDivisionError
        assert version(tmp_path) == 1
        note(history, [3])
        assert version(tmp_path) == 2
        assert noted(history)[-2:] == [1, 3]
        assert not history.heal()
