"""A site that holds the interpreter's lock for over a minute."""

import ctypes

import torch

import localsgd


def hog(address):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with localsgd.join(address, model, optimizer, examples=1, name="hog", insecure=True):
        ctypes.PyDLL(None).sleep(75)  # No other Python thread runs meanwhile.
        optimizer.step()
