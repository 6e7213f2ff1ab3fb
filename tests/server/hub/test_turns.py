"""A hub takes its runs in turn. Sites here are threads that join whichever run is open."""

import sqlite3
import time
from contextlib import closing

import grpc
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import localsgd
from harness import PATIENCE, ServerThread, in_thread, results, wait_for
from localsgd_client.connection.endpoint import Endpoint
from localsgd_common.invite import RUN_KEY
from localsgd_protos import training_pb2 as pb
from localsgd_server.federation.invites import revoke_invite, take_over_invites
from localsgd_server.hub import hub as hub_module
from localsgd_server.storage.queue import Queue
from localsgd_server.storage.stored_status import read_status
from support.hubs import HubThread, Standing, start
from support.invited_sites import (
    FEATURES,
    NAMES,
    STEPS,
    assert_matches_local_gd,
    rows,
    slowly,
    train,
)
from support.raw_client import RawClient


def first_reply(invite, run_id):
    """What the training service says to a call that may reach only this run."""
    endpoint = Endpoint.parse(invite)
    hello = pb.ClientMessage(hello=pb.Hello(protocol=pb.PROTOCOL_VERSION)).SerializeToString()
    with endpoint.open_channel([]) as channel:
        session = channel.stream_stream(
            "/localsgd.Training/Session", None, pb.ServerMessage.FromString
        )
        try:
            return next(session(iter([hello]), 30, (*endpoint.metadata, (RUN_KEY, run_id))))
        except grpc.RpcError as error:
            return error.code(), error.details()


def test_each_run_of_a_sweep_is_an_ordinary_run(hub):
    hub.submit("s", local_steps=STEPS, sweep={"rounds": [3, 5]})
    hub.submit("pair", local_steps=STEPS, rounds=2, sites=["alice", "carol"])
    for run, rounds, names in [("s-1", 3, NAMES), ("s-2", 5, NAMES), ("pair", 2, NAMES[::2])]:
        at_sites = results(start(hub, run, names))
        assert (hub.wait(run).state, hub.run(run).round) == ("finished", rounds)
        for weights in (*at_sites, hub.model(run)["weight"]):
            assert_matches_local_gd(weights, [names] * rounds)
    assert read_status(hub.directory / "runs" / "s-2").state == "finished"


def test_a_run_begins_from_an_earlier_one_and_can_be_extended_after_the_hub_has_moved(hub):
    hub.submit("first", local_steps=STEPS, rounds=2)
    hub.submit("second", local_steps=STEPS, rounds=3, init_from="first")
    for run in ("first", "second"):
        results(start(hub, run))
    hub.wait("second")
    hub.stop()
    hub.directory = hub.directory.rename(hub.directory.with_name("moved"))
    hub.start().submit("second", resume=True, rounds=4)
    results(start(hub, "second"))
    assert hub.wait("second").state == "finished"
    assert_matches_local_gd(hub.model("second")["weight"], [NAMES] * 6)


def test_a_run_that_only_evaluates_scores_the_file_as_it_was_submitted(hub, tmp_path):
    def score(invite):
        x, y = map(torch.tensor, rows(Endpoint.parse(invite).name))
        model = torch.nn.Linear(FEATURES, 1, bias=False).double()

        def evaluate(model):
            return {"loss": ((model(x)[:, 0] - y) ** 2).mean().item()}

        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with localsgd.join(invite, model, optimizer, examples=len(y), evaluate=evaluate) as run:
            assert list(run.batches([1, 2])) == []

    weight, file = np.arange(FEATURES) / 10, tmp_path / "given.safetensors"
    save_file({"weight": torch.tensor(weight)[None]}, file)
    hub.submit("check", init=file, evaluate=True)
    file.unlink()
    results(start(hub, "check", work=score))
    x, y = map(np.concatenate, zip(*map(rows, NAMES), strict=True))
    run = hub.wait("check")
    assert (run.state, run.round, run.incomplete) == ("finished", 0, False)
    assert run.metrics["loss"] == pytest.approx(np.mean((x @ weight - y) ** 2))


