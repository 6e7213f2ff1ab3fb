"""What is read from, or written beside, a run's folder."""

import asyncio
import csv
import io

import pytest
from filelock import FileLock

from localsgd.commands.history import history
from localsgd_common.errors import StorageError
from localsgd_common.status import Evaluation
from localsgd_server.storage.stored_status import read_status
from localsgd_server.storage.tensorboard_log import _Follower, mirror_to_tensorboard
from support.fake_run import FakeRun, loss_of


def rows(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_a_killed_run_does_not_claim_to_be_training(run):
    run.train(5)
    run.save()
    run.train(7)
    with FileLock(run.directory / "lock"):
        assert read_status(run.directory).state == "training"
    status = read_status(run.directory)
    assert (status.state, status.round, status.estimated_finish) == ("paused", 12, None)
    assert "not running" in status.reason
    assert status.metrics == {"loss": loss_of(12), "accuracy": 0.9}
    assert {client.state for client in status.clients} == {"lost"}


@pytest.mark.parametrize("state", ["finished", "failed"])
def test_an_ended_run_keeps_its_state_and_reason(run, state):
    run.set(state=state, reason="why")
    run.save()
    status = read_status(run.directory)
    assert (status.state, status.reason) == (state, "why")


def test_a_folder_without_a_run_is_named_and_left_alone(tmp_path):
    kept = tmp_path / "kept.csv"
    kept.write_text("earlier")
    with pytest.raises(StorageError, match="holds no run"):
        read_status(tmp_path)
    with pytest.raises(StorageError, match="holds no run"):
        history(dir=tmp_path, out=kept)
    assert list(tmp_path.iterdir()) == [kept]
    assert kept.read_text() == "earlier"


def test_csv_holds_every_value_exactly(run, http, tmp_path):
    run.train(3000)
    run.train(1, metrics={"late": -1.5, "loss": None})
    history(dir=run.directory, out=tmp_path / "rounds.csv")
    text = http.get("/history.csv").text
    assert (tmp_path / "rounds.csv").read_bytes().decode() == text
    *usual, last = rows(text)
    assert [float(row["metrics.loss"]) for row in usual] == list(map(loss_of, range(1, 3001)))
    assert (last["metrics.late"], last["metrics.loss"], last["clients"]) == ("-1.5", "", "3")

    clients = rows(http.get("/history.csv?table=clients").text)
    assert len(clients) == 3 * 3001
    assert (clients[4]["name"], float(clients[4]["metrics.loss"])) == ("bob", loss_of(2, 1))
    evaluations = rows(http.get("/history.csv?table=evaluations").text)
    assert list(evaluations[1].values()) == ["10", "alice", "accuracy", "0.9", "", "", ""]


def test_csv_says_which_sites_each_overall_figure_covers(run, http):
    run.train(10)
    alice, bob, _ = run.record(11).clients
    bob.metrics = {"loss": None}
    run.train(1, clients=[alice, bob], config={"note": "é", "warm": True})
    *_, whole, partial = rows(http.get("/history.csv").text)
    columns = ["clients", "sites", "absent", "covered.loss"]
    assert [whole[column] for column in columns] == ["3", "3", "", "3"]
    assert [partial[column] for column in columns] == ["2", "3", "carol", "1"]
    assert partial["config"] == '{"note": "é", "warm": true}'

    clients = {"alice": {"f1": 0.5}, "bob": {"f1": None}}
    metrics = {"f1": 0.5, "central": 2.0}
    run.history.add_evaluation(Evaluation(round=11, metrics=metrics, clients=clients, worst={}))
    table = rows(http.get("/history.csv?table=evaluations").text)
    assert [list(row.values())[2:] for row in table if not row["client"]] == [
        ["accuracy", "0.9", "3", "3", ""],
        ["f1", "0.5", "1", "3", "bob carol"],
        ["central", "2.0", "", "", ""],
    ]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1"])
def test_csv_cells_do_not_become_formulas(tmp_path, capsys, text):
    run = FakeRun(tmp_path, metric=text)
    run.train(1)
    run.note("refused", text, 'two\nlines, "quoted"')
    history(dir=tmp_path, table="events")
    (event,) = rows(capsys.readouterr().out)
    assert (event["client"], event["message"]) == (f"'{text}", 'two\nlines, "quoted"')
    history(dir=tmp_path)
    assert f"metrics.{text}" in rows(capsys.readouterr().out)[0]


def test_tensorboard_reads_each_round_once_across_a_restart(run):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    async def coordinate(rounds):
        task = asyncio.create_task(mirror_to_tensorboard(run.directory))
        await asyncio.sleep(0)
        run.train(rounds)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(coordinate(250))
    asyncio.run(coordinate(20))
    events = accumulator.EventAccumulator(str(run.directory / "tensorboard")).Reload()
    loss = events.Scalars("train/loss")
    assert [point.step for point in loss] == list(range(1, 271))
    assert [point.value for point in loss] == pytest.approx(list(map(loss_of, range(1, 271))))
    assert events.Scalars("train by client/loss/bob")[0].value == pytest.approx(loss_of(1, 1))
    assert [point.step for point in events.Scalars("evaluation/accuracy")] == [*range(10, 271, 10)]


def test_tensorboard_gets_an_evaluation_that_arrives_in_two_parts(run):
    run.train(10)
    follower = _Follower(run.history)
    assert len(list(follower.news())) == 11
    (evaluation,) = run.history.evaluations()
    evaluation.metrics["central"] = 0.5
    run.history.add_evaluation(evaluation)
    assert list(follower.news()) == [(10, 1.8e9 + 10, {"evaluation/central": 0.5})]
    assert list(follower.news()) == []
