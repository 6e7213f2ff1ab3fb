"""Global BatchNorm: real sites against plain arithmetic, and every kind of layer."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from harness import ServerThread, in_thread, results
from localsgd.simulation import Problem, simulate
from localsgd_client.model.tensors import find_tensors
from localsgd_client.training.batch_norm import BatchNorms
from localsgd_protos import training_pb2 as pb
from support.problems import digits_problem

ROUNDS, STEPS, RATE, EPS = 4, 4, 0.05, 1e-5
EXAMPLES = 12, 20


def rows(site):
    dice = torch.Generator().manual_seed(site)
    inputs = torch.randn(EXAMPLES[site], 3, generator=dice, dtype=torch.float64)
    return inputs * (1 + site) + 2 * site, inputs.sum(1, keepdim=True) + site


def network():
    model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2, momentum=None)).double()
    model[0].weight.data = torch.tensor([[1.0, 0.5, -0.3], [0.2, -1.0, 0.4]], dtype=torch.float64)
    return model


def loss_of(outputs, targets):
    return (outputs.tanh() - targets).square().mean()


def reference():
    """The rule of docs/algorithms.md, without any BatchNorm layer."""
    weights = [each.detach() for each in network().parameters()]
    mean, variance = torch.zeros(2).double(), torch.ones(2).double() + EPS
    own = [(mean, variance)] * 2
    for _ in range(ROUNDS):
        answers = []
        for site, (own_mean, own_variance) in enumerate(own):
            (inputs, targets), seen = rows(site), []
            matrix, scale, bias = local = [each.clone().requires_grad_() for each in weights]
            apart = ((((own_mean - mean) ** 2 / variance).mean() - 0.02) / 0.05).clamp(0, 1)
            for _ in range(STEPS):
                x = inputs @ matrix.T
                seen.append(torch.stack([x.mean(0), x.var(0) + EPS]).detach())
                moments = torch.stack([x.mean(0), (x.var(0, correction=0) + EPS).sqrt()])
                centre, deviation = moments.lerp(moments.detach(), apart)
                standard = (x - centre) / deviation
                y = (standard * own_variance.sqrt() + own_mean - mean) / variance.sqrt()
                slopes = torch.autograd.grad(loss_of(y * scale + bias, targets), local)
                for each, slope in zip(local, slopes, strict=True):
                    each.data -= RATE * slope
            share = len(inputs) / (len(inputs) + 64)
            shares = [share * (1 - share) ** step for step in range(STEPS)]
            now = sum(map(torch.mul, seen, shares)) + (1 - sum(shares)) * torch.stack(own[site])
            own[site] = now[0], now[1]
            answers.append([*(w.detach() for w in local), now[0], now[1] + (own_mean - mean) ** 2])
        pairs = zip(*answers, strict=True)
        *weights, mean, variance = [(12 * first + 20 * second) / 32 for first, second in pairs]
    return [*weights, mean, variance - EPS]


def take_part(server, site, stop_before=None, **options):
    model, (inputs, targets) = network(), rows(site)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    options |= {"examples": EXAMPLES[site], "on_model": lambda seen: seen.train()(inputs + 9)}
    with server.join(f"site-{site}", model, optimizer, **options) as run:
        while not run.finished:
            if run.round == stop_before:
                run.leave()
                break
            model.eval()(inputs)
            optimizer.zero_grad()
            loss_of(model.train()(inputs), targets).backward()
            optimizer.step()
    assert type(model[1]) is nn.BatchNorm1d
    assert vars(model[1]).keys() == vars(network()[1]).keys()
    return model


def test_real_sites_follow_the_rule_through_a_restart(tmp_path):
    def restarting(server):
        take_part(server, 1, stop_before=3, state_dir=tmp_path / "state")
        return take_part(server, 1, state_dir=tmp_path / "state")

    settings = {"rounds": ROUNDS, "local_steps": STEPS, "batch_norm": "global", "min_clients": 2}
    with ServerThread(tmp_path / "run", clients=2, **settings) as server:
        models = results([in_thread(take_part, server, 0), in_thread(restarting, server)])
    for model in models:
        *tensors, batches = model.state_dict().values()
        torch.testing.assert_close(tensors, reference(), rtol=0, atol=1e-10)
        assert batches == ROUNDS * STEPS


def test_the_statistics_become_those_of_the_pooled_data():
    dice = torch.Generator().manual_seed(0)
    parts = [torch.randn(500, 2, generator=dice) * (1 + site) + 3 * site for site in range(4)]
    problem = Problem(
        model=lambda: nn.BatchNorm1d(2, momentum=0.01),
        loss=functional.mse_loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01),
        clients=[(part, part) for part in parts],
        batch_size=None,
    )
    layer = simulate(problem, batch_norm="global", local_steps=10, rounds=2).model
    expected = torch.var_mean(torch.cat(parts), 0)
    torch.testing.assert_close((layer.running_var, layer.running_mean), expected, rtol=0.01, atol=0)


def perceptron():
    return nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))


def test_auto_trains_batch_norm_on_skewed_sites():
    base = digits_problem(perceptron)
    inputs, labels = map(torch.cat, zip(*base.clients, strict=True))
    problem = replace(base, clients=[(inputs[labels == k], labels[labels == k]) for k in range(10)])

    def accuracy(**settings):
        trained = simulate(problem, algorithm="auto", local_steps=5, rounds=15, **settings).model
        return (trained.eval()(inputs).argmax(1) == labels).float().mean()

    assert accuracy() > accuracy(batch_norm="local") + 0.2


def test_a_run_of_one_round_is_a_plain_average():
    problem = digits_problem(perceptron)
    auto, plain = (
        simulate(problem, algorithm=name, rounds=1).model.state_dict()
        for name in ("auto", "local-sgd")
    )
    torch.testing.assert_close(auto, plain)


def test_a_site_that_has_sat_out_still_knows_how_it_lies_apart():
    layer, inputs = nn.BatchNorm1d(3), batch(6400, 3)
    norms = BatchNorms(layer, ())
    for round in (2, 5):
        norms.take_model(pb.Plan(round=round, global_batch_norm=True), diverged=False)
        norms.begin()
        outputs = layer(inputs)
        norms.end()
        layer.running_mean += 7  # By its next round, these belong to other weights.
    torch.testing.assert_close(outputs, inputs, rtol=0.01, atol=0.05)


def test_the_statistics_suit_the_global_model_after_long_rounds():
    """Under Adam, the layer before a BatchNorm drifts far in ways that the loss cannot see."""
    base = digits_problem(perceptron)
    inputs, labels = map(torch.cat, zip(*base.clients, strict=True))
    clients = [(inputs[site::2] + 3 * site, labels[site::2]) for site in range(2)]
    problem = replace(base, clients=clients, optimizer=lambda m: torch.optim.Adam(m.parameters()))
    trained = simulate(problem, algorithm="auto", local_steps=100, rounds=4).model
    inputs, labels = map(torch.cat, zip(*clients, strict=True))
    stored, exact = (
        (trained.train(mode)(inputs).argmax(1) == labels).float().mean() for mode in (False, True)
    )
    assert stored > exact - 0.1


class Activated(nn.BatchNorm2d):
    """Like timm's BatchNormAct2d, it calls the function itself, and then does more."""

    def forward(self, x):
        statistics = self.running_mean, self.running_var
        arguments = self.weight, self.bias, self.training, self.momentum, self.eps
        return functional.batch_norm(x, *statistics, *arguments).relu_()


