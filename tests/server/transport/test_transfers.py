"""Transfers that are cut, damaged, slow or stalled."""

import time

import pytest
import torch

from harness import PATIENCE, ServerThread, in_thread, wait_for
from localsgd_server.federation.hosted import FAREWELL_SECONDS
from support.busy_site import hog
from support.sites import Site, final_model, state_of

SETTINGS = {"clients": 1, "rounds": 2, "local_steps": 1, "grace": PATIENCE}
MB = 250_000


def undisturbed(tmp_path, values, **settings):
    with ServerThread(tmp_path / "undisturbed", **SETTINGS | settings) as server:
        return final_model(server, [Site(server, "alice", values=values)])


@pytest.mark.parametrize(
    ("way", "settings", "share"),
    [
        ("up", {}, 1),
        ("down", {}, 1),
        ("up", {"spool_mb": 0, "compression": "bf16"}, 0.5),
        ("down", {"compression": "bf16"}, 0.5),
        ("down", {"algorithm": "scaffnew"}, 1),
    ],
)
def test_a_cut_transfer_goes_on_from_where_it_stopped(tmp_path, proxy, way, settings, share):
    values = int(16 * MB / share)
    with ServerThread(tmp_path / "run", **SETTINGS | settings) as server:
        line = proxy(server)
        site = Site(server, "alice", values=values, hold_at=0, address=line.address).held()
        direction = getattr(line, way)
        before = direction.count

        def cut():
            time.sleep(0.3)  # What is still in the sockets is lost, and is not this test's subject.
            line.cut()

        direction.after(0.9 * 16e6, cut)
        site.release(hold_at=1).held()
        assert line.connections == 2
        assert 16e6 < direction.count - before < 1.5 * 16e6
        final = final_model(server, [site.release()])
    assert torch.equal(final, undisturbed(tmp_path, values, **settings))


@pytest.mark.parametrize("way", ["up", "down"])
@pytest.mark.parametrize("cut_at", [6e6, 14e6], ids=["in the model", "in the control variates"])
def test_a_cut_transfer_under_auto_changes_no_bit(tmp_path, proxy, way, cut_at):
    settings = SETTINGS | {"algorithm": "auto", "clients": 2, "rounds": 3}

    def train(server, line=None):
        alice = Site(server, "alice", values=12 * MB, hold_at=1, address=(line or server).address)
        bob = Site(server, "bob", values=12 * MB)
        alice.held()
        if line:
            getattr(line, way).after(cut_at, line.cut)
        return final_model(server, [alice.release(), bob])

    with ServerThread(tmp_path / "run", **settings) as server:
        final = train(server, line := proxy(server))
        assert line.connections == 2
    with ServerThread(tmp_path / "undisturbed", **settings) as server:
        assert torch.equal(final, train(server))


@pytest.mark.parametrize("way", ["up", "down"])
def test_a_byte_damaged_on_the_way_never_reaches_the_model(tmp_path, proxy, way):
    with ServerThread(tmp_path / "run", **SETTINGS) as server:
        line = proxy(server)
        site = Site(server, "alice", values=2 * MB, hold_at=0, noise=0, address=line.address).held()
        direction = getattr(line, way)
        direction.damage_at = direction.count + 1_500_000
        final = final_model(server, [site.release()])
        assert direction.damage_at is None
    with ServerThread(tmp_path / "undisturbed", **SETTINGS) as server:
        assert torch.equal(final, final_model(server, [Site(server, "a", values=2 * MB, noise=0)]))


def test_a_stop_during_a_compressed_download_leaves_the_client_with_the_right_model(
    tmp_path, proxy
):
    with ServerThread(tmp_path / "run", **SETTINGS, compression="bf16") as server:
        line = proxy(server)
        site = Site(server, "alice", values=32 * MB, hold_at=0, address=line.address).held()
        line.down.after(1e6, line.down.flowing.clear)
        site.release()
        wait_for(lambda: server.status()["round"] == 1)
        server.call(lambda view: view.stop())
        wait_for(lambda: "final model" in server.status()["reason"])
        line.down.flowing.set()
        final_model(server, [site])


