"""A site spends much of a round waiting for the others, and its update counts if it dies then."""

import pytest
import torch
from torch import nn

from harness import ServerThread, in_thread, results, wait_for
from localsgd_client.connection.exchange import Exchange

FATAL_ROUND = 3


class KilledError(Exception):
    pass


def train(server, name, momentum, at_step=lambda run: None, **options):
    random = torch.Generator().manual_seed(ord(name))
    x, y = (
        torch.randn(16, 3, generator=random) + ord(name) % 2,
        torch.randn(16, 1, generator=random),
    )
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    for parameter in model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape, generator=random))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=momentum)
    with server.join(name, model, optimizer, **options) as run:
        while not run.finished:
            at_step(run)
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("momentum", "has_state_dir", "settings"),
    [
        (0.9, True, {"algorithm": "auto", "private": "2.bias"}),
        (0.9, True, {"algorithm": "scaffold", "compression": "int4"}),
        (0.0, True, {"algorithm": "scaffnew"}),
        (0.0, False, {"private": "2.*"}),
    ],
)
def test_the_run_ends_in_the_same_bits(tmp_path, monkeypatch, momentum, has_state_dir, settings):
    def hold_the_round(run):
        if run.round + 1 == FATAL_ROUND:
            server.call(lambda view: view.pause())

    def die_once_counted(exchange, **options):
        if exchange._link.endpoint.name == "a" and exchange._plan.round == FATAL_ROUND:
            wait_for(lambda: server.call(lambda view: "a" in view.coordinator.machine.answered))
            raise KilledError
        return next_order(exchange, **options)

    def connected():
        return server.call(lambda view: view.coordinator.machine.roster.connected())

    options = {"state_dir": tmp_path / "state"} if has_state_dir else {}
    settings = {"rounds": 6, "local_steps": 2} | settings
    with ServerThread(tmp_path / "unbroken", **settings) as server:
        expected = results(in_thread(train, server, name, momentum) for name in "ab")

    next_order = Exchange.next_order
    with ServerThread(tmp_path / "run", **settings) as server:
        other = in_thread(train, server, "b", momentum)
        with monkeypatch.context() as patch, pytest.raises(KilledError):
            patch.setattr(Exchange, "next_order", die_once_counted)
            train(server, "a", momentum, hold_the_round, **options)
        wait_for(lambda: connected() == ["b"])
        again = in_thread(train, server, "a", momentum, **options)
        wait_for(lambda: connected() == ["a", "b"])
        server.call(lambda view: view.resume())
        torch.testing.assert_close(results([again, other]), expected, rtol=0, atol=0)
    assert not list(tmp_path.rglob("*.sent"))
