"""A site spends much of a round waiting for the others, and its update counts if it dies then."""

import itertools
import shutil

import pytest
import torch
from torch import nn

from harness import ServerThread, in_thread, results, wait_for
from localsgd_client.connection.exchange import Exchange
from localsgd_client.training import packs
from localsgd_client.training.saved_state import StateFile

FATAL_ROUND = 3


class KilledError(Exception):
    pass


@pytest.fixture(autouse=True)
def small_tensors_are_packed(monkeypatch):
    monkeypatch.setattr(packs, "SMALLEST_BYTES", 8)


def train(server, name, momentum, **options):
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
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
    return model.state_dict()


def unbroken(folder, momentum, settings, **options):
    with ServerThread(folder, rounds=6, local_steps=2, **settings) as server:
        other = in_thread(train, server, "b", momentum)
        return results([in_thread(train, server, "a", momentum, **options), other])


def with_a_death(folder, monkeypatch, momentum, settings, on_death=lambda: None, **options):
    """Return both sites' models, from a run in which `a` dies once its third update is in."""

    def die_once_counted(exchange, *arguments):
        is_fatal = exchange._link.endpoint.name == "a" and exchange._plan.round == FATAL_ROUND
        if is_fatal:
            server.call(lambda view: view.pause())
        send_update(exchange, *arguments)
        if is_fatal:
            wait_for(lambda: server.call(lambda view: "a" in view.coordinator.machine.answered))
            raise KilledError

    def connected():
        return server.call(lambda view: view.coordinator.machine.roster.connected())

    send_update = Exchange.send_update
    with ServerThread(folder, rounds=6, local_steps=2, **settings) as server:
        other = in_thread(train, server, "b", momentum)
        with monkeypatch.context() as patch, pytest.raises(KilledError):
            patch.setattr(Exchange, "send_update", die_once_counted)
            train(server, "a", momentum, **options)
        wait_for(lambda: connected() == ["b"])
        on_death()
        again = in_thread(train, server, "a", momentum, **options)
        wait_for(lambda: connected() == ["a", "b"])
        server.call(lambda view: view.resume())
        return results([again, other])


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
    options = {"state_dir": tmp_path / "state"} if has_state_dir else {}
    expected = unbroken(tmp_path / "unbroken", momentum, settings)
    found = with_a_death(tmp_path / "run", monkeypatch, momentum, settings, **options)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not list(tmp_path.rglob("*.sent"))


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("suffix", [".pt", ".sent"])
def test_a_death_within_a_save_changes_nothing(tmp_path, monkeypatch, suffix, is_saved):
    def save_and_die(file, state):
        is_fatal = file.path.match(f"a-*{suffix}") and next(saves) == FATAL_ROUND
        if is_saved or not is_fatal:
            save(file, state)
        if is_fatal:
            raise KilledError

    settings = {"algorithm": "auto", "compression": "int8", "private": "2.bias"}
    expected = unbroken(tmp_path / "unbroken", 0.9, settings)
    save, saves = StateFile.save, itertools.count(1)
    monkeypatch.setattr(StateFile, "save", save_and_die)
    with ServerThread(tmp_path / "run", rounds=6, local_steps=2, **settings) as server:
        other = in_thread(train, server, "b", 0.9)
        with pytest.raises(KilledError):
            train(server, "a", 0.9, state_dir=tmp_path)
        again = in_thread(train, server, "a", 0.9, state_dir=tmp_path)
        torch.testing.assert_close(results([again, other]), expected, rtol=0, atol=0)
    assert len(list(tmp_path.glob("*.tensors"))) <= 3


def test_without_a_state_dir_no_vector_of_the_whole_model_is_written(tmp_path, monkeypatch):
    def look():
        [file] = (tmp_path / "home").rglob("a-*.sent")
        assert not any(map(torch.is_tensor, torch.load(file)["exchange"].values()))
        assert not list(file.parent.glob("*.tensors"))

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    settings = {"algorithm": "scaffold", "compression": "int8", "private": "2.bias"}
    with_a_death(tmp_path / "run", monkeypatch, 0.9, settings, look)


def test_under_overlap_the_private_layers_come_back_as_they_were_sent(tmp_path, monkeypatch):
    def noting(biases):
        return {"evaluate": lambda model: biases.append(model[2].bias.item()) or {"loss": 1.0}}

    settings = {"algorithm": "auto", "overlap": True, "private": "2.bias", "evaluate_every": 1}
    expected, found = [], []
    unbroken(tmp_path / "unbroken", 0.9, settings, **noting(expected))
    with_a_death(tmp_path / "run", monkeypatch, 0.9, settings, state_dir=tmp_path, **noting(found))
    assert found[:FATAL_ROUND] == expected[:FATAL_ROUND]
    assert len(set(expected)) == 6


def test_a_state_dir_that_is_deleted_during_a_run_is_made_again(tmp_path):
    def delete(*_):
        found.append(len(list(folder.glob("*.pt"))))
        shutil.rmtree(folder)

    folder, found = tmp_path / "state", []
    unbroken(tmp_path / "run", 0.9, {}, state_dir=folder, on_model=delete)
    assert len(found) >= 6 and set(found) == {1}