def test_a_client_whose_download_outlasts_its_round_is_asked_again(tmp_path, proxy):
    settings = {"clients": 2, "min_clients": 1, "rounds": 10**6, "round_timeout": 2}
    with ServerThread(tmp_path / "run", local_steps=1, **settings) as server:
        line = proxy(server)
        line.down.after(1e6, line.down.flowing.clear)
        alice = Site(server, "alice", values=16 * MB, hold_at=1)
        bob = Site(server, "bob", values=16 * MB, address=line.address)
        alice.held()
        assert state_of(server, "bob") == "late"
        line.down.flowing.set()
        wait_for(lambda: bob.steps)
        server.call(lambda view: view.stop())
        final_model(server, [alice.release(), bob])


def test_the_coordinator_outstays_a_late_clients_last_download(tmp_path, proxy):
    settings = {"min_clients": 1, "rounds": 1, "local_steps": 1, "round_timeout": 0.5}
    with ServerThread(tmp_path / "run", **settings) as server:
        line = proxy(server)
        bob = Site(server, "bob", values=16 * MB, hold_at=0, address=line.address)
        alice = Site(server, "alice", values=16 * MB, hold_at=0)
        alice.held(), bob.held()
        wait_for(lambda: state_of(server, "bob") == "late")
        line.down.flowing.clear()
        final = final_model(server, [alice.release()])
        stopping = in_thread(server.stop)
        time.sleep(FAREWELL_SECONDS + 1)
        line.down.flowing.set()
        assert torch.equal(bob.release().done.result(PATIENCE), final)
        stopping.result(PATIENCE)


def test_a_line_that_drops_while_a_client_works_costs_only_reconnects(tmp_path, proxy):
    with ServerThread(tmp_path / "run", **SETTINGS) as server:
        line = proxy(server)
        site = Site(server, "alice", hold_at=1, address=line.address).held()
        for count in range(1, 6):
            line.cut()
            wait_for(lambda count=count: line.connections > count)
            wait_for(lambda: state_of(server, "alice") == "training")
        assert torch.equal(final_model(server, [site.release()]), undisturbed(tmp_path, 8))
        assert not server.events("lost")


def test_clients_behind_one_address_are_told_apart(tmp_path, proxy):
    with ServerThread(tmp_path / "run", rounds=2, insecure=False) as server:
        line = proxy(server)
        final_model(server, [Site(server, name, address=line.address) for name in ("ann", "ben")])
        assert [client.name for client in server.rounds()[-1].clients] == ["ann", "ben"]


def test_a_client_started_first_waits_and_says_for_what(tmp_path, caplog):
    server = ServerThread(tmp_path / "run", **SETTINGS)
    site = Site(server, "alice")
    wait_for(lambda: f"waiting for the coordinator at {server.address}" in caplog.text)
    with server:
        final_model(server, [site])


@pytest.mark.slow
@pytest.mark.parametrize("way", ["up", "down"])
def test_a_slow_transfer_that_moves_is_never_cut_off(tmp_path, proxy, way):
    """At 50 kB/s a keepalive ping waits over a minute behind the chunks that are under way."""
    settings = SETTINGS | {"rounds": 1, "grace": 5}
    with ServerThread(tmp_path / "run", **settings) as server:
        line = proxy(server)
        site = Site(server, "alice", values=4 * MB, hold_at=0, address=line.address).held()
        getattr(line, way).bytes_per_second = 50_000
        site.release().done.result(250)
        assert line.connections == 1
        assert not server.events("late") and not server.events("lost")


@pytest.mark.slow
def test_a_busy_client_is_not_taken_for_dead(tmp_path, proxy, forks):
    with ServerThread(tmp_path / "run", clients=1, rounds=1, local_steps=1) as server:
        line = proxy(server)
        forks.start("hog", hog, line.address)
        forks.wait_for_exit()
        assert line.connections == 1 and not server.events("lost")
