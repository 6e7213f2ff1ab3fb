"""Sites that are sharded, replicated or plain, and what each of them does in a scenario.

As a script this is one of four ranks. Under torchrun it plays its own; otherwise it forks all four,
which saves importing torch four times.
"""

import json
import multiprocessing
import os
import resource
import signal
import sys
from functools import partial
from unittest import mock

import torch
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import localsgd
from localsgd_client.model import staging
from localsgd_client.trainer_run import TrainerRun
from localsgd_client.training.spread import Shards, Spread
from support.federation import SIZES, Learner

THIRD_SITE = {"carol": 12}
MESHES = {}
"""Empty in a process that is no rank, where every site is therefore plain."""


class Net(nn.Module):
    """Five rows give uneven shards, and one row gives empty ones."""

    def __init__(self):
        super().__init__()
        self.first, self.left, self.right = nn.Linear(4, 5), nn.Linear(5, 5), nn.Linear(5, 5)
        self.norm, self.head = nn.Identity(), nn.Linear(5, 1)
        self.right.weight = self.left.weight
        self.left.bias.requires_grad_(False)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += self.training
        return self.head(self.norm(self.right(self.left(self.first(x).tanh()).tanh())))


class Site(Learner):
    """Each rank takes its share of every batch."""

    def __init__(self, name, mesh=None):
        self.mesh = MESHES.get(mesh)
        super().__init__(name)

    def make_model(self):
        return Net()

    def make_optimizer(self):
        if self.mesh:
            self.spread()
        return self.optimizer_for(self.model.parameters())

    def optimizer_for(self, parameters):
        return torch.optim.SGD(parameters, lr=0.05, momentum=0.5)

    def spread(self, **options):
        for module in (self.model.first, self.model):
            fully_shard(module, mesh=self.mesh, **options)

    def batch(self):
        if not self.mesh:
            return super().batch()
        ranks = self.mesh.mesh.flatten().tolist()
        return [part[ranks.index(distributed.get_rank()) :: len(ranks)] for part in super().batch()]

    def weights(self):
        return whole(getattr(self.model, "module", self.model).state_dict())

    def score(self, model):
        """This is lowest after the first round, whatever the weights."""
        self.scored = model(torch.ones(2, 4, dtype=self.dtype))
        return {"loss": abs(int(model.calls) - 3), "output": self.scored.mean()}

    def join(self, address, **options):
        options = {"examples": SIZES[self.name], "name": self.name, "insecure": True} | options
        return localsgd.join(address, self.model, self.optimizer, **options)

    def train(self, address, until=None, **options):
        with self.join(address, **options) as run:
            while not run.finished:
                self.step()
                if run.round == until:
                    self.step()  # Leaving undoes it.
                    run.leave()
                    break
        self.run = run
        return self.weights()


class Replicated(Site):
    def spread(self):
        group = self.mesh.get_group()
        self.model = nn.parallel.DistributedDataParallel(self.model, process_group=group)


class Adam(Site):
    def optimizer_for(self, parameters):
        return torch.optim.AdamW(parameters, lr=0.02)


class OwnState(Site):
    """Its optimizer keeps a plain tensor, which may differ from rank to rank."""

    def step(self):
        super().step()
        self.optimizer.state[self.model.first.weight]["own"] = torch.ones(2)


class Unusual(Site):
    """Cut by columns, recomputed, and left unsharded even after the backward pass."""

    def spread(self):
        self.model.head = checkpoint_wrapper(self.model.head)
        by_columns = lambda parameter: Shard(1) if parameter.shape == (5, 4) else None  # noqa: E731
        super().spread(shard_placement_fn=by_columns, reshard_after_forward=False)

    def step(self):
        super().step()
        with torch.no_grad():
            self.score(self.model.eval())
        self.model.train()
        if self.mesh:  # As after a validation; the next forward pass must not use these copies.
            assert not isinstance(self.model.first.weight, DTensor)


class Clipped(Adam):
    """It is built without memory, and clips the gradient of two batches, which it sums alone."""

    def spread(self):
        values = self.model.state_dict()
        with torch.device("meta"):
            self.model = Net().to(self.dtype)
        super().spread()
        self.model.to_empty(device="cpu")
        set_model_state_dict(self.model, values, options=StateDictOptions(full_state_dict=True))

    def step(self):
        self.optimizer.zero_grad()
        for is_last in (False, True):
            if self.mesh:
                self.model.set_requires_gradient_sync(is_last)
            self.loss(self.batch()).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()


