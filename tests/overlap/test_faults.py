"""`overlap` when things go wrong, or are changed, while sites are a round ahead."""

import numpy as np
import pytest
import torch
from torch import nn

from harness import in_thread, results, wait_for
from localsgd_client.policy import Policy, PolicyError
from localsgd_server.storage.rollback import roll_back
from support.overlapping import (
    GAIN,
    ROUNDS,
    STEPS,
    Site,
    coordinator,
    expected,
    finish,
    wait_for_round,
)
from support.problems import SITES

pytestmark = pytest.mark.usefixtures("fixed_forecast")

IN_ROUND_3 = 2 * STEPS + 1
SECURE = pytest.mark.parametrize("secure", [False, True], ids=["plain", "secure"])


def start(server, **first):
    return [Site(server, 0, **first), *(Site(server, index) for index in range(1, 4))]


def is_expected(server, name):
    return server.call(lambda view: name in view.coordinator.machine.roster.expected())


def held_in_round_3(server, **options):
    """Round 2 has closed while one site is held, and the others have got as far as they can."""
    sites = start(server, hold_at=IN_ROUND_3, **options)
    wait_for_round(server, 2)
    for site in sites[1:]:
        site.reaches(4 * STEPS)
    return sites


@SECURE
def test_a_round_closes_without_a_step_and_a_restart_changes_nothing(tmp_path, secure):
    with coordinator(tmp_path, algorithm="scaffold", secure_aggregation=secure) as server:
        sites = held_in_round_3(server)
        server.stop()
        server.start()
        sites[0].release()
        final = finish(server, sites)
    np.testing.assert_allclose(final, expected(gain=GAIN)[-1], atol=1e-7)
    assert all(site.steps == list(range(ROUNDS * STEPS)) for site in sites)


def test_a_pause_keeps_sites_one_round_ahead_and_a_new_h_waits_for_them(tmp_path):
    with coordinator(tmp_path) as server:
        sites = held_in_round_3(server)
        server.call(lambda view: view.pause())
        sites[0].release()
        sites[0].reaches(4 * STEPS)
        server.call(lambda view: view.change({"local_steps": 2}))
        assert [len(site.steps) for site in sites] == [4 * STEPS] * 4
        server.call(lambda view: view.resume())
        finish(server, sites)
    lengths = [STEPS] * 4 + [2, 2]
    assert [[c.steps for c in r.clients] for r in server.rounds()] == [[h] * 4 for h in lengths]
    assert all(site.steps == list(range(sum(lengths))) for site in sites)


def test_a_site_takes_no_step_ahead_that_its_policy_would_refuse(tmp_path):
    with coordinator(tmp_path) as server:
        strict, *others = held_in_round_3(server, policy=Policy(min_local_steps=STEPS))
        server.call(lambda view: view.change({"local_steps": 2}))
        strict.release()
        finish(server, others)
    assert isinstance(strict.done.exception(), PolicyError) and len(strict.steps) == 4 * STEPS
    assert [len(record.clients) for record in server.rounds()] == [4, 4, 4, 4, 3, 3]


def test_a_stop_drops_the_steps_ahead(tmp_path):
    with coordinator(tmp_path) as server:
        sites = held_in_round_3(server)
        server.call(lambda view: view.stop())
        sites[0].release()
        np.testing.assert_allclose(finish(server, sites), expected()[1], atol=1e-12)
    assert {site.run.step for site in sites} == {2 * STEPS}


def test_a_site_that_leaves_holds_the_last_model_that_it_saw(tmp_path):
    with coordinator(tmp_path) as server:
        gone, *others = held_in_round_3(server)
        gone.release(leave=True)
        finish(server, others)
    assert np.array_equal(gone.done.result().weights, gone.seen[1])


@SECURE
@pytest.mark.parametrize("fault", ["restart", "late", "wild"])
def test_control_variates_still_average_to_the_coordinators(tmp_path, fault, secure):
    settings = {"algorithm": "scaffold", "rounds": 20, "secure_aggregation": secure}
    patience = {"round_timeout": 2} if fault == "late" else {}
    with coordinator(tmp_path, evaluate_every=0, **settings, **patience) as server:
        sites = start(server, **{"wild_at" if fault == "wild" else "hold_at": IN_ROUND_3})
        if fault != "wild":
            wait_for_round(server, 2)
            wait_for(lambda: fault == "restart" or server.events("late"), "the deadline")
            server.call(lambda view: view.pause())  # Or the others might finish alone.
            sites[0].release(leave=fault == "restart")
            if fault == "restart":
                sites[0].done.result()
                sites[0] = Site(server, 0)
                wait_for(lambda: len(server.events("joined")) == 5, "the site")
            wait_for(lambda: is_expected(server, "client-0"), "its return")
            server.call(lambda view: view.resume())
        finish(server, sites)
        mean = server.call(lambda view: view.coordinator.learner.model.sections["controls"])
    if fault == "wild":
        assert "client-0" in server.rounds()[2].rejected
    own = np.array([site.run._participant.exchange.state()["control"].numpy() for site in sites])
    assert own.std(0).min() > 0.01
    np.testing.assert_allclose(SITES.shares @ own, mean.numpy(), atol=1e-7)
    assert len(server.rounds()[-1].clients) == 4


def test_after_a_rollback_the_steps_ahead_are_dropped(tmp_path):
    with coordinator(tmp_path) as server:
        sites = held_in_round_3(server)
        server.stop()
        roll_back(server.directory, 0)
        server.start()
        sites[0].release()
        np.testing.assert_allclose(finish(server, sites), expected()[-1], atol=1e-12)
    assert all(site.steps[-ROUNDS * STEPS :] == list(range(ROUNDS * STEPS)) for site in sites)


def test_private_tensors_go_back_to_before_a_wild_round(tmp_path):
    def train(name):
        model = nn.ParameterDict({"shared": torch.zeros(3), "own": torch.zeros(3)})
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
        options = {"private": "own", "on_model": lambda _: seen.append(model["own"][0].item())}
        with server.join(name, model, optimizer, **options) as run:
            for count, _ in enumerate(run.batches([None])):
                is_wild = name == "a" and count == IN_ROUND_3
                for each in model.parameters():
                    each.grad = torch.full_like(each, -1e9 if is_wild else -1)
                optimizer.step()
        return seen

    with coordinator(tmp_path) as server:
        wild, sound, *_ = results(in_thread(train, name) for name in "abcd")
    assert sound == pytest.approx([0.1 * STEPS * round for round in range(1, ROUNDS + 1)])
    assert wild == pytest.approx([0.1 * STEPS * round for round in (1, 2, 2, 3, 4, 5)])
