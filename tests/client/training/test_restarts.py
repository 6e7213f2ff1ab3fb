"""A site that is killed and started again carries on: its rates, its data and its own state."""

import random
from contextlib import suppress
from fractions import Fraction

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

import localsgd
from harness import ServerThread, in_thread, results

BATCHES = 7
LENGTHS = {
    "steps": {"rounds": 8, "local_steps": 5},
    "epochs": {"rounds": 3, "local_epochs": 2},
}


class KilledError(Exception):
    pass


def warm_up_and_cosine(optimizer, length):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=length // 3),
        lr_scheduler.CosineAnnealingLR(optimizer, length),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [length // 3])


class Script:
    """One process. `seen` gets the rate and the batch of each step, under the step's number."""

    def __init__(self, seen, killed_at=None):
        self.model = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.seen, self.killed_at = seen, killed_at
        rows = range(BATCHES)
        self.loader = DataLoader(rows, None, sampler=DistributedSampler(rows, 1, 0))

    def join(self, server, scheduler=None, **options):
        self.run = server.join("a", self.model, self.optimizer, scheduler=scheduler, **options)
        return self.run

    def step(self, batch=None):
        number, counts = self.run.step, not self.run.finished
        if number == self.killed_at:
            raise KilledError
        self.optimizer.step()
        if counts:
            self.seen[number] = self.optimizer.param_groups[0]["lr"], batch

    def by_batch(self, server):
        scheduler = warm_up_and_cosine(self.optimizer, 42)
        with self.join(server, scheduler) as run:
            for batch in run.batches(self.loader):
                self.step(batch)
                scheduler.step()

    def accumulating(self, server):
        scheduler = warm_up_and_cosine(self.optimizer, 42)
        with self.join(server, scheduler) as run:
            for index, batch in enumerate(run.batches(Unsized())):
                if index % 3 == 2:
                    self.step(batch)
                    scheduler.step()

    def by_polling(self, server):
        with self.join(server) as run:
            scheduler = warm_up_and_cosine(self.optimizer, run.total_steps)
            run.keep_in_step(scheduler)
            while not run.finished:
                self.step()
                scheduler.step()

    def by_epoch(self, server):
        scheduler = warm_up_and_cosine(self.optimizer, 6)
        with self.join(server, scheduler) as run:
            for _ in run.epochs():
                for _ in self.loader:
                    self.step()
                scheduler.step()

    def by_epoch_and_batch(self, server):
        scheduler = warm_up_and_cosine(self.optimizer, 6)
        with self.join(server, scheduler) as run:
            for epoch in run.epochs():
                self.loader.sampler.set_epoch(epoch)
                for batch in run.batches(self.loader):
                    self.step((epoch, batch))
                scheduler.step()

    def with_validation(self, server):
        with self.join(server) as run:
            for _ in run.epochs():
                assert list(run.batches("ab")) == ["a", "b"]
                for batch in zip(run.batches(range(BATCHES)), run.batches("abcdefg"), strict=True):
                    self.optimizer.param_groups[0]["lr"] = 1 - run.progress
                    self.step(batch)
                assert list(run.batches("abc")) == ["a", "b", "c"]

    def one_cycle_in_epochs(self, server):
        with self.join(server) as run:
            total = run.total_steps or run.total_epochs * BATCHES
            scheduler = lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=total)
            run.keep_in_step(scheduler)
            for _ in run.epochs():
                for _ in self.loader:
                    self.step()
                    scheduler.step()

    def by_round(self, server):
        scheduler = warm_up_and_cosine(self.optimizer, 8)
        with self.join(server, scheduler) as run:
            while not run.finished:
                for _ in range(run.local_steps):
                    self.step()
                scheduler.step()

    def on_plateau(self, server):
        scheduler = lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=1)
        with self.join(server, scheduler) as run:
            for _ in run.epochs():
                for _ in self.loader:
                    self.step()
                scheduler.step(1.0)


class Unsized:
    def __iter__(self):
        return iter(range(BATCHES))


