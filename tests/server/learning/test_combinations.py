"""Every pair of feature values, against NumPy: the right result, or a refusal at start-up."""

import itertools
import random
import threading

import numpy as np
import pytest
import torch

import localsgd
from harness import ServerThread, in_thread, results, wait_for
from localsgd_server.learning.diagnostics import likeness
from support.reference import Velocity

FACTORS = {
    "algorithm": [
        *("local-sgd", "fedprox", "scaffnew", "scaffold", "fednova"),
        *("fedavgm", "fedadam", "fedyogi", "diloco", "auto"),
    ],
    "aggregate": ["mean", "median", "trimmed-mean", "clipped-mean"],
    "compression": ["none", "bf16", "int8", "int4", "top-k"],
    "clients_per_round": [None, 4],
    "private": [(), ("head",)],
    "dtype": ["float64", "float32", "bfloat16"],
    "restart": [False, True],
}
ROUNDS, STEPS, RATE, RESTART_AFTER = 40, 3, 0.1, 7
EXAMPLES = np.array([10, 20, 30, 15, 25])
_random = np.random.default_rng(0)
# Client m minimises Σ curvature · (x − centre)² / 2. `body` is 24 values, and `head` the rest.
CURVATURES = _random.uniform(0.5, 2, (5, 32))
CENTRES = _random.normal(size=32) + 0.4 * _random.normal(size=(5, 32))


def conflict(case):
    """Return the feature that cannot go with this case's aggregate, if there is one."""
    if case["compression"] == "top-k" and case["aggregate"] in ("median", "trimmed-mean"):
        return "compression"
    if case["algorithm"] in ("scaffnew", "scaffold") and case["aggregate"] != "mean":
        return "algorithm"
    return None


def pairs(case):
    found = set(itertools.combinations(case.items(), 2))
    # A refusal shows nothing about the other features.
    causes = {conflict(case), "aggregate"}
    return {pair for pair in found if not conflict(case) or dict(pair).keys() == causes}


def pairwise_cases():
    every = [dict(zip(FACTORS, v, strict=True)) for v in itertools.product(*FACTORS.values())]
    random.Random(0).shuffle(every)
    candidates = [(case, pairs(case)) for case in every]
    uncovered = set().union(*(covered for _, covered in candidates))
    while uncovered:
        case, covered = max(candidates, key=lambda each: len(each[1] & uncovered))
        uncovered -= covered
        yield case


def combine(aggregate, changes, shares):
    if aggregate == "median":
        return np.median(changes, axis=0)
    if aggregate == "trimmed-mean":
        return np.sort(changes, axis=0)[1:-1].mean(0)
    if aggregate == "clipped-mean":
        lengths = np.linalg.norm(changes, axis=1)
        limit = np.sort(lengths)[(len(lengths) - 1) // 2]
        changes = changes * np.minimum(1, limit / lengths)[:, None]
    return shares @ changes


def reference(case, records, shared):
    """Replay the run without rounding or compression, given who took part and `auto`'s choices."""
    algorithm = case["algorithm"]
    curvatures, centres = CURVATURES[:, :shared], CENTRES[:, :shared]
    x, own = np.zeros(shared), np.zeros((5, shared))
    first, second, velocity = 0.0, 1e-6, Velocity()
    for record in records:
        asked = [int(client.name) for client in record.clients]
        strength = record.correction_strength if algorithm == "auto" else "scaff" in algorithm
        shifts = strength * (np.average(own, 0, EXAMPLES) - own[asked])
        y, gradients = np.tile(x, (len(asked), 1)), 0.0
        for _ in range(STEPS):
            gradient = curvatures[asked] * (y - centres[asked])
            y = y - RATE * (gradient + shifts + (0.01 * (y - x) if algorithm == "fedprox" else 0))
            gradients += gradient / STEPS
        own[asked] += (0.7 if algorithm == "auto" and strength else 1) * (gradients - own[asked])
        change = combine(case["aggregate"], y - x, EXAMPLES[asked] / EXAMPLES[asked].sum())
        if algorithm == "auto":
            plain = likeness(record) if record is records[-1] and len(asked) > 1 else 0
            rate = min(max(0.3, 0.06 * record.outer_lr), record.outer_lr)  # These are vectors.
            x = x + plain * change + (1 - plain) * rate * velocity.ahead(change)
        elif algorithm in ("fedadam", "fedyogi"):
            first = 0.9 * first + 0.1 * change
            gap = change**2 - second
            second += 0.01 * (gap if algorithm == "fedadam" else change**2 * np.sign(gap))
            x = x + 0.01 * first / (np.sqrt(second) + 1e-3)
        elif algorithm == "fedavgm":
            first = 0.9 * first + change
            x = x + first
        elif algorithm == "diloco":
            first = 0.9 * first + change
            x = x + 0.7 * (change + 0.9 * first)
        else:
            x = x + change
    return x


def train(server, index, dtype, go_on):
    model = torch.nn.ParameterDict({"body": torch.zeros(24), "head": torch.zeros(8)}).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    curvature, centre = torch.tensor(CURVATURES[index]), torch.tensor(CENTRES[index])
    with server.join(str(index), model, optimizer, examples=EXAMPLES[index]) as run:
        while not run.finished:
            if run.round >= RESTART_AFTER:
                go_on.wait()
            optimizer.zero_grad()
            (curvature @ (torch.cat([model["body"], model["head"]]) - centre) ** 2 / 2).backward()
            optimizer.step()
    return model.state_dict()


def federate(directory, case):
    settings = {key: value for key, value in case.items() if key not in ("dtype", "restart")}
    settings |= {"clients": 5, "rounds": ROUNDS, "local_steps": STEPS, "top_k": 0.5}
    go_on = threading.Event()
    with ServerThread(directory, **settings) as server:
        dtype = getattr(torch, case["dtype"])
        clients = [in_thread(train, server, index, dtype, go_on) for index in range(5)]
        if case["restart"]:
            wait_for(lambda: server.status()["round"] >= RESTART_AFTER)
            server.stop()
            server.start()
        go_on.set()
        return results(clients), server.model(), server.rounds()


def describe(case):
    return "-".join(v if isinstance(v, str) else key for key, v in case.items() if v)


@pytest.mark.parametrize("case", list(pairwise_cases()), ids=describe)
def test_features_work_together(tmp_path, case):
    if cause := conflict(case):
        with pytest.raises(localsgd.SettingsError, match=f"aggregate.*{case[cause]}"):
            federate(tmp_path / "run", case)
        return
    states, exported, records = federate(tmp_path / "run", case)

    assert sorted(exported) == (["body"] if case["private"] else ["body", "head"])
    assert [len(r.clients) for r in records] == [case["clients_per_round"] or 5] * ROUNDS
    for index, state in enumerate(states):
        torch.testing.assert_close({key: state[key] for key in exported}, exported, rtol=0, atol=0)
        if case["private"]:
            np.testing.assert_allclose(state["head"].double(), CENTRES[index, 24:], atol=0.1)

    found = torch.cat([exported[key] for key in sorted(exported)]).double().numpy()
    expected = reference(case, records, len(found))
    lossy = case["compression"] != "none" or case["dtype"] == "bfloat16"
    allowed = 0.05 if lossy else 1e-4 if case["dtype"] == "float32" else 1e-10
    assert np.linalg.norm(found - expected) <= allowed * np.linalg.norm(expected)
    if case["restart"]:
        undisturbed = federate(tmp_path / "calm", case | {"restart": False})[1]
        torch.testing.assert_close(exported, undisturbed, rtol=0, atol=0)
