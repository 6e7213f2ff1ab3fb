"""Every way of stepping gets what the algorithm's term in the loss would give."""

import pytest
import torch
from accelerate import Accelerator
from torch import nn

from harness import ServerThread, in_thread, results
from localsgd_client.training.optimizers import drop_momentum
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
)


class Closure(Learner):
    def step(self):
        batch = self.batch()

        def closure():
            self.optimizer.zero_grad()
            loss = self.objective(self.loss(batch))
            loss.backward()
            return loss

        self.call(closure)

    def call(self, closure):
        self.optimizer.step(closure=closure)


class LineSearch(Closure):
    def make_optimizer(self):
        return torch.optim.LBFGS(self.model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def begin_reference_round(self):
        self.optimizer.state.clear()

    def call(self, closure):
        losses, note = [], self.note_gradient

        def noting_only_the_first():
            losses.append(closure())
            self.note_gradient = lambda loss: None
            return losses[-1]

        assert self.optimizer.step(noting_only_the_first) == losses[0]
        self.note_gradient = note


class GroupsAndSchedule(Learner):
    def make_optimizer(self):
        groups = [
            {"params": self.model[0].parameters(), "lr": 0.01, "momentum": 0.5},
            {"params": self.model[2].parameters(), "weight_decay": 0.1},
        ]
        optimizer = torch.optim.SGD(groups, lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return optimizer

    def step(self):
        super().step()
        self.scheduler.step()


class Accumulation(Learner):
    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def step(self):
        for _ in range(2):
            loss = self.loss(self.batch()) / 2
            self.note_gradient(loss)
            (loss + self.term() / 2).backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)


class MissingGradients(Learner):
    def loss(self, batch):
        self.calls += 1
        if self.calls % 2:
            return super().loss(batch)
        return self.model[0](batch[0]).square().mean()


class SparseGradients(Learner):
    def make_model(self):
        return nn.Sequential(nn.Embedding(30, 3, sparse=True), nn.Linear(3, 1))

    def batch(self):
        return torch.randint(SIZES[self.name], (4,), generator=self.random), len(self.name)


class SparseAdam(SparseGradients):
    def make_model(self):
        return nn.Embedding(30, 1, sparse=True)

    def make_optimizer(self):
        return torch.optim.SparseAdam(self.model.parameters(), lr=0.05)

    def step(self):
        self.optimizer.zero_grad()
        self.objective(self.loss(self.batch())).backward()
        if not self.model.weight.grad.is_sparse:  # The reference's term touches every row.
            rows = torch.arange(30)[None]
            self.model.weight.grad = torch.sparse_coo_tensor(
                rows, self.model.weight.grad, check_invariants=True
            )
        self.optimizer.step()

    def loss(self, batch):
        # Rows that are all in use, so that a lazy update and a full one agree.
        return super().loss((torch.cat([batch[0], torch.arange(30)]), batch[1]))


class TensorRate(Learner):
    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=torch.tensor(0.05, dtype=self.dtype))


class Maximising(Learner):
    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.05, maximize=True)

    def objective(self, loss):
        return -super().objective(loss)


class TwoOptimizers(Learner):
    def make_optimizer(self):
        first, second = self.model[0].parameters(), self.model[2].parameters()
        return [torch.optim.Adam(first, lr=0.01), torch.optim.SGD(second, lr=0.05)]

    def step(self):
        self.model.zero_grad()
        self.objective(self.loss(self.batch())).backward()
        for optimizer in self.optimizer:
            optimizer.step()


