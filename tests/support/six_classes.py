"""Three sites that hold two of six classes each, and an independent test set of all six."""

import torch
from torch import nn
from torch.nn import functional

from harness import PATIENCE, in_thread

NAMES = ("a", "b", "c")
FEATURES = 10
CENTRES = torch.randn(6, FEATURES, generator=torch.Generator().manual_seed(0))


def draw(classes, count, dice):
    labels = torch.tensor(classes)[torch.randint(len(classes), [count], generator=dice)]
    return CENTRES[labels] + torch.randn(count, FEATURES, generator=dice), labels


def true_accuracy(weights):
    x, y = draw(range(6), 3000, torch.Generator().manual_seed(99))
    return (functional.linear(x, **weights).argmax(1) == y).float().mean().item()


def squared_loss(scores, labels):
    return (scores - functional.one_hot(labels, 6)).square().mean()


class DiedError(Exception):
    pass


def die(*_):
    raise DiedError


def bad_cell(x, optimizer):
    x[0, 0] = 99999999


def train(server, name, *, faults=None, rate=0.05, loss=functional.cross_entropy, **options):
    """Be one site. `faults` maps a round to what happens to the first batch that trains it."""
    index = NAMES.index(name)
    classes, dice = [2 * index, 2 * index + 1], torch.Generator().manual_seed(index)
    model = nn.Linear(FEATURES, 6)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    optimizer = options.pop("optimizer", torch.optim.SGD)(model.parameters(), lr=rate)
    held_x, held_y = draw(classes, 300, dice)
    faults = dict(faults or {})

    def evaluate(model):
        return {"accuracy": (model(held_x).argmax(1) == held_y).float().mean()}

    options = {"examples": 1000, "evaluate": evaluate} | options
    with server.join(name, model, optimizer, **options) as run:
        while not run.finished:
            x, y = draw(classes, 32, dice)
            if fault := faults.pop(run.round + 1, None):
                fault(x, optimizer)
            optimizer.zero_grad()
            (value := loss(model(x), y)).backward()
            run.log(loss=value.item())
            optimizer.step()
    return model.state_dict()


def start_sites(server, everyone=None, **by_name):
    """Start all three, with the options for `everyone` and those given under a site's name."""
    return {
        name: in_thread(train, server, name, **(everyone or {}) | by_name.get(name, {}))
        for name in NAMES
    }


def finish(server, sites):
    """Wait for the run and its sites to end, in whatever way the sites do. Return the status."""
    server.wait()
    for site in sites.values():
        site.exception(PATIENCE)
    return server.status()
