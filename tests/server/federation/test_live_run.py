"""Invites, revocation and the token against a coordinator that is training."""

import threading
from pathlib import Path

import httpx
import psutil
import pytest

from harness import ServerProcess, ServerThread, cli, in_thread, results, wait_for
from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.nocode.agreement import Negotiation
from localsgd_common.errors import AccessError
from localsgd_common.invite import Invite
from localsgd_common.nocode.schema import ColumnSummary, Summary
from localsgd_server.federation.invites import create_invite, revoke_invite
from support.invited_sites import STEPS, assert_matches_local_gd, counted, slowly, train

ENDLESS = {"insecure": False, "rounds": 10**6, "local_steps": STEPS, "round_timeout": 100}


def wait_for_rounds(server, more):
    goal = server.status()["round"] + more
    wait_for(lambda: server.status()["round"] >= goal, "more rounds")


def token(server):
    return (server.directory / "access" / "token").read_text().strip()


def stop(server):
    httpx.post(f"{server.url}/stop", headers={"Authorization": f"Bearer {token(server)}"})


def test_the_three_commands_invite_and_revoke_during_a_run_and_leak_no_secret(tmp_path):
    def invite(name):
        done = cli("invite", name, "--address", server.address, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        said.append(done.stdout + done.stderr)
        return tmp_path / f"{name}.invite"

    said = []
    server = ServerProcess(tmp_path / "run", clients=1, stay=True, **ENDLESS)
    alice = in_thread(train, invite("alice"), slowly)
    with server:
        wait_for_rounds(server, 2)
        bob = in_thread(train, invite("bob"), slowly)
        wait_for(lambda: ("alice", "bob") in counted(server), "bob's first round")
        assert httpx.get(f"{server.url}/model").status_code == 401
        assert httpx.post(f"{server.url}/stop").status_code == 401
        assert httpx.get(f"{server.url}/status", headers={"Host": "a.example"}).status_code == 403

        assert cli("revoke", "bob", cwd=tmp_path).returncode == 0
        with pytest.raises(AccessError, match="revoked"):
            bob.result(60)
        with pytest.raises(AccessError, match="revoked"):
            train(tmp_path / "bob.invite")
        wait_for_rounds(server, 2)
        stop(server)
        assert_matches_local_gd(alice.result(60), counted(server))
        assert counted(server)[-1] == ("alice",)
        about_bob = {event.kind for event in server.events() if event.client == "bob"}
        assert about_bob >= {"invited", "joined", "revoked", "refused"}

        said += [server.output(), *psutil.Process(server.process.pid).cmdline()]
        for path in ("", "status", "clients", "rounds", "metrics", "openapi.json"):
            said.append(httpx.get(f"{server.url}/{path}").raise_for_status().text)
    for file in server.directory.rglob("*"):
        if file.is_file() and file.name != "token":
            said.append(file.read_text("latin-1"))
    for secret in (token(server), *(Invite.load(i).secret for i in tmp_path.glob("*.invite"))):
        assert not any(secret in text for text in said)


def test_a_second_process_on_one_invite_is_refused_even_while_the_first_is_busy(tmp_path):
    busy, carry_on = threading.Event(), threading.Event()

    def long_step(run):
        if run.round == 2:
            busy.set()
            carry_on.wait()

    with ServerThread(tmp_path / "run", **ENDLESS | {"rounds": 5}) as server:
        invite = server.invite("alice")
        clients = [in_thread(train, invite, long_step), in_thread(train, server.invite("bob"))]
        assert busy.wait(60)
        for _ in range(2):
            with pytest.raises(AccessError, match="another process is already in this run"):
                train(invite)
        carry_on.set()
        for weights in results(clients):
            assert_matches_local_gd(weights, [("alice", "bob")] * 5)
        assert [event.client for event in server.events("joined")].count("alice") == 1
        assert server.events("refused")[0].client == "alice"


def test_of_several_processes_started_together_on_one_invite_exactly_one_stays(tmp_path):
    with ServerThread(tmp_path / "run", **ENDLESS | {"rounds": 3}) as server:
        invite = server.invite("alice")
        copies = [in_thread(train, invite) for _ in range(4)]
        wait_for(lambda: sum(copy.done() for copy in copies) == 3, "three refusals")
        assert server.status()["state"] == "waiting"
        staying = [copy for copy in copies if not copy.done()]
        assert all(isinstance(c.exception(), AccessError) for c in copies if c not in staying)
        for weights in results([*staying, in_thread(train, server.invite("bob"))]):
            assert_matches_local_gd(weights, [("alice", "bob")] * 3)


def test_a_site_that_waits_for_the_schema_is_cut_off_too(tmp_path):
    summary = Summary(
        rows=100,
        target=ColumnSummary(name="y", kind="text", values=("no", "yes")),
        columns=(ColumnSummary(name="x", kind="text", values=("a", "b")),),
    )
    with ServerThread(tmp_path / "run", insecure=False, target="y") as server:
        site = in_thread(Negotiation(Endpoint.parse(server.invite("alice")), 60).agree, summary)
        wait_for(lambda: "1 of 2" in server.status()["reason"], "the summary")
        revoke_invite(server.directory, "alice")
        with pytest.raises(AccessError, match="revoked"):
            site.result(30)
        wait_for(lambda: "0 of 2" in server.status()["reason"], "the summary to be dropped")


def test_each_wrong_way_in_gets_one_line_that_names_the_cause(tmp_path):
    data = tmp_path / "site.csv"
    data.write_text("x,y\n" + "1,a\n2,b\n" * 20)
    with ServerThread(tmp_path / "run", insecure=False, target="y") as server:
        good, revoked = server.invite("alice"), server.invite("bob")
        revoke_invite(server.directory, "bob")
        wrong, damaged, foreign = (tmp_path / name for name in ("wrong", "damaged", "foreign"))
        Invite.load(good).model_copy(update={"secret": "x" * 43}).save(wrong)
        damaged.write_text(good.read_text()[:300])
        create_invite(tmp_path / "other", "alice", server.address, out=foreign)
        for arguments, cause in [
            ([Path("missing.invite")], "No such file"),
            ([server.address], "needs an invite"),
            ([wrong], "not one of this run's"),
            ([revoked], "revoked"),
            ([damaged], "damaged"),
            ([server.address, "--name", "alice", "--insecure"], "uses TLS"),
            ([foreign], "not from the authority"),
        ]:
            # A client that took any of these for an outage would retry past the test's limit.
            done = cli("client", *arguments, "--data", data, cwd=tmp_path)
            assert done.returncode == 1
            assert cause in done.stderr
            assert len(done.stderr.splitlines()) == 1, done.stderr
        assert server.status()["clients"] == []