def test_a_stopped_hub_carries_on_with_the_open_run(hub):
    hub.submit("long", local_steps=STEPS, rounds=40)
    hub.submit("next")
    sites = start(hub, "long", work=lambda invite: train(invite, lambda _: time.sleep(0.01)))
    wait_for(lambda: hub.hub.live() and hub.hub.live().coordinator.committed > 2)
    hub.stop()
    assert [run.state for run in localsgd.runs(hub.directory)] == ["running", "queued"]
    hub.start()
    for weights in results(sites):
        assert_matches_local_gd(weights, [NAMES] * 40)
    assert hub.wait("long").turns == 1


@pytest.mark.parametrize("state", ["running", "cancelled"])
def test_a_hub_that_was_killed_before_it_noted_a_finish_needs_no_site_again(hub, state):
    hub.submit("run", local_steps=STEPS, rounds=2)
    results(start(hub, "run"))
    finished = hub.wait("run")
    hub.stop()
    with closing(Queue(hub.directory)) as queue:
        queue.update(finished, "finished", state=state, reason="", round=1)
    if state == "cancelled":
        hub.submit("run", resume=True)
    run = hub.start().wait("run")
    assert (run.state, run.round, run.reason) == ("finished", 2, finished.reason)
    assert_matches_local_gd(hub.model("run")["weight"], [NAMES] * 2)


def test_no_failure_holds_up_the_queue(hub, stand, tmp_path):
    def blow_up(invite):
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with localsgd.join(invite, model, optimizer, examples=5) as run:
            while not run.finished:
                optimizer.zero_grad()
                (model(torch.ones(2)) * (1 if run.round < 3 else torch.nan)).sum().backward()
                optimizer.step()

    hub.stop()
    (tmp_path / "junk").write_text("no model")
    hub.submit("unreadable", init=tmp_path / "junk")
    hub.submit("orphan", init_from="unreadable")
    hub.submit("nan", local_steps=1)
    hub.submit("declined")
    hub.submit("sound", local_steps=STEPS, rounds=2, sites=["alice"])
    assert "as safetensors" in hub.start().wait("unreadable").reason
    assert "left no such model" in hub.wait("orphan").reason
    for site in start(hub, "nan", work=blow_up):
        assert "blew up" in str(site.exception(PATIENCE))
    bob = stand("bob")
    bob.say(offer := bob.offer("declined"), "DECLINED", reason="`lr` is out of bounds")
    assert "bob declined the run: `lr` is out of bounds" in hub.wait("declined").reason
    assert bob.outcome(offer) == "STOPPED"
    results(start(hub, "sound", ["alice"]))
    hub.wait("sound")
    *failed, sound = localsgd.runs(hub.directory)
    assert ({run.state for run in failed}, sound.state) == ({"failed"}, "finished")
    assert read_status(hub.directory / "runs" / "nan").state == "failed"


def test_a_run_goes_on_at_once_without_a_site_that_has_given_up_and_says_so(tmp_path, stack):
    hub = stack.enter_context(HubThread(tmp_path / "hub", insecure=True))
    hub.submit("run", sites=NAMES, local_steps=STEPS, rounds=2, grace=10_000)
    agent = stack.enter_context(closing(Standing(Endpoint("carol", hub.address, None))))
    offer = agent.offer("run")

    def work(name):
        model = torch.nn.ParameterDict({"w": torch.zeros(8)})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        options = {"name": name, "insecure": True, "examples": 1}
        with localsgd.join(hub.address, model, optimizer, **options) as run:
            for _ in run.batches([1]):
                model["w"].grad = torch.ones(8)
                optimizer.step()

    carol = RawClient(hub, "carol").join()
    sites = [in_thread(work, name) for name in NAMES[:2]]
    carol.expect("start")
    carol.drop()
    agent.say(offer, "FAILED", reason="its command exited with 3")
    results(sites)
    assert hub.wait("run").incomplete
    assert "without carol since round 1" in hub.run("run").reason