class OnlyHead(Site):
    """All but the first rank hold no trainable value."""

    def make_model(self):
        model = Net().requires_grad_(False)
        model.head.requires_grad_(True)
        return model


class Freezing(Adam):
    """It stops training its head, of which some ranks hold nothing."""

    def step(self):
        super().step()
        self.optimizer.param_groups[1]["lr"] = 0.0

    def optimizer_for(self, parameters):
        *body, weight, bias = parameters
        return super().optimizer_for([{"params": body}, {"params": [weight, bias]}])


class Normalised(Site):
    """BatchNorm depends on the batch, so here each rank has all of it."""

    batch = Learner.batch

    def make_model(self):
        model = Net()
        model.norm = nn.BatchNorm1d(5)
        return model


class MixedPrecision(Site):
    dtype = torch.float32

    def spread(self):
        super().spread(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


class Spoiled(Adam):
    """Its fifth step is not finite."""

    def loss(self, batch):
        self.calls += 1
        return super().loss(batch) * (torch.nan if self.calls == 5 else 1)


def whole(tensors):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v.clone() for k, v in tensors.items()}


def beside_ddp(folder, address):
    """The even ranks are one site and the odd ones another, so on two nodes each spans both."""
    if distributed.get_rank() % 2 == 0:
        return Site("bob", "pair").train(address)
    return Replicated("carol", "pair").train(address)


def training(kind, mesh, **options):
    return lambda folder, address: kind("bob", mesh).train(address, **options)


def as_on_a_device(play):
    """Take the path of tensors on an accelerator, which travel through copies in host memory."""
    return mock.patch.object(staging, "needs_staging", lambda _: bool(MESHES))(play)


def reporting(folder, address):
    """What the site tells the coordinator of its optimizer, beside its weights."""
    told, pool = [], Shards.pool if MESHES else Spread.pool

    def noting(spread, report, optimizers):
        pool(spread, report, optimizers)
        told.append(torch.tensor([report.gradient_scale, *report.idle], dtype=torch.float64))

    with mock.patch.object(Shards if MESHES else Spread, "pool", noting):
        weights = Freezing("bob", "square").train(address)
    assert [len(each) for each in told] == [1, 3, 3, 3] and told[0][0] > 0
    return {"weights": weights, "told": told}


def looking(folder, address):
    """What `evaluate` and `on_model` see, and what `load_best` brings back."""
    site, seen = Site("bob", "four"), []

    def on_model(model):
        seen.append(whole(model.state_dict()))
        site.score(model)

    last = site.train(address, evaluate=site.score, on_model=on_model, keep_best=True)
    site.run.load_best()
    return {"seen": seen, "last": last, "best": site.weights()}


def restarting(kind, folder, address, later=None):
    """Leave, and come back as a new process on another mesh, with all that `state_dir` keeps."""
    options = {"state_dir": folder, "private": ["first.*"], "keep_best": True}
    site = kind("bob", "square")
    left = site.train(address, None if later else 2, evaluate=site.score, **options)
    site = kind("bob", "four")
    last = site.train(later or address, evaluate=site.score, **options)
    site.run.load_best()
    return {"left": left, "last": last, "best": site.weights()}


def shrinking(folder, address):
    """Four ranks leave, and only the even ones come back."""
    Adam("bob", "four").train(address, 2, state_dir=folder)
    is_back = not MESHES or distributed.get_rank() % 2 == 0
    last = [Adam("bob", "pair").train(address, state_dir=folder) if is_back else None]
    if MESHES:
        distributed.broadcast_object_list(last)
    return last[0]


def without_memory(site, model):
    Site.spread(site)
    model.to_empty(device="meta")


def refused(spread, **options):
    def play(folder, address):
        kind = type("Refused", (Site,), {"spread": lambda site: spread(site, site.model)})
        return kind("bob", "square").train(address, **options)

    return play


def tensor_parallel(site, model):
    parallelize_module(model, site.mesh["shard"], {"first": ColwiseParallel()})


def both_parallel(site, model):
    tensor_parallel(site, model)
    fully_shard(model, mesh=site.mesh["replicate"])


def first_fsdp(site, model):
    site.model = FullyShardedDataParallel(model, device_id="cpu", use_orig_params=True)


