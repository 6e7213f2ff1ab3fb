"""What ordinary scripts do around their steps: epochs, checkpoints, freezing, GANs, accidents."""

import pytest
import torch

import localsgd
from harness import ServerThread, in_thread, results, wait_for
from localsgd_client.connection.exchange import Exchange
from localsgd_server.storage.rollback import roll_back


def vectors(*names, make=torch.optim.SGD, lr=0.1):
    model = torch.nn.ParameterDict({name: torch.zeros(1, dtype=torch.float64) for name in names})
    return model, make(model.parameters(), lr=lr)


def pull(optimizer, target, *parameters, curvature=1.0):
    optimizer.zero_grad()
    (curvature / 2 * sum((each - target).square().sum() for each in parameters)).backward()
    optimizer.step()


@pytest.fixture
def serve(tmp_path, stack):
    def serve(**settings):
        defaults = {"clients": 1, "algorithm": "local-sgd"}
        return stack.enter_context(ServerThread(tmp_path / "run", **defaults | settings))

    return serve


def by_batches(run, loader):
    return run.batches(loader)


def by_epochs(run, loader):
    return (batch for _ in run.epochs() for batch in loader)


@pytest.mark.parametrize("loop", [by_batches, by_epochs])
def test_local_epochs_is_federated_averaging(serve, loop):
    data = {"a": [1.0, 2.0], "b": [-3.0, 0.0, 5.0, 4.0, 1.0]}
    server = serve(clients=2, rounds=3, local_epochs=2)

    def take_part(name):
        model, optimizer = vectors("w")
        with server.join(name, model, optimizer, examples=len(data[name])) as run:
            for target in loop(run, data[name]):
                pull(optimizer, target, model["w"])
        return run.step, run.epoch, run.total_epochs, run.total_steps

    def locally(weight, targets):
        for target in 2 * targets:
            weight -= 0.1 * (weight - target)
        return weight

    assert results(in_thread(take_part, name) for name in data) == [
        (12, 6, 6, None),
        (30, 6, 6, None),
    ]
    expected = 0.0
    for _ in range(3):
        expected = sum(len(each) / 7 * locally(expected, each) for each in data.values())
    assert server.model()["w"].item() == pytest.approx(expected, rel=1e-12)


def test_the_rest_of_the_last_epoch_changes_nothing_and_draws_no_warning(serve, caplog):
    server, (model, optimizer) = serve(rounds=2, local_steps=3), vectors("w", "own")
    with server.join("a", model, optimizer, private=["own"]) as run:
        for _ in by_epochs(run, range(5)):
            pull(optimizer, 1.0, *model.values())
    assert [each.item() for each in model.values()] == pytest.approx([1 - 0.9**6] * 2)
    assert "undone" not in caplog.text


def test_on_model_sees_each_global_model_once_and_the_best_can_be_loaded(serve):
    server = serve(clients=2, rounds=6, local_steps=1, evaluate_every=1, clients_per_round=1)

    def take_part(name):
        (model, optimizer), seen = vectors("w", "own"), []
        options = {
            "evaluate": lambda model: {"error": (model["w"] - (1 - 0.9**3)).abs()},
            "on_model": lambda model: seen.append((run.round, model["w"].item())),
        }
        with server.join(name, model, optimizer, private=["own"], keep_best=True, **options) as run:
            own = {}
            for _ in run.batches([0]):
                own.setdefault(run.round, model["own"].item())
                with pytest.raises(localsgd.SettingsError, match="middle of a round"):
                    run.load_best()
                pull(optimizer, 1.0, *model.values())
            run.load_best()
        steps_by_then = sum(round < 3 for round in own)
        assert model["own"].item() == pytest.approx(1 - 0.9**steps_by_then)
        assert seen == [(r, pytest.approx(1 - 0.9**r)) for r in range(seen[0][0], 7)]
        return run.best_round, model["w"].item()

    found = results(in_thread(take_part, name) for name in "ab")
    assert found == [(3, server.model("best.safetensors")["w"].item())] * 2


def test_config_is_read_before_joining_and_follows_changes(serve):
    server, (model, optimizer) = serve(rounds=4, local_steps=1, config={"lr": 0.5}), vectors("w")
    assert localsgd.config(server.address, name="a", insecure=True) == {"lr": 0.5}
    with server.join("a", model, optimizer) as run:
        rates = []
        for _ in run.batches([0]):
            rates.append(run.config["lr"])
            if run.round == 1:
                server.call(lambda view: view.change({"config": {"lr": 0.25}}))
            optimizer.step()
    assert rates == [0.5, 0.5, 0.25, 0.25]


def test_a_site_says_why_it_waits_and_that_the_run_was_incomplete(serve, caplog):
    server = serve(clients=2, min_clients=1, rounds=3, local_steps=1)

    def take_part(name):
        model, optimizer = vectors("w")
        with server.join(name, model, optimizer) as run:
            for _ in run.batches([0]):
                pull(optimizer, 1.0, model["w"])
                if name == "deserter":
                    run.leave()

    def said():
        return [each.message for each in caplog.records if each.name == "localsgd.client"]

    first = in_thread(take_part, "a")
    wait_for(lambda: any("waiting" in line for line in said()), "the reason")
    results([first, in_thread(take_part, "deserter")])
    assert "the run is incomplete" in said()[-1] and "deserter" in said()[-1]