def record(folder, form, length, kills=(), between=lambda: None):
    seen = {}
    with ServerThread(folder, clients=1, algorithm="local-sgd", **LENGTHS[length]) as server:
        for step in kills:
            with pytest.raises(KilledError):
                form(Script(seen, step), server)
            between()
        form(Script(seen), server)
    return seen


FORMS = [
    *((form, "steps") for form in (Script.accumulating, Script.by_polling, Script.by_round)),
    *(
        (form, length)
        for length in LENGTHS
        for form in (
            Script.by_batch,
            Script.by_epoch,
            Script.by_epoch_and_batch,
            Script.one_cycle_in_epochs,
        )
    ),
    (Script.on_plateau, "epochs"),
    (Script.with_validation, "steps"),
]


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize(("form", "length"), FORMS)
def test_a_site_killed_at_random_steps_keeps_its_rates_and_its_place(tmp_path, form, length):
    unbroken = record(tmp_path / "unbroken", form, length)
    assert len({rate for rate, _ in unbroken.values()}) > 1
    kills = sorted(random.Random(f"{form.__name__} {length}").sample(range(1, 39), 3))
    assert record(tmp_path / "broken", form, length, kills) == unbroken


@pytest.mark.parametrize(
    ("form", "length"), [(Script.by_batch, "steps"), (Script.by_epoch, "epochs")]
)
def test_the_usual_loops_need_no_file_to_carry_on(tmp_path, monkeypatch, form, length):
    def move_house():
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))

    unbroken = record(tmp_path / "unbroken", form, length)
    assert record(tmp_path / "broken", form, length, [31], move_house) == unbroken


def test_an_epoch_script_without_its_bookmark_catches_up_after_one_epoch(tmp_path, monkeypatch):
    def move_house():
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))

    unbroken = record(tmp_path / "unbroken", Script.by_epoch, "steps")
    broken = record(tmp_path / "broken", Script.by_epoch, "steps", [17], move_house)
    assert [step for step in unbroken if broken[step] != unbroken[step]] == [*range(15, 22)]


def test_under_local_epochs_a_rejected_round_leaves_no_lag(tmp_path):
    def take_part(server, name):
        script = Script({})
        scheduler = warm_up_and_cosine(script.optimizer, 42)
        with server.join(name, script.model, script.optimizer, scheduler=scheduler) as script.run:
            for batch in script.run.batches(script.loader):
                if (name, script.run.step) == ("b", 20):
                    script.model.bias.data.fill_(torch.nan)
                script.step(batch)
                scheduler.step()
        return script.seen

    with ServerThread(tmp_path / "run", clients=2, min_clients=1, **LENGTHS["epochs"]) as server:
        a, b = results(in_thread(take_part, server, name) for name in "ab")
        assert [list(record.rejected) for record in server.rounds()] == [[], ["b"], []]
    assert a == b


def test_a_site_that_is_sampled_follows_the_rates_of_the_whole_run(tmp_path):
    def take_part(server, name):
        script = Script({})
        scheduler = warm_up_and_cosine(script.optimizer, 42)
        with server.join(name, script.model, script.optimizer, scheduler=scheduler) as script.run:
            for _ in script.run.batches([0]):
                script.step()
                scheduler.step()
        return {number: rate for number, (rate, _) in script.seen.items()}

    unbroken = record(tmp_path / "unbroken", Script.by_batch, "steps")
    settings = {"clients": 2, "clients_per_round": 1, **LENGTHS["steps"]}
    with ServerThread(tmp_path / "run", **settings) as server:
        a, b = results(in_thread(take_part, server, name) for name in "ab")
    assert a and b and a | b == {number: rate for number, (rate, _) in unbroken.items()}


def test_a_scheduler_that_cannot_be_followed_is_refused(tmp_path):
    other = lr_scheduler.StepLR(Script({}).optimizer, 1)
    with ServerThread(tmp_path / "run", clients=1) as server:
        for scheduler, reason in ((object(), "not one of torch's"), (other, "was not given")):
            with pytest.raises(localsgd.SettingsError, match=reason):
                Script({}).join(server, scheduler)


