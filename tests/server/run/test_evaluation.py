"""Evaluation, stopping and the coordinator's Python API, on a model that is one number."""

import pytest
import torch
from torch import nn

import localsgd
from harness import ServerThread, in_thread, results
from localsgd_common.settings import Settings
from localsgd_protos import training_pb2 as pb
from localsgd_server.run.evaluation import Scoreboard
from localsgd_server.run.roster import Roster

# Each round moves the clients by these, and so the global weight by 1.
MOVES = {"alice": 4.0, "bob": 0.0}
EXAMPLES = {"alice": 1, "bob": 3}
TARGETS = {"alice": 0.0, "bob": 4.0}


def walk(server, name, evaluates=True, **options):
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def evaluate(model):
        assert not model.training
        assert not torch.is_grad_enabled()
        error = (model.weight - TARGETS[name]).square()
        return {"error": error, "score": -error, "rmse": error.sqrt()}

    options |= {"examples": EXAMPLES[name], "evaluate": evaluate if evaluates else None}
    with server.join(name, model, optimizer, **options) as run:
        while not run.finished:
            assert model.training
            model.weight.grad = torch.full_like(model.weight, -MOVES[name])
            optimizer.step()
    return model.weight.item()


def pooled_error(weight):
    return (weight**2 + 3 * (weight - 4) ** 2) / 4


def walk_both(server, **options):
    return results([in_thread(walk, server, name, **options) for name in MOVES])


def finished(directory, options=None, **settings):
    with ServerThread(directory / "run", local_steps=1, **settings) as server:
        assert walk_both(server, **options or {}) == [server.model()["weight"].item()] * 2
        server.wait()
        return server


def test_clients_evaluate_on_schedule_and_at_the_end(tmp_path):
    server = finished(tmp_path, rounds=7, evaluate_every=3)
    evaluations = server.evaluations()
    assert [each.round for each in evaluations] == [3, 6, 7]
    for each in evaluations:
        errors = {name: (each.round - target) ** 2 for name, target in TARGETS.items()}
        assert {name: own["error"] for name, own in each.clients.items()} == errors
        mean = pooled_error(each.round)
        assert each.metrics == pytest.approx({"error": mean, "score": -mean, "rmse": mean**0.5})
        assert (each.worst["error"].name, each.worst["error"].value) == ("alice", errors["alice"])
        assert each.worst["score"].name == "alice"
    assert server.model("best.safetensors")["weight"] == 3


def test_held_out_sizes_weigh_the_mean(tmp_path):
    server = finished(tmp_path, {"evaluation_examples": 5}, rounds=1)
    assert server.evaluations()[0].metrics["error"] == (1 + 9) / 2


@pytest.mark.parametrize(
    ("settings", "last", "best"),
    [
        ({"patience": 2}, 5, 3),
        ({"patience": 2, "metric": "score"}, 5, 3),
        ({"patience": 2, "metric": "error", "metric_mode": "max"}, 3, 1),
        ({"stop_at": 4.5}, 2, 2),
        ({"stop_at": -3.5, "metric": "score"}, 3, 3),
    ],
)
def test_stopping(tmp_path, settings, last, best):
    server = finished(tmp_path, rounds=50, evaluate_every=1, **settings)
    assert server.model()["weight"] == last
    assert server.model("best.safetensors")["weight"] == best


@pytest.mark.parametrize(
    ("settings", "evaluates", "reason"),
    [
        ({"metric": "eror"}, True, "`metric` is `eror`, but the evaluations hold only `error`"),
        ({"patience": 2}, False, "need clients that give `join` an `evaluate`"),
    ],
)
def test_a_metric_that_nobody_reports_fails_the_run_at_once(tmp_path, settings, evaluates, reason):
    with ServerThread(tmp_path / "run", local_steps=1, evaluate_every=2, **settings) as server:
        with pytest.raises(localsgd.RunFailedError, match=reason):
            walk_both(server, evaluates=evaluates)
        assert len(server.rounds()) == 2


def test_a_stop_gives_the_private_layers_of_the_round_that_stopped_the_run(tmp_path):
    model = nn.ParameterDict({name: nn.Parameter(torch.zeros(1)) for name in ("body", "head")})
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    options = {"private": ["head"], "evaluate": lambda model: {"score": model["head"]}}
    settings = {"clients": 1, "local_steps": 1, "evaluate_every": 1, "stop_at": 3}
    with ServerThread(tmp_path / "run", **settings) as server:
        with server.join("alice", model, optimizer, **options) as run:
            while not run.finished:
                model["body"].grad = model["head"].grad = -torch.ones(1)
                optimizer.step()
        assert model["body"] == model["head"] == server.evaluations()[-1].metrics["score"] == 3


