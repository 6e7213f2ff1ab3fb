"""Every Fashion-MNIST client of a case, as a thread each: `ADDRESS FOLDER SEED`."""

import sys
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch
from torch import nn

import fashion_data
import localsgd
from systems.case import Case, report


def main(address: str, folder: Path, seed: int) -> None:
    clients = Case.current().clients
    images, labels, test_images, test_labels = fashion_data.load(folder)
    torch.manual_seed(seed)
    models = [fashion_data.mlp() for _ in range(clients)]
    shards = fashion_data.shards(labels, clients)

    def evaluate(model: nn.Module) -> dict[str, float]:
        return {"accuracy": (model(test_images).argmax(1) == test_labels).float().mean().item()}

    def train(index: int) -> None:
        model, rows = models[index], shards[index]
        generator = torch.Generator().manual_seed(seed * clients + index)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        site = {"name": f"client{index}", "evaluate": None if index else evaluate}
        with localsgd.join(address, model, optimizer, examples=1, insecure=True, **site) as run:
            while not run.finished:
                batch = rows[torch.randint(len(rows), (32,), generator=generator)]
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
                optimizer.step()

    with ThreadPool(clients) as pool:
        list(pool.imap_unordered(train, range(clients)))
    report("sites", model_bytes=sum(tensor.nbytes for tensor in models[0].parameters()))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