def other_frozen_values(site, model):
    model.left.bias.data += distributed.get_rank()
    Site.spread(site)


def with_lbfgs(site, model):
    Site.spread(site)
    site.optimizer_for = torch.optim.LBFGS


def changing_frozen(folder, address):
    site = Site("bob", "four")

    def change(model):
        if distributed.get_rank() == 2:
            model.left.bias.to_local().add_(1)

    return site.train(address, on_model=change)


def deserted(folder, address):
    site = Site("bob", "four")
    with site.join(address) as run:
        while distributed.get_rank() != 2 and not run.finished:
            site.optimizer.step()
        run.leave()


def with_other_group(folder, address):
    return Site("bob", "four").train(address, process_group=MESHES["pair"].get_group())


def under_a_trainer(folder, address):
    site, callback = Site("bob", "four"), TrainerRun(address, name="bob", insecure=True)
    callback._join(site.model, [site.optimizer], None, 4, None)


def personalized(folder, address):
    localsgd.personalize(Site("bob", "four").model, lambda model, batch: 0, [1], [2])


def large(folder, address):
    """Return by how many models the peak memory grows. No rank ever builds the whole model."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1600, 1600, bias=False) for _ in range(16)))
    fully_shard(model, mesh=MESHES["four"]).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().to_local().fill_(distributed.get_rank())
    optimizer, size = torch.optim.SGD(model.parameters()), 16 * 1600 * 1600 * 4
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with localsgd.join(address, model, optimizer, examples=1, name="bob", insecure=True) as run:
        while not run.finished:
            optimizer.step()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / size


SCENARIOS = {
    **dict.fromkeys(["local-sgd", "scaffold", "fedprox", "secure"], beside_ddp),
    "hsdp": training(Adam, "square"),
    "overlapped": training(Site, "square"),
    "compressed": training(Site, "four"),
    "unusual": training(Unusual, "four"),
    "clipped": training(Clipped, "four"),
    "shrunk": shrinking,
    "meta": refused(without_memory),
    "only_head": training(OnlyHead, "four"),
    "idle": reporting,
    "batch_norm": training(Normalised, "four"),
    "diverged": training(Spoiled, "square", private=["first.*"]),
    "mixed_precision": training(MixedPrecision, "four"),
    "overlap": as_on_a_device(training(Unusual, "square")),
    "overlap_ddp": as_on_a_device(training(Replicated, "four")),
    "timed": training(Site, "four"),
    "large": large,
    "looking": looking,
    "restarted": partial(restarting, Adam),
    "own_state": partial(restarting, OwnState),
    "rolled_back": partial(restarting, Adam),
    "tensor_parallel": refused(tensor_parallel),
    "both_parallel": refused(both_parallel),
    "first_fsdp": refused(first_fsdp),
    "no_root": refused(lambda site, model: fully_shard(model.first, mesh=site.mesh)),
    "other_frozen_values": refused(other_frozen_values),
    "lbfgs": refused(with_lbfgs),
    "privacy": refused(lambda site, _: Site.spread(site), privacy=localsgd.Privacy(epsilon=3)),
    "other_group": with_other_group,
    "changing_frozen": changing_frozen,
    "trainer": under_a_trainer,
    "personalize": personalized,
    "deserted": deserted,
}


def play_rank(**environment):
    os.environ.update(environment)
    SIZES.update(THIRD_SITE)
    distributed.init_process_group("gloo")
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    MESHES.update(square=square, pair=square["replicate"], four=init_device_mesh("cpu", (4,)))
    outcomes, folder = {}, sys.argv[1]
    for name, addresses in json.loads(sys.argv[2]).items():
        try:
            outcomes[name] = SCENARIOS[name](f"{folder}/state", *addresses)
        except localsgd.Error as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
        distributed.barrier()
    torch.save(outcomes, f"{folder}/{distributed.get_rank()}.pt")


def fork_ranks():
    localsgd.join, torch.optim.SGD([torch.ones(1)])  # Both import much on first use.
    fork = partial(multiprocessing.get_context("fork").Process, target=play_rank, daemon=True)
    ranks = [fork(kwargs={"RANK": str(rank), "WORLD_SIZE": "4"}) for rank in range(4)]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # An orderly exit ends the ranks too.
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    play_rank() if "RANK" in os.environ else fork_ranks()
