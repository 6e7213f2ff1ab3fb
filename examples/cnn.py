"""A plain loop: a CNN with BatchNorm, on handwritten digits that are split by label.

localsgd server --clients 4 --rounds 30 --algorithm scaffold
localsgd invite alice --address localhost:50051 --out alice.invite
python examples/cnn.py alice.invite      # and likewise bob, carol and dave
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import localsgd
from localsgd import digits


def make_model() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )


def site_data(invite: str) -> tuple[TensorDataset, TensorDataset]:
    """Return the training and held-out images of the site that the invite is named after."""
    site = digits.sites()[Path(invite).stem]
    parts = ((site.train_pixels, site.train_labels), (site.test_pixels, site.test_labels))
    train, test = (
        TensorDataset(torch.tensor(x).view(-1, 1, 8, 8) / 16, torch.tensor(y)) for x, y in parts
    )
    return train, test


def accuracy(model: nn.Module, data: TensorDataset) -> dict[str, float]:
    images, labels = (part.to(next(model.parameters()).device) for part in data.tensors)
    return {"accuracy": (model(images).argmax(1) == labels).float().mean().item()}


def main(invite: str) -> None:
    train, test = site_data(invite)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=localsgd.config(invite).get("lr", 0.02))
    with localsgd.join(
        invite, model, optimizer, examples=len(train), evaluate=lambda model: accuracy(model, test)
    ) as run:
        for images, labels in run.batches(DataLoader(train, batch_size=32, shuffle=True)):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
    print(accuracy(model.eval(), test))


if __name__ == "__main__":
    main(sys.argv[1])
