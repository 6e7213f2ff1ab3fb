"""Real models: BatchNorm, ties, frozen and 16-bit weights, odd buffers and private layers."""

import copy
import typing

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from harness import ServerThread, in_thread, results
from localsgd_client.model import staging
from localsgd_common import wire
from localsgd_common.settings.fields import AlgorithmName
from support.federation import (
    ROUNDS,
    SIZES,
    STEPS,
    Learner,
    assert_same,
    federate,
    reference,
    settings_for,
    take_part,
    weighted_mean,
)


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.conv = nn.Conv2d(2, 2, (2, 1), bias=False).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(4)
        self.encode, self.decode = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
        self.decode.weight = self.encode.weight
        self.narrow = nn.Linear(4, 1)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.nothing = nn.Parameter(torch.empty(0, 3))
        self.register_buffer("seen", torch.tensor([False, True, False]))
        self.register_buffer("big", torch.tensor(2**62 + 1))
        self.register_buffer("empty", torch.empty(2, 0, dtype=torch.int16))
        self.register_buffer("mask", torch.full((2,), -torch.inf))
        self.register_buffer("scratch", torch.zeros(1), persistent=False)

    def forward(self, x):
        x = self.frozen(x)
        x = x + self.conv(x.view(-1, 2, 2, 1)).flatten(1).repeat(1, 2)
        x = self.decode(self.encode(self.norm(x)).tanh()) * self.gain
        self.seen = self.seen | torch.tensor([True, False, False], device=x.device)
        return self.narrow(x.to(self.narrow.weight.dtype)).to(x.dtype)


class Wide(Learner):
    def make_model(self):
        return Zoo()


class Mixed(Wide):
    dtype = torch.float32

    def make_optimizer(self):
        self.model.narrow.bfloat16()
        return super().make_optimizer()


@pytest.mark.parametrize("algorithm", sorted({*typing.get_args(AlgorithmName)} - {"fedavg"}))
def test_every_algorithm_trains_a_mixed_model_that_loads_strictly(tmp_path, algorithm):
    exported, learners = federate(tmp_path / "run", Mixed, algorithm)
    fresh = Mixed("alice").model
    before = copy.deepcopy(fresh.state_dict())
    fresh.load_state_dict(exported, strict=True)
    for learner in learners:
        assert_same(learner.model.state_dict(), exported, 0)  # Which compares dtypes and shapes.
        assert learner.model.decode.weight is learner.model.encode.weight
    changed = {name for name in before if not torch.equal(before[name], exported[name])}
    constant = {"frozen.weight", "frozen.bias", "nothing", "big", "empty", "mask"}
    assert changed | {"narrow.bias"} == before.keys() - constant  # That one may round back.
    assert exported["norm.num_batches_tracked"] == ROUNDS * STEPS
    assert exported["seen"].tolist() == [True, True, False]


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("algorithm", ["local-sgd", "fedprox", "scaffold", "scaffnew"])
def test_a_model_with_batchnorm_and_ties_matches_the_reference(
    tmp_path, monkeypatch, algorithm, staged
):
    if staged:  # The path of a GPU's tensors, beside that of a CPU's.
        monkeypatch.setattr(staging, "needs_staging", lambda tensor: tensor.dim() != 1)
    exported, _ = federate(tmp_path / "run", Wide, algorithm)
    expected = reference(Wide, algorithm)[0]
    assert_same(exported, expected | {"big": torch.tensor(2**62 + 1)})


@pytest.mark.parametrize("algorithm", ["local-sgd", "fedprox", "scaffold"])
def test_bfloat16_beside_float32_matches_the_reference(tmp_path, algorithm):
    exported, _ = federate(tmp_path / "run", Mixed, algorithm)
    expected = reference(Mixed, algorithm)[0] | {"big": torch.tensor(2**62 + 1)}
    assert_same(exported, expected, 2**-6)


