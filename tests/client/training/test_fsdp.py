"""Ranks under FSDP2 are one client. One launch of four ranks plays all of sharded_sites.py."""

import json
import os
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from harness import ROOT, ServerThread, free_port, in_thread, results
from localsgd_server.storage.rollback import roll_back
from support import sharded_sites
from support.federation import SIZES, assert_same, reference, settings_for
from support.sharded_sites import SCENARIOS, THIRD_SITE, Site
from support.site_processes import running

ENVIRONMENT = {"PYTHONPATH": str(ROOT / "tests")}
ALGORITHMS = ["local-sgd", "scaffold", "fedprox"]
ALONE = {"clients": 1, "rounds": 4, "local_steps": 3, "algorithm": "scaffold"}
SCORED = ALONE | {"evaluate_every": 1, "metric": "loss"}
THREE = {name: settings_for(name) | {"clients": 3} for name in ALGORITHMS}
THREE["secure"] = THREE["scaffold"] | {"secure_aggregation": True}
TWINNED = {
    "hsdp": settings_for("auto") | {"rounds": 6},
    "compressed": settings_for("scaffold") | {"compression": "int8"},
    "unusual": settings_for("fedprox"),
    "only_head": settings_for("scaffold") | {"frozen": "local"},
    "idle": ALONE | {"algorithm": "fedavgm"},
    "batch_norm": settings_for("scaffold"),
    "diverged": ALONE,
    "looking": SCORED,
    "restarted": SCORED,
    "rolled_back": SCORED,
}
PARTNERS = {
    "only_head": sharded_sites.OnlyHead,
    "batch_norm": sharded_sites.Normalised,
    "hsdp": sharded_sites.Adam,
}
REFUSED = {
    "tensor_parallel": "ModelError: `first.weight` is a DTensor outside any `fully_shard`",
    "both_parallel": "without tensor or expert parallelism",
    "first_fsdp": "is sharded by FSDP1",
    "no_root": "ModelError: the ranks' copies of `head.bias` differ; call `fully_shard` on",
    "other_frozen_values": "ModelError: the ranks' copies of `left.bias` differ",
    "own_state": "ModelError: this optimizer's state is not sharded as its parameters are",
    "lbfgs": "ModelError: LBFGS needs whole parameters",
    "privacy": "PrivacyError: `privacy` clips each example's whole gradient, so FSDP cannot",
    "other_group": "but the model is sharded over [0, 1, 2, 3]",
    "changing_frozen": "ModelError: `left.bias` was frozen at `join` and has changed",
}


@pytest.fixture(scope="module", autouse=True)
def third_site():
    with mock.patch.dict(SIZES, THIRD_SITE):
        yield


def go_back(server, address):
    """Once the run has finished, take it back to round 2, at an address where a site waits."""
    server.wait()
    server.stop()
    roll_back(server.directory, 2)
    server.start(listen=address)


def play(folder, scenarios, bob):
    """Return each scenario's coordinator, and what `bob` returns, given their addresses."""
    with ExitStack() as stack:
        servers, addresses, others = {}, {}, []
        for name, settings in scenarios.items():
            server = servers[name] = stack.enter_context(ServerThread(folder / name, **settings))
            addresses[name] = [server.address]
            if settings["clients"] > 1:
                others.append((PARTNERS.get(name, Site)("alice").train, server.address))
            if name == "rolled_back":
                addresses[name].append(f"127.0.0.1:{free_port()}")
                others.append((go_back, server, addresses[name][1]))
        return servers, results([in_thread(bob, addresses), *(in_thread(*x) for x in others)])[0]


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")

    def four_ranks(addresses):
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        command = [sharded_sites.__file__, folder, json.dumps(addresses)]
        with running(command, env=os.environ | ENVIRONMENT | master) as output:
            output()
        ranks = [torch.load(folder / f"{rank}.pt") for rank in range(4)]
        return {name: [outcomes[name] for outcomes in ranks] for name in addresses}

    alone = dict.fromkeys(["mixed_precision", "deserted", *REFUSED], ALONE)
    return play(folder, THREE | TWINNED | alone, four_ranks)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")

    def one_process(addresses):
        return {name: SCENARIOS[name](folder / "state", *at) for name, at in addresses.items()}

    return play(folder, TWINNED | {"mixed_precision": ALONE}, one_process)


@pytest.mark.parametrize("name", THREE)
def test_an_fsdp_site_a_ddp_site_and_a_plain_one_reach_the_reference(sharded, name):
    server, ranks = sharded[0][name], sharded[1][name]
    expected = reference(Site, server.settings["algorithm"])[0]
    assert_same(server.model(), expected, 1e-6 if name == "secure" else 1e-10)
    for weights in ranks:
        assert_same(weights, server.model(), 0)
    assert [client.name for client in server.rounds()[0].clients] == ["alice", "bob", "carol"]


@pytest.mark.parametrize("name", TWINNED)
def test_a_sharded_site_does_what_it_would_do_unsharded(sharded, plain, name):
    assert_same(sharded[0][name].model(), plain[0][name].model())
    for outcome in sharded[1][name]:
        assert_same(outcome, plain[1][name])


def test_callbacks_see_the_global_model_and_the_best_comes_back(sharded, plain):
    server, outcome = sharded[0]["looking"], sharded[1]["looking"][3]
    assert_same(outcome["seen"][-1], server.model(), 0)
    assert_same(outcome["seen"][0], server.model("best.safetensors"), 0)
    assert_same(outcome["best"], server.model("best.safetensors"), 0)
    for found, expected in zip(
        server.evaluations(), plain[0]["looking"].evaluations(), strict=True
    ):
        assert found.metrics == pytest.approx(expected.metrics)


def test_mixed_precision_shares_the_exact_weights(sharded, plain):
    model = sharded[0]["mixed_precision"].model()
    assert_same(model, plain[0]["mixed_precision"].model(), 0.02)
    assert not torch.equal(model["head.weight"], model["head.weight"].bfloat16().float())
    for weights in sharded[1]["mixed_precision"]:
        assert_same(weights, model, 0)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_work_is_refused_on_every_rank(sharded, name):
    for outcome in sharded[1][name]:
        assert REFUSED[name] in outcome


def test_a_rank_that_leaves_does_not_leave_the_others_waiting(sharded):
    outcomes = sharded[1]["deserted"]
    assert all(outcomes[rank].startswith("RunFailedError: another rank") for rank in (0, 1, 3))
