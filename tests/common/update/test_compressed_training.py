"""Compressed runs over real sockets, on quadratics whose optimum is known."""

from itertools import product

import numpy as np
import pytest
import torch

from harness import ServerThread, in_thread, results, wait_for
from localsgd_common.model.framing import PIECE_VALUES

SIZE = 1000
RATE = 0.04
STEPS = 4
EXAMPLES = {"alice": 1, "bob": 2, "carol": 5}
every_codec = pytest.mark.parametrize("compression", ["bf16", "int8", "int4", "top-k"])


class Site:
    """Minimises Σ curvature · (x − centre)² / 2, and notes each global model that it is given."""

    def __init__(self, name, size=SIZE, dtype=torch.float64):
        random = np.random.default_rng(list(name.encode()))
        self.name = name
        self.curvature = torch.tensor(random.uniform(0.5, 2, size))
        self.centre = torch.tensor(random.normal(size=size))
        self.model = torch.nn.ParameterDict({"x": torch.zeros(size, dtype=dtype)})
        self.held = {}

    def gradient(self, x):
        return self.curvature * (x - self.centre)

    def train(self, server, until=lambda run: False, decay=0.0, **options):
        x = self.model["x"]
        optimizer = torch.optim.SGD([x], lr=RATE, weight_decay=decay)
        examples = EXAMPLES[self.name]
        with server.join(self.name, self.model, optimizer, examples=examples, **options) as run:
            while True:
                self.held.setdefault(run.round, x.detach().clone())
                if run.finished or until(run):
                    return run.leave()
                x.grad = self.gradient(x.detach()).to(x.dtype)
                optimizer.step()


def make_sites(**options):
    return [Site(name, **options) for name in EXAMPLES]


def weighted_mean(sites, value):
    total = sum(EXAMPLES[site.name] for site in sites)
    return sum(EXAMPLES[site.name] / total * value(site) for site in sites)


def optimum(sites, decay=0.0):
    pulled = weighted_mean(sites, lambda site: site.curvature * site.centre)
    return pulled / weighted_mean(sites, lambda site: site.curvature + decay)


def local_gd_limit(sites):
    """Where uncompressed Local GD settles: a round covers a share of the way to each centre."""

    def share(site):
        return 1 - (1 - RATE * site.curvature) ** STEPS

    return weighted_mean(sites, lambda site: share(site) * site.centre) / weighted_mean(
        sites, share
    )


def distance(server, target):
    return ((server.model()["x"].double() - target).norm() / target.norm()).item()


def assert_all_held_the_same(server, sites):
    final = {max(sites[0].held): server.model()["x"]}
    for site in sites:
        assert site.held.keys() >= final.keys()
        for round, x in site.held.items():
            assert torch.equal(x, (sites[0].held | final)[round]), f"{site.name}, round {round}"


def serve(tmp_path, compression, **settings):
    settings = {"clients": 3, "local_steps": STEPS, "top_k": 0.3, **settings}
    return ServerThread(tmp_path / "run", compression=compression, **settings)


def train_all(server, sites):
    results([in_thread(site.train, server) for site in sites])
    server.wait()


@pytest.mark.parametrize(
    ("compression", "ratio"), [("bf16", 1.99), ("int8", 3.9), ("int4", 7.7), ("top-k", 19)]
)
def test_both_directions_shrink_and_all_hold_the_same_model(tmp_path, compression, ratio):
    size = 9 * PIECE_VALUES + 77  # As bf16, more than one chunk.
    sites = make_sites(size=size, dtype=torch.float32)
    with serve(tmp_path, compression, rounds=3, top_k=0.05) as server:
        train_all(server, sites)
        assert_all_held_the_same(server, sites)
        for client in server.rounds()[-1].clients:
            assert 0 < client.bytes_up <= 4 * size / ratio
            assert 0 < client.bytes_down <= 4 * size / ratio


@pytest.mark.parametrize(
    ("compression", "rounds_behind"),
    [("bf16", 0.003), ("int8", 0.012), ("int4", 0.2), ("top-k", 3)],
)
def test_errors_do_not_build_up(tmp_path, compression, rounds_behind):
    """Under a constant gradient a codec loses the same each round, unless that is fed back."""
    sites = make_sites()
    for site in sites:
        site.gradient = lambda x, site=site: site.centre
    one_round = -RATE * STEPS * weighted_mean(sites, lambda site: site.centre)
    with serve(tmp_path, compression, rounds=60) as server:
        train_all(server, sites)
    for round, x in sites[0].held.items():
        assert (x - round * one_round).norm() < rounds_behind * one_round.norm()


@pytest.mark.parametrize(
    ("compression", "algorithm"),
    [("bf16", "scaffold"), ("int8", "scaffnew"), ("int4", "scaffold"), ("top-k", "scaffold")],
)
def test_corrections_reach_the_exact_optimum(tmp_path, compression, algorithm):
    sites = make_sites()
    assert (local_gd_limit(sites) - optimum(sites)).norm() > 1e-3 * optimum(sites).norm()
    with serve(tmp_path, compression, algorithm=algorithm, rounds=150) as server:
        train_all(server, sites)
        assert distance(server, optimum(sites)) < 1e-6
        assert_all_held_the_same(server, sites)