def test_a_run_that_began_without_one_of_its_sites_says_so(hub):
    hub.submit("run", clients=2, rounds=1)
    results(start(hub, "run", NAMES[:2]))
    assert hub.wait("run").incomplete
    assert hub.run("run").reason == "trained for 1 rounds; without carol throughout"
    hub.submit("check", init_from="run", evaluate=True, sites=["alice"])
    results(start(hub, "check", ["alice"]))
    assert hub.wait("check").reason == "only evaluated; no score from alice"
    with pytest.raises(localsgd.SettingsError, match="has left no best"):
        hub.submit("best", init_from="run:best")


def test_a_disk_that_takes_no_run_fails_none(stopped_hub, stack, monkeypatch):
    monkeypatch.setattr(hub_module, "RETRY_SECONDS", 0.01)
    hub = stopped_hub
    hub.submit("s", sites=["bob"], rounds=1, sweep={"seed": [1, 2]})
    (hub.directory / "runs").touch()
    stack.enter_context(hub)
    wait_for(lambda: "cannot write in" in hub.run("s-1").reason)
    assert [run.state for run in localsgd.runs(hub.directory)] == ["running", "queued"]
    (hub.directory / "runs").unlink()
    results(start(hub, "s-1", ["bob"]))
    assert hub.wait("s-1").state == "finished"


def test_rounds_go_on_while_the_queue_is_locked(hub):
    hub.submit("run", sites=["bob"], rounds=10**6)
    start(hub, "run", ["bob"], lambda invite: train(invite, slowly))
    coordinator = wait_for(hub.hub.live).coordinator
    with closing(sqlite3.connect(hub.directory / "queue.db", 30)) as database:
        database.execute("BEGIN EXCLUSIVE")
        goal = coordinator.committed + 20
        wait_for(lambda: coordinator.committed > goal)
    localsgd.cancel(hub.directory, "run")
    wait_for(lambda: not hub.hub.live())


def test_a_cancelled_run_stops_its_sites_and_can_be_resumed(hub, stand):
    hub.submit("s", local_steps=STEPS, rounds=10**6, sweep={"seed": [1, 2]})
    alice = stand("alice")
    alice.say(offer := alice.offer("s-1"), "RUNNING")
    sites = start(hub, "s-1")
    wait_for(lambda: hub.run("s-1").round)
    assert [run.name for run in localsgd.cancel(hub.directory, "s")] == ["s-1", "s-2"]
    for site in sites:
        assert "it was cancelled" in str(site.exception(PATIENCE))
    assert alice.outcome(offer) == "STOPPED"
    assert not (hub.directory / "runs" / "s-2").exists()

    wait_for(lambda: not hub.hub.live())
    rounds = hub.run("s-1").round + 2
    hub.submit("s-1", resume=True, rounds=rounds)
    assert alice.offer("s-1").turn != offer.turn
    assert_matches_local_gd(results(start(hub, "s-1"))[0], [NAMES] * rounds)


def test_a_run_gives_way_while_one_of_its_sites_is_offline(hub, stand, monkeypatch):
    monkeypatch.setattr(hub_module, "GIVE_WAY_SECONDS", 0)
    alice = stand("alice")
    hub.submit("all", local_steps=STEPS, rounds=1)
    alice.say(first := alice.offer("all"), "RUNNING")
    wait_for(lambda: "offline: bob, carol" in hub.run("all").reason)
    hub.submit("alone", local_steps=STEPS, rounds=1, sites=["alice"])
    assert alice.outcome(first) == "STOPPED"
    results(start(hub, "alone", ["alice"]))
    assert_matches_local_gd(results(start(hub, "all"))[0], [NAMES])


def test_a_site_learns_nothing_of_a_run_that_it_is_not_part_of(hub, stand):
    def seen_by_bob(run_id):
        return [first_reply(hub.invites["bob"], each) for each in ("", run_id)]

    bob, when_idle = stand("bob"), seen_by_bob("0" * 16)
    (run,) = hub.submit("secret", sites=["alice"], local_steps=STEPS, rounds=1, config={"x": 1})
    assert stand("alice").offer("secret").run.config == '{"x": 1}'
    assert seen_by_bob(run.run_id) == when_idle
    with pytest.raises(localsgd.NetworkError, match="no run is open for this site"):
        localsgd.config(hub.invites["bob"], connect_timeout=0.1)
    results(start(hub, "secret", ["alice"]))
    hub.wait("secret")
    assert seen_by_bob(run.run_id) == when_idle
    assert {notice.ByteSize() for notice in bob.heard} == {0}


