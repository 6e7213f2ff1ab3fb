"""One site's accident must not reach the model, and honest runs must not notice the guard."""

import pytest
import torch

from harness import ServerThread, in_thread, results
from localsgd_common.errors import AccessError
from support.raw_client import play
from support.six_classes import bad_cell, finish, squared_loss, start_sites, train, true_accuracy

RUN = {"clients": 3, "rounds": 30, "local_steps": 10}


def set_rate(rate):
    return lambda x, optimizer: optimizer.param_groups[0].update(lr=rate)


def outcome(directory, settings=None, everyone=None, **by_name):
    with ServerThread(directory, **RUN | (settings or {})) as server:
        finish(server, start_sites(server, everyone, **by_name))
        return server


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return true_accuracy(outcome(tmp_path_factory.mktemp("clean") / "run").model())


def left_out(server):
    return {record.round: list(record.rejected) for record in server.rounds() if record.rejected}


@pytest.mark.parametrize("algorithm", ["local-sgd", "scaffold", "scaffnew", "diloco", "auto"])
def test_one_bad_cell_is_left_out_and_its_sender_named_and_told(tmp_path, clean, algorithm, caplog):
    server = outcome(tmp_path / "run", {"algorithm": algorithm}, b={"faults": {15: bad_cell}})
    assert left_out(server) == {15: ["b"]}
    (event,) = server.events("rejected")
    assert event.client == "b" and "round 15: wild" in event.message
    assert any("wild" in r.message for r in caplog.records if r.name != "localsgd.server")
    assert true_accuracy(server.model()) > clean - 0.02


def test_a_bad_cell_under_a_squared_loss_never_commits(tmp_path):
    everyone = {"loss": squared_loss}
    clean = outcome(tmp_path / "clean", None, everyone)
    server = outcome(tmp_path / "run", None, everyone, c={"faults": {11: bad_cell}})
    assert left_out(server) == {11: ["c"]}
    assert true_accuracy(server.model()) == pytest.approx(true_accuracy(clean.model()), abs=0.02)


def test_a_bad_cell_that_adam_hides_still_costs_the_site_its_spoilt_state(tmp_path):
    everyone = {"optimizer": torch.optim.Adam, "rate": 0.01}
    server = outcome(tmp_path / "run", None, everyone, b={"faults": {15: bad_cell}})
    assert left_out(server) == {15: ["b"]}


def test_a_hundredfold_rate_for_one_round_is_left_out(tmp_path, clean):
    server = outcome(tmp_path / "run", c={"faults": {15: set_rate(5), 16: set_rate(0.05)}})
    assert left_out(server) == {15: ["c"]}
    assert true_accuracy(server.model()) > clean - 0.02


def test_a_site_with_a_thousandfold_rate_never_counts_and_the_ending_says_so(tmp_path):
    with ServerThread(tmp_path / "run", **RUN) as server:
        status = finish(server, start_sites(server, c={"rate": 50}))
    assert left_out(server) == {round: ["c"] for round in range(1, 31)}
    assert "without c since round 1" in status["reason"] and "learning rate" in status["reason"]
    assert [client["state"] for client in status["clients"]] == ["finished"] * 2 + ["excluded"]


def test_a_run_of_two_asks_the_wild_site_again(tmp_path):
    with ServerThread(tmp_path / "run", **RUN | {"clients": 2}) as server:
        results(
            [in_thread(train, server, "a"), in_thread(train, server, "b", faults={9: bad_cell})]
        )
        assert len(server.events("rejected")) == 1
        assert all(len(record.clients) == 2 for record in server.rounds())
        assert server.model()["weight"].abs().max() < 10


@pytest.mark.parametrize("algorithm", ["local-sgd", "scaffold", "fedadam", "auto"])
def test_an_honest_run_has_the_bits_of_one_without_the_guard(tmp_path, algorithm):
    warm_up = {round: set_rate(0.05 * 4.0 ** (round - 6)) for round in range(1, 7)}
    options = {"everyone": {"faults": warm_up}, "a": {"examples": 50}}
    guarded = outcome(tmp_path / "run", {"algorithm": algorithm}, **options)
    plain = outcome(tmp_path / "plain", {"algorithm": algorithm, "guard": False}, **options)
    torch.testing.assert_close(guarded.model(), plain.model(), rtol=0, atol=0)


def test_a_site_that_would_hold_nearly_all_the_weight_is_refused_before_round_one(tmp_path, clean):
    with ServerThread(tmp_path / "run", **RUN) as server:
        sites = start_sites(server, c={"examples": 10**12})
        with pytest.raises(AccessError, match="1,000,000,000,000 examples, c would hold 100"):
            sites["c"].result(60)
        status = server.status()
        assert status["round"] == 0 and "correct its `examples`" in status["reason"]
        train(server, "c")
        assert true_accuracy(server.model()) == clean


def test_auto_only_asks_again_for_an_update_that_fails_its_checksum(begin):
    server, (alice, bob) = begin(2, algorithm="auto")
    update = [1] * 8 + [0] * 4  # The control variate's eight values take 16 bits each.
    alice.answer(update, damage=True)
    assert not alice.expect("rejected").diverged
    alice.take()
    for client in (alice, bob):
        client.answer(update)
    assert alice.take().plan.control_strength > 0
    assert not any("diverged" in event.message for event in server.events())


def test_updates_may_all_grow_together_when_h_does(begin):
    server, members = begin(3, local_steps=1)
    for _ in range(6):
        play(members, [0.01, 0.02, -0.01])
    for member, by in zip(members, [1, 2, -1], strict=True):
        member.move(by, steps=100)
    assert members[0].take().plan.round == 8 and not server.events("rejected")