def test_a_mean_without_the_hardest_client_is_neither_best_nor_the_target():
    board, roster, seen = Scoreboard(Settings(stop_at=2)), Roster(grace=1), []
    for name in MOVES:
        roster.join(name, 0, 0, False)
        roster.describe(name, 1, "cpu", evaluates=True)
    losses = [{"alice": 1, "bob": 9}, {"alice": 1}, {"alice": 1, "bob": 7}]
    for round, each in enumerate(losses, 1):
        reports = {
            n: pb.Report(evaluation=[pb.Metric(name="loss", value=v)]) for n, v in each.items()
        }
        evaluation = board.from_sites(round, reports, roster)
        if is_best := board.is_best(evaluation):
            board.crown(evaluation)
        seen.append((is_best, board.count(evaluation), board.best_round))
    assert seen == [(True, None, 1), (False, None, 1), (True, None, 3)]


def test_evaluate_must_return_a_dict_and_cannot_move_the_model(tmp_path):
    model = nn.BatchNorm1d(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def careless(model):
        return {"mean": model.train()(torch.ones(2, 1)).mean()}

    with ServerThread(tmp_path / "run", clients=1, local_steps=1, evaluate_every=1) as server:
        with server.join("alice", model, optimizer, evaluate=careless) as run:
            optimizer.step()
            assert model.running_mean == 0
            run.leave()
        with pytest.raises(localsgd.SettingsError, match="`evaluate` must return a dict"):
            server.join("alice", model, optimizer, evaluate=lambda model: 0.5)
        with pytest.raises(localsgd.SettingsError, match="`evaluate` stepped"):
            server.join("alice", model, optimizer, evaluate=lambda model: optimizer.step())


@pytest.fixture
def place(tmp_path):
    """A folder and ports, without the harness's own coordinator."""
    return ServerThread(tmp_path / "run", local_steps=1)


def coordinate(place, **options):
    return localsgd.coordinate(place.directory, **place.settings | options)


def test_a_callback_evaluates_centrally_and_stops(place):
    kept = []

    def on_round(round):
        kept.append(round.weights())
        assert [client.name for client in round.record.clients] == ["alice", "bob"]
        if round.number == 4:
            round.stop("far enough")
        return {"central_loss": (kept[-1]["weight"] - 2).abs()}

    clients = in_thread(walk_both, place)
    status = coordinate(place, on_round=on_round, evaluate_every=2)
    assert [weights["weight"].item() for weights in kept] == [1, 2, 3, 4]
    assert (status.state, status.round, status.best_round) == ("finished", 4, 2)
    assert "far enough" in status.reason
    assert clients.result() == [4, 4]
    assert place.model("best.safetensors")["weight"] == 2
    evaluations = place.evaluations()
    assert [each.metrics["central_loss"] for each in evaluations] == [1, 0, 1, 2]
    assert [each.metrics.get("error") for each in evaluations] == [None, 4, None, 4]


def test_a_central_metric_can_be_the_target(place):
    def on_round(round):
        return {"reach": round.weights()["weight"]}

    clients = in_thread(walk_both, place)
    status = coordinate(place, on_round=on_round, metric="reach", stop_at=3, evaluate_every=1)
    assert (status.round, clients.result()) == (3, [3, 3])


@pytest.mark.parametrize("fault", [ZeroDivisionError, KeyboardInterrupt])
def test_own_parts_follow_torch_across_a_faulty_callback(place, fault):
    def largest(changes, weights):
        return changes.max(0).values

    def adam(parameters):
        return torch.optim.Adam(parameters, lr=0.3, eps=1.0, weight_decay=0.5)

    called = []

    def on_round(round):
        called.append(round.number)
        if called == [1, 2]:
            raise fault
        return {"central": round.number}

    options = {"rounds": 5, "aggregate": largest, "outer": adam, "on_round": on_round}
    clients = in_thread(walk_both, place)
    with pytest.raises(fault):
        coordinate(place, **options)
    assert len(place.rounds()) == 2
    assert coordinate(place, **options).state == "finished"
    assert called == [1, 2, 2, 3, 4, 5]
    assert [each.metrics["central"] for each in place.evaluations()] == [1, 2, 3, 4, 5]

    weight = torch.zeros(1, dtype=torch.float64)
    optimizer = adam([weight])
    for _ in range(5):
        weight.grad = torch.full_like(weight, -max(MOVES.values()))
        optimizer.step()
    assert clients.result() == pytest.approx([weight.item()] * 2, abs=1e-12)


def test_parts_may_be_named_as_in_the_settings(place):
    clients = in_thread(walk_both, place)
    coordinate(place, rounds=2, aggregate="median", outer="momentum", outer_momentum=0.5)
    assert clients.result() == [2 + 3] * 2


@pytest.mark.parametrize(
    ("aggregate", "reason"),
    [
        (lambda changes, weights: changes, "shaped like one row"),
        (lambda changes, weights: changes[0] / 0, "not finite"),
    ],
)
def test_a_faulty_aggregate_never_reaches_the_model(place, aggregate, reason):
    clients = in_thread(walk_both, place)
    with pytest.raises(localsgd.SettingsError, match=reason):
        coordinate(place, aggregate=aggregate)
    assert isinstance(clients.exception(), localsgd.RunFailedError)
    assert not place.rounds()


def test_an_unknown_setting_is_an_error(place):
    with pytest.raises(localsgd.SettingsError, match="did you mean `rounds`"):
        coordinate(place, round=3, on_round=print)
