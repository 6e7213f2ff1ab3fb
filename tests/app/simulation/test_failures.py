"""Wild updates and blow-ups in the simulator, and the rules by which the guard finds them."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from localsgd.simulation import Problem, Simulation, simulate
from localsgd_common.errors import RunFailedError
from support.problems import digits_problem, softmax_problem


def pulling_to(*targets, rate=0.05):
    """One weight, from zero, which each client pulls towards its own target."""

    def model():
        layer = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(layer.weight)
        return layer

    return Problem(
        model=model,
        loss=nn.functional.mse_loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), rate),
        clients=[(torch.ones(1, 1), torch.full((1, 1), float(each))) for each in targets],
        batch_size=None,
    )


def who(result):
    return [(each.round, each.client) for each in result.left_out]


@pytest.mark.parametrize("round", [1, 4])
@pytest.mark.parametrize("momentum", [0, 0.5], ids=["dense", "vmap"])
def test_a_wild_update_counts_for_no_more_than_an_absent_one(round, momentum):
    def run(**fault):
        run = Simulation(softmax_problem(momentum=momentum), local_steps=5, algorithm="fedavgm")
        for number in range(1, 7):
            run.step(**fault if number == round else {})
            if number == round and "absent" in fault:
                run.restart(2)
        return run.result

    wild, absent = run(wild={2: 300}), run(absent=[2])
    assert who(wild) == [(round, 2)] and list(wild.points[round - 1].record.rejected) == [
        "client-2"
    ]
    torch.testing.assert_close(wild.model.weight, absent.model.weight, rtol=0, atol=1e-12)


def test_a_site_whose_data_makes_every_update_long_is_left_out_only_once():
    result = simulate(pulling_to(1, 1, 22), rounds=30)
    assert who(result) == [(1, 2)] and result.model.weight.item() == pytest.approx(8)


def test_most_sites_losses_may_rise_as_the_model_moves_towards_the_heaviest():
    problem = pulling_to(5, 5, 5, 30)
    heavy = [part.expand(50, 1) for part in problem.clients[3]]
    result = simulate(replace(problem, clients=[*problem.clients[:3], heavy]), rounds=9)
    first, last = (result.points[at].record.clients[0].metrics["loss"] for at in (0, -1))
    assert last > 20 * first and not (result.failure or result.left_out)


@pytest.mark.parametrize(("factor", "left_out"), [(15, []), (100, [(3, 1)])])
def test_a_round_of_one_step_has_room_for_a_hard_example(factor, left_out):
    run = Simulation(pulling_to(1, 1, 1, rate=0.01), local_steps=1)
    for round in range(1, 4):
        run.step(wild={1: factor} if round == 3 else None)
    assert who(run.result) == left_out


def test_one_of_two_sites_may_differ_greatly_from_the_start():
    assert not simulate(pulling_to(1, 50), rounds=5).left_out


def test_a_warm_up_is_not_taken_for_a_blow_up():
    problem = replace(
        pulling_to(400, 500, 600, rate=0.2),
        scheduler=lambda optimizer: LambdaLR(optimizer, lambda step: 1e-6 if step < 10 else 1),
    )
    result = simulate(problem, local_steps=5, rounds=6)
    assert not (result.failure or result.left_out)
    assert result.model.weight.item() == pytest.approx(500, rel=1e-3)


def test_a_model_that_blows_up_but_stays_finite_is_a_failure():
    unstable = pulling_to(1, 2, 3, rate=1.1)
    assert simulate(unstable, local_steps=2, rounds=30, guard=False).model.weight.isfinite()
    result = simulate(unstable, local_steps=2, rounds=30)
    assert f"blew up after round {len(result.points)} (" in result.failure


@pytest.mark.parametrize("last", [1e6, math.nan])
def test_a_blow_up_in_the_last_round_is_a_failure_and_ends_the_run(last):
    losses = iter([1.0, 0.5, last])
    run = Simulation(
        replace(softmax_problem(), evaluate=lambda _: {"loss": next(losses)}), rounds=3
    )
    run.step()
    run.step()
    for _ in range(2):
        with pytest.raises(RunFailedError, match=r"blew up after round 3 \(the evaluated loss"):
            run.step()
    assert run.result.failure and len(run.result.points) == 3


def test_a_round_cannot_go_without_a_required_client():
    run = Simulation(digits_problem(), required="client-1", clients_per_round=2, local_steps=1)
    assert all("client-1" in [c.name for c in run.step().record.clients] for _ in range(5))
    with pytest.raises(RunFailedError, match="requires client-1"):
        run.step(absent=[1])