@pytest.mark.parametrize("outer", ["momentum", "nesterov", "adam", "yogi"])
def test_an_outer_optimizer_leaves_a_variance_at_the_clients_mean(tmp_path, outer):
    class Quiet(Wide):
        """Its variance falls so quickly that any momentum would take it below zero."""

        def batch(self):
            self.model.norm.momentum = 0.9
            return tuple(part / 100 for part in super().batch())

        def loss(self, batch):
            loss = super().loss(batch)
            self.variance = self.model.norm.running_var.clone()
            return loss

    exported, learners = federate(tmp_path / "run", Quiet, "local-sgd", outer=outer, outer_lr=1.5)
    expected = weighted_mean([learner.variance for learner in learners])
    assert_same({"": exported["norm.running_var"]}, {"": expected})
    assert (exported["norm.running_var"] >= 0).all()


def hold(server, name, value, change=lambda weight: None, examples=1):
    model = nn.ParameterDict({"weight": nn.Parameter(value.clone())})
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with server.join(name, model, optimizer, examples=examples) as run:
        while not run.finished:
            change(model["weight"].data)
            optimizer.step()
    return model["weight"].detach()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_every_bit_travels(tmp_path, dtype):
    info = torch.finfo(dtype)
    edges = torch.tensor([1 + info.eps, info.tiny, info.tiny * info.eps, 6e4], dtype=dtype)
    value = torch.cat([edges, torch.randn(1000, dtype=torch.float64).to(dtype)])
    with ServerThread(tmp_path / "run", rounds=2, local_steps=1) as server:
        clients = [("alice", value), ("bob", torch.zeros_like(value))]
        found = results([in_thread(hold, server, *client) for client in clients])
        assert all(torch.equal(each, value) for each in (*found, server.model()["weight"]))


def test_updates_below_the_precision_of_bfloat16_add_up(tmp_path):
    one, step = torch.ones(3, dtype=torch.bfloat16), 2.0**-7
    with ServerThread(tmp_path / "run", rounds=16, local_steps=1) as server:
        # The mean change is an eighth of the gap between neighbouring values.
        mover = in_thread(hold, server, "alice", one, lambda weight: weight.add_(step))
        results([mover, in_thread(hold, server, "bob", one, examples=7)])
        assert server.model()["weight"].tolist() == [1 + 2 * step] * 3


def test_tied_weights_travel_once_and_frozen_ones_only_at_the_start(tmp_path):
    class Heavy(Learner):
        def make_model(self):
            model = super().make_model()
            model[1].first, model[1].second = [nn.Parameter(torch.zeros(1000))] * 2
            model[1].frozen = nn.Parameter(torch.zeros(50_000), requires_grad=False)
            return model

    with ServerThread(tmp_path / "run", **settings_for("local-sgd")) as server:
        results([in_thread(take_part, server, Heavy(name)) for name in SIZES])
        totals = server.call(lambda view: view.status().clients)
    trained = 8 * (1000 + 25 + 6)
    assert [client.bytes_up for client in totals] == [
        (ROUNDS + 1) * trained + 8 * 50_000,
        ROUNDS * trained,
    ]
    assert all(client.bytes_down <= (ROUNDS + 1) * trained for client in totals)


def reversed_keys(model):
    for module in model.modules():
        module._parameters = dict(reversed(module._parameters.items()))
    return model


def compiled_inside(model):
    model[0] = torch.compile(model[0], backend="eager")
    return model


def checkpointed(model):
    model[0] = checkpoint_wrapper(model[0])  # A hook renames its `state_dict`.
    return torch.compile(model, backend="eager")


@pytest.mark.parametrize("wrap", [reversed_keys, compiled_inside, checkpointed, nn.DataParallel])
def test_wrappers_and_key_order_make_no_difference(tmp_path, wrap):
    alice, bob = map(Learner, SIZES)
    bob.model = wrap(bob.model)
    with ServerThread(tmp_path / "run", **settings_for("scaffold")) as server:
        other = in_thread(take_part, server, alice)
        with torch.compiler.set_stance("force_eager"):
            take_part(server, bob)
        results([other])
        assert_same(server.model(), reference(Learner, "scaffold")[0])


