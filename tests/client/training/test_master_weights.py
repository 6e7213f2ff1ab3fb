"""An optimizer that steps from its own copy of the weights still takes each average."""

import pytest
import torch

from harness import ServerThread, in_thread, results
from localsgd_client.training.master_weights import master_keys, masters_following


class MasterSGD(torch.optim.Optimizer):
    def __init__(self, parameters, lr, eager=False):
        super().__init__(parameters, {"lr": lr})
        for each in self.param_groups[0]["params"] if eager else ():
            self.state[each]["master"] = each.detach().float().clone()

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for each in group["params"]:
            master = self.state[each].setdefault("master", each.float().clone())
            each.copy_(master.sub_(each.grad.float(), alpha=group["lr"]))


def train(server, start, make, leaves_at=None, **options):
    model = torch.nn.ParameterList([torch.full((2,), start)])
    optimizer = make(model.parameters(), lr=0.125)
    name = options.pop("name", f"site{start:.0f}")
    with server.join(name, model, optimizer, **options) as run:
        for _ in run.batches([0]):
            model[0].grad = model[0].detach() * start + 1
            optimizer.step()
            if run.step == leaves_at:
                run.leave()
    return model[0].detach()


@pytest.mark.parametrize("eager", [False, True])
def test_master_weights_give_the_model_of_plain_sgd(tmp_path, eager):
    def final(folder, make):
        with ServerThread(tmp_path / folder, clients=2, rounds=3, local_steps=2) as server:
            return results(in_thread(train, server, start, make) for start in (1.0, 3.0))

    found = final("masters", lambda *given, lr: MasterSGD(*given, lr, eager))
    torch.testing.assert_close(found, final("plain", torch.optim.SGD))


def test_saved_master_weights_take_the_rounds_that_the_site_missed(tmp_path):
    def final(folder, make):
        with ServerThread(tmp_path / folder, clients=1, rounds=4, local_steps=2) as server:
            train(server, 1.0, make, 3, name="a", state_dir=tmp_path)
            train(server, 2.0, make, 5, name="a")
            return train(server, 3.0, make, name="a", state_dir=tmp_path)

    torch.testing.assert_close(final("masters", MasterSGD), final("plain", torch.optim.SGD))


def test_a_master_keeps_its_extra_bits_where_the_average_changes_nothing():
    weights = torch.ones(2, dtype=torch.bfloat16)
    optimizer = MasterSGD([weights], lr=2**-12)
    weights.grad = torch.ones_like(weights)
    optimizer.step()
    with masters_following([optimizer]):
        weights[0] = 3
    assert optimizer.state[weights]["master"].tolist() == [3, 1 - 2**-12]


@pytest.mark.parametrize(("start", "gradient", "lr"), [(1, 1, 0.1), (0, 0, 0.1), (1, 1, 0)])
def test_moments_are_not_taken_for_master_weights(start, gradient, lr):
    class OwnAdam(torch.optim.Adam):
        pass

    weights = torch.full((2,), float(start))
    optimizer = OwnAdam([weights], lr=lr)
    weights.grad = torch.full_like(weights, gradient)
    optimizer.step()
    assert master_keys(optimizer) == []


def test_an_anchor_that_equals_the_first_weights_stays_when_a_site_joins_late(tmp_path):
    class Anchored(torch.optim.SGD):
        def __init__(self, parameters, lr):
            super().__init__(parameters, lr)
            (weights,) = self.param_groups[0]["params"]
            anchors.append(self.state[weights].setdefault("start", weights.detach().clone()))

    anchors = []
    with ServerThread(tmp_path / "run", clients=1, rounds=4, local_steps=2) as server:
        train(server, 1.0, Anchored, 5, name="a")
        train(server, 1.0, Anchored, name="a")
    assert [anchor.tolist() for anchor in anchors] == [[1, 1], [1, 1]]
