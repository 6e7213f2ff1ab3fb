"""Two ranks under torchrun and gloo are one client. One launch plays all of ddp_site.py."""

import json
import math
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from harness import ROOT, ServerThread, in_thread, results, wait_for
from support.federation import Learner, assert_same, reference, settings_for, take_part
from support.site_processes import running, torchrun

OVERLAPPED = settings_for("scaffold") | {"overlap": True}


class Momentum(Learner):
    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.5)


def play(folder, scenarios, partner, meanwhile=lambda servers: None):
    """Return the coordinators, and each scenario's outcome on both ranks."""
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(ServerThread(folder / name, **settings))
            for name, settings in scenarios.items()
        }
        addresses = json.dumps({name: server.address for name, server in servers.items()})
        command = torchrun(Path(__file__).with_name("ddp_site.py"), folder, addresses)
        site = stack.enter_context(
            running(command, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")})
        )
        paired = [server for server in servers.values() if server.settings["clients"] == 2]
        partners = [in_thread(take_part, server, partner("alice")) for server in paired]
        results([in_thread(site), in_thread(meanwhile, servers), *partners])
    ranks = [torch.load(folder / f"{rank}.pt") for rank in range(2)]
    return servers, {name: [outcomes[name] for outcomes in ranks] for name in scenarios}


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    alone = {"clients": 1, "rounds": 2, "local_steps": 2}
    scenarios = {
        "fedprox": settings_for("fedprox"),
        "scaffold": settings_for("scaffold"),
        "overlapped": OVERLAPPED,
        "timed": alone | {"round_seconds": 0.1},
        "stopped": alone | {"local_steps": 10**9},
        "restarted": alone,
        "by_epochs": {"clients": 1, "rounds": 3, "local_epochs": 1},
        "examples": alone,
        "typo": alone,
        "refused": alone | {"init": folder / "other.safetensors"},
        "deserted": alone,
    }
    save_file({"other": torch.ones(1)}, folder / "other.safetensors")

    def stop(servers):
        server = servers["stopped"]
        wait_for(lambda: server.call(lambda view: view.coordinator.learner is not None))
        server.call(lambda view: view.coordinator.stop("enough"))

    return play(folder, scenarios, Momentum, stop)


def test_ranks_step_ahead_as_one_process_does(played, tmp_path):
    with ServerThread(tmp_path / "run", **OVERLAPPED) as server:
        results(in_thread(take_part, server, Momentum(name)) for name in ("alice", "bob"))
    for outcome in played[1]["overlapped"]:
        assert_same(outcome["weights"], server.model())
        assert outcome["calls"] == OVERLAPPED["rounds"] * OVERLAPPED["local_steps"]


@pytest.mark.parametrize("algorithm", ["fedprox", "scaffold"])
def test_ddp_reaches_the_weights_of_the_plain_loop(played, algorithm):
    server, outcomes = played[0][algorithm], played[1][algorithm]
    assert_same(server.model(), reference(Momentum, algorithm)[0])
    for outcome in outcomes:
        assert_same(outcome["weights"], server.model(), 0)
    assert [client.name for client in server.rounds()[0].clients] == ["alice", "bob"]
    assert server.rounds()[0].metrics == server.evaluations()[-1].metrics == {"rank": 0.5}


@pytest.mark.parametrize("scenario", ["timed", "stopped"])
def test_ranks_end_a_round_at_the_same_step(played, scenario):
    first, second = played[1][scenario]
    assert first["calls"] == second["calls"]
    assert_same(second["weights"], played[0][scenario].model(), 0)


def test_every_rank_gets_the_saved_state(played):
    for outcome in played[1]["restarted"]:
        assert len(outcome["restored"]) == 4
        torch.testing.assert_close(outcome["restored"], outcome["momentum"], rtol=0, atol=0)


def test_every_rank_carries_on_with_its_rate_and_private_layers(played):
    for outcome in played[1]["by_epochs"]:
        assert outcome["rates"] == [0.05, 0.025, 0.0125]
        fresh, trained, restored = outcome["heads"]
        assert torch.equal(restored, trained) and not torch.equal(fresh, trained)


@pytest.mark.parametrize(
    ("scenario", "error"),
    [
        ("examples", "SettingsError: `examples` is the whole site's"),
        ("typo", "SettingsError: the private pattern `x`"),
        ("refused", "ModelError: the coordinator refused bob"),
    ],
)
def test_an_error_reaches_every_rank(played, scenario, error):
    assert [outcome[: len(error)] for outcome in played[1][scenario]] == [error, error]


def test_a_rank_that_leaves_does_not_leave_the_others_waiting(played):
    assert played[1]["deserted"][0].startswith("RunFailedError: another rank")


@pytest.mark.slow
def test_trainers_under_torchrun(tmp_path):
    scenarios = dict.fromkeys(["with_trainer", "with_lightning"], settings_for("scaffold"))
    by_epochs = {"clients": 1, "rounds": 3, "local_epochs": 1}
    validating = dict.fromkeys(["UnderTrainer", "UnderLightning"], by_epochs)
    servers, outcomes = play(tmp_path, scenarios | validating, Learner)
    for name in scenarios:
        assert_same(servers[name].model(), reference(Learner, "scaffold")[0])
        for outcome in outcomes[name]:
            assert_same(outcome["weights"], servers[name].model(), 0)
    for name in validating:
        assert list(servers[name].evaluations()[-1].metrics) == ["eval_loss"]
        for outcome in outcomes[name]:
            # Three steps a round: after steps 4 and 8, and at the end by the run and the trainer.
            assert outcome["validated"] == [outcome["shown"][index] for index in (0, 1, 2, 2)]
            assert outcome["rates"] == pytest.approx(
                [0, 1 / 30, 2 / 30, *(0.05 + 0.05 * math.cos(math.pi * k / 6) for k in range(6))]
            )
