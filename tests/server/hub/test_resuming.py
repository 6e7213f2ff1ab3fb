"""A run that is queued again does what was asked, or the submission says why it would not."""

import threading

import pytest

import localsgd
from harness import PATIENCE, results, wait_for
from localsgd.commands.rollback import rollback
from support.hubs import start
from support.invited_sites import NAMES, STEPS, assert_matches_local_gd, slowly, train

BOB = ["bob"]


def steer(hub, action):
    """Act on the open run as a request over REST would."""
    done = threading.Event()
    hub._loop.call_soon_threadsafe(lambda: (action(hub.hub.live()), done.set()))
    assert done.wait(PATIENCE)


def begin(hub, **settings):
    hub.submit("run", sites=BOB, local_steps=STEPS, rounds=10**6, **settings)
    (site,) = start(hub, "run", BOB, lambda invite: train(invite, slowly))
    wait_for(lambda: (live := hub.hub.live()) and live.coordinator.committed)
    return site


def test_a_run_that_was_rolled_back_trains_its_rounds_again(hub, capsys):
    hub.submit("run", sites=BOB, local_steps=STEPS, rounds=4)
    results(start(hub, "run", BOB))
    hub.wait("run")
    rollback(round=2, dir=hub.directory / "runs" / "run")
    assert "`localsgd submit --resume`" in capsys.readouterr().out
    assert (hub.run("run").state, hub.run("run").round) == ("cancelled", 2)
    hub.submit("run", resume=True)
    assert_matches_local_gd(results(start(hub, "run", BOB))[0], [BOB] * 4)

    hub.wait("run")
    (hub.directory / "runs" / "run").rename(hub.directory.parent / "removed")
    with pytest.raises(localsgd.SettingsError, match="the 4 rounds of run are gone"):
        hub.submit("run", resume=True, rounds=5)


def test_what_would_change_nothing_is_refused(hub, tmp_path):
    site = begin(hub, config={"lr": 1})
    steer(hub, lambda live: live.stop())
    results([site])
    before = hub.wait("run")
    (tmp_path / "other").write_text("weights")
    for changes, message in [
        ({}, "raise `rounds`"),
        ({"config": {"lr": 2}}, "raise `rounds`"),
        ({"rounds": 10**7, "init": tmp_path / "other"}, "`init` cannot change"),
    ]:
        with pytest.raises(localsgd.SettingsError, match=message):
            hub.submit("run", resume=True, **changes)
    assert hub.run("run") == before


def test_resuming_ends_a_pause_and_can_undo_a_change_over_rest(hub):
    site = begin(hub, config={"lr": 1, "decay": 1})
    steer(hub, lambda live: (live.change({"config": {"lr": 2, "decay": 2}}), live.pause()))
    localsgd.cancel(hub.directory, "run")
    assert "cancelled" in str(site.exception(PATIENCE))
    wait_for(lambda: not hub.hub.live())
    hub.submit("run", resume=True, rounds=hub.run("run").round + 2, config={"lr": 1})
    assert wait_for(hub.hub.live).coordinator.settings.config == {"lr": 1, "decay": 2}
    results(start(hub, "run", BOB))
    assert hub.wait("run").state == "finished"


def test_a_resumed_run_waits_for_all_its_sites(hub):
    hub.submit("run", local_steps=STEPS, rounds=10**6)
    sites = start(hub, "run")
    wait_for(lambda: hub.run("run").round)
    localsgd.cancel(hub.directory, "run")
    assert all(site.exception(PATIENCE) for site in sites)
    wait_for(lambda: not hub.hub.live())
    rounds = hub.run("run").round + 2
    hub.submit("run", resume=True, rounds=rounds)
    sites = start(hub, "run", NAMES[:2])
    wait_for(lambda: "2 of 3 have joined; offline: carol" in hub.run("run").reason)
    assert_matches_local_gd(results(sites + start(hub, "run", NAMES[2:]))[0], [NAMES] * rounds)


def test_a_sweep_is_resumed_with_one_command(stopped_hub):
    stopped_hub.submit("s", sweep={"seed": [1, 2, 3]})
    for name in ("s-1", "s-3"):
        localsgd.cancel(stopped_hub.directory, name)
    stopped_hub.submit("s", resume=True, algorithm="scaffold")
    runs = localsgd.runs(stopped_hub.directory)
    assert [(run.name, run.state, "algorithm" in run.settings) for run in runs] == [
        ("s-2", "queued", False),
        ("s-1", "queued", True),
        ("s-3", "queued", True),
    ]
