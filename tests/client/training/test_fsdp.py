"""Ranks under FSDP2 are one client. One launch of four ranks plays all the scenarios."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from harness import COMMAND, PATIENCE, ROOT, ServerThread, free_port, in_thread, results
from localsgd_server.storage.rollback import roll_back
from support import sharded_sites
from support.federation import SIZES, assert_same, reference, settings_for
from support.network import private_network
from support.sharded_sites import SCENARIOS, THIRD_SITE, Site
from support.site_processes import running, torchrun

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
    "overlap": settings_for("auto") | {"rounds": 5, "overlap": True, "private": ["first.*"]},
    "overlap_ddp": ALONE | {"overlap": True},
    "overlapped": settings_for("auto") | {"overlap": True},
    "clipped": settings_for("scaffold") | {"clients": 1},
    "shrunk": ALONE,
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
    "meta": "meta device",
    "lbfgs": "ModelError: LBFGS needs whole parameters",
    "privacy": "PrivacyError: `privacy` clips each example's whole gradient, so FSDP cannot",
    "other_group": "but the model is sharded over [0, 1, 2, 3]",
    "changing_frozen": "ModelError: `left.bias` was frozen at `join` and has changed",
    "trainer": "ModelError: TrainerRun does not support the trainer's FSDP strategies",
    "personalize": "SettingsError: `personalize` cannot tune under FSDP",
}
SETTINGS = {
    "large": {"clients": 1, "rounds": 2, "local_steps": 1, "algorithm": "local-sgd"},
    **THREE,
    **TWINNED,
    "timed": ALONE | {"round_seconds": 0.1},
    **dict.fromkeys(["mixed_precision", "deserted", *REFUSED], ALONE),
}
QUICK = {"scaffold", "restarted", "tensor_parallel", "no_root", "deserted"}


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
    """Return each scenario's coordinator, with what `bob` made of it."""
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
        found = results([in_thread(bob, folder, addresses), *(in_thread(*x) for x in others)])[0]
    return {name: (server, found[name]) for name, server in servers.items()}


def outcomes_in(folder):
    ranks = [torch.load(folder / f"{rank}.pt") for rank in range(4)]
    return {name: [outcomes[name] for outcomes in ranks] for name in ranks[0]}


def four_ranks(folder, addresses):
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sharded_sites.__file__, folder, json.dumps(addresses)]
    with running(command, env=os.environ | ENVIRONMENT | master) as output:
        output()
    return outcomes_in(folder)


def one_process(folder, addresses):
    return {name: SCENARIOS[name](folder / "state", *at) for name, at in addresses.items()}


@pytest.fixture(scope="module")
def chosen(request):
    """The scenarios of the tests that are to run."""
    items = [item for item in request.session.items if item.path == request.path]
    names = {item.callspec.params["name"] for item in items if "name" in item.fixturenames}
    return {name: settings for name, settings in SETTINGS.items() if name in names}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, chosen):
    return play(tmp_path_factory.mktemp("sharded"), chosen, four_ranks)


@pytest.fixture(scope="module")
def plain(tmp_path_factory, chosen):
    twins = {name: chosen[name] for name in chosen if name in (*TWINNED, "mixed_precision")}
    return play(tmp_path_factory.mktemp("plain"), twins, one_process)


def cases(names):
    marked = [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in names]
    return pytest.mark.parametrize("name", marked)


@cases(THREE)
def test_an_fsdp_site_a_ddp_site_and_a_plain_one_reach_the_reference(sharded, name):
    server, ranks = sharded[name]
    expected = reference(Site, server.settings["algorithm"])[0]
    assert_same(server.model(), expected, 1e-6 if name == "secure" else 1e-10)
    for weights in ranks:
        assert_same(weights, server.model(), 0)
    assert [client.name for client in server.rounds()[0].clients] == ["alice", "bob", "carol"]


