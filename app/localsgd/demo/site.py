"""One site of the demo, as a process of its own. Its loop is an ordinary PyTorch loop."""

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor, nn

import localsgd
from localsgd import digits

BATCH_SIZE = 32
LEARNING_RATE = 0.1
BRIGHTEST = 16


def make_model() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    return model, torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)


def random_batches(data: digits.Digits) -> Iterator[tuple[Tensor, Tensor]]:
    pixels, labels = torch.tensor(data.train_pixels) / BRIGHTEST, torch.tensor(data.train_labels)
    while True:
        rows = torch.randint(len(labels), (BATCH_SIZE,))
        yield pixels[rows], labels[rows]


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[tuple[Tensor, Tensor]]
) -> Iterator[Tensor]:
    """Take a step on each batch, and yield its loss."""
    for pixels, labels in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(pixels), labels)
        loss.backward()
        optimizer.step()
        yield loss


def accuracy(model: nn.Module, data: digits.Digits) -> float:
    guesses = model(torch.tensor(data.test_pixels) / BRIGHTEST).argmax(1)
    return float((guesses.numpy() == data.test_labels).mean())


def accuracy_without_federation(data: digits.Digits, steps: int) -> float:
    """Train on `data` alone, and test on the held-out images of all ten digits."""
    model, optimizer = make_model()
    for _ in train(model, optimizer, islice(random_batches(data), steps)):
        pass
    return accuracy(model, digits.pooled())


def main(name: str) -> None:
    """Read the invite's path from standard input, and end when that input does."""
    data = digits.pooled(digits.SITE_LABELS[name])
    model, optimizer = make_model()
    invite = sys.stdin.buffer.readline().decode().rstrip("\r\n")

    def end_with_the_demo() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=end_with_the_demo, daemon=True).start()
    with localsgd.join(
        invite,
        model,
        optimizer,
        examples=len(data.train_labels),
        evaluate=lambda model: {"accuracy": accuracy(model, data)},
        evaluation_examples=len(data.test_labels),
    ) as run:
        for loss in train(model, optimizer, run.batches(random_batches(data))):
            run.log(loss=loss)


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except localsgd.Error as error:
        sys.exit(f"{sys.argv[1]}: {error}")
