"""The manual's steps for backing up and restoring a run, as printed."""

import logging
import subprocess

import pytest

from harness import ServerThread, in_thread, results
from localsgd_common.errors import AccessError
from localsgd_server.federation.invites import revoke_invite
from manual.pages import block
from support.invited_sites import STEPS, assert_matches_local_gd, counted, train


def follow_the_manual(folder, step):
    subprocess.run(["sh", "-ec", block("docs/deploy.md", "sh", step)], cwd=folder, check=True)


def test_a_restored_run_trains_on_without_a_site_that_was_revoked_since(tmp_path, caplog):
    caplog.set_level(logging.INFO, "localsgd")
    server = ServerThread(tmp_path / "run", insecure=False, clients=2, rounds=2, local_steps=STEPS)
    alice, bob = server.invite("alice"), server.invite("bob")
    with server:
        results([in_thread(train, invite) for invite in (alice, bob)])
    follow_the_manual(tmp_path, "cp -a run run-backup")
    revoke_invite(server.directory, "bob")
    carol = server.invite("carol")
    (server.directory / "history.db").write_bytes(b"damaged")
    follow_the_manual(tmp_path, "mv run")

    server.settings["rounds"] = 4
    with server:
        with pytest.raises(AccessError, match="revoked"):
            train(bob)
        weights, _ = results([in_thread(train, invite) for invite in (alice, carol)])
    assert counted(server) == 2 * [("alice", "bob")] + 2 * [("alice", "carol")]
    assert_matches_local_gd(weights, counted(server))
    told = [line for line in caplog.messages if line.startswith("admitted")]
    assert told == ["admitted: alice, bob", "admitted: alice, carol"]
