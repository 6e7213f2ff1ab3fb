"""What is taken for a wild update or a blow-up, at the edges where both mistakes are easy."""

import pytest
import torch
from torch import nn

from harness import ServerThread, in_thread, wait_for
from support.six_classes import draw


def run(tmp_path, steps, make_model, count=3, rounds=12):
    """Return the status once the run has ended or paused. `steps` takes each site's steps."""

    def site(server, index):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        dice = torch.Generator().manual_seed(index)
        with server.join("abc"[index], model, optimizer) as run:
            while not run.finished:
                optimizer.zero_grad()
                steps(run, index, model, optimizer, dice).backward()
                optimizer.step()

    with ServerThread(tmp_path / "run", clients=count, rounds=rounds) as server:
        sites = [in_thread(site, server, index) for index in range(count)]
        wait_for(lambda: server.status()["state"] in ("paused", "finished", "failed"))
        status = server.status() | {"rejected": server.events("rejected")}
        if status["state"] == "paused":
            server.call(lambda view: view.stop())
        [each.exception(60) for each in sites]
        return status


def classify(is_spoilt, cell):
    def steps(run, index, model, optimizer, dice):
        x, y = draw(range(6), 32, dice)
        if is_spoilt(run, index):
            x[:2, 0], y[:2] = cell, torch.tensor([0, 1])
        run.log(loss=(loss := nn.functional.cross_entropy(model(x), y)))
        return loss

    return steps


def normalised():
    return nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 6))


def test_a_cell_that_spoils_batch_norm_in_every_pass_never_counts(tmp_path):
    status = run(
        tmp_path, classify(lambda run, index: index == 2 and run.step % 20 == 7, 9999), normalised
    )
    assert "without c since round 1" in status["reason"] and "running_var" in status["reason"]


def test_a_lone_site_is_compared_with_the_model(tmp_path):
    spoilt = iter([True])
    steps = classify(lambda run, _: run.step == 235 and next(spoilt, False), 9999)
    (event,) = run(tmp_path, steps, normalised, count=1)["rejected"]
    assert "round 12" in event.message and "times the model's" in event.message


@pytest.mark.parametrize("count", [1, 3])
def test_a_bad_cell_at_every_site_in_round_one_is_a_blow_up(tmp_path, count):
    steps = classify(lambda run, _: run.step == 3, 99999999)
    status = run(tmp_path, steps, lambda: nn.Linear(10, 6), count)
    assert (status["state"], status["round"]) == ("paused", 0)


@pytest.mark.parametrize("logged", ["loss", "mse", "nothing"])
@pytest.mark.parametrize(("scale", "warm_rounds"), [(30, 1), (30, 3), (1e5, 0)])
def test_a_regression_on_large_numbers_is_left_alone(tmp_path, logged, scale, warm_rounds):
    def steps(run, index, model, optimizer, dice):
        optimizer.param_groups[0]["lr"] = 0.05 * 0.01 ** max(
            0, 1 - run.round / (warm_rounds or 1e-9)
        )
        x = torch.randn(32, 10, generator=dice)
        loss = (
            (model(x)[:, 0] - scale * (x.sum(1) + torch.randn(32, generator=dice))).square().mean()
        )
        run.log(**{logged: loss} if logged != "nothing" else {})
        return loss

    status = run(tmp_path, steps, lambda: nn.Linear(10, 1))
    assert status["reason"] == "trained for 12 rounds" and not status["rejected"]


def test_a_regression_that_converges_in_round_one_and_logs_once_a_round_is_left_alone(tmp_path):
    def steps(run, index, model, optimizer, dice):
        optimizer.param_groups[0]["lr"] = 0.25
        x = torch.randn(4000, 1, generator=dice)
        loss = (model(x) - 1013 - torch.randn(4000, 1, generator=dice)).square().mean()
        if run.step % 20 == 19:
            run.log(loss=loss)
        return loss

    assert run(tmp_path, steps, lambda: nn.Linear(1, 1))["reason"] == "trained for 12 rounds"


@pytest.mark.parametrize(
    "scale", [lambda run, site: 1 + 15 * (site == 2), lambda run, _: 1 + 30 * (run.round > 4)]
)
def test_variances_that_differ_by_site_or_rise_everywhere_are_left_alone(tmp_path, scale):
    def steps(run, index, model, optimizer, dice):
        x, y = draw(range(6), 32, dice)
        return nn.functional.cross_entropy(model(x * scale(run, index)), y)

    status = run(tmp_path, steps, lambda: nn.Sequential(nn.BatchNorm1d(10), nn.Linear(10, 6)))
    assert status["reason"] == "trained for 12 rounds" and not status["rejected"]


def test_updates_that_grew_honestly_do_not_pull_a_rollback_to_the_start(tmp_path):
    honest = classify(lambda *_: False, 0)

    def steps(run, index, model, optimizer, dice):
        optimizer.param_groups[0]["lr"] = 1e-3 if run.round < 3 else 0.05 if run.round < 29 else 1e4
        return honest(run, index, model, optimizer, dice)

    status = run(tmp_path, steps, lambda: nn.Linear(10, 6), rounds=40)
    assert status["state"] == "paused" and status["round"] >= 27
