"""Real commands under `localsgd site`, at a real hub, and the page that describes it."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from harness import COMMAND, ROOT, cli, wait_for
from localsgd import Policy
from localsgd_client.oversight.log import RunLog
from manual.pages import blocks
from support.hubs import HubThread

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")

PAGE = ROOT / "docs" / "standing-site.md"
# While the file `hold` is there, it stops in the middle of round 3, and says so.
SCRIPT = """import os, logging, time, torch, localsgd
logging.basicConfig(level="INFO")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
optimizer = torch.optim.Adam(model.parameters(), localsgd.config("alice.invite")["lr"])
loader, net = torch.randn(7, 4, 2), model
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    net = torch.nn.parallel.DistributedDataParallel(model)
with localsgd.join("alice.invite", net, optimizer, examples=28) as run:
    for x in run.batches(loader):
        while run.step == 12 and os.path.exists("hold"):
            open(f"held-{os.getpid()}", "w").close()
            time.sleep(0.05)
        optimizer.zero_grad()
        (net(x) - 1).square().mean().backward()
        optimizer.step()
"""
RUN = {"rounds": 4, "local_steps": 5, "config": {"lr": 0.05}}


@pytest.fixture
def hub(tmp_path, monkeypatch, stack):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("train.py").write_text(SCRIPT)
    hub = stack.enter_context(HubThread(tmp_path / "hub"))
    hub.invite("alice")
    return hub


@pytest.fixture
def stand(hub, stack):
    def start(line):
        agent = subprocess.Popen([*COMMAND, *shlex.split(line)[1:]])
        stack.callback(agent.wait)
        stack.callback(agent.terminate)
        return agent

    return start


def held(count):
    """Wait until this many processes in all have come to the hold, and return those that live."""
    wait_for(lambda: len(list(Path().glob("held-*"))) >= count, "the hold")
    pids = [int(path.name.partition("-")[2]) for path in Path().glob("held-*")]
    alive = (psutil.Process(pid) for pid in pids if psutil.pid_exists(pid))
    return [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]


def log_of(hub, name):
    """Return a run's log, once the agent has nothing more to add."""
    assert hub.wait(name).state == "finished", hub.run(name).reason
    (folder,) = Path().glob(f"state/localsgd/sites/*/runs/{hub.run(name).run_id}")
    log = RunLog(folder)

    def is_complete():
        events = [each["event"] for each in log.read()]
        return "finished" in events and events[::-1].index("ended") < events[::-1].index("joined")

    wait_for(lambda: "ended" in log.path.read_text() and is_complete(), "the command's end")
    return log


@pytest.mark.slow
def test_a_script_gives_the_same_bits_through_kills_of_it_and_of_the_agent(hub, stand):
    (line,) = blocks(PAGE, "sh")[0].splitlines()
    agent = stand(line)
    hub.submit("calm", private=["1.*"], **RUN)
    log_of(hub, "calm")
    Path("hold").touch()
    hub.submit("rough", private=["1.*"], **RUN)
    held(1)[0].kill()
    held(2)
    agent.send_signal(signal.SIGKILL)
    stand(line)
    assert len(held(3)) == 1
    Path("hold").unlink()
    log_of(hub, "rough")
    torch.testing.assert_close(hub.model("rough"), hub.model("calm"), rtol=0, atol=0)
    states = [torch.load(path) for path in Path("state").rglob("*.pt")]
    assert ["optimizers" in each for each in states] == [False, False]
    torch.testing.assert_close(*(each["private"] for each in states), rtol=0, atol=0)
    assert set(states[0]["private"]) == {"1.weight", "1.bias"}


@pytest.mark.slow
def test_torchruns_workers_die_with_the_agent_and_the_next_carry_on(hub, stand, capfd):
    line = "localsgd site alice.invite -- python -m torch.distributed.run --standalone "
    agent = stand(line := line + "--nproc-per-node 2 train.py")
    Path("hold").touch()
    hub.submit("ranks", **RUN)
    assert len(held(2)) == 2
    agent.send_signal(signal.SIGKILL)
    wait_for(lambda: not held(2), "the workers' end")
    Path("hold").unlink()
    stand(line)
    log_of(hub, "ranks")
    wait_for(lambda: not list(Path("state").rglob("*.pt")), "the state to be cleared")
    hub.submit("headed", private=["1.*"], **RUN)
    hub.submit("further", init_from="headed", **RUN)
    log_of(hub, "further")
    assert f"layers are those of the run {hub.run('headed').run_id}" in capfd.readouterr().err


