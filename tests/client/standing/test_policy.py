"""A policy's rules one by one, and in `join` against a real coordinator."""

import json

import pytest
import torch

import localsgd
from harness import PATIENCE, free_port, wait_for
from localsgd import Policy
from localsgd.commands.audit import audit
from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.connection.overseer import Overseer
from localsgd_client.policy import PolicyError
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.learner import Learner
from support.sites import Site, final_model

RULES = {"lr": {"min": 1e-5, "max": 1}, "net": ["small", 1], "tag": "plain", "note": "any"}


@pytest.mark.parametrize(
    ("rules", "config", "is_accepted"),
    [
        (RULES, {}, True),
        (RULES, {"lr": 1, "net": "small", "tag": [3, {"a": "v1.2"}], "note": "/ -x"}, True),
        (RULES, {"data": 1}, False),
        *((RULES, {"lr": lr}, False) for lr in (2, 0, True, "0.1", [0.1], float("nan"), 10**400)),
        *((RULES, {"net": net}, False) for net in ("large", True, ["small"], None)),
        ({"lr": {"min": 0}}, {"lr": float("inf")}, False),
        ({}, {"lr": 1}, False),
        ("plain", {"lr": -3e-4, "layers": [64, 64], "opt": "adam_w", "on": False}, True),
        *(
            ("plain", {"x": [text]}, False)
            for text in ("..", "a/b", "a\\b", "--x", "a b", "$x", "a;b", "{x}", "c:", "a\n", "~")
        ),
        ("plain", {"--flag": 1}, False),
        ("plain", {"x": {"../y": 1}}, False),
        ("plain", [["x", "../y"]], False),
        ("plain", {"x": json.loads("[" * 100 + "]" * 100)}, False),
    ],
)
def test_config_rules(rules, config, is_accepted):
    policy, text = Policy(config=rules), json.dumps(config)
    if is_accepted:
        policy.check_config(text)
        return
    with pytest.raises(PolicyError, match="config"):
        policy.check_config(text)


@pytest.mark.parametrize(
    "text",
    [
        "config = {lr = 0.1}",
        "config = {lr = {min = 2, max = 1}}",
        "config = {lr = {most = 1}}",
        "config = {net = 'small'}",
        "tasks = {a = 'python a.py'}",
        "tasks = {'../a' = ['true']}",
        "max_epsilon = nan",
    ],
)
def test_a_malformed_rule_is_named(tmp_path, text):
    (file := tmp_path / "policy.toml").write_text(text)
    with pytest.raises(localsgd.SettingsError, match=f"`{text.split()[0]}`"):
        Policy.of(file)


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"min_local_steps": 5}, "5 local steps"),
        ({"min_announced_sites": 3}, "needs only 2"),
        ({"config": {"lr": {"max": 0.1}}}, "a number up to 0.1 as 'lr'"),
    ],
)
def test_a_run_outside_the_policy_is_not_joined(server, rules, words):
    run = server(clients=3, config={"lr": 1})
    with pytest.raises(localsgd.AccessError, match=words):
        Site(run, "alice", policy=Policy(**rules)).done.result(PATIENCE)
    with pytest.raises(localsgd.AccessError, match=words):
        localsgd.config(run.address, name="alice", insecure=True, policy=Policy(**rules))
    assert not run.events("joined")


@pytest.mark.parametrize(
    ("change", "words"),
    [({"local_steps": 1}, "4 local steps"), ({"config": json.dumps({"lr": 5})}, "'lr'")],
)
def test_the_policy_holds_for_a_plan_that_belies_the_welcome(server, monkeypatch, change, words):
    def plan_round(learner, settings):
        plan = honest(learner, settings)
        if plan.round == 2:
            plan.MergeFrom(pb.Plan(**change))
        return plan

    honest = Learner.plan_round
    monkeypatch.setattr(Learner, "plan_round", plan_round)
    run = server()
    alice = Site(run, "alice", policy=Policy(min_local_steps=4, config={"lr": {"max": 1}}))
    with pytest.raises(localsgd.AccessError, match=words):
        alice.done.result(PATIENCE)
    assert alice.steps == {0: 4}


@pytest.mark.parametrize("length", [{"local_steps": "auto"}, {"round_seconds": 1e-6}])
def test_a_site_steps_on_where_nobody_has_chosen_h(server, length):
    run = server(**length)
    final_model(run, [Site(run, "alice", policy=Policy(min_local_steps=70))])
    assert min(record.clients[0].steps for record in run.rounds()) == 70


def test_overlap_takes_the_policys_steps_too(server):
    run = server(overlap=True, local_steps="auto", rounds=5)
    final_model(run, [Site(run, "alice", policy=Policy(min_local_steps=70))])
    assert min(record.clients[0].steps for record in run.rounds()) == 70