@cases(TWINNED)
def test_a_sharded_site_does_what_it_would_do_unsharded(sharded, plain, name):
    assert_same(sharded[name][0].model(), plain[name][0].model())
    for outcome in sharded[name][1]:
        assert_same(outcome, plain[name][1])


@cases(REFUSED)
def test_what_cannot_work_is_refused_on_every_rank(sharded, name):
    for outcome in sharded[name][1]:
        assert REFUSED[name] in outcome


@cases(["deserted"])
def test_a_rank_that_leaves_does_not_leave_the_others_waiting(sharded, name):
    outcomes = sharded[name][1]
    assert all(outcomes[rank].startswith("RunFailedError: another rank") for rank in (0, 1, 3))


@cases(["looking"])
def test_callbacks_see_the_global_model_and_the_best_comes_back(sharded, plain, name):
    server, (*_, outcome) = sharded[name]
    assert_same(outcome["seen"][-1], server.model(), 0)
    assert_same(outcome["seen"][0], server.model("best.safetensors"), 0)
    assert_same(outcome["best"], server.model("best.safetensors"), 0)
    for ours, theirs in zip(server.evaluations(), plain[name][0].evaluations(), strict=True):
        assert ours.metrics == pytest.approx(theirs.metrics)


@cases(["mixed_precision"])
def test_mixed_precision_shares_the_exact_weights(sharded, plain, name):
    model = sharded[name][0].model()
    assert_same(model, plain[name][0].model(), 0.02)
    assert not torch.equal(model["head.weight"], model["head.weight"].bfloat16().float())
    for weights in sharded[name][1]:
        assert_same(weights, model, 0)


@cases(["timed"])
def test_ranks_end_a_timed_round_together(sharded, name):
    server, ranks = sharded[name]
    for weights in ranks:
        assert_same(weights, server.model(), 0)


@cases(["large"])
def test_only_the_first_rank_holds_the_whole_model(sharded, name):
    server, (first, *others) = sharded[name]
    assert max(others) < 0.4 and 2 < first < 3
    rows = torch.arange(4.0).repeat_interleave(400)[:, None]
    assert all(weight.eq(rows).all() for weight in server.model().values())


@pytest.mark.slow
def test_ranks_on_separate_hosts_under_torchrun(tmp_path):
    def start(host, *command):
        environment = os.environ | ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "eth0"}
        process = subprocess.Popen([*network.on(host), *map(str, command)], env=environment)
        stack.enter_context(process)
        stack.callback(process.terminate)
        return process

    with private_network(tmp_path) as network, ExitStack() as stack:
        for host in ("coordinator", "alice", "node0", "node1"):
            network.add_host(host)
        address = f"{network.address['coordinator']}:50051"
        settings = THREE["scaffold"] | {"dir": tmp_path / "run", "listen": address}
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
        alice = f"from support.sharded_sites import Site; Site('alice').train('{address}')"
        processes = [
            start("coordinator", *COMMAND, "server", "--insecure", *flags),
            start("alice", sys.executable, "-c", alice),
        ]
        script = sharded_sites.__file__, tmp_path, json.dumps({"scaffold": [address]})
        nodes = "--nnodes=2", f"--master-addr={network.address['node0']}"
        launch = [sys.executable, *torchrun(*nodes)]
        processes += [start(f"node{n}", *launch, f"--node-rank={n}", *script) for n in range(2)]
        assert [process.wait(2 * PATIENCE) for process in reversed(processes)] == [0] * 4
    model = load_file(tmp_path / "run" / "model.safetensors")
    assert_same(model, reference(Site, "scaffold")[0])
    for weights in outcomes_in(tmp_path)["scaffold"]:
        assert_same(weights, model, 0)


@pytest.mark.slow
def test_the_example(tmp_path):
    with ServerThread(tmp_path / "run", insecure=False, clients=1, rounds=4) as server:
        with running(torchrun(ROOT / "examples" / "fsdp.py", server.invite("dave"))) as output:
            assert "accuracy" in output()
        assert server.evaluations()[-1].metrics["accuracy"] > 0.6