def test_a_call_for_one_run_never_reaches_another(hub):
    first, second, third = hub.submit("s", sites=["bob"], rounds=1, sweep={"seed": [1, 2, 3]})
    results(start(hub, "s-1", ["bob"]))
    wait_for(lambda: hub.run("s-2").reason)
    invite = hub.invites["bob"]
    assert first_reply(invite, first.run_id).end == pb.End(reason="trained for 1 rounds")
    assert first_reply(invite, second.run_id).welcome.run_id == second.run_id
    assert first_reply(invite, third.run_id)[0] == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("how", ["been revoked", "expired"])
def test_an_invite_that_has_ended_holds_for_no_run(hub, stand, how):
    hub.invite("bob", expires=time.time() + 10**4)
    bob = stand("bob")
    hub.submit("s", rounds=10**6, min_clients=3, sweep={"seed": [1, 2]})
    sites = start(hub, "s-1")
    wait_for(lambda: hub.run("s-1").round)
    if how == "expired":
        with closing(sqlite3.connect(hub.directory / "access" / "invites.db")) as db, db:
            db.execute("UPDATE invites SET expires = expires - 1e4")
    else:
        revoke_invite(hub.directory, "bob")
    assert f"the invite has {how}" in str(sites[1].exception(PATIENCE))
    assert bob.ended.result(PATIENCE).code() == grpc.StatusCode.UNAUTHENTICATED
    for run in ("s-1", "s-2"):
        assert "bob has no valid invite" in hub.wait(run).reason
    assert hub.submit("later")[0].sites == ["alice", "carol"]


def test_a_newer_agent_takes_a_sites_place_and_a_faulty_one_is_turned_away(stand):
    first, second = stand("bob", instance=1), stand("bob", instance=2)
    assert first.ended.result(PATIENCE).code() == grpc.StatusCode.ABORTED
    second.say(reason="x" * 20_000)
    assert "may take 16,384 bytes" in second.ended.result(PATIENCE).details()


def test_a_single_run_is_offered_to_standing_sites_too(tmp_path):
    with ServerThread(tmp_path / "run", insecure=False, clients=1, rounds=1) as server:
        invite = server.invite("alice")
        with closing(Standing(invite)) as alice:
            alice.say(offer := alice.offer("run"), "RUNNING")
            train(invite)
            assert alice.outcome(offer) == "FINISHED"
        server.stop()
        server.start(rounds=2)
        with closing(Standing(invite)) as alice:
            assert alice.offer("run").turn != offer.turn


def test_a_hub_takes_over_a_runs_invites_and_its_revocations(tmp_path):
    hub, old = HubThread(tmp_path / "hub"), ServerThread(tmp_path / "run")
    hub.invites = {name: old.invite(name, hub.address) for name in NAMES}
    revoke_invite(old.directory, "bob")
    take_over_invites(hub.directory, old.directory)
    revoke_invite(hub.directory, "carol")
    take_over_invites(hub.directory, old.directory)  # As a service does at each start.
    with hub:
        assert hub.submit("run", local_steps=STEPS, rounds=1)[0].sites == ["alice"]
        assert_matches_local_gd(results(start(hub, "run", ["alice"]))[0], [["alice"]])
        revoke_invite(old.directory, "alice")  # The default folder of `revoke` is the old one.
        with pytest.raises(localsgd.SettingsError, match="alice has no valid invite"):
            hub.submit("later", sites=["alice"])
    ServerThread(tmp_path / "other").invite("dave")
    with pytest.raises(localsgd.AccessError, match="has invites of its own"):
        take_over_invites(hub.directory, tmp_path / "other")
