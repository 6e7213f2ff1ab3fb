"""A script that knows nothing of agents: sweep_site.py INVITE. It has momentum, and batches."""

import os
import sys
import time
from pathlib import Path

import torch

import localsgd


def train(invite, pause=0.0):
    generator = torch.Generator().manual_seed(len(Path(invite).stem) + ord(Path(invite).stem[0]))
    x, y = (torch.randn(5, 4, width, generator=generator) for width in (6, 1))
    model = torch.nn.ParameterDict({"weight": torch.zeros(6, 1)})
    rate = localsgd.config(invite).get("lr", 0.03)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.8)
    with localsgd.join(invite, model, optimizer, examples=20) as run:
        for inputs, targets in run.batches(list(zip(x, y, strict=True))):
            optimizer.zero_grad()
            (inputs @ model["weight"] - targets).square().mean().backward()
            time.sleep(pause)
            optimizer.step()


if __name__ == "__main__":
    Path(sys.argv[1]).with_suffix(".pid").write_text(str(os.getpid()))
    train(sys.argv[1], pause=0.05)
