"""The CNN of cnn.py on several GPUs or processes, which count as one client of the same run.

torchrun --standalone --nproc-per-node 2 examples/ddp.py carol.invite
"""

import os
import sys

import torch
from cnn import accuracy, make_model, site_data
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler

import localsgd


def main(invite: str) -> None:
    gpus = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if gpus else "cpu")
    distributed.init_process_group("nccl" if gpus else "gloo")
    train, test = site_data(invite)
    loader = DataLoader(train, batch_size=16, sampler=DistributedSampler(train))
    model = nn.parallel.DistributedDataParallel(make_model().to(device))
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
    if distributed.get_rank() == 0:
        print(accuracy(model.module.eval(), test))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