@pytest.mark.slow
def test_the_manuals_policy_with_approval_and_two_no_code_runs(hub, stand):
    def approve():
        line = blocks(PAGE, "sh")[1].splitlines()[0].split()[1:]
        wait_for(lambda: '"ASKING"' in "".join(map(Path.read_text, Path().rglob("turn.json"))))
        shown = cli(*line, stdin=subprocess.DEVNULL).stdout
        assert "target              died" in shown
        assert "Approved" in cli(*line, shown.split()[-1]).stdout

    doses = np.random.default_rng(0).uniform(0, 10, 200).round(2)
    rows = [f"{dose},{'yes' if dose > 5 else 'no'}" for dose in doses]
    Path("patients.csv").write_text("\n".join(["dose,died", *rows]))
    Path("site.toml").write_text(blocks(PAGE, "toml")[0])
    stand("localsgd site alice.invite --policy site.toml")
    hub.submit("short", site_task="cnn", **RUN | {"local_steps": 4})
    assert "demands 5 local steps" in hub.wait("short").reason
    hub.submit("fit", site_task="table", target="died", rounds=3, local_steps=5)
    hub.submit("score", site_task="table", target="died", init_from="fit", evaluate=True)
    for name in "fit", "score":
        approve()
        log = log_of(hub, name)
        assert (log.path.parent / "alice.safetensors").exists()
        assert [each["code"] for each in log.read() if each["event"] == "ended"] == [0]
    fit, score = (hub.run(name).metrics for name in ("fit", "score"))
    assert score["accuracy"] == fit["accuracy"] and "alone_accuracy" not in score
    listed = cli(*blocks(PAGE, "sh")[1].splitlines()[1].split()[1:]).stdout
    assert "declined  0 updates" in listed and "finished  3 updates" in listed


@pytest.mark.slow
def test_keys_and_private_layers_carry_through_secure_runs_of_other_sites(hub, stand):
    """The script has a new `state_dir` in each run, and the site one identity."""
    script = SCRIPT.replace('"alice.invite"', "sys.argv[1]").replace("import os", "import sys, os")
    options = 'examples=28, state_dir=sys.argv[2], evaluate=lambda m: {"y": m(loader).mean()}'
    Path("train.py").write_text(script.replace("examples=28", options))
    Path("site.toml").write_text("secure_aggregation = true")
    for name in "alice", "bob", "carol", "dave":
        invite = hub.invite(name) if name != "alice" else "alice.invite"
        flags = f"--state-dir {name} --policy site.toml"
        stand(f"localsgd site {invite} {flags} -- python train.py {invite} own/{{RUN_ID}}")
    secure, three = {"secure_aggregation": True, "config": RUN["config"]}, ["alice", "bob", "carol"]
    hub.submit("first", sites=three, private=["1.*"], **RUN | secure)
    other = RUN | secure | {"local_steps": 4}
    hub.submit("second", sites=["alice", "bob", "dave"], private=["1.*"], **other)
    hub.submit("check", sites=three, init_from="first", evaluate=True, **secure)
    hub.submit("unfit", sites=three, init_from="second", evaluate=True, **secure)
    runs = [hub.wait(name) for name in ("first", "second", "check", "unfit")]
    assert [(run.state, run.incomplete) for run in runs[:3]] == [("finished", False)] * 3
    assert runs[2].metrics["y"] == pytest.approx(runs[0].metrics["y"])
    assert "carol" in runs[3].reason and not runs[3].metrics
    assert "all 4" in cli("peers", "alice.invite", "--state-dir", "alice").stdout
    shown = cli("audit", "alice.invite", "second", "--state-dir", "alice").stdout
    assert shown.count('sites ["alice", "bob", "dave"]') == 5


def test_the_manuals_policy_is_one(tmp_path):
    (file := tmp_path / "site.toml").write_text(blocks(PAGE, "toml")[0])
    assert list(Policy.of(file).tasks) == ["cnn", "table"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_the_systemd_unit(tmp_path):
    (unit,) = blocks(PAGE, "ini")
    file = tmp_path / "localsgd-site.service"
    file.write_text(unit.replace("/srv/localsgd/.venv/bin", str(Path(sys.executable).parent)))
    checked = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    assert checked.returncode == 0 and file.name not in checked.stderr, checked.stderr
