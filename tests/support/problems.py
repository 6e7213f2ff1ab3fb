"""The reference's sites, and scikit-learn's digits, as problems for the simulator."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from localsgd.simulation import Problem, split_rows
from support.reference import Sites

RATE = 0.3
SITES = Sites.make()


def softmax_problem(sites=SITES, optimizer=torch.optim.SGD, speeds=None, lr=RATE, **options):
    def model():
        layer = nn.Linear(4, sites.classes, bias=False, dtype=torch.float64)
        layer.weight.data = torch.tensor(sites.start)
        return layer

    return Problem(
        model=model,
        loss=functional.cross_entropy,
        optimizer=lambda m: optimizer(m.parameters(), lr, weight_decay=sites.penalty, **options),
        clients=[
            (torch.tensor(x), torch.tensor(y))
            for x, y in zip(sites.inputs, sites.labels, strict=True)
        ],
        batch_size=None,
        speeds=speeds,
    )


def weights(result):
    return result.model.weight.detach().numpy().copy()


def mlp():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def digits_problem(model=mlp, split="shards", lr=0.1, dtype=torch.float32, **options):
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 8 - 0.6, dtype=dtype), torch.tensor(labels)
    train_x, train_y, test_x, test_y = x[400:], y[400:], x[:400], y[:400]

    def evaluate(model):
        outputs = model(test_x)
        accuracy = (outputs.argmax(1) == test_y).double().mean()
        return {"accuracy": accuracy, "loss": functional.cross_entropy(outputs, test_y)}

    return Problem(
        model=lambda: model().to(dtype),
        loss=functional.cross_entropy,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr, **options),
        clients=[(train_x[rows], train_y[rows]) for rows in split_rows(train_y, 5, split)],
        evaluate=evaluate,
    )
