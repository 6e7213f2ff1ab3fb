"""The clients average among themselves with gloo, and nothing is checked or stored.

`server ADDRESS`, which only lets them find each other, or `client ADDRESS INDEX`.
"""

import os
import signal
import sys
import time

import torch
from torch import distributed

from systems.case import Case, report
from systems.workload import initial_tensors, is_exact, train


def store(address: str, is_server: bool) -> distributed.TCPStore:
    host, _, port = address.rpartition(":")
    return distributed.TCPStore(host, int(port), is_master=is_server)


def server(address: str) -> None:
    _kept = store(address, is_server=True)
    signal.pause()


def client(address: str, index: str) -> None:
    case, rank = Case.current(), int(index)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = store(address, is_server=False)
    distributed.init_process_group("gloo", store=meeting, rank=rank, world_size=case.clients)
    # One flat vector takes one call, which is the quickest way.
    shapes = {name: tensor.shape for name, tensor in initial_tensors(case)}
    flat = torch.cat([tensor.view(-1) for _, tensor in initial_tensors(case)])
    parts = flat.split([shape.numel() for shape in shapes.values()])
    model = {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
    round_ends = []
    for _ in range(case.rounds):
        train(model.values(), rank)
        distributed.all_reduce(flat)
        flat /= case.clients
        round_ends.append(time.time())
    distributed.barrier()
    if rank == 0:
        report("server", round_ends=round_ends, right=is_exact(model, case))
    distributed.destroy_process_group()


if __name__ == "__main__":
    {"server": server, "client": client}[sys.argv[1]](*sys.argv[2:])
