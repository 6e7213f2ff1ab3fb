"""Three clients with a least-squares problem each, and the NumPy answer for their run.

As a script: sites.py INVITE. It is what runs on each test host.
"""

import sys
import time

import numpy as np
import torch

import localsgd
from localsgd_client.connection.endpoint import Endpoint

NAMES = ("alice", "bob", "carol")
FEATURES, RATE, STEPS = 8, 0.001, 2  # So slow that every round still shows in the result.


def rows(name):
    random = np.random.default_rng(list(name.encode()))
    return random.normal(size=(10 * len(name), FEATURES)), random.normal(1, 1, 10 * len(name))


def train(invite, before_step=lambda run: None):
    x, y = map(torch.tensor, rows(Endpoint.parse(invite).name))
    model = torch.nn.Linear(FEATURES, 1, bias=False).double()
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    with localsgd.join(invite, model, optimizer, examples=len(y)) as run:
        while not run.finished:
            before_step(run)
            optimizer.zero_grad()
            (((model(x)[:, 0] - y) ** 2).mean() / 2).backward()
            optimizer.step()
    return model.weight.detach()[0].numpy()


def slowly(_run):
    time.sleep(0.01)


def assert_matches_local_gd(weights, rounds):
    """`rounds` holds, for each round, the names of those who should have counted in it."""
    expected = np.zeros(FEATURES)
    for names in rounds:
        ends = []
        for x, y in map(rows, names):
            local = expected
            for _ in range(STEPS):
                local = local - RATE * x.T @ (x @ local - y) / len(y)
            ends.append(local)
        expected = np.average(ends, axis=0, weights=[len(name) for name in names])
    np.testing.assert_allclose(np.ravel(weights), expected, rtol=0, atol=1e-12)


def counted(server):
    return [tuple(client.name for client in record.clients) for record in server.rounds()]


if __name__ == "__main__":
    print(train(sys.argv[1]).tolist())
