"""`auto` under Adam, when each site has input columns that no other site's data reaches."""

from dataclasses import replace

import pytest
import torch
from torch import nn, optim

from harness import ServerThread, in_thread, results
from localsgd.simulation import Problem, simulate
from localsgd_client.training.optimizers import decays_through_gradients
from localsgd_common.update import controls

TERMS = {"algorithm": "auto", "local_steps": 10}


def own_columns(decay, elsewhere=0.0):
    dice = torch.Generator().manual_seed(0)
    rows = torch.randn(4, 100, 12, generator=dice, dtype=torch.float64)
    rows *= torch.eye(4).clamp(min=elsewhere).repeat_interleave(3, 1)[:, None]
    truth = torch.randn(12, 1, generator=dice, dtype=torch.float64)

    def model():
        layer = nn.Linear(12, 1, bias=False, dtype=torch.float64)
        nn.init.constant_(layer.weight, 0.1)
        return layer

    return Problem(
        model=model,
        loss=nn.functional.mse_loss,
        optimizer=lambda model: optim.Adam(model.parameters(), 0.02, weight_decay=decay),
        clients=list(zip(rows, rows @ truth, strict=True)),
        batch_size=None,
        evaluate=lambda model: {"error": (model.weight.T - truth).norm() / truth.norm()},
    )


def test_the_other_sites_weight_decay_does_not_undo_what_one_site_learns():
    assert simulate(own_columns(1e-4), rounds=60, **TERMS).metrics["error"] < 0.1


def test_small_but_real_gradients_are_still_corrected():
    problem = own_columns(0, elsewhere=0.001)
    shifted = [
        (rows, targets + rows.sum(1, keepdim=True) * site)
        for site, (rows, targets) in enumerate(problem.clients)
    ]
    rows, targets = map(torch.cat, zip(*shifted, strict=True))
    best = torch.linalg.lstsq(rows, targets).solution
    result = simulate(replace(problem, clients=shifted), rounds=80, **TERMS)
    assert (result.model.weight.T - best).norm() < 0.05 * best.norm()


def test_no_weight_is_spared_in_a_secure_sum(monkeypatch):
    def final(**terms):
        return simulate(own_columns(0), rounds=4, **TERMS, **terms).model.weight

    spared, secure = final(), final(secure_aggregation=True)
    monkeypatch.setattr(controls, "UNREACHED_BELOW", 0)
    assert not torch.allclose(spared, final())
    assert torch.equal(secure, final(secure_aggregation=True))


@pytest.mark.parametrize("decay", [0, 1e-4])
def test_real_sites_spare_the_same_weights_as_simulated_ones(tmp_path, decay):
    problem = own_columns(decay)

    def train(index):
        model, (rows, targets) = problem.model(), problem.clients[index]
        optimizer = problem.optimizer(model)
        with server.join(f"client-{index}", model, optimizer, examples=len(rows)) as run:
            for _ in run.batches([None]):
                optimizer.zero_grad()
                problem.loss(model(rows), targets).backward()
                optimizer.step()
        return model.weight

    with ServerThread(tmp_path / "run", clients=4, rounds=5, **TERMS) as server:
        real, *_ = results([in_thread(train, index) for index in range(4)])
    torch.testing.assert_close(real, simulate(problem, rounds=5, **TERMS).model.weight)


def test_decay_that_bypasses_the_gradients_is_told_apart():
    def decays(kind, **options):
        return decays_through_gradients([kind([nn.Parameter(torch.ones(1))], **options)])

    assert decays(optim.Adam, weight_decay=0.1) and decays(optim.RMSprop, weight_decay=0.1)
    assert not (decays(optim.Adam) or decays(optim.AdamW))
    assert not decays(optim.NAdam, weight_decay=0.1, decoupled_weight_decay=True)
