"""Several schedulers, conditional ones and those not given to `join`, against a plain loop."""

from contextlib import nullcontext, suppress

import pytest
import torch
from torch.optim import lr_scheduler

import localsgd
from harness import ServerThread, in_thread, results
from localsgd_server.storage.rollback import roll_back

BATCHES, EPOCHS = 5, 8
BY_STEPS = {"rounds": 10, "local_steps": 4}
BY_EPOCHS = {"rounds": EPOCHS, "local_epochs": 1}


class KilledError(Exception):
    pass


def nothing(*_):
    pass


# Each returns the schedulers to give, and what to do after a step and after an epoch.


def warm_up_and_plateau(optimizer):
    warm = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=25)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    return [warm, plateau], warm.step, lambda epoch: plateau.step(1.0)


def by_step_and_by_epoch(optimizer):
    """The floor of the cosine makes the order of their steps matter."""
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS, eta_min=0.02)
    decay = lr_scheduler.ExponentialLR(optimizer, 0.95)
    return [cosine, decay], decay.step, lambda epoch: cosine.step()


def two_by_epoch(optimizer):
    both = [lr_scheduler.ExponentialLR(optimizer, 0.8), lr_scheduler.MultiStepLR(optimizer, [2, 6])]
    return both, nothing, lambda epoch: [each.step() for each in both]


def late(optimizer):
    decay = lr_scheduler.ExponentialLR(optimizer, 0.5)
    return decay, nothing, lambda epoch: epoch >= 3 and decay.step()


def one_cycle(optimizer):
    cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, BATCHES * EPOCHS, cycle_momentum=False)
    return cycle, cycle.step, nothing


def not_given(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.ExponentialLR(optimizer, 0.5)]
    whole = lr_scheduler.SequentialLR(optimizer, parts, [2])
    return None, nothing, lambda epoch: whole.step()


def two_not_given(optimizer):
    return None, *two_by_epoch(optimizer)[1:]


def plain_rates(make):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    _, after_step, after_epoch = make(optimizer)
    rates = []
    for epoch in range(EPOCHS):
        for _ in range(BATCHES):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            after_step()
        after_epoch(epoch)
    return rates


def take_part(server, make, name="a", killed_at=None, bare=False):
    """Return the rate of each step. The weight falls by those of the steps that count."""
    model = torch.nn.ParameterList([torch.zeros((), dtype=torch.float64)])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    given, after_step, after_epoch = make(optimizer)
    rates = {}
    optimizer.register_step_post_hook(
        lambda *_: rates.update({run.step: optimizer.param_groups[0]["lr"]})
    )
    with suppress(KilledError), server.join(name, model, optimizer, scheduler=given) as run:
        for epoch in run.epochs():
            for _ in range(BATCHES) if bare else run.batches(range(BATCHES)):
                if run.step == killed_at:
                    raise KilledError
                model[0].grad = torch.ones_like(model[0])
                optimizer.step()
                after_step()
            after_epoch(epoch)
    return rates


def serving(folder, length, clients=1, **settings):
    settings |= {"algorithm": "local-sgd", **length}
    return ServerThread(folder / "run", clients=clients, **settings)


def assert_plain(rates, make):
    expected = plain_rates(make)
    assert rates and rates == pytest.approx({step: expected[step] for step in rates}, rel=1e-9)


@pytest.mark.parametrize("length", [BY_STEPS, BY_EPOCHS], ids=["steps", "epochs"])
@pytest.mark.parametrize(
    "make", [warm_up_and_plateau, by_step_and_by_epoch, two_by_epoch, late, not_given]
)
def test_restarts_and_a_rollback_keep_the_rates_of_a_plain_loop(tmp_path, make, length):
    with serving(tmp_path, length) as server:
        # The first comes before a whole pass, and the second before a round's first step.
        for killed_at in (4, 25 if length is BY_EPOCHS else 24, 33, None):
            assert_plain(take_part(server, make, killed_at=killed_at), make)
        server.stop()
        roll_back(server.directory, 4)
        server.start()
        rates = take_part(server, make)
    assert min(rates) <= 20
    assert_plain(rates, make)


def test_a_site_that_is_first_asked_late_counts_the_steps_that_it_missed(tmp_path):
    with serving(tmp_path, BY_EPOCHS, clients=3, clients_per_round=1) as server:
        sites = results(in_thread(take_part, server, one_cycle, name) for name in "abc")
    assert sorted(step for rates in sites for step in rates) == list(range(BATCHES * EPOCHS))
    for rates in filter(None, sites):
        del rates[min(rates)]  # Only the first step shows the scheduler's pace.
        assert_plain(rates, one_cycle)


def test_a_late_site_with_a_bare_loader_drops_the_pass_that_measures_an_epoch(tmp_path):
    with serving(tmp_path, BY_EPOCHS, clients=3, clients_per_round=1) as server:
        results(in_thread(take_part, server, one_cycle, name, bare=True) for name in "abc")
        assert server.model()["0"].item() == pytest.approx(-sum(plain_rates(one_cycle)))


@pytest.mark.parametrize("is_given", [True, False])
def test_a_conditional_scheduler_is_not_guessed_through_missed_rounds(tmp_path, caplog, is_given):
    def make(optimizer):
        decay = lr_scheduler.ExponentialLR(optimizer, 0.5)
        return decay if is_given else None, nothing, lambda epoch: epoch > 6 and decay.step()

    refusal = pytest.raises(localsgd.SettingsError, match="SequentialLR")
    with serving(tmp_path, BY_EPOCHS, min_clients=1) as server:
        take_part(server, make, killed_at=17)
        with refusal if is_given else nullcontext():
            take_part(server, make, "b")
    assert is_given or "SequentialLR" in caplog.text


def test_a_late_site_that_cannot_tell_its_epoch_refuses_a_conditional_scheduler(tmp_path):
    with serving(tmp_path, BY_STEPS, min_clients=1) as server:
        take_part(server, late, killed_at=17)
        with pytest.raises(localsgd.SettingsError, match="SequentialLR"):
            take_part(server, late, "b", bare=True)


def test_several_schedulers_that_were_not_given_are_named_at_the_jump(tmp_path, caplog):
    with serving(tmp_path, BY_EPOCHS) as server:
        take_part(server, two_not_given, killed_at=12)
        assert "jumped" not in caplog.text
        take_part(server, two_not_given)
    assert caplog.text.count("ExponentialLR and MultiStepLR have not") == 1