@pytest.mark.parametrize("compression", ["int4", "top-k"])
@pytest.mark.parametrize("upset", ["late joiner", "restart", "restart with state", "sampling"])
def test_corrections_stay_exact_as_clients_come_and_go(tmp_path, compression, upset):
    *stayers, carol = sites = make_sites()
    settings = {"algorithm": "scaffnew", "rounds": 150, "min_clients": 2}
    if upset == "late joiner":
        settings["clients"] = 2
    elif upset == "sampling":
        settings["clients_per_round"] = 2
    options = {"state_dir": tmp_path / "state"} if upset == "restart with state" else {}
    with serve(tmp_path, compression, **settings) as server:

        def wait_for_carol(run):
            if run.round == 20 and upset != "sampling":
                joins = 1 if upset == "late joiner" else 2
                reached.add(True)
                wait_for(lambda: sum(e.client == "carol" for e in server.events("joined")) == joins)

        reached = set()
        running = [in_thread(site.train, server, wait_for_carol) for site in stayers]
        if upset.startswith("restart"):
            carol.train(server, lambda run: run.round == 10, **options)
        if upset != "sampling":
            wait_for(lambda: reached)
        results([*running, in_thread(carol.train, server, **options)])
        server.wait()
        assert distance(server, optimum(sites)) < 1e-6
        if upset != "sampling":
            assert_all_held_the_same(server, sites)


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1.5), (torch.float64, 2)])
def test_autos_control_variates_travel_in_16_bits_unless_the_model_has_64(tmp_path, dtype, share):
    size = 5 * PIECE_VALUES + 76
    sites, model_bytes = make_sites(size=size, dtype=dtype), size * dtype.itemsize
    with serve(tmp_path, "none", algorithm="auto", rounds=3) as server:
        train_all(server, sites)
        assert_all_held_the_same(server, sites)
        first, _, last = server.rounds()
        assert {client.bytes_down for client in first.clients} == {model_bytes}
        assert {(c.bytes_up, c.bytes_down) for c in last.clients} == {(share * model_bytes,) * 2}


@pytest.mark.parametrize("sampled", [None, 2])
def test_auto_reaches_the_optimum_of_a_float32_model(tmp_path, sampled):
    """Under weight decay c does not tend to 0, so rounding it to bfloat16 would leave 1e-3."""
    sites = make_sites(dtype=torch.float32)
    with serve(tmp_path, "none", algorithm="auto", rounds=120, clients_per_round=sampled) as server:
        results([in_thread(site.train, server, decay=1.0) for site in sites])
        server.wait()
        assert distance(server, optimum(sites, decay=1.0)) < 1e-6


@pytest.mark.parametrize(
    ("compression", "algorithm"),
    [*product(["int4", "top-k"], ["local-sgd", "scaffnew", "fedavgm"]), ("none", "auto")],
)
def test_a_restarted_coordinator_changes_no_bit(tmp_path, compression, algorithm):
    settings = {"algorithm": algorithm, "rounds": 12, "min_clients": 3}
    dtype = torch.float32 if algorithm == "auto" else torch.float64
    with serve(tmp_path / "calm", compression, **settings) as calm:
        train_all(calm, make_sites(dtype=dtype))
    alice, *others = sites = make_sites(dtype=dtype)
    with serve(tmp_path / "upset", compression, **settings) as server:
        restarted = set()

        def restart(run):
            if run.round in {3, 7} - restarted:
                restarted.add(run.round)
                server.stop()
                server.start()

        running = [in_thread(site.train, server) for site in others]
        results([*running, in_thread(alice.train, server, restart)])
        server.wait()
        assert len(server.events("resumed")) == 2
        assert torch.equal(server.model()["x"], calm.model()["x"])
        assert_all_held_the_same(server, sites)


@every_codec
def test_a_diverged_update_is_rejected_and_leaves_no_trace(tmp_path, compression):
    *others, carol = sites = make_sites()
    spoiled = []

    def spoil(run):
        if run.round == 3 and not spoiled:
            spoiled.append(True)
            carol.model["x"].detach()[500] = torch.nan

    with serve(tmp_path, compression, rounds=8) as server:
        running = [in_thread(site.train, server) for site in others]
        results([*running, in_thread(carol.train, server, spoil)])
        server.wait()
        rejected = {record.round: record.rejected for record in server.rounds() if record.rejected}
        assert rejected == {4: {"carol": "non-finite values in `x`"}}
        assert server.model()["x"].isfinite().all()
        assert_all_held_the_same(server, sites)


@every_codec
def test_buffers_travel_exactly_beside_compressed_16_bit_weights(tmp_path, compression):
    sites = make_sites(dtype=torch.bfloat16)
    for site in sites:
        site.model.register_buffer("count", torch.tensor(0))
        site.model.register_buffer("variance", torch.zeros(3))

    def train(site):
        def change_buffers(run):
            site.model.count += 2**40 + 1
            site.model.variance.copy_(torch.tensor([1e-9, 1 / 3, 1e9]))

        site.train(server, change_buffers)

    with serve(tmp_path, compression, rounds=25) as server:
        results([in_thread(train, site) for site in sites])
        server.wait()
        assert server.model()["count"] == 25 * STEPS * (2**40 + 1)
        assert torch.equal(server.model()["variance"], torch.tensor([1e-9, 1 / 3, 1e9]))
        assert distance(server, local_gd_limit(sites)) < 0.15
        assert_all_held_the_same(server, sites)


def test_what_16_bit_weights_cannot_hold_does_not_crowd_out_top_k(tmp_path):
    """Half the weights jump far and then rest, between two bfloat16 values. The rest creep on."""
    sites = make_sites(dtype=torch.bfloat16)
    large = torch.arange(SIZE) < SIZE // 2

    def gradient(site):
        return torch.where(large, 1e3 * site.centre * (len(site.held) == 1), 1e-4)

    for site in sites:
        site.gradient = lambda x, site=site: gradient(site)
    with serve(tmp_path, "top-k", rounds=30) as server:
        train_all(server, sites)
    crept = server.model()["x"][~large].double() / (-30 * STEPS * RATE * 1e-4)
    assert crept.min() > 0.8