# Private layers and optimizer state


def two_layers(seed):
    model = torch.nn.ParameterDict({name: torch.zeros(3) for name in ("body", "head")})
    torch.nn.init.normal_(model["head"], generator=torch.Generator().manual_seed(seed))
    return model


def train(server, seed=0, killed_at=None, make=torch.optim.SGD, **options):
    model = two_layers(seed)
    optimizer = make(model.parameters(), lr=0.1)
    with suppress(KilledError), server.join("a", model, optimizer, **options) as run:
        for _ in run.batches([0]):
            if run.step == killed_at:
                raise KilledError
            optimizer.zero_grad()
            (model["body"] + 2 * model["head"] - 1).square().sum().backward()
            optimizer.step()
    return dict(model.state_dict()), run


def serving(folder, rounds=4):
    return ServerThread(folder, clients=1, rounds=rounds, local_steps=2, algorithm="local-sgd")


def test_private_layers_outlast_a_restart_and_an_extension_by_default(tmp_path):
    with serving(tmp_path / "unbroken", rounds=6) as server:
        expected, _ = train(server, private=["head"])
    with serving(tmp_path / "run") as server:
        train(server, killed_at=5, private=["head"])
        train(server, seed=1, private=["head"])
    with serving(tmp_path / "run", rounds=6) as server:
        found, _ = train(server, seed=2, private=["head"], state_dir=tmp_path / "given late")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_private_layers_that_cannot_be_found_are_not_lost_in_silence(tmp_path, caplog):
    with serving(tmp_path / "run") as server:
        train(server, killed_at=5, private=["head"])[1].state_file.unlink()
        train(server, private=["head"])
    assert "its private tensors start over" in caplog.text


@pytest.mark.parametrize("by_folder", [False, True])
def test_private_layers_can_be_carried_into_a_new_run(tmp_path, by_folder):
    with serving(tmp_path / "first") as server:
        trained, run = train(server, private=["head"], state_dir=tmp_path / "state")
    source = tmp_path / "state" if by_folder else run.state_file
    with serving(tmp_path / "second") as server:
        with pytest.raises(localsgd.StorageError, match="holds no state of a"):
            train(server, private=["head"], private_from=tmp_path)
        with pytest.raises(localsgd.ModelError, match=r"`head`.* is not among"):
            train(server, private=["body"], private_from=source)
        carried, _ = train(server, seed=1, killed_at=0, private=["head"], private_from=source)
    assert torch.equal(carried["head"], trained["head"])


class Projector:
    def __init__(self, gradient):
        self.direction = gradient.sign()


class Unusual(torch.optim.Optimizer):
    """Like GaLore it keeps an object in its state, and like Prodigy an estimate in its groups."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "d": 0.1})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["d"] *= 1.2
        for each in group["params"]:
            projector = self.state[each].setdefault("projector", Projector(each.grad))
            each -= group["lr"] * group["d"] * (each.grad + projector.direction)


def test_an_optimizer_with_objects_and_running_estimates_gives_the_same_weights(tmp_path):
    with serving(tmp_path / "unbroken") as server:
        expected, _ = train(server, make=Unusual)
    with serving(tmp_path / "run") as server:
        for killed_at in (3, 5, None):
            found, _ = train(server, 0, killed_at, Unusual, state_dir=tmp_path / "state")
    torch.testing.assert_close(found["body"], expected["body"], rtol=0, atol=0)


def test_state_that_is_not_safe_to_load_is_not_called_damaged(tmp_path):
    with serving(tmp_path / "run") as server:
        file = train(server, killed_at=3, state_dir=tmp_path)[1].state_file
        torch.save(torch.load(file) | {"stranger": Fraction(1, 3)}, file)
        with pytest.raises(localsgd.StorageError, match=r"`fractions.Fraction`.* not safe"):
            train(server, state_dir=tmp_path)
        file.write_bytes(file.read_bytes()[:100])
        with pytest.raises(localsgd.StorageError, match="damaged"):
            train(server, state_dir=tmp_path)
