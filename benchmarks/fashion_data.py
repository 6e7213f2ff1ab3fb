"""Fashion-MNIST (Xiao, Rasul and Vollgraf, MIT licence) with two classes for each client."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def load(folder: Path = DEBIAN_FOLDER) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return standardised, flattened training images, their labels, and the same for testing."""

    def read(name: str, header: int) -> Tensor:
        data = gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    train, test = (read(f"{p}-images-idx3", 16).view(-1, 784).float() for p in ("train", "t10k"))
    labels, test_labels = (read(f"{p}-labels-idx1", 8).long() for p in ("train", "t10k"))
    deviation, mean = torch.std_mean(train)
    return train.sub_(mean).div_(deviation), labels, test.sub_(mean).div_(deviation), test_labels


def shards(labels: Tensor, clients: int = 10) -> list[Tensor]:
    """Sort by label into two shards a client. Client i holds shards 2i and 2i + 7."""
    pieces = labels.argsort(stable=True).tensor_split(2 * clients)
    return [torch.cat([pieces[2 * i], pieces[(2 * i + 7) % len(pieces)]]) for i in range(clients)]


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 10))
