"""What differs on Windows, emulated. The GitHub workflow runs these tests there too."""

import _thread
import math
import mimetypes
import os
import time

import httpx
import pytest
import torch

import localsgd
from harness import ServerThread, cli, in_thread, results, wait_for
from localsgd_server.storage.stored_status import is_running
from support.invited_sites import NAMES, STEPS, assert_matches_local_gd, counted, train

CODE_PAGE = {"env": os.environ | {"PYTHONIOENCODING": "cp1252"}, "encoding": "cp1252"}


def press_ctrl_c_when(condition):
    """As on Windows, the signal is noted, but ends no wait on a lock or a queue."""

    def press():
        wait_for(condition)
        time.sleep(0.3)  # For the main thread to settle into its wait.
        _thread.interrupt_main()

    in_thread(press)


def test_help_survives_an_old_code_page():
    done = cli("server", "--help", **CODE_PAGE)
    assert done.returncode == 0, done.stderr
    assert "fedprox" in done.stdout


def test_a_dry_run_keeps_every_letter_under_an_old_code_page(tmp_path):
    rows = "".join(f"{row % 37 / 2},{'≥5' if row % 2 else 'low'}\n" for row in range(200))
    (tmp_path / "site.csv").write_text(f"μmol,y\n{rows}", encoding="utf-8")
    done = cli("client", "--data", tmp_path / "site.csv", "--target", "y", "--dry-run", **CODE_PAGE)
    assert done.returncode == 0, done.stderr
    assert r"\u03bcmol" in done.stdout
    assert r"\u22655" in done.stdout


@pytest.mark.timeout(60)
@pytest.mark.parametrize("on_round", [None, print])
def test_ctrl_c_ends_a_coordinator_in_python(tmp_path, on_round):
    press_ctrl_c_when(lambda: (tmp_path / "access" / "address").exists())
    with pytest.raises(KeyboardInterrupt):
        localsgd.coordinate(tmp_path, on_round=on_round, listen="127.0.0.1:0", http="127.0.0.1:0")
    assert not is_running(tmp_path)


@pytest.mark.timeout(60)
def test_ctrl_c_ends_a_site_that_waits_for_the_others(tmp_path):
    model = torch.nn.Linear(1, 1)
    with ServerThread(tmp_path / "run", clients=2) as server:
        press_ctrl_c_when(lambda: server.events("joined"))
        with pytest.raises(KeyboardInterrupt):
            server.join("alice", model, torch.optim.SGD(model.parameters()))
        wait_for(lambda: server.events("left"), "the site's farewell")


def test_a_run_needs_no_posix_call_and_no_fine_clock(tmp_path, monkeypatch):
    for name in ("preadv", "fdatasync", "sched_getaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    fine = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: math.floor(fine() * 64) / 64)
    settings = {"insecure": False, "clients": 3, "rounds": 12, "local_steps": STEPS, "spool_mb": 0}
    with ServerThread(tmp_path / "run", **settings) as server:
        for weights in results([in_thread(train, server.invite(name)) for name in NAMES]):
            assert_matches_local_gd(weights, counted(server))
        token = (server.directory / "access" / "token").read_text().strip()
        model = httpx.get(f"{server.url}/model", headers={"Authorization": f"Bearer {token}"})
    assert b"weight" in model.content
    assert not [path for path in server.directory.iterdir() if "download" in path.name]


def test_scripts_are_served_as_scripts_whatever_the_registry_says(tmp_path):
    mimetypes.add_type("text/plain", ".js")
    with ServerThread(tmp_path / "run") as server:
        reply = httpx.get(f"{server.url}/static/main.js")
    assert reply.headers["Content-Type"].startswith("text/javascript")
