"""The CNN of cnn.py sharded over several GPUs or processes, as one client of the same run.

torchrun --standalone --nproc-per-node 2 examples/fsdp.py dave.invite
"""

import os
import sys
import time

import torch
from cnn import accuracy, make_model, site_data
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import localsgd


def main(invite: str) -> None:
    gpus = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if gpus else "cpu")
    distributed.init_process_group("nccl" if gpus else "gloo")
    train, test = site_data(invite)
    loader = DataLoader(train, batch_size=16, sampler=DistributedSampler(train))
    model = make_model()
    for layer in model:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            fully_shard(layer)
    fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    with localsgd.join(
        invite, model, optimizer, examples=len(train), evaluate=lambda model: accuracy(model, test)
    ) as run:
        for images, labels in run.batches(loader):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
    with torch.no_grad():
        score = accuracy(model.eval(), test)  # Every rank takes part in a forward pass.
    if distributed.get_rank() == 0:
        print(score)
    distributed.destroy_process_group()
    time.sleep(1)  # torch aborts if Python exits while gloo's threads free the last all-gather.


if __name__ == "__main__":
    main(sys.argv[1])
