"""The simulator against real clients and a real coordinator, also across faults."""

import numpy as np
import pytest
import torch

from harness import ServerThread, in_thread, results, wait_for
from localsgd.simulation import simulate
from localsgd_common.settings.algorithms import ALGORITHMS
from support.problems import SITES, softmax_problem, weights


def train(server, problem, index, until=None):
    """Take part until the run ends, or leave once it reaches round `until`."""
    model = problem.model()
    optimizer, batch = problem.optimizer(model), problem.clients[index]
    with server.join(f"client-{index}", model, optimizer, examples=len(batch[1])) as run:
        for inputs, targets in run.batches([batch]):
            if until and run.round >= until:
                run.leave()
                break
            optimizer.zero_grad()
            problem.loss(model(inputs), targets).backward()
            optimizer.step()


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        *(({"algorithm": name}, {}) for name in ALGORITHMS),
        ({"algorithm": "auto"}, {"optimizer": torch.optim.AdamW, "lr": 0.02}),
        ({"algorithm": "scaffold", "clients_per_round": 2}, {"lr": 0.1, "momentum": 0.5}),
    ],
    ids=str,
)
def test_the_simulator_agrees_with_a_real_run(tmp_path, settings, options):
    problem = softmax_problem(**options)
    settings = {"clients": 4, "rounds": 8, "local_steps": 3} | settings
    with ServerThread(tmp_path / "run", **settings) as server:
        results(in_thread(train, server, problem, index) for index in range(4))
        server.wait()
    simulated = simulate(problem, **settings)
    np.testing.assert_allclose(server.model()["weight"], weights(simulated), rtol=0, atol=1e-9)
    for real, point in zip(server.rounds(), simulated.points, strict=True):
        assert real.decision == point.record.decision
        assert real.drift == pytest.approx(point.record.drift)
        assert real.heterogeneity == pytest.approx(point.record.heterogeneity)


def test_auto_resumes_as_if_the_coordinator_had_not_stopped(tmp_path):
    problem = softmax_problem(lr=0.01)
    settings = {"clients": 4, "rounds": 40, "local_steps": 3, "algorithm": "auto"}
    with ServerThread(tmp_path / "run", **settings) as server:
        clients = [in_thread(train, server, problem, index) for index in range(4)]
        wait_for(lambda: server.status()["round"] >= 3)
        server.stop()
        server.start()
        results(clients)
        server.wait()
    expected = weights(simulate(problem, **settings))
    np.testing.assert_allclose(server.model()["weight"], expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("algorithm", ["scaffnew", "scaffold"])
def test_a_client_that_restarts_without_state_leaves_the_optimum_in_place(tmp_path, algorithm):
    problem = softmax_problem()

    def restart():
        train(server, problem, 3, until=5)
        train(server, problem, 3)

    settings = {"clients": 4, "min_clients": 4, "rounds": 70, "local_steps": 4}
    with ServerThread(tmp_path / "run", algorithm=algorithm, **settings) as server:
        results([*(in_thread(train, server, problem, i) for i in range(3)), in_thread(restart)])
        server.wait()
    np.testing.assert_allclose(server.model()["weight"], SITES.optimum(), rtol=0, atol=1e-4)