class Subclass(Learner):
    class Shrinking(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            self.param_groups[0]["params"][0].data.mul_(0.99)

    def make_optimizer(self):
        super().make_optimizer()  # From now on, the hooks fire in SGD's own `step` too.
        return self.Shrinking(self.model.parameters(), lr=0.05)


class Wrapped(Learner):
    def make_optimizer(self):
        return Accelerator(cpu=True).prepare(super().make_optimizer())


class Compiled(Learner):
    def step(self):
        self.optimizer.zero_grad()
        self.objective(self.loss(self.batch())).backward()
        torch.compile(lambda: self.optimizer.step(), backend="eager")()


class Scaled(Learner):
    """Every other attempt overflows, and must count as no step at all."""

    dtype, fused, unscale = torch.float32, False, False

    def make_optimizer(self):
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        return torch.optim.SGD(self.model.parameters(), lr=0.05, fused=self.fused)

    def step(self):
        self.attempt(self.model[2].bias.sum() * torch.inf)
        self.attempt(self.objective(self.loss(self.batch())))

    def attempt(self, loss):
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        if self.unscale:
            self.scaler.unscale_(self.optimizer)
        self.scaler.step(self.optimizer)
        self.scaler.update()


class Fused(Scaled):
    fused = True


class FusedAndUnscaled(Fused):
    unscale = True


KINDS = [
    Learner, Closure, LineSearch, GroupsAndSchedule, Accumulation, MissingGradients,
    SparseGradients, SparseAdam, TensorRate, Maximising, TwoOptimizers, Subclass, Wrapped, Scaled,
    Fused, FusedAndUnscaled,
]  # fmt: skip


# Under plain SGD, `scaffnew` works from the steps' rates, and not from their gradients.
CASES = [
    *((kind, algorithm) for kind in KINDS for algorithm in ("fedprox", "scaffold")),
    *((kind, "scaffnew") for kind in (Learner, GroupsAndSchedule, TensorRate, Maximising, Fused)),
    *((kind, "local-sgd") for kind in (LineSearch, SparseAdam, Fused)),
]


@pytest.mark.parametrize(("kind", "algorithm"), CASES)
def test_matches_the_term_in_the_loss(tmp_path, kind, algorithm):
    tolerance = 1e-9 if kind.dtype == torch.float64 else 2e-6
    exported, learners = federate(tmp_path / "run", kind, algorithm)
    assert_same(exported, reference(kind, algorithm)[0], tolerance)
    for learner in learners:
        assert_same(learner.model.state_dict(), exported, 0)


@pytest.mark.parametrize("algorithm", ["fedprox", "scaffold"])
def test_the_terms_are_large_enough_to_be_missed(algorithm):
    plain, corrected = (reference(Learner, each)[0] for each in ("local-sgd", algorithm))
    assert (plain["0.weight"] - corrected["0.weight"]).abs().max() > 1e-3


@pytest.mark.slow
def test_a_compiled_step(tmp_path):
    with ServerThread(tmp_path / "run", **settings_for("fedprox")) as server:
        bob = in_thread(take_part, server, Learner("bob"))
        take_part(server, Compiled("alice"))
        results([bob])
        assert_same(server.model(), reference(Learner, "fedprox")[0])


def test_skipped_steps_are_not_reported(tmp_path):
    with ServerThread(tmp_path / "run", **settings_for("fednova")) as server:
        results([in_thread(take_part, server, Fused(name)) for name in SIZES])
        steps = [client.steps for record in server.rounds() for client in record.clients]
    assert steps == [STEPS] * 2 * ROUNDS


def test_a_step_that_raises_does_not_disturb_the_next(tmp_path):
    class Stumbling(Subclass):
        def step(self):
            with pytest.raises(ZeroDivisionError):
                self.optimizer.step(lambda: 1 / 0)
            super().step()

    exported, _ = federate(tmp_path / "run", Stumbling, "scaffold")
    assert_same(exported, reference(Subclass, "scaffold")[0])


def test_a_parameter_frozen_during_the_run_is_not_corrected(tmp_path):
    class Freezing(Learner):
        def step(self):
            self.calls += 1
            if self.calls == STEPS + 1:
                self.frozen_at = self.model[0].weight.requires_grad_(False).clone()
            super().step()

    exported, (alice, _) = federate(tmp_path / "run", Freezing, "scaffold")
    assert torch.equal(exported["0.weight"], alice.frozen_at)


class Quantised(torch.Tensor):
    """Like the state of torchao's low-bit optimizers, it can be written only by a copy."""

    def __new__(cls, codes):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        self.codes = codes
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        assert function is torch.ops.aten.copy_.default
        args[0].codes.copy_(args[1])
        return args[0]


def test_a_quantised_momentum_is_dropped_and_a_private_one_kept():
    shared, private = nn.Linear(2, 2).parameters()
    optimizer = torch.optim.Adam([shared, private])
    for each in (shared, private):
        optimizer.state[each]["exp_avg"] = Quantised(torch.ones_like(each, dtype=torch.int8))
    drop_momentum([optimizer], [private])
    assert not optimizer.state[shared]["exp_avg"].codes.any()
    assert optimizer.state[private]["exp_avg"].codes.all()