@pytest.mark.parametrize("algorithm", ["local-sgd", "scaffold"])
@pytest.mark.parametrize("chosen_by", ["coordinator", "client"])
def test_private_layers_train_alone_and_never_leave(tmp_path, monkeypatch, chosen_by, algorithm):
    sent, pack = bytearray(), wire.pack

    def recording(*arguments):
        frame = pack(*arguments)
        sent.extend(frame)
        return frame

    monkeypatch.setattr(wire, "pack", recording)
    private = {"private": ["norm.*", "narrow.*"]}
    settings, options = (private, {}) if chosen_by == "coordinator" else ({}, private)
    start = Wide("alice").model
    with ServerThread(tmp_path / "run", **settings_for(algorithm), **settings) as server:
        learners = results([in_thread(take_part, server, Wide(name), **options) for name in SIZES])
        assert not [name for name in server.model() if name.startswith(("norm", "narrow"))]
    expected = reference(Wide, algorithm, lambda name: name.startswith(("norm", "narrow")))
    for learner, own in zip(learners, expected, strict=True):
        assert_same(learner.model.state_dict(), own | {"big": torch.tensor(2**62 + 1)})
    assert start.encode.weight.detach().numpy().tobytes() in sent
    for model in (start, *(learner.model for learner in learners)):
        assert model.narrow.weight.detach().numpy().tobytes() not in sent


def test_a_round_that_diverges_spoils_no_private_layer_optimizer_or_log(tmp_path):
    def diverge_once(server):
        learner = Learner("bob")
        optimizer = torch.optim.Adagrad(learner.model.parameters(), lr=0.05)
        with server.join("bob", learner.model, optimizer, private=["2.*"]) as run:
            for count, batch in enumerate(run.batches([learner.batch()])):
                optimizer.zero_grad()
                loss = learner.loss(batch) * (torch.nan if count == STEPS else 1)
                loss.backward()
                optimizer.step()
                run.log(loss=loss)
        return learner.model

    with ServerThread(
        tmp_path / "run", **settings_for("local-sgd") | {"rounds": 4}, min_clients=1
    ) as server:
        alice = in_thread(take_part, server, Learner("alice"), private=["2.*"])
        _, model = results([alice, in_thread(diverge_once, server)])
        records = server.rounds()
    assert [list(record.rejected) for record in records] == [[], ["bob"], [], []]
    assert all(record.metrics["loss"] is not None for record in records[2:])
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_state_dir_keeps_private_layers_and_momentum(tmp_path):
    class Heavy(Learner):
        def make_optimizer(self):
            return torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)

    options = {"private": ["2.*"], "state_dir": tmp_path / "state"}
    learners = [Heavy(name) for name in SIZES]
    server = ServerThread(tmp_path / "run", **settings_for("scaffold"))
    for rounds in range(1, ROUNDS + 1):
        server.settings["rounds"] = rounds
        restarted = [Heavy(name) for name in SIZES]
        for new, old in zip(restarted, learners, strict=True):
            new.random = old.random
        with server:
            learners = results(
                [in_thread(take_part, server, each, **options) for each in restarted]
            )
    expected = reference(Heavy, "scaffold", lambda name: name.startswith("2."))
    for learner, own in zip(learners, expected, strict=True):
        assert_same(learner.model.state_dict(), own)


@pytest.mark.slow
def test_one_tensor_above_2_gib(tmp_path):
    count = 2**29 + 2**20
    with ServerThread(tmp_path / "run", clients=1, rounds=1, local_steps=1) as server:
        value = torch.zeros(1).expand(count)

        def mark(weight):
            weight[::1001] = torch.arange(len(weight[::1001]), dtype=torch.float32)

        found = hold(server, "alice", value, mark)
    exported = load_file(tmp_path / "run" / "model.safetensors")["weight"]
    assert exported.nbytes > 2**31
    assert torch.equal(exported, found)
    assert exported[::1001].tolist() == list(range(-(-count // 1001)))
    assert exported.count_nonzero() == count // 1001
