"""Loops that cannot end as their authors expect raise, and those that can are left alone."""

import subprocess
import sys
from itertools import count, islice

import pytest
import torch

import localsgd
from harness import ServerThread, in_thread, wait_for
from localsgd_client.training import participant, stall


class Script:
    def __init__(self):
        self.model = torch.nn.Linear(2, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def backward(self):
        self.model.zero_grad()
        self.model(torch.ones(2)).square().sum().backward()

    def step(self, optimizer=None):
        self.backward()
        (optimizer or self.optimizer).step()


class Sam(torch.optim.Optimizer):
    """Sharpness-aware minimisation, whose loop calls two methods in place of `step`."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3})
        self.base_optimizer = torch.optim.SGD(self.param_groups)

    def first_step(self):
        for each in self.param_groups[0]["params"]:
            self.state[each]["before"] = each.data.clone()
            each.data += 0.01 * each.grad.sign()

    def second_step(self):
        for each in self.param_groups[0]["params"]:
            each.data = self.state[each]["before"]
        self.base_optimizer.step()


@pytest.fixture
def script():
    return Script()


@pytest.fixture
def join(tmp_path, stack, script):
    def join(optimizer=None, on_model=None, **settings):
        length = {} if "local_epochs" in settings else {"local_steps": 4}
        server = ServerThread(tmp_path / "run", clients=1, rounds=3, **length, **settings)
        stack.enter_context(server)
        return server.join("a", script.model, optimizer or script.optimizer, on_model=on_model)

    return join


def test_a_block_that_ends_before_the_run_raises(join, script):
    with pytest.raises(localsgd.SettingsError, match=r"(?s)after round 1 of 3.*run.epochs"), join():
        for _ in range(5):
            script.step()


@pytest.mark.parametrize("loop", [lambda run: run.batches([0]), lambda run: run.epochs()])
def test_leaving_ends_the_loop_without_an_error(join, script, loop):
    with join(on_model=lambda model: run.leave()) as run:
        turns = sum(1 for _ in loop(run) if not script.step())
    assert (turns, run.round, run.finished) == (4, 1, False)


def test_a_while_loop_that_runs_on_after_leaving_raises(join):
    with pytest.raises(localsgd.SettingsError, match="`break`"), join() as run:
        while not run.finished:
            run.leave()


def test_an_epoch_loop_around_batches_raises(join, script):
    with pytest.raises(localsgd.SettingsError, match=r"(?s)began again.*run.epochs"), join() as run:
        for _ in range(10):
            for _ in run.batches(range(3)):
                script.step()


def test_batches_may_be_taken_in_slices_and_side_by_side(join, script):
    with join() as run:
        for _ in range(run.rounds):
            for _ in islice(zip(run.batches("ab"), run.batches("abc"), strict=False), 4):
                script.step()
    assert run.finished


def polling(run):
    return iter(lambda: run.finished, True)


@pytest.mark.parametrize(
    ("loop", "bound"),
    [(lambda run: run.batches([0]), 64), (lambda run: run.epochs(), 2), (polling, 64)],
)
def test_a_new_optimizer_each_time_raises_soon(join, script, loop, bound):
    turns = 0
    with pytest.raises(localsgd.SettingsError, match="has not stepped"), join() as run:
        for _ in loop(run):
            script.step(torch.optim.SGD(script.model.parameters(), lr=1e-3))
            turns += 1
    assert turns == bound


def test_a_loop_that_never_steps_raises_in_the_end(join):
    turns = count()
    with pytest.raises(localsgd.SettingsError, match="has not stepped"), join() as run:
        for _ in run.batches([0]):
            next(turns)
    assert next(turns) == stall.MOST_TURNS


def test_long_accumulation_is_no_stall(join, script):
    with join() as run:
        for index, _ in enumerate(run.batches([0]), 1):
            if index % 300 == 0:
                script.step()
    assert index == 3600


def sam_loop(run, script, sam):
    for _ in run.batches([0]):
        script.backward()
        sam.first_step()
        script.backward()
        sam.second_step()


def test_sam_is_told_to_join_with_its_base_optimizer(join, script):
    sam = Sam(script.model.parameters())
    with pytest.raises(localsgd.SettingsError, match="base_optimizer"), join(sam) as run:
        sam_loop(run, script, sam)


def test_sam_works_with_its_base_optimizer(join, script):
    sam = Sam(script.model.parameters())
    with join(sam.base_optimizer) as run:
        sam_loop(run, script, sam)
    assert run.step == run.total_steps == 12


def test_local_epochs_refuses_a_loop_that_shows_no_passes(join, script):
    with pytest.raises(localsgd.SettingsError, match="does not show"), join(local_epochs=1):
        script.step()


def test_local_epochs_refuses_an_endless_loader(join, script, monkeypatch):
    monkeypatch.setattr(participant, "SPARE_STEPS", 20)
    with pytest.raises(localsgd.SettingsError, match="in 22 steps"), join(local_epochs=1) as run:
        for _ in run.batches(count()):
            script.step()


def exhausted(run, script):
    for _ in run.batches([0]):
        script.step()


def polled(run, script):
    while not run.finished:
        for _ in range(5):
            script.step()


def broken_out_of(run, script):
    for _ in run.epochs():
        for _ in range(5):
            script.step()
        if run.round == run.rounds:
            break


@pytest.mark.parametrize("loop", [exhausted, polled, broken_out_of])
def test_weights_that_a_script_loads_after_its_loop_are_kept(join, script, loop):
    with join() as run:
        loop(run, script)
        script.model.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.ones(1)})
    assert script.model.bias == 1


def test_asking_whether_it_has_finished_does_not_keep_the_rest_of_an_epoch(join, script, caplog):
    seen = []
    with join(on_model=lambda model: seen.append(model.bias.item())) as run:
        for _ in run.epochs():
            for _ in range(5):
                script.step()
                script.model.bias.data += run.finished
    assert script.model.bias.item() == seen[-1]
    assert "undone" not in caplog.text


def test_changes_after_a_loop_whose_end_is_unseen_are_not_undone_in_silence(join, script, caplog):
    with join() as run:
        for _ in range(run.total_steps):
            script.step()
        script.model.bias.data.fill_(1)
    assert script.model.bias != 1
    assert "after reading `run.finished`" in caplog.text


@pytest.mark.parametrize("is_given", [True, False])
def test_a_schedule_that_moves_only_after_the_run_raises(join, script, is_given):
    scheduler = torch.optim.lr_scheduler.StepLR(script.optimizer, 3)
    with pytest.raises(localsgd.SettingsError, match=r"(?s)first rate.*run.epochs"), join() as run:
        if is_given:
            run.keep_in_step(scheduler)
        while not run.finished:
            exhausted(run, script)
            scheduler.step()


def test_a_rate_that_is_changed_by_hand_only_after_the_run_is_warned_of(join, script, caplog):
    with join() as run:
        exhausted(run, script)
        script.optimizer.param_groups[0]["lr"] /= 2
    assert "first rate" in caplog.text


def test_a_run_that_is_shorter_than_an_epoch_may_step_its_scheduler_afterwards(join, script):
    scheduler = torch.optim.lr_scheduler.StepLR(script.optimizer, 1)
    with join() as run:
        while not run.finished:
            for _ in run.batches(range(100)):
                script.step()
            scheduler.step()
    assert run.step == 12


def test_a_validation_pass_gets_its_batches_in_the_last_epoch_too(join, script):
    lengths = []
    with join() as run:
        for _ in run.epochs():
            for _ in run.batches(range(5)):
                script.step()
            lengths.append(len(list(run.batches("abc"))))
    assert lengths == [3, 3, 3]


def test_leaving_gives_the_last_global_weights(join, script):
    seen = []
    with join(on_model=lambda model: seen.append(model.bias.item())) as run:
        for _ in range(6):
            script.step()
        assert script.model.bias.item() != seen[-1]
        run.leave()
    assert script.model.bias.item() == seen[-1]


def test_leaving_is_not_spoilt_by_a_download_that_has_begun(tmp_path, script):
    def other(server):
        own = Script()
        with server.join("b", own.model, own.optimizer) as run:
            exhausted(run, own)

    settings = {"clients": 2, "min_clients": 1, "rounds": 2, "round_timeout": 0.5}
    with ServerThread(tmp_path / "run", local_steps=4, **settings) as server:
        done = in_thread(other, server)
        with server.join("a", script.model, script.optimizer) as run:
            first = script.model.bias.item()
            script.step()
            exchange = run._participant.exchange
            wait_for(lambda: exchange.is_interrupted() and not run.transfer, "a newer model")
            run.leave()
        done.result()
    assert script.model.bias.item() == first


WITHOUT_WITH = """
import sys, torch, localsgd
for steps in (4, 1):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = localsgd.join(sys.argv[1], model, optimizer, examples=1, name="a", insecure=True)
    for _ in range(steps):
        optimizer.step()
    if steps == 4:
        run.leave()
"""


def test_a_script_without_with_reports_an_early_end_unless_it_left(tmp_path):
    with ServerThread(tmp_path / "run", clients=1, rounds=3, local_steps=2) as server:
        command = [sys.executable, "-c", WITHOUT_WITH, server.address]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.stderr.count("training stopped after round 2 of 3") == 1


def test_the_public_names_are_listed():
    assert {"join", "config", "Run", "simulate"} <= set(dir(localsgd))
