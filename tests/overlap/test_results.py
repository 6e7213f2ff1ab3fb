"""What `overlap` computes: against NumPy, and the simulator against real sites."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from harness import in_thread, results
from localsgd.simulation import Simulation, simulate
from localsgd_client.connection.outgoing import copy_of
from localsgd_client.model.weights import Weights
from localsgd_common.update.overlap import Lead
from localsgd_protos import training_pb2 as pb
from support import reference
from support.overlapping import GAIN, ROUNDS, STEPS, Site, coordinator, expected, finish
from support.private_sites import PrivateSite, entries, googles_epsilon, steps_in
from support.problems import RATE, SITES, digits_problem, softmax_problem, weights


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"algorithm": "scaffold"}, {"gain": GAIN}),
        ({"algorithm": "scaffnew"}, {"gain": GAIN}),
        ({"algorithm": "fedavgm"}, {"momentum": 0.9}),
        ({"algorithm": "scaffold", "secure_aggregation": True}, {"gain": GAIN}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("fixed_forecast")
def test_sites_see_the_references_models_and_take_each_step_once(tmp_path, settings, options):
    with coordinator(tmp_path, evaluate_every=1, **settings) as server:
        sites = [Site(server, index, keep_best=True) for index in range(4)]
        finish(server, sites)
    models = expected(**options)
    for site in sites:
        assert site.steps == list(range(ROUNDS * STEPS)) and site.run.step == ROUNDS * STEPS
        np.testing.assert_allclose([*site.seen.values()], models, atol=1e-7)
    best = sites[0].run.best_round
    for site in sites:
        site.run.load_best()
        assert np.array_equal(site.weights, site.seen[best])
    loss = SITES.shares @ [site.loss().item() for site in sites]
    assert server.evaluations()[best - 1].metrics["loss"] == pytest.approx(loss)


@pytest.mark.parametrize("algorithm", ["scaffold", "auto"])
def test_corrected_runs_still_reach_the_true_optimum(algorithm):
    settings = {"algorithm": algorithm, "local_steps": 5, "rounds": 160, "overlap": True}
    result = simulate(softmax_problem(), **settings)
    np.testing.assert_allclose(weights(result), SITES.optimum(), atol=1e-4)


def test_shares_that_change_from_round_to_round_follow_the_reference():
    run, forecasts = Simulation(softmax_problem(), local_steps=STEPS, overlap=True), []
    for _ in range(ROUNDS):
        run.step()
        shares = run._learner.plan.forecast
        forecasts.append((shares.change, shares.last_change, shares.last_step))
    *_, final = reference.overlapped(SITES, SITES.shares, RATE, STEPS, forecasts)
    assert len(set(forecasts)) > 2
    np.testing.assert_allclose(weights(run.result), final, atol=1e-12)


@pytest.mark.parametrize("algorithm", ["local-sgd", "auto"])
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "lr": 0.05}], ids=str)
def test_label_skewed_sites_do_not_swing(algorithm, options):
    problem = digits_problem(**options)
    pixels, labels = map(torch.cat, zip(*problem.clients, strict=True))

    def loss(**settings):
        """On the sites' rows, since `auto` fits these so soon that the held-out loss is noise."""
        terms = {"algorithm": algorithm, "local_steps": 10, "round_cost": 10, "time_limit": 300}
        model = simulate(problem, **terms, **settings).model
        return nn.functional.cross_entropy(model(pixels), labels).item()

    assert loss(overlap=True) < 1.05 * loss()


def test_an_automatic_h_settles_at_the_length_of_the_exchange():
    settings = {"local_steps": "auto", "algorithm": "auto", "overlap": True, "rounds": 8}
    result = simulate(digits_problem(), round_cost=60, **settings)
    assert [point.record.local_steps for point in result.points] == [10, 10] + [60] * 6


@pytest.mark.parametrize(("cost", "period"), [(3, 10), (10, 10), (25, 25)])
def test_a_simulated_round_lasts_the_longer_of_its_steps_and_its_exchange(cost, period):
    result = simulate(softmax_problem(), local_steps=10, rounds=5, round_cost=cost, overlap=True)
    assert [point.time for point in result.points] == [10 + cost + r * period for r in range(5)]


