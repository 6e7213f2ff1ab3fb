"""What cannot be trained rightly is refused with the reason, and the client can try again."""

import copy

import pytest
import torch
from torch import nn

import localsgd
from harness import ServerThread, in_thread, wait_for


def network(width=3):
    torch.manual_seed(0)
    return nn.ModuleDict({"body": nn.Linear(2, width), "head": nn.Linear(width, 1)})


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def having(**tensors):
    model = network()
    for name, tensor in tensors.items():
        register = (
            model.register_parameter if isinstance(tensor, nn.Parameter) else model.register_buffer
        )
        register(name, tensor)
    return model


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"calls": 1}


def with_a_view():
    model = network()
    model.turned = nn.Parameter(model.body.weight.detach().t())
    return model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It never has a client, so every test can use it."""
    with ServerThread(tmp_path_factory.mktemp("refusals") / "run", algorithm="fedprox") as server:
        yield server


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.LazyLinear(2), "`weight` is lazy"),
        (lambda: nn.Linear(2, 2, device="meta"), "`weight` is on the meta device"),
        (lambda: having(z=nn.Parameter(torch.ones(2) * 1j)), "`z` is complex64"),
        (lambda: having(graph=torch.eye(2).to_sparse()), "`graph` is torch.sparse_coo"),
        (lambda: WithExtraState(2, 2), "`_extra_state` is no parameter or buffer"),
        (lambda: having(min_val=torch.tensor(torch.inf)), "`min_val` is an observer's"),
        (with_a_view, "`body.weight` and `turned` are different tensors on the same memory"),
        (lambda: network().requires_grad_(False), "no trainable parameters"),
    ],
)
def test_models(server, make, reason):
    model = make()
    with pytest.raises(localsgd.ModelError, match=reason):
        server.join("alice", model, sgd(model))


def test_a_shared_view_of_a_private_tensor(server):
    model = network()
    model.register_buffer("peek", model.head.weight.detach()[0])
    with pytest.raises(localsgd.ModelError, match="on the same memory"):
        server.join("alice", model, sgd(model), private=["head.*"])


def schedule_free(model):
    return torch.optim.SGD([{"params": model.parameters(), "train_mode": True}], lr=0.1)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda model: sgd(copy.deepcopy(model)), "holds none of the parameters"),
        (lambda model: sgd(nn.Sequential(model, nn.Linear(1, 7))), r"not the model's.*\(7, 1\)"),
        (lambda model: sgd(model.head), "list of all the optimizers.*`body.bias`; `body.weight`"),
        (lambda model: [sgd(model), sgd(model.head)], "corrected twice"),
        (lambda model: model.parameters(), "steps of a generator cannot be followed"),
        (schedule_free, "keeps its own copy of the weights"),
    ],
)
def test_optimizers(server, make, reason):
    model = network()
    with pytest.raises(localsgd.ModelError, match=reason):
        server.join("alice", model, make(model))


@pytest.mark.parametrize("pattern", ["haed.*", "head", "module.head.*"])
def test_a_private_pattern_that_matches_nothing(server, pattern):
    model = network()
    with pytest.raises(localsgd.SettingsError, match=r"matches no tensor; did you mean `head\.\*`"):
        server.join("alice", model, sgd(model), private=["body.bias", pattern])


def test_private_lets_odd_tensors_stay_and_views_of_a_flat_vector_are_fine(tmp_path):
    model = having(graph=torch.eye(2).to_sparse(), phase=torch.ones(2) * 1j)
    model.extra = WithExtraState(1, 1)
    nn.utils.vector_to_parameters(torch.arange(15.0), model.parameters())
    optimizer = sgd(model)
    with ServerThread(tmp_path / "run", clients=1, rounds=1, local_steps=1) as server:
        with server.join("alice", model, optimizer, private=["graph", "phase", "*._extra_state"]):
            optimizer.step()
        assert server.model().keys() == dict(model.named_parameters()).keys()


def test_clients_that_differ_are_told_how(tmp_path):
    def frozen_at(value):
        return having(base=nn.Parameter(torch.full((2,), value), requires_grad=False))

    broadcastable, renamed = frozen_at(1.0), frozen_at(1.0)
    broadcastable.body.bias = nn.Parameter(torch.zeros(1))
    renamed.tail = renamed.pop("head")
    cases = {
        "`base` is frozen at other values": frozen_at(2.0),
        r"`body.bias` has shape \(1,\), not \(3,\)": broadcastable,
        "`head.bias` is missing.*`tail.bias` is not in the run's model": renamed,
        "`body.bias` is float64, not float32": frozen_at(1.0).double(),
    }
    with ServerThread(tmp_path / "run") as server:
        first = frozen_at(1.0)
        waiting = in_thread(server.join, "alice", first, sgd(first))
        wait_for(lambda: server.events("joined"))
        for reason, model in cases.items():
            with pytest.raises(localsgd.ModelError, match=reason):
                server.join("bob", model, sgd(model))
        model = frozen_at(1.0)
        server.join("bob", model, sgd(model)).leave()
        waiting.result().leave()


def test_one_optimizer_is_in_one_run_at_a_time(tmp_path):
    model = network()
    optimizer = sgd(model)
    with ServerThread(tmp_path / "run", clients=1, rounds=1, local_steps=2) as server:
        with (
            pytest.raises(localsgd.ModelError, match="already in a run"),
            server.join("alice", model, optimizer),
        ):
            server.join("bob", model, optimizer)
        with server.join("alice", model, optimizer) as run:
            optimizer.step()
            assert not run.finished
            optimizer.step()
            assert run.finished


def unfreeze(model):
    model.body.weight.requires_grad_(True).grad = torch.ones(3, 2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (unfreeze, "`body.weight` was frozen at `join` and has changed"),
        (lambda model: model.body.bias.add_(1), "`body.bias` was frozen"),
        (lambda model: model.double(), r"was float32 \(1,\) at `join`, and is now float64"),
        (lambda model: model.update({"head": nn.Linear(3, 1)}), "replaced or removed"),
        (
            lambda model: setattr(model.head, "bias", nn.Parameter(torch.ones(1))),
            "`head.bias` was replaced",
        ),
    ],
)
def test_a_model_that_changes_during_the_run(tmp_path, change, reason):
    model = network()
    model.body.requires_grad_(False)
    optimizer = sgd(model)
    with (
        ServerThread(tmp_path / "run", clients=1, local_steps=1) as server,
        server.join("alice", model, optimizer) as run,
    ):
        for _ in range(3):
            optimizer.step()
        change(model)
        with pytest.raises(localsgd.ModelError, match=reason):
            optimizer.step()
        assert run.round == 3
        run.leave()
