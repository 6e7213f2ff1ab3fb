"""The simulator against sites that run an ordinary loop over gRPC, on the same batches."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LinearLR
from torch.utils.data import DataLoader, TensorDataset

from harness import ServerThread, in_thread, results
from localsgd.simulation import Simulation
from localsgd_common.model.layout import bytes_of
from localsgd_common.settings.algorithms import ALGORITHMS, Algorithm
from localsgd_common.update.stage import Correction, Term
from support.problems import digits_problem

ROUNDS, STEPS, WILD_ROUND, WILD_CLIENT = 5, 3, 3, 1
LOSS = nn.functional.cross_entropy


def small(*middle):
    return nn.Sequential(nn.Linear(64, 8), *middle, nn.ReLU(), nn.Linear(8, 10))


def make_problem(model=small, **changes):
    """Four unequal clients, whose loaders end in a short batch. Every model starts the same."""
    base = digits_problem(model, dtype=torch.float64)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        start = base.model().state_dict()

    def build():
        built = base.model()
        built.load_state_dict(start)
        return built

    loaders = [
        DataLoader(TensorDataset(x[::7][:count], y[::7][:count]), batch_size=10)
        for (x, y), count in zip(base.clients, [13, 25, 38, 20], strict=False)
    ]
    return replace(base, model=build, clients=loaders, evaluate=None, **changes)


def take_part(server, problem, client, wild):
    model, loader = problem.model(), problem.clients[client]
    optimizer = problem.optimizer(model)
    scheduler = problem.scheduler and problem.scheduler(optimizer)
    wild_step = (WILD_ROUND - 1) * STEPS + STEPS // 2 if client == WILD_CLIENT else None
    name, examples = f"client-{client}", len(loader.dataset)
    by_epoch, steps = problem.scheduler_interval == "epoch", itertools.count()
    with server.join(name, model, optimizer, examples=examples, scheduler=scheduler) as run:
        for _ in run.epochs() if by_epoch else [None]:
            for inputs, targets in run.batches(loader):
                optimizer.zero_grad()
                factor = wild if next(steps) == wild_step else 1
                (LOSS(model(inputs), targets) * factor).backward()
                optimizer.step()
                if scheduler and not by_epoch:
                    scheduler.step()
            if by_epoch:
                scheduler.step()
    return model


def compare(folder, problem, wild=1, **settings):
    """Check that each site ends with the same model both ways. Return the server and the result."""
    settings = {"clients": 4, "rounds": ROUNDS, "local_steps": STEPS} | settings
    with ServerThread(folder / "run", **settings) as server:
        real = results(in_thread(take_part, server, problem, each, wild) for each in range(4))
        server.wait()
    run = Simulation(problem, **settings)
    for round in range(1, ROUNDS + 1):
        run.step(wild={WILD_CLIENT: wild} if round == WILD_ROUND else None)
    result = run.result
    for model, simulated in zip(real, result.client_models or [result.model] * 4, strict=True):
        torch.testing.assert_close(model.state_dict(), simulated.state_dict(), rtol=0, atol=1e-9)
    for record, point in zip(server.rounds(), result.points, strict=True):
        assert record.rejected == point.record.rejected
        assert record.drift == pytest.approx(point.record.drift)
        for field in ("steps", "bytes_up"):
            sites = zip(record.clients, point.record.clients, strict=True)
            assert all(getattr(one, field) == getattr(other, field) for one, other in sites)
    return server, result


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def decaying(model):
    return torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)


class Forked(nn.Module):
    """A short batch takes the other branch, so each step leaves one without a gradient."""

    def __init__(self):
        super().__init__()
        self.full, self.short = small(), small()

    def forward(self, inputs):
        return self.full(inputs) if len(inputs) == 10 else self.short(inputs)


def warm_up(optimizer):
    return LinearLR(optimizer, 0.01, total_iters=8)


def pause(optimizer):
    return LambdaLR(optimizer, lambda step: float(step // STEPS != 2))


BY_EPOCH = {"scheduler": warm_up, "scheduler_interval": "epoch"}
NORMALISED = {"model": lambda: small(nn.BatchNorm1d(8))}


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({}, {"compression": "bf16", "algorithm": "fedprox"}),
        ({}, {"compression": "int8", "algorithm": "scaffnew"}),
        ({}, {"compression": "int4", "algorithm": "auto", "clients_per_round": 3}),
        ({}, {"compression": "top-k", "algorithm": "diloco"}),
        ({"optimizer": adam}, {"private": ["2.*"], "algorithm": "scaffold"}),
        ({"model": lambda: small(nn.BatchNorm1d(8))}, {"private": ["1.*"], "compression": "int8"}),
        (NORMALISED, {"algorithm": "auto", "clients_per_round": 3, "compression": "int8"}),
        ({"scheduler": warm_up}, {"algorithm": "scaffnew"}),
        ({"scheduler": warm_up}, {"algorithm": "fednova", "local_epochs": 2}),
        ({}, {"algorithm": "scaffold", "local_epochs": 1}),
        ({"scheduler": warm_up}, {"clients_per_round": 2}),
        ({"scheduler": warm_up}, {"clients_per_round": 2, "local_epochs": 1}),
        (BY_EPOCH, {"clients_per_round": 2}),
        (BY_EPOCH, {"clients_per_round": 2, "local_epochs": 1}),
        ({"scheduler": pause}, {"algorithm": "diloco"}),
        ({"model": Forked, "optimizer": adam}, {}),
        ({"model": Forked, "optimizer": decaying}, {"algorithm": "fedprox"}),
    ],
    ids=lambda values: ",".join(values),
)
def test_the_models_agree(tmp_path, changes, settings):
    _, result = compare(tmp_path, make_problem(**changes), **settings)
    assert not result.left_out


@pytest.mark.parametrize(
    ("changes", "settings", "wild", "reason"),
    [
        ({}, {"algorithm": "scaffold", "compression": "int8"}, 1e4, "change to the weights"),
        ({"scheduler": warm_up}, {"private": ["2.*"]}, 1e4, "change to the weights"),
        ({"optimizer": adam}, {}, 1e4, "its gradient"),
        (
            {"scheduler": warm_up},
            {"algorithm": "auto", "min_clients": 4},
            torch.nan,
            "non-finite values in",
        ),
        (NORMALISED, {"batch_norm": "global"}, 1e4, "running_var"),
    ],
    ids=["compressed", "private", "adam", "asked again", "batch norm"],
)
def test_both_leave_out_a_wild_update_and_carry_on_alike(tmp_path, changes, settings, wild, reason):
    server, result = compare(tmp_path, make_problem(**changes), wild, **settings)
    (event,), (left_out,) = server.events("rejected"), result.left_out
    assert (left_out.round, left_out.client) == (WILD_ROUND, WILD_CLIENT)
    assert reason in left_out.reason and left_out.reason in event.message


@pytest.mark.parametrize("optimizer", [decaying, lambda m: torch.optim.AdamW(m.parameters())])
def test_a_group_of_clients_leaves_an_unused_branch_as_it_was(optimizer):
    problem = make_problem(Forked, optimizer=optimizer, batch_size=10)
    problem = replace(problem, clients=[loader.dataset for loader in problem.clients])
    run = Simulation(problem, local_steps=STEPS)
    assert run._cohort._stepper.group_size > 1
    run.step()
    start, end = problem.model(), run.result.model
    torch.testing.assert_close(end.short.state_dict(), start.short.state_dict(), rtol=0, atol=1e-15)
    assert not torch.allclose(end.full[0].weight, start.full[0].weight)


class Stretch(Correction):
    """Sends twice the change, and is pulled by how far its own weights lay from the average."""

    name = "stretch"

    def begin(self, briefing, term):
        return Term(shift=briefing.pull and -briefing.pull())

    def send(self, draft):
        layout = self.framings.layout
        copy = torch.frombuffer(bytearray().join(draft.read(0, layout.nbytes)), dtype=torch.uint8)
        layout.parameter_vector(copy).mul_(2).sub_(layout.parameter_vector(draft.snapshot))
        draft.read = lambda start, stop: [bytes_of(copy)[start:stop]]


class Echo(Correction):
    """Always wants the mean gradient, and adds the last one in even rounds alone."""

    name = "echo"

    def begin(self, briefing, term):
        shift = None if briefing.start.plan.round % 2 else self._last
        return Term(shift, wants_mean_gradient=True)

    def send(self, draft):
        self._last = draft.mean_gradient / 2


@pytest.mark.parametrize(
    ("correction", "changes"), [("stretch", {}), ("echo", {"model": Forked, "optimizer": adam})]
)
def test_an_added_correction_works_alike(tmp_path, monkeypatch, correction, changes):
    monkeypatch.setitem(ALGORITHMS, "fedprox", Algorithm(correction))
    compare(tmp_path, make_problem(**changes), algorithm="fedprox")


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({"optimizer": adam, "scheduler": warm_up}, {"algorithm": "auto", "compression": "int8"}),
        (BY_EPOCH, {"algorithm": "scaffold", "local_epochs": 2}),
        (NORMALISED, {"algorithm": "auto", "private": ["3.*"], "guard": False}),
        ({"scheduler": warm_up}, {"algorithm": "auto", "clients_per_round": 3}),
        ({"optimizer": decaying}, {"algorithm": "fedprox", "proximal": 0.5}),
    ],
)
def test_overlapped_runs_agree(tmp_path, changes, settings):
    server, _ = compare(tmp_path, make_problem(**changes), overlap=True, **settings)
    assert any(each.overlapped_seconds for record in server.rounds() for each in record.clients)
