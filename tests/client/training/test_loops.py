"""The shapes that a training loop takes: loaders, logging, and running on after the end."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import localsgd
from client.model.test_tensors import Wide
from harness import ServerThread
from support.federation import assert_same

FORKING = """
import sys, torch, localsgd
model = torch.nn.Linear(20_000, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
loader = torch.utils.data.DataLoader(
    torch.randn(4, 20_000), batch_size=2, num_workers=2, multiprocessing_context="fork", timeout=60
)
evaluate = lambda model: {"loss": sum(model(x).square().mean() for x in loader)}
with localsgd.join(sys.argv[1], model, optimizer, examples=4, evaluate=evaluate) as run:
    for x in run.batches(loader):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
print(run.round)
"""


@pytest.fixture
def server(tmp_path):
    with ServerThread(tmp_path / "run", clients=1, rounds=3, local_steps=2) as server:
        yield server


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_workers_fork_beside_the_connection(tmp_path):
    settings = {"clients": 1, "rounds": 8, "local_steps": 3, "evaluate_every": 4}
    with ServerThread(tmp_path / "run", insecure=False, **settings) as server:
        plain = {key: value for key, value in os.environ.items() if not key.startswith("GRPC_")}
        command = [sys.executable, "-W", "ignore", "-c", FORKING, server.invite("alice")]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200, env=plain)
        assert (done.returncode, done.stdout, done.stderr) == (0, "8\n", "")
        assert len(server.events("joined")) == 1
        assert not server.events("lost")


@pytest.mark.parametrize(
    ("loader", "reason"), [(DataLoader([]), "no batches"), (iter([1]), "can be read only once")]
)
def test_a_loader_that_runs_dry_is_an_error(server, loader, reason):
    learner = Wide("alice")
    with (
        pytest.raises(localsgd.DataError, match=reason),
        server.join("alice", learner.model, learner.optimizer) as run,
    ):
        list(run.batches(loader))


def test_a_distributed_sampler_is_shuffled_anew_each_epoch(server):
    learner, rows, orders = Wide("alice"), range(20), set()
    loader = DataLoader(rows, 20, sampler=DistributedSampler(rows, 1, 0))
    with server.join("alice", learner.model, learner.optimizer) as run:
        for batch in run.batches(loader):
            orders.add(tuple(batch.tolist()))
            learner.step()
    assert len(orders) == 6


def test_the_final_weights_outlast_a_loop_that_runs_on(server, caplog):
    learner = Wide("alice")
    with server.join("alice", learner.model, learner.optimizer) as run:
        for _ in range(10):
            learner.step()
        assert_same(learner.model.state_dict(), server.model(), 0)
        learner.loss(learner.batch())  # This moves the BatchNorm statistics.
    assert_same(learner.model.state_dict(), server.model(), 0)
    assert caplog.text.count("steps are undone") == 1

    learner.step()
    run.close()
    assert not torch.equal(learner.model.gain, server.model()["gain"])


def test_each_logged_value_counts_once_in_the_round_that_is_open(server):
    learner = Wide("alice")
    with server.join("alice", learner.model, learner.optimizer) as run:
        for step, _ in enumerate(run.batches([0]), 1):
            run.log(before=torch.tensor([step]))
            learner.step()
            run.log(after=step)
        with pytest.raises(localsgd.SettingsError, match="`losses` must be one number"):
            run.log(losses=torch.ones(2))
    assert [record.metrics for record in server.rounds()] == [
        {"before": 1.5, "after": 1},
        {"before": 3.5, "after": 2.5},
        {"before": 5.5, "after": 4.5},
    ]
