"""One rank of the site `bob`. It plays each scenario in turn, and saves how each one ended."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import distributed, nn

import localsgd
from support.federation import SIZES, Learner


class Rank(Learner):
    """It takes its half of each batch."""

    def __init__(self):
        super().__init__("bob")
        self.rank = distributed.get_rank()
        self.model = nn.parallel.DistributedDataParallel(self.model)

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.5)

    def batch(self):
        return [part[self.rank :: 2] for part in super().batch()]

    def join(self, address, examples=SIZES["bob"], **options):
        return localsgd.join(
            address,
            self.model,
            self.optimizer,
            examples=examples,
            name="bob",
            insecure=True,
            **options,
        )

    def train(self, address, pause=0.0, **options):
        with self.join(address, evaluate=lambda model: {"rank": self.rank}, **options) as run:
            while not run.finished:
                run.log(rank=self.rank)
                self.step()
                self.calls += 1
                time.sleep(pause * self.rank)
        return {"weights": self.model.module.state_dict(), "calls": self.calls}


def restarted(site, address):
    first = site.train(address, state_dir=f"{sys.argv[1]}/state")
    momentum = [state["momentum_buffer"] for state in site.optimizer.state.values()]
    again = Rank()
    with again.join(address, state_dir=f"{sys.argv[1]}/state"):
        restored = [state["momentum_buffer"] for state in again.optimizer.state.values()]
    return first | {"momentum": momentum, "restored": restored}


def by_epochs(site, address):
    """Leave after one round, and come back as a new process would."""
    rates, heads = [], []
    for each in (site, Rank()):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(each.optimizer, 0.5)
        with each.join(address, scheduler=scheduler, private=["2.*"]) as run:
            heads.append(each.model.module[2].weight.detach().clone())
            for epoch in run.epochs():
                if each is site and epoch == 1:
                    heads.append(each.model.module[2].weight.detach().clone())
                    run.leave()
                    break
                rates.append(scheduler.get_last_lr()[0])
                each.step()
                scheduler.step()
    return {"rates": rates, "heads": heads}


def deserted(site, address):
    with site.join(address) as run:
        while site.rank == 0 and not run.finished:
            site.optimizer.step()
        run.leave()


def under(trainer):
    def play(site, address):
        from support import trainers

        learner = Learner("bob")
        getattr(trainers, trainer)(address, learner, sys.argv[1], ranks=2)
        return {"weights": learner.model.state_dict()}

    return play


def validating_under(trainer, **options):
    def play(site, address):
        from support import trainer_sites

        def note(model):
            shown.append(script.weights)

        server, shown = SimpleNamespace(address=address), []
        script = getattr(trainer_sites, trainer)(Path(sys.argv[1]), server, size=12, on_model=note)
        script.held_out = trainer_sites.rows(4, 1)
        script.train(schedule=trainer_sites.warm_cosine, **options)
        return {"shown": shown, "validated": script.validated, "rates": script.rates}

    return play


SCENARIOS = {
    "fedprox": Rank.train,
    "scaffold": Rank.train,
    "overlapped": Rank.train,
    "timed": lambda site, address: site.train(address, pause=0.01),
    "stopped": Rank.train,
    "restarted": restarted,
    "by_epochs": by_epochs,
    "examples": lambda site, address: site.join(address, examples=1 + site.rank),
    "typo": lambda site, address: site.join(address, private=["x"] * site.rank),
    "refused": Rank.train,
    "deserted": deserted,
    "UnderTrainer": validating_under("UnderTrainer", eval_strategy="steps", eval_steps=4),
    "UnderLightning": validating_under(
        "UnderLightning", devices=2, val_check_interval=4, check_val_every_n_epoch=None
    ),
    "with_trainer": under("with_trainer"),
    "with_lightning": under("with_lightning"),
}

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank, outcomes = distributed.get_rank(), {}
    for name, address in json.loads(sys.argv[2]).items():
        try:
            outcomes[name] = SCENARIOS[name](Rank(), address)
        except localsgd.Error as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
    torch.save(outcomes, f"{sys.argv[1]}/{rank}.pt")
