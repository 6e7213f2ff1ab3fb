"""The blocks of docs/hub.md, run as they are printed."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import localsgd
from harness import ROOT, in_thread, results, wait_for
from manual.pages import block, blocks
from manual.shell import Shell
from support.hubs import HubThread
from support.invited_sites import train
from support.network import private_network

PAGE = "docs/hub.md"


def test_the_walk_through_on_three_hosts(tmp_path, stack):
    def start(host, script):
        script = script.replace("hub.example.org", network.address["hub"])
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        process = subprocess.Popen(
            [*network.on(host), "bash", "-ec", script],
            cwd=tmp_path / host,
            env=os.environ | {"PATH": path, "XDG_STATE_HOME": str(tmp_path / host / "state")},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGTERM))
        return process

    at_the_hub, at_a_site, sweep, *_ = blocks(PAGE, "sh")
    network = stack.enter_context(private_network(tmp_path))
    for host in ("hub", "alice", "bob"):
        network.add_host(host)
        shutil.copytree(ROOT / "examples", tmp_path / host / "examples")
    start("hub", at_the_hub)
    wait_for((tmp_path / "hub" / "hub" / "queue.db").exists, "the hub")
    for name in ("alice", "bob"):
        shutil.move(tmp_path / "hub" / f"{name}.invite", tmp_path / name)
        start(name, at_a_site.replace("alice", name))

    operator = start("hub", sweep)
    output = operator.communicate(timeout=300)[0]
    assert operator.returncode == 0, output
    slow, fast = localsgd.runs(tmp_path / "hub" / "hub")
    assert (slow.round, fast.round, slow.incomplete, fast.incomplete) == (10, 10, False, False)
    assert fast.metrics["accuracy"] > slow.metrics["accuracy"] + 0.1
    assert output.rindex("rates-2") < output.rindex("rates-1")  # The better one comes first.
    assert (tmp_path / "hub" / "rates.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_from_python_and_over_rest(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with HubThread(tmp_path / "hub") as hub:
        invite = hub.invite("alice")
        script = in_thread(exec, block(PAGE, "python", "localsgd.submit"), {})
        for name in ("steps-1", "steps-2", "check"):
            wait_for(lambda name=name: name in [run.name for run in localsgd.runs("hub")])
            hub.wait(name, "running")
            weights = train(invite)
        results([script])
        assert capsys.readouterr().out.count("finished") == 3
        assert (hub.model("steps-2")["weight"][0].numpy() == weights).all()

        shell = Shell()
        shell.http = hub.http
        shell.run(block(PAGE, "sh", "curl"))
        assert hub.run("remote").rounds == 10
