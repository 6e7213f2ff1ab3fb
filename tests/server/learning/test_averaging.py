"""Runs over real processes and sockets, against plain NumPy."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from harness import ServerProcess, ServerThread, in_thread, results

RATE = 0.1
SIZES = {"alice": 13, "bob": 40, "carol": 87}
FEATURES = 6

CLIENT = """
import json, sys, torch, localsgd
name, data, *addresses = sys.argv[1:]
x, y = (torch.tensor(part, dtype=torch.float64) for part in json.loads(data))
for address in addresses:
    model = torch.nn.Linear(x.shape[1], 1, bias=False).double()
    torch.nn.init.constant_(model.weight, len(name))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with localsgd.join(address, model, optimizer, examples=len(x), name=name, insecure=True) as run:
        for inputs, targets in run.batches([(x, y)]):
            optimizer.zero_grad()
            loss = ((model(inputs)[:, 0] - targets) ** 2).mean() / 2
            loss.backward()
            optimizer.step()
    print(json.dumps(model.weight[0].tolist()))
"""


def make_data():
    random = np.random.default_rng(0)
    return {
        name: (random.normal(0.3 * shift, 1, (size, FEATURES)), random.normal(shift, 1, size))
        for shift, (name, size) in enumerate(SIZES.items())
    }


def descend(weights, batches):
    for x, y in batches:
        weights = weights - RATE * x.T @ (x @ weights - y) / len(y)
    return weights


def train(server, name, batches, examples, dtype=torch.float64, pause=0.0):
    model = torch.nn.Linear(FEATURES, 1, bias=False).to(dtype)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    time.sleep(pause)
    with server.join(name, model, optimizer, examples=examples) as run:
        for x, y in run.batches(batches):
            optimizer.zero_grad()
            error = model(torch.tensor(x, dtype=dtype))[:, 0] - torch.tensor(y, dtype=dtype)
            ((error**2).mean() / 2).backward()
            time.sleep(pause)
            optimizer.step()
    return model.weight.detach()[0].numpy()


def test_three_processes_match_local_gd_under_both_weightings(tmp_path):
    data, rounds, steps = make_data(), 12, 5
    settings = {"clients": 3, "rounds": rounds, "local_steps": steps}
    with (
        ServerProcess(tmp_path / "a", **settings) as by_examples,
        ServerProcess(tmp_path / "b", weighting="equal", **settings) as equal,
    ):
        clients = [
            subprocess.Popen(
                [
                    *(sys.executable, "-c", CLIENT, name, json.dumps([x.tolist(), y.tolist()])),
                    *(by_examples.address, equal.address),
                ],
                stdout=subprocess.PIPE,
            )
            for name, (x, y) in data.items()
        ]
        try:
            outputs = [client.communicate(timeout=120)[0].splitlines() for client in clients]
        finally:
            for client in clients:
                client.kill()
        by_examples.wait()
        equal.wait()

    for index, (server, weights) in enumerate([(by_examples, [*SIZES.values()]), (equal, None)]):
        expected = np.full(FEATURES, float(len("alice")))  # The first client by name starts it.
        for _ in range(rounds):
            local = [descend(expected, [each] * steps) for each in data.values()]
            expected = np.average(local, axis=0, weights=weights)
        exported = server.model()["weight"][0].numpy()
        np.testing.assert_allclose(exported, expected, rtol=0, atol=1e-10)
        assert [json.loads(lines[index]) for lines in outputs] == [exported.tolist()] * 3


def minibatches(steps):
    random = np.random.default_rng(1)
    batches = {}
    for name, (x, y) in make_data().items():
        picks = random.integers(len(y), size=(steps, len(y) // 4))
        batches[name] = [(x[rows], y[rows]) for rows in picks]
    return batches


def federate(directory, batches, pauses=(0, 0, 0), dtype=torch.float64, **settings):
    with ServerThread(directory, clients=3, **settings) as server:
        results(
            in_thread(train, server, name, own, len(own[0][1]), dtype, pause)
            for (name, own), pause in zip(batches.items(), pauses, strict=True)
        )
        return server.model()["weight"][0].numpy()


def test_one_local_step_is_minibatch_sgd_on_the_pooled_batches(tmp_path):
    batches = minibatches(30)
    pooled = [
        [np.concatenate(parts) for parts in zip(*step, strict=True)]
        for step in zip(*batches.values(), strict=True)
    ]
    found = federate(tmp_path / "run", batches, rounds=30, local_steps=1)
    np.testing.assert_allclose(found, descend(np.zeros(FEATURES), pooled), rtol=0, atol=1e-12)


def test_one_round_of_all_steps_is_one_shot_averaging(tmp_path):
    batches = minibatches(30)
    alone = [descend(np.zeros(FEATURES), own) for own in batches.values()]
    found = federate(tmp_path / "run", batches, rounds=1, local_steps=30, weighting="equal")
    np.testing.assert_allclose(found, np.mean(alone, axis=0), rtol=0, atol=1e-12)


@pytest.mark.parametrize("algorithm", ["local-sgd", "scaffold", "scaffnew"])
def test_arrival_order_and_spooling_change_no_bit(tmp_path, algorithm):
    batches = minibatches(10)
    same = {"rounds": 5, "local_steps": 2, "algorithm": algorithm, "dtype": torch.float32}
    forwards = federate(tmp_path / "a", batches, (0, 0.02, 0.04), **same)
    backwards = federate(tmp_path / "b", batches, (0.04, 0.02, 0), spool_mb=0, **same)
    assert forwards.any()
    assert forwards.tobytes() == backwards.tobytes()


@pytest.mark.parametrize("spool_mb", [0, 100])
def test_a_model_of_many_pieces_is_averaged_in_every_place(tmp_path, spool_mb):
    values = np.random.default_rng(2).normal(size=(3, 2_500_001)).astype(np.float32)

    def send(server, index):
        model = torch.nn.ParameterList([torch.zeros(values.shape[1])])
        optimizer = torch.optim.SGD(model.parameters())
        with server.join(f"c{index}", model, optimizer, examples=index + 1):
            model[0].detach().copy_(torch.from_numpy(values[index]))
            optimizer.step()

    settings = {"clients": 3, "rounds": 1, "local_steps": 1, "spool_mb": spool_mb}
    with ServerThread(tmp_path / "run", **settings) as server:
        results(in_thread(send, server, index) for index in range(3))
        norms = [client.update_norm for client in server.rounds()[0].clients]
        np.testing.assert_allclose(server.model()["0"], np.average(values, 0, [1, 2, 3]), atol=1e-6)
    np.testing.assert_allclose(norms, np.linalg.norm(values.astype(float), axis=1), rtol=1e-4)