def test_two_optimizers_at_different_paces_reach_the_optimum_under_scaffold(serve):
    server = serve(clients=2, rounds=60, local_steps=4, algorithm="scaffold")

    def take_part(name, target, curvature):
        model, _ = vectors("critic", "generator")
        optimizers = [torch.optim.SGD([each], lr=0.02) for each in model.values()]
        with server.join(name, model, optimizers) as run:
            while not run.finished:
                for _ in range(5):
                    pull(optimizers[0], target, model["critic"], curvature=curvature)
                pull(optimizers[1], target, model["generator"], curvature=curvature)

    results([in_thread(take_part, "a", 1.0, 1.0), in_thread(take_part, "b", -1.0, 3.0)])
    assert [each.item() for each in server.model().values()] == pytest.approx([-0.5] * 2, abs=1e-3)


FREEZES = {
    "requires_grad": lambda model, optimizer: model["layer"].requires_grad_(False),
    "rate": lambda model, optimizer: optimizer.param_groups[1].update(lr=0.0),
    "removal": lambda model, optimizer: optimizer.param_groups.pop(),
}


@pytest.mark.parametrize(
    ("algorithm", "how"), [("fedavgm", "requires_grad"), ("diloco", "rate"), ("auto", "removal")]
)
def test_a_layer_that_every_site_freezes_stays(serve, algorithm, how):
    server = serve(clients=2, rounds=12, local_steps=2, algorithm=algorithm)

    def take_part(name, target):
        model, _ = vectors("w", "layer")
        optimizer = torch.optim.SGD([{"params": [model[key]]} for key in ("w", "layer")], lr=0.02)
        with server.join(name, model, optimizer) as run:
            for _ in run.batches([0]):
                if run.step == 10:
                    FREEZES[how](model, optimizer)
                    frozen_at = model["layer"].item()
                pull(optimizer, target, *model.values())
        assert model["w"].item() != model["layer"].item() == frozen_at != 0

    results([in_thread(take_part, "a", -1.0), in_thread(take_part, "b", -3.0)])


@pytest.fixture
def reports(monkeypatch):
    sent, send = [], Exchange.send_update
    monkeypatch.setattr(Exchange, "send_update", lambda e, *a: (sent.append(e.report), send(e, *a)))
    return sent


def test_a_half_that_is_frozen_only_while_the_other_steps_is_not_idle(serve, reports):
    model, _ = vectors("critic", "generator")
    optimizers = {key: torch.optim.SGD([each], lr=0.1) for key, each in model.items()}
    with serve(rounds=2, local_steps=2).join("a", model, list(optimizers.values())) as run:
        while not run.finished:
            for key, optimizer in optimizers.items():
                model.requires_grad_(False)
                pull(optimizer, 1.0, model[key].requires_grad_())
    assert [list(report.idle) for report in reports] == [[], []]


def test_reports_tell_a_schedule_from_an_accident(serve, reports):
    model, optimizer = vectors("w", make=torch.optim.Adam, lr=0.01)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step + 1, 4) / 4)
    with serve(rounds=4, local_steps=2, guard=False).join("a", model, optimizer) as run:
        for _ in run.batches([0]):
            if run.round == 2:
                optimizer.param_groups[0]["lr"] = 1.0
            pull(optimizer, 1.0, model["w"])
            warm_up.step()
    assert [report.peak_rate for report in reports] == [0.01, 0.01, 1.0, 0.01]
    assert [report.effort for report in reports] == pytest.approx([0.75, 1.75, 2, 2])
    moment = optimizer.state[model["w"]]["exp_avg_sq"]
    assert reports[-1].gradient_scale == pytest.approx(moment.sqrt().item())


@pytest.mark.parametrize("restarts", [False, True])
def test_a_rollback_takes_back_private_layers_optimizer_and_scheduler(tmp_path, restarts):
    server = ServerThread(tmp_path / "run", clients=1, rounds=8, local_steps=2, algorithm="fedavg")
    seen = []

    def take_part():
        model, optimizer = vectors("w", "own", make=torch.optim.Adam)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        options = {"private": ["own"], "state_dir": tmp_path / "state", "scheduler": scheduler}
        with server.join("a", model, optimizer, **options) as run:
            for _ in run.batches([0]):
                step, own, has_state = run.step, model["own"].item(), bool(optimizer.state)
                pull(optimizer, 1.0, *model.values())
                seen.append((step, own, optimizer.param_groups[0]["lr"], has_state))
                scheduler.step()
                if len(seen) == 11:
                    server.stop()
                    roll_back(server.directory, 4)
                    server.start()
                    if restarts:
                        run.leave()

    with server:
        take_part()
        if restarts:
            take_part()
    before, after = [entry for entry in seen if entry[0] == 8]
    assert after == (*before[:3], False)
