"""After a rollback a site's private tensors hold the steps that still count, and no others."""

from contextlib import suppress

import pytest
import torch
from torch import nn

from harness import ServerThread, in_thread, results, wait_for
from localsgd_client.connection.exchange import Exchange
from localsgd_client.model.weights import Weights
from localsgd_client.training.local_state import LocalState
from localsgd_server.storage.rollback import roll_back


class KilledError(Exception):
    pass


def train(server, name, **options):
    """Return the private bias that came with each model. It counts the steps behind it."""
    model, biases = nn.Linear(1, 1), []
    model.bias.data.zero_()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    options["on_model"] = lambda model: biases.append(model.bias.item())
    with server.join(name, model, optimizer, **options) as run:
        while not run.finished:
            model.bias.grad = -torch.ones(1)
            optimizer.step()
    return biases


def server_in(folder, rounds, **settings):
    settings |= {"local_steps": 1, "private": "bias", "clients": 2}
    return ServerThread(folder / "run", rounds=rounds, **settings)


def train_both(server, **options):
    """Return what `a` found."""
    return results([in_thread(train, server, name, **options) for name in "ab"])[0]


def go_back(server, round, **changes):
    server.stop()
    assert roll_back(server.directory, round)[1] == round
    server.start(**changes)


@pytest.fixture(params=[True, False], ids=["state_dir", "default_folder"])
def options(request, tmp_path):
    return {"state_dir": tmp_path / "state"} if request.param else {}


def test_a_site_that_died_keeps_the_round_that_it_sent_last(tmp_path, monkeypatch, options):
    def die_once_counted(exchange, *arguments):
        send_update(exchange, *arguments)
        if exchange._link.endpoint.name == "a" and exchange._plan.round == 3:
            wait_for(lambda: len(server.rounds()) == 3)
            raise KilledError

    send_update = Exchange.send_update
    with server_in(tmp_path, 4, min_clients=1) as server:
        with monkeypatch.context() as patch, suppress(KilledError):
            patch.setattr(Exchange, "send_update", die_once_counted)
            other = in_thread(train, server, "b", **options)
            train(server, "a", **options)
        results([other])
        go_back(server, 3, rounds=5, min_clients=2)
        assert train_both(server, **options)[-2:] == [4, 5]


def test_a_site_that_returns_late_takes_nothing_from_the_rounds_undone(tmp_path, options):
    with server_in(tmp_path, 4) as server:
        train_both(server, **options)
        go_back(server, 3, rounds=6, clients=1)
        train(server, "b", **options)
        server.stop()
        server.start(rounds=8, clients=2)
        assert train_both(server, **options)[-2:] == [4, 5]


def test_a_site_that_sat_out_keeps_the_last_round_in_which_it_trained():
    model = nn.Linear(1, 1)
    local = LocalState([], Weights(model, ["bias"]).private)
    for round, counted_steps in [(1, 0), (7, 1)]:
        model.bias.data.fill_(counted_steps)
        local.mark(round, 0, counted_steps)
    model.bias.data.fill_(2)
    assert local.follow_rollback(4, counted_steps=1) is None
    assert model.bias.item() == 1


def test_a_site_says_when_it_cannot_go_back_far_enough(tmp_path, caplog):
    with server_in(tmp_path, 6) as server:
        train_both(server)
        go_back(server, 5)
        train_both(server)
        assert "cannot go back" not in caplog.text
        go_back(server, 0)
        train_both(server)
        assert "private tensors cannot go back to round 0" in caplog.text
