"""Leaving in the middle of things, and coming back with a schedule of the script's own."""

import torch

from harness import ServerThread


def make():
    model = torch.nn.ParameterList([torch.zeros(1)])
    return model, torch.optim.SGD(model.parameters(), lr=1.0)


def step(model, optimizer):
    model[0].grad = -torch.ones(1)
    optimizer.step()


def test_leaving_from_on_model_undoes_the_rest_of_the_epoch_and_spares_other_hooks(tmp_path):
    (model, optimizer), calls = make(), []
    with ServerThread(tmp_path / "run", clients=1, local_steps=2) as server:
        with server.join("a", model, optimizer, on_model=lambda _: run.leave()) as run:
            optimizer.register_step_post_hook(lambda *_: calls.append(1))
            for _ in run.epochs():
                for _ in range(5):
                    step(model, optimizer)
        assert (model[0].item(), len(calls)) == (2, 5)


def rates_after_a_restart(
    server, before=lambda _: None, after=lambda _: None, steps=lambda _: True
):
    for leaves_at in (4, None):
        (model, optimizer), rates = make(), []
        scheduler = before(optimizer)
        with server.join("a", model, optimizer) as run:
            scheduler = scheduler or after(optimizer)
            for index, _ in enumerate(run.batches([0])):
                step(model, optimizer)
                rates.append(optimizer.param_groups[0]["lr"])
                if steps(index):
                    scheduler.step()
                if run.step == leaves_at:
                    run.leave()
    return rates


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def test_a_scheduler_that_is_built_after_join_and_not_given_is_left_alone(tmp_path):
    with ServerThread(tmp_path / "run", clients=1, local_steps=2, rounds=4) as server:
        assert rates_after_a_restart(server, after=halving) == [1, 0.5, 0.25, 0.125]


def test_a_found_scheduler_that_proves_conditional_goes_back_to_the_script(tmp_path):
    with ServerThread(tmp_path / "run", clients=1, local_steps=2, rounds=6) as server:
        assert rates_after_a_restart(server, halving, steps=lambda index: index < 2)[-1] == 0.25
