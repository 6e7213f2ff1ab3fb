"""Durable writing: what is flushed, in what order, and what a failure leaves."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from localsgd_common import files


def test_the_content_is_flushed_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    path, seen = tmp_path / "model", []
    path.write_text("old")
    for flush in ("flush_file", "flush_folder"):
        monkeypatch.setattr(files, flush, lambda _, f=flush: seen.append((f, path.read_text())))
    with files.replacing(path) as temporary:
        temporary.write_text("new")
    assert seen == [("flush_file", "old"), ("flush_folder", "new")]


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "model"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), files.replacing(path) as temporary:
        temporary.write_text("half")
        raise ZeroDivisionError
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_two_writers_do_not_mix_and_a_killed_one_is_cleared_away(tmp_path):
    path, abandoned = tmp_path / "model[1]", tmp_path / ".model[1].0123abcd.partial"
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    with files.replacing(path) as first:
        first.write_text("first")
        files.write_private(path, b"second")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "first"


def test_macos_is_asked_to_empty_the_drives_cache(monkeypatch):
    calls = []
    fcntl = SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda *arguments: calls.append(arguments))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="darwin"))
    files.flush_file(7)
    assert calls == [(7, 51)]


def test_on_windows_a_rename_waits_a_while_for_a_reader(tmp_path, monkeypatch):
    path, replace, refusals = tmp_path / "model", Path.replace, [1, 2]

    def replace_unless_open(source, target):
        if refusals and refusals.pop():
            raise PermissionError("the file is being used by another process")
        replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_open)
    monkeypatch.setattr(files, "flush_file", os.fsync)
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    files.write_private(path, b"first")
    refusals += [1] * 1000
    monkeypatch.setattr(files, "IN_USE_SECONDS", 0.1)
    with pytest.raises(PermissionError):
        files.write_private(path, b"second")
    assert path.read_bytes() == b"first"


def test_a_state_folder_is_private_whichever_of_its_parts_is_made_first(tmp_path):
    before = tmp_path.stat().st_mode
    files.make_private_folder(tmp_path / "state" / "privacy")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o700}
    assert tmp_path.stat().st_mode == before
