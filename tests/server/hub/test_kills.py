"""Real processes: a sweep under a hub ends in the bits of `localsgd server`, whatever is killed."""

import os
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest
import torch

import localsgd
from harness import COMMAND, KILL, ServerThread, in_thread, results, wait_for
from localsgd_common.errors import StorageError
from localsgd_server.storage.history import History
from support import sweep_site
from support.hubs import HubProcess
from support.invited_sites import NAMES

SETTINGS = {"rounds": 12, "local_steps": 3}


def under_a_server(folder, run):
    folder.mkdir()
    with ServerThread(folder / "run", insecure=False, clients=3, **run.settings) as server:
        results([in_thread(sweep_site.train, server.invite(name)) for name in NAMES])
        return server.model()


@pytest.mark.parametrize(
    ("sweep", "victims"),
    [
        pytest.param({"algorithm": ["auto"]}, [["command", "hub", "agent"]], id="one run"),
        pytest.param(
            {"algorithm": ["local-sgd", "scaffold", "auto"], "config.lr": [0.01, 0.02]},
            [["hub"], ["agent"], ["command"], ["command", "hub"], [], ["hub", "agent", "command"]],
            id="six runs",
            marks=[pytest.mark.slow, pytest.mark.timeout(900)],
        ),
    ],
)
def test_a_sweep_survives_kills(tmp_path, stack, sweep, victims):
    def start_agent(name):
        script = [sys.executable, sweep_site.__file__, tmp_path / f"{name}.invite"]
        command = [*COMMAND, "site", script[-1], "--state-dir", tmp_path / name, "--", *script]
        agents[name] = stack.enter_context(subprocess.Popen(command))
        stack.callback(agents[name].terminate)

    def rounds_done(run):
        with suppress(StorageError), closing(History(hub.directory / "runs" / run.name)) as history:
            return history.last_round()
        return 0

    hub, agents = HubProcess(tmp_path / "hub"), {}
    for name in NAMES:
        hub.invite(name)
        start_agent(name)
    runs = hub.submit("sweep", sweep=sweep, **SETTINGS)
    stack.enter_context(hub)
    for index, (run, kills) in enumerate(zip(runs, victims, strict=True)):
        for victim in kills:
            name, since = NAMES[(index + len(victim)) % 3], rounds_done(run)
            wait_for(lambda run=run, since=since: rounds_done(run) > since + 1, "two more rounds")
            assert rounds_done(run) < SETTINGS["rounds"], "the kill would come too late"
            if victim == "hub":
                hub.stop()
                hub.start()
            elif victim == "agent":
                agents[name].kill()
                agents[name].wait()
                start_agent(name)
            else:
                os.kill(int(Path(tmp_path / f"{name}.pid").read_text()), KILL)
        assert hub.wait(run.name).state == "finished"

    for run in localsgd.runs(hub.directory):
        assert not run.incomplete
        expected = under_a_server(tmp_path / f"alone-{run.name}", run)
        torch.testing.assert_close(hub.model(run.name), expected, rtol=0, atol=0)