def test_a_proximal_term_cannot_undo_the_policys_steps(server):
    """At a rate of 0.1, a weight of 10 leaves nothing in the update but the last gradient."""
    policy = Policy(min_local_steps=4)
    run = server(algorithm="fedprox", proximal=10)
    with pytest.raises(localsgd.AccessError, match="lower `proximal`"):
        Site(run, "alice", policy=policy).done.result(PATIENCE)
    assert run.rounds() == []
    run = server(algorithm="fedprox", proximal=1)
    final_model(run, [Site(run, "alice", policy=policy)])


def test_an_epoch_that_is_too_short_is_not_sent(server):
    run, model = server(local_epochs=1), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    refusal = pytest.raises(localsgd.AccessError, match="4 local steps")
    with refusal, run.join("alice", model, optimizer, policy=Policy(min_local_steps=4)) as joined:
        for batch in joined.batches(torch.ones(3, 1)):
            model(batch).backward()
            optimizer.step()
    assert run.rounds() == []


def test_weights_cannot_be_fetched_in_the_middle_of_a_round():
    overseer = Overseer(
        Endpoint("alice", f"127.0.0.1:{free_port()}", None), Policy(min_local_steps=4)
    )
    overseer.check_run(pb.Welcome(run_id="0" * 16, rounds=3, local_steps=4))
    overseer.check_plan(pb.Plan(task=pb.Plan.SEND_WEIGHTS))
    overseer.check_plan(pb.Plan(round=1, local_steps=4))
    for plan in pb.Plan(task=pb.Plan.SEND_WEIGHTS), pb.Plan(round=2, local_steps=4):
        with pytest.raises(PolicyError, match="no weights"):
            overseer.check_plan(plan)


@pytest.mark.parametrize(
    ("policy", "approved", "change", "event"),
    [
        (Policy(min_local_steps=4), False, {"local_steps": 3}, "refused"),
        (None, False, {"config": {"data": "/etc"}}, "refused"),
        (Policy(approve=True), True, {"rounds": 4}, "unapproved"),
    ],
)
def test_the_agents_policy_binds_a_looser_script(
    server, under_agent, policy, approved, change, event
):
    run = server()
    own = under_agent(run, policy, approved)
    alice = Site(run, "alice", hold_at=1, policy=Policy(config="any", min_local_steps=1)).held()
    run.stop()
    run.start(**change)
    with pytest.raises(localsgd.AccessError):
        alice.release().done.result(PATIENCE)
    assert event in [each["event"] for each in own.read()]
    assert len(run.rounds()) == 1


def test_the_agents_budget_binds_the_script(server, under_agent):
    run, model = server(), torch.nn.Linear(2, 1)
    own = under_agent(run, Policy(max_epsilon=2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(localsgd.PrivacyError, match="needs `privacy`"):
        run.join("alice", model, optimizer)
    assert [each["kind"] for each in own.read()] == ["PrivacyError"]
    loader = torch.utils.data.DataLoader(torch.ones(200, 2), batch_size=20)
    privacy = localsgd.Privacy(50, 1e-3, data="bound by an agent")
    with run.join("alice", model, optimizer, examples=200, privacy=privacy) as joined:
        for batch in joined.batches(loader):
            optimizer.zero_grad()
            model(batch).mean().backward()
            optimizer.step()
    spent = [each["report"]["spent"] for each in own.read() if each.get("report")]
    assert 1.9 < spent[-1]["epsilon"] <= 2 and spent[-1]["delta"] == 1e-5


def test_under_an_agent_a_script_outwaits_its_own_timeouts(server, under_agent, caplog):
    run = server()
    own = under_agent(run)
    run.stop()
    alice = Site(run, "alice", connect_timeout=0.01)
    wait_for(lambda: "waiting for the coordinator" in caplog.text or alice.done.done())
    final_model(run.start(), [alice])
    assert len(list(own.path.parent.glob("alice-*.pt"))) == 1


def test_approval_is_never_skipped_in_silence(server):
    with pytest.raises(localsgd.SettingsError, match="`localsgd site`"):
        Site(server(), "alice", policy=Policy(approve=True)).done.result(PATIENCE)


def test_the_log_says_what_was_asked_and_what_left(server, capsys):
    run = server(rounds=2)
    evaluate = lambda _: {"score": 0.25}  # noqa: E731
    final_model(run, [Site(run, "alice", policy=Policy(log=True), evaluate=evaluate)])
    audit(run.address, name="alice", insecure=True)
    assert "2 updates, 96 bytes sent" in capsys.readouterr().out
    audit(run.address, run.status()["run_id"], name="alice", insecure=True)
    shown = capsys.readouterr().out
    assert 'task "train", round 2, local_steps 4' in shown
    assert '"name": "score", "value": 0.25' in shown


def test_a_process_that_has_read_one_runs_config_joins_no_other(server):
    first = server(config={"lr": 1})
    assert localsgd.config(first.address, name="alice", insecure=True) == {"lr": 1}
    first.stop()
    second = server(listen=first.address)
    with pytest.raises(localsgd.RunFailedError, match="a different run"):
        Site(second, "alice").done.result(PATIENCE)
    assert not second.events("joined")
    final_model(second, [Site(second, "alice")])
    second.stop()
    third = server(listen=first.address)
    final_model(third, [Site(third, "alice")])
