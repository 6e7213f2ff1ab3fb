"""A site that drops out shows in every figure, and in the run's account of itself."""

import json

import pytest
from safetensors import safe_open

from harness import ServerProcess, ServerThread, cli, in_thread, wait_for
from localsgd_protos import training_pb2 as pb
from localsgd_server.storage.rollback import roll_back
from localsgd_server.storage.stored_status import read_status
from support.raw_client import play
from support.six_classes import bad_cell, die, finish, start_sites, train, true_accuracy

RUN = {"clients": 3, "rounds": 40, "local_steps": 10, "evaluate_every": 5}


def labels(server, name="model.safetensors"):
    with safe_open(server.directory / name, "pt") as file:
        return {key.removeprefix("localsgd."): value for key, value in file.metadata().items()}


def raise_on_call(number):
    calls = []

    def evaluate(model):
        calls.append(die() if len(calls) + 1 == number else None)
        return {"accuracy": 0.5}

    return evaluate


def turn_wild(x, optimizer):
    optimizer.param_groups[0]["lr"] = 1e4


@pytest.mark.parametrize(
    "fault",
    [{"faults": {11: die}}, {"evaluate": 2}, {"faults": {11: turn_wild}}],
    ids=["dies", "evaluate raises", "turns wild"],
)
def test_a_run_that_loses_a_site_keeps_its_last_complete_model_and_says_so(tmp_path, fault):
    if "evaluate" in fault:
        fault = {"evaluate": raise_on_call(fault["evaluate"])}
    with ServerThread(tmp_path / "run", **RUN) as server:
        status = finish(server, start_sites(server, c=fault))
    assert status["state"] == "finished" and "without c since round 11" in status["reason"]
    assert [each["state"] == "finished" for each in status["clients"]] == [True, True, False]
    final = labels(server)
    assert json.loads(final["absent"]) == ["c"] and final["reason"] == status["reason"]
    assert labels(server, "complete.safetensors")["round"] == "10" == str(status["complete_round"])
    complete = true_accuracy(server.model("complete.safetensors"))
    assert complete > true_accuracy(server.model()) + 0.05
    assert status["coverage"]["loss"] == {"sites": 2, "of": 3, "absent": ["c"]}
    if status["clients"][2]["state"] != "excluded":  # An excluded site still evaluates.
        assert status["coverage"]["accuracy"] == {"sites": 2, "of": 3, "absent": ["c"]}
    assert status["best_round"] <= 10 and "absent" not in labels(server, "best.safetensors")


def test_a_score_without_a_site_stops_no_run(tmp_path):
    with ServerThread(tmp_path / "run", **RUN, stop_at=0.89, patience=3) as server:
        status = finish(server, start_sites(server, c={"faults": {8: die}}))
    assert max(each.metrics["accuracy"] for each in server.evaluations()) > 0.89
    assert (status["round"], status["best_round"]) == (40, 5)


def test_a_site_that_is_refused_after_the_start_is_named_in_the_ending(begin, raw):
    server, members = begin(2, rounds=1)
    raw(server, "carol", examples=10**12).connect().expect("welcome")
    wait_for(lambda: server.events("refused"))
    play(members, [1, 1])
    for member in members:
        member.answer()
    assert "without carol since round 1 (it was refused" in members[0].expect("end").reason


def test_rounds_before_a_site_joined_did_not_have_every_site(begin, raw):
    server, members = begin(2)
    play(members, [1, 1])
    assert server.status()["complete_round"] == 1
    raw(server, "carol").join()
    play(members, [1, 1])
    status = server.status()
    assert status["complete_round"] == 0 and status["clients"][2]["rounds_missed"] >= 1


def test_a_newcomer_that_never_trains_costs_neither_the_best_nor_the_complete_model(begin, raw):
    def score(members, accuracy):
        for member in members:
            member.move(1, evaluation=[pb.Metric(name="accuracy", value=accuracy)])
        for member in members:
            member.take()

    server, members = begin(3, rounds=8, evaluate_every=1, grace=0.1)
    score(members, 0.1)
    dave = raw(server, "dave").join(evaluates=True)
    dave.send(leave=True)
    score(members, 0.2), score(members, 0.3)
    assert server.status()["best_round"] == 2
    members.pop().drop()
    for _ in range(5):
        play(members, [1, 1])
    for member in members:
        member.answer()
    assert "round 1, which had every site but dave" in members[0].expect("end").reason


def test_a_rollback_to_before_a_site_joined_does_not_forget_that_it_was_absent(begin, raw):
    server, members = begin(2)
    for _ in range(5):
        play(members, [1, 1])
    carol = raw(server, "carol").join()
    play(members, [1, 1])
    carol.take()
    play([*members, carol], [1, 1, 1])
    server.stop()
    roll_back(server.directory, 5)
    for status in (read_status(server.directory).model_dump(), server.start().status()):
        assert not status["complete_round"] and status["clients"][2]["rounds_missed"] == 5


def test_a_target_is_not_reached_while_a_site_scores_nan(tmp_path):
    with ServerThread(tmp_path / "run", **RUN, stop_at=0.5) as server:
        sites = start_sites(server, c={"evaluate": lambda _: {"accuracy": float("nan")}})
        assert finish(server, sites)["round"] == 40


def test_no_round_goes_without_a_required_site(tmp_path):
    with ServerThread(tmp_path / "run", **RUN, required="c") as server:
        sites = start_sites(server, c={"faults": {11: die}})
        wait_for(lambda: server.status()["reason"] == "round 11 requires c, and is waiting")
        assert server.status()["state"] == "waiting"
        sites["c"] = in_thread(train, server, "c")
        status = finish(server, sites)
    assert status["reason"] == "trained for 40 rounds"
    assert all(len(record.clients) == 3 for record in server.rounds())


def test_a_required_site_is_in_every_sample(tmp_path):
    with ServerThread(tmp_path / "run", **RUN, required="b", clients_per_round=2) as server:
        status = finish(server, start_sites(server))
    assert all("b" in [each.name for each in record.clients] for record in server.rounds())
    assert all(len(each.clients) == 3 for each in server.evaluations())
    assert status["reason"] == "trained for 40 rounds"


def test_a_site_that_vanishes_without_a_word_is_named_after_a_restart_too(begin):
    server, members = begin(3, rounds=3, grace=0.1)
    play(members, [1, 1, 1])
    members.pop().drop()
    play(members, [1, 1])
    server.stop()
    server.start()
    for member in members:
        member.drop()
        member.join().take()
    play(members, [1, 1])
    for member in members:
        assert member.start.plan.task == pb.Plan.FINISH
        member.answer()
    end = members[0].expect("end")
    assert end.incomplete and "without carol since round 2 (its connection was lost)" in end.reason


def test_a_bad_cell_and_a_dead_site_end_in_a_sound_model_and_a_true_account(tmp_path):
    with ServerProcess(tmp_path / "run", **RUN) as server:
        start_sites(server, a={"faults": {12: bad_cell}}, c={"faults": {31: die}})
        server.wait()
    assert "without c since round 31" in server.output().splitlines()[-1]
    assert "a: round 12: wild" in server.output()
    assert true_accuracy(server.model("complete.safetensors")) > 0.8
    assert true_accuracy(server.model("best.safetensors")) > 0.8
    assert "without c since round 31" in " ".join(
        cli("status", "--dir", server.directory).stdout.split()
    )