class Unpacking(nn.BatchNorm1d):
    """Like the layers for point clouds, it takes something other than a tensor."""

    def forward(self, cloud):
        return super().forward(cloud["features"])


def in_second_round(layer, inputs, private=()):
    """Train for a round, whose global statistics then turn out to differ from the site's."""
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    norms = BatchNorms(layer, find_tensors(layer, private)[1])
    norms.take_model(pb.Plan(round=1, global_batch_norm=True), diverged=False)
    norms.begin()
    for _ in range(10):
        layer(inputs)
    norms.end()
    if layer.running_mean is not None:
        layer.running_mean += 1
        layer.running_var *= 2
    norms.take_model(pb.Plan(round=2, global_batch_norm=True), diverged=False)
    norms.begin()
    return norms


def batch(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 2 + 1


@pytest.mark.parametrize(
    ("layer", "inputs"),
    [
        (nn.BatchNorm1d(3, affine=False), batch(2000, 3)),
        (nn.BatchNorm2d(3, momentum=None).requires_grad_(False), batch(20, 3, 10, 10)),
        (nn.BatchNorm3d(3), batch(20, 3, 5, 5, 4)),
        (nn.SyncBatchNorm(3), batch(2000, 3)),
        (Activated(3), batch(20, 3, 10, 10)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_training_computes_the_function_that_is_evaluated(layer, inputs):
    in_second_round(layer, inputs)
    expected = copy.deepcopy(layer).eval()(inputs)
    torch.testing.assert_close(layer(inputs), expected, rtol=0, atol=2e-3)
    torch.testing.assert_close(layer(3 * inputs + 5), expected, rtol=0, atol=2e-3)


def test_a_subclass_may_take_any_input():
    in_second_round(layer := Unpacking(3), cloud := {"features": batch(2000, 3)})
    expected = copy.deepcopy(layer).eval()(cloud)
    torch.testing.assert_close(layer(cloud=cloud), expected, rtol=0, atol=2e-3)


def test_private_statistics_have_no_offset_and_come_from_the_first_batches():
    layer, inputs = nn.BatchNorm1d(3), batch(6400, 3)
    norms = in_second_round(layer, inputs, ["running_*"])
    plain = copy.deepcopy(layer)
    for drift in range(10):
        torch.testing.assert_close(layer(inputs + drift), plain(inputs + drift))
    norms.end()
    torch.testing.assert_close(layer.running_mean, inputs.mean(0), rtol=0, atol=0.02)


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(3).eval(),
        nn.BatchNorm1d(3, track_running_stats=False),
        nn.BatchNorm1d(3, momentum=0),
    ],
    ids=["eval", "untracked", "no momentum"],
)
def test_layers_that_gather_no_statistics_are_left_alone(layer):
    norms = in_second_round(layer, inputs := batch(8, 3))
    plain = copy.deepcopy(layer)
    assert torch.equal(layer(inputs), plain(inputs))
    norms.end()
    torch.testing.assert_close(layer.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_copy_made_during_a_round_is_an_ordinary_layer():
    in_second_round(layer := nn.BatchNorm1d(3), inputs := batch(8, 3))
    with pytest.raises(ValueError, match="expected 2D or 3D"):
        layer(inputs[0])
    stored = pickle.dumps(layer)
    assert b"localsgd" not in stored
    for twin in pickle.loads(stored), copy.deepcopy(layer):
        assert type(twin) is nn.BatchNorm1d
        assert vars(twin).keys() == vars(nn.BatchNorm1d(3)).keys()
        assert twin.momentum == 0.1
        torch.testing.assert_close(twin.state_dict(), layer.state_dict())


def autocast(model):
    return torch.autocast("cpu", torch.bfloat16)(model.forward)


@pytest.mark.parametrize(
    ("wrap", "tolerance"),
    [
        (lambda model: lambda x: checkpoint(model, x, use_reentrant=False), 1e-6),
        (lambda model: lambda x: checkpoint(model, x, use_reentrant=True), 1e-4),
        (autocast, 0.05),
        pytest.param(
            lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
            1e-5,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["checkpoint", "reentrant", "autocast", "compile"],
)
def test_gradients_and_statistics_are_the_same_however_the_model_is_run(wrap, tolerance):
    found = []
    for wrapper in wrap, lambda model: model:
        torch.manual_seed(0)
        model, inputs = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), batch(50, 3)
        forward = wrapper(model)
        forward(inputs.requires_grad_())  # It may be compiled before the site joins.
        norms = in_second_round(model[1], model[0](inputs).detach())
        for _ in range(10):
            forward(inputs).float().sin().mean().backward()
        norms.end()
        found.append([*(each.grad for each in model.parameters()), *list(model.buffers())[:2]])
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)