@pytest.mark.parametrize(
    ("cost", "settings", "advice"),
    [
        (2, {}, None),
        (5, {}, "Try `overlap`"),
        (5, {"algorithm": "diloco"}, None),
        (5, {"algorithm": "auto"}, None),
        (5, {"clients_per_round": 2}, None),
        (5, {"overlap": True}, None),
        (20, {}, "Raise `local_steps`"),
        (20, {"overlap": True}, "it takes 75% of a round"),
    ],
)
def test_the_advice_suggests_overlap_only_where_it_pays(cost, settings, advice):
    problem = digits_problem(lambda: nn.Linear(64, 10), "iid")
    result = simulate(problem, local_steps=5, rounds=4, round_cost=cost, **settings)
    given = result.points[-1].record.advice
    assert advice in given if advice else given is None


@pytest.mark.parametrize("split", ["iid", "shards"])
def test_overlap_is_suggested_unless_updates_cancel_and_then_comes_sooner(split):
    problem = digits_problem(lambda: nn.Linear(64, 10), split, lr=0.5)
    terms = {"algorithm": "local-sgd", "local_steps": 10, "round_cost": 14}
    blocking = simulate(problem, rounds=8, **terms)
    is_suggested = any("overlap" in (point.record.advice or "") for point in blocking.points)
    assert is_suggested == (split == "iid")
    if is_suggested:
        overlapped = simulate(problem, overlap=True, time_limit=8 * 24 / 1.1, **terms)
        assert overlapped.metrics["loss"] < blocking.metrics["loss"]


@pytest.mark.parametrize(
    ("optimizer", "is_suggested"),
    [(partial(torch.optim.SGD, momentum=0.9), False), (torch.optim.Adam, True)],
)
def test_overlap_is_not_suggested_to_sgd_with_momentum(optimizer, is_suggested):
    problem = digits_problem(lambda: nn.Linear(64, 10), "iid")
    problem = replace(problem, optimizer=lambda model: optimizer(model.parameters(), 0.01))
    result = simulate(problem, local_steps=5, rounds=4, round_cost=5)
    assert ("overlap" in (result.points[-1].record.advice or "")) == is_suggested


def test_steps_ahead_are_paid_for_once_and_before_they_leave(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))  # With no other test's ledger.

    class Watched(PrivateSite):
        def train(self, address):
            return super().train(address, state_dir=tmp_path, on_model=self.check)

        def check(self, _):
            assert steps_in(entries(tmp_path)) == self.steps

    with coordinator(tmp_path, clients=2, rounds=3, algorithm="auto") as server:
        sites = [Watched(), PrivateSite("bob", epsilon=None)]
        results(in_thread(site.train, server.address) for site in sites)
    assert sites[0].steps == steps_in(entries(tmp_path)) == 3 * STEPS
    assert 2.9 < googles_epsilon(entries(tmp_path)) <= 3
    assert not any(record.clients[0].overlapped_seconds for record in server.rounds())


def test_steps_add_up_in_every_kind_of_tensor():
    def make(value, size, flag):
        model = nn.BatchNorm1d(1, dtype=torch.bfloat16)
        model.register_buffer("size", torch.tensor([size, -1]))
        model.register_buffer("flag", torch.tensor([flag]))
        for each in (model.weight, model.running_var, model.num_batches_tracked):
            each.data.fill_(value)
        weights = Weights(model, [])
        return weights.layout, copy_of(weights)

    (layout, sent), (_, own) = make(4, 5.0, False), make(6, 1.0, True)
    lead = Lead(layout, pb.Plan(forecast={"change": 0.5}), sent, make(2, 5.0, False)[1], None)
    lead.merge(own, make(10, 2.0, False)[1])
    merged = {slot.name: slot.view(own).flatten().tolist() for slot in layout.slots}
    assert merged["weight"] == [10 + 6 - 3] and merged["num_batches_tracked"] == [10 + 6 - 4]
    assert merged["running_var"] == [6] and merged["flag"] == [True]
    assert merged["size"] == [1, -1]  # 2 + 1 − 5 would not be a size.
