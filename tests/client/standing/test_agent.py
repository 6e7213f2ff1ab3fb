"""`localsgd site` against a mock of the hub, with commands that do not import torch."""

import errno
import io
import json
import re
import signal
import subprocess
import sys

import grpc
import psutil
import pytest

from harness import COMMAND, PATIENCE, ServerThread, wait_for
from localsgd import Policy, SettingsError, StorageError
from localsgd.commands.approve import approve
from localsgd.commands.audit import audit
from localsgd.commands.site import site
from localsgd_client.oversight.log import RunLog
from localsgd_protos.standby_pb2 import Notice
from support.mock_hub import AgentThread, MockHub, python, run_id

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")

HOSTILE = "../../x --flag $(touch y); \x1b[2J\nforged line"
# It notes its process, and then waits for the file `go`.
WAITING = """open(sys.argv[1] + '/pids', 'a').write(f'{os.getpid()} ')
while not os.path.exists(sys.argv[1] + '/go'): time.sleep(0.02)"""


@pytest.fixture
def hub():
    yield (hub := MockHub().start())
    hub.stop()


@pytest.fixture
def stand(hub, tmp_path):
    agents = []

    def start(tasks, **duties):
        agents.append(AgentThread(hub.address, tmp_path / "state", tasks, **duties))
        return agents[-1]

    yield start
    for agent in agents:
        agent.stop()


@pytest.fixture
def stand_apart(hub, tmp_path):
    """Start the real command, in a process of its own."""
    processes = []

    def start(command):
        flags = ["--name", "alice", "--insecure", "--state-dir", tmp_path / "state"]
        processes.append(subprocess.Popen([*COMMAND, "site", hub.address, *flags, "--", *command]))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def pids(folder, count):
    def read():
        found = (folder / "pids").read_text().split() if (folder / "pids").exists() else []
        return len(found) >= count and list(map(int, found))

    return wait_for(read, f"{count} processes")


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def at_site(tmp_path):
    return {"name": "alice", "insecure": True, "state_dir": tmp_path / "state"}


def test_each_run_starts_the_command_with_nothing_of_the_coordinators(hub, stand, tmp_path, capsys):
    seen = tmp_path / "seen"
    show = "open(sys.argv[1], 'a').write(repr([sys.argv, os.getcwd(), dict(os.environ)]) + '\\n')"
    agent = stand(python(show, seen, "$HOME; x"), policy=Policy(config="any"))
    for number in 1, 2:
        hub.offer(number, name=HOSTILE, config={"forged": HOSTILE}, private=[HOSTILE])
        hub.wait("EXITED", number)
        hub.end()
    hub.wait("IDLE")
    lines = seen.read_text().splitlines()
    assert [run_id(1) in line for line in lines] == [True, False]
    assert "$HOME; x" in lines[0]
    assert not re.search("forged|'LOCALSGD_|turn 1", seen.read_text())
    assert not [path for path in tmp_path.rglob("*") if re.search("forged|flag", path.name)]
    assert agent.events(2) == ["offered", "started", "ended", "exited", "finished"]
    audit(hub.address, **at_site(tmp_path))
    audit(hub.address, run_id(1), **at_site(tmp_path))
    shown = capsys.readouterr().out
    assert shown.count("forged line") == 5
    assert "\x1b" not in shown and "\nforged" not in shown


def test_a_malformed_run_id_starts_nothing(hub, stand, tmp_path, caplog):
    stand(python("pass"))
    hub.offer(1, run_id="../" + run_id(1))
    wait_for(lambda: "malformed id" in caplog.text)
    assert not list(tmp_path.rglob("*.jsonl"))


def test_a_crash_is_restarted_a_few_times_and_reported_without_output(hub, stand):
    agent = stand(python("print('patient 7'); sys.exit(3)"), restarts=2)
    hub.offer(1)
    state = hub.wait("FAILED", 1)
    assert (state.restarts, state.reason) == (2, "its command exited with code 3, in try 3")
    assert agent.events(1).count("started") == 3
    assert "patient" not in str(hub.states)


@pytest.mark.parametrize(
    ("raised", "activity", "reason"),
    [
        ("errors.DataError('patient 7')", "FAILED", "its command ended with DataError"),
        ("log.UntrainedError('no layers')", "DECLINED", "no layers"),
    ],
)
def test_a_command_that_was_refused_is_not_restarted(hub, stand, raised, activity, reason):
    script = f"""from localsgd_common import errors
from localsgd_client.oversight import log
with log.noting_refusals(): raise {raised}"""
    agent = stand([sys.executable, "-c", script])
    hub.offer(1)
    assert hub.wait(activity, 1).reason.startswith(reason)
    assert agent.events(1).count("started") == 1
    assert "patient" not in str(hub.states)


@pytest.mark.parametrize(
    ("task", "offered", "outcome"),
    [("b", "ab", "b"), ("", "a", "a"), ("", ["", "a"], ""), ("", "ab", None), (HOSTILE, "a", None)],
)
def test_the_offer_picks_among_the_sites_own_tasks(hub, stand, tmp_path, task, offered, outcome):
    write = "open(sys.argv[1], 'w').write(sys.argv[2])"
    stand({name: python(write, tmp_path / "ran", name) for name in offered})
    hub.offer(1, task=task)
    assert hub.wait("DECLINED" if outcome is None else "EXITED").tasks == list(offered)
    assert [path.read_text() for path in tmp_path.glob("ran")] == [outcome][: outcome is not None]


@pytest.mark.parametrize(
    ("policy", "terms", "words"),
    [
        (None, {"config": {"data": "/etc/passwd"}}, "plain words"),
        (Policy(min_local_steps=21), {}, "21 local steps"),
        (Policy(evaluation_runs=False), {"rounds": 0}, "only evaluates"),
    ],
)
def test_a_run_outside_the_policy_is_declined_unstarted(hub, stand, policy, terms, words):
    agent = stand(python("pass"), policy=policy)
    hub.offer(1, **terms)
    assert words in hub.wait("DECLINED", 1).reason
    assert "started" not in agent.events(1)


def test_terms_that_change_for_the_worse_end_the_command(hub, stand, tmp_path):
    stand(python(WAITING, tmp_path), policy=Policy(min_local_steps=10))
    hub.offer(1)
    (pid,) = pids(tmp_path, 1)
    hub.offer(1, local_steps=1)
    hub.wait("DECLINED")
    wait_for(lambda: not is_alive(pid))


@pytest.mark.parametrize(
    ("code", "policy", "activity", "starts"),
    [
        ("pass", None, "EXITED", 1),
        ("sys.exit(1)", None, "FAILED", 2),
        ("pass", Policy(min_local_steps=21), "DECLINED", 1),
    ],
)
def test_a_restarted_agent_takes_up_only_what_is_undone(hub, stand, code, policy, activity, starts):
    first = stand(python(code), restarts=0, policy=policy)
    hub.offer(1)
    before = hub.wait(activity, 1)
    first.stop()
    second = stand(python("pass"))
    wait_for(lambda: hub.states[-1].instance != before.instance)
    hub.wait("EXITED", 1)
    hub.end()
    hub.wait("IDLE")
    assert second.events(1).count("started") == starts


def test_a_declined_run_is_taken_once_its_terms_are_mended(hub, stand):
    stand(python("pass"), policy=Policy(min_local_steps=21))
    hub.offer(1)
    hub.wait("DECLINED", 1)
    hub.offer(1, local_steps=21)
    hub.wait("EXITED", 1)


def test_the_runs_id_can_keep_its_files_apart(hub, stand, tmp_path):
    stand(python("open(sys.argv[1], 'w')", tmp_path / "{RUN_ID}.out"))
    hub.offer(1)
    hub.wait("EXITED", 1)
    assert (tmp_path / f"{run_id(1)}.out").exists()


def test_an_agent_outlasts_a_full_disk_and_skips_no_approval(hub, stand, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("localsgd_client.standing.agent.STORAGE_PAUSE_SECONDS", 0)
    agent = stand(python(WAITING, tmp_path), policy=Policy(approve=True))
    hub.offer(1)
    hub.wait("ASKING", 1)
    approve(hub.address, agent.folder.record().code, **at_site(tmp_path))
    (pid,) = pids(tmp_path, 1)
    with monkeypatch.context() as full:
        full.setattr("localsgd_client.oversight.log.flush_file", fail)
        hub.end(Notice.STOPPED)
        hub.offer(2)
        wait_for(lambda: "cannot write" in hub.states[-1].reason and not is_alive(pid))
    hub.wait("ASKING", 2)
    assert "started" not in agent.events(2)


def test_a_command_outlives_its_run_and_a_restart_of_the_hub(hub, stand, tmp_path):
    agent = stand(python(WAITING, tmp_path))
    hub.offer(1)
    (pid,) = pids(tmp_path, 1)
    hub.stop()
    hub.end()
    hub.offer(2)
    hub.start().wait("RUNNING", 2, reason="its command for an earlier run has yet to end")
    assert is_alive(pid) and pids(tmp_path, 1) == [pid]
    (tmp_path / "go").touch()
    hub.wait("EXITED", 2)
    assert agent.events(1) == ["offered", "started", "finished", "ended"]


@pytest.mark.parametrize("outcome", [Notice.STOPPED, Notice.FINISHED])
def test_a_stopped_or_lingering_command_makes_way(hub, stand, tmp_path, outcome):
    stand(python(WAITING, tmp_path), linger=0 if outcome == Notice.FINISHED else PATIENCE * 2)
    hub.offer(1)
    pids(tmp_path, 1)
    hub.end(outcome)
    hub.offer(2)
    assert list(map(is_alive, pids(tmp_path, 2))) == [False, True]
    assert hub.wait("RUNNING", 2).restarts == 0


def test_only_state_that_is_of_no_more_use_goes(hub, stand):
    endings = [(Notice.FINISHED, 0), (Notice.FINISHED, 2), (Notice.STOPPED, 2)]
    agent, files = stand(python("pass"), policy=Policy(approve=True)), []
    for number, (outcome, private) in enumerate(endings + [(Notice.STOPPED, 0)] * 6):
        hub.offer(number)
        hub.wait("ASKING", number)
        RunLog(folder := agent.folder.run(run_id(number))).add("joined", private=private)
        files.append(folder / "alice.pt")
        files[-1].touch()
        hub.end(outcome)
    hub.wait("IDLE")
    assert [file.exists() for file in files] == [False, True, True, False] + [True] * 5


def test_what_is_approved_is_what_runs(hub, stand, tmp_path, capsys):
    def code():
        approve(hub.address, **at_site(tmp_path))
        return capsys.readouterr().out.split()[-1]

    agent = stand(python(WAITING, tmp_path), policy=Policy(approve=True))
    hub.offer(1, config={"lr": 0.1})
    hub.wait("ASKING")
    first = code()
    hub.offer(1, config={"lr": 9})
    wait_for(lambda: code() != first)
    with pytest.raises(SettingsError, match="another code"):
        approve(hub.address, first, **at_site(tmp_path))
    assert "started" not in agent.events(1)
    approve(hub.address, code(), **at_site(tmp_path))
    assert '{"lr": 9}' in capsys.readouterr().out
    pids(tmp_path, 1)
    agent.stop()
    stand(python(WAITING, tmp_path), policy=Policy(approve=True))
    pid = pids(tmp_path, 2)[1]
    hub.offer(1, config={"lr": 9}, rounds=1000)
    hub.wait("ASKING")
    wait_for(lambda: not is_alive(pid))
    approve(hub.address, decline=True, **at_site(tmp_path))
    assert "a person" in hub.wait("DECLINED").reason


def test_a_single_run_is_offered_too_and_a_terminal_is_asked(tmp_path, stack, monkeypatch):
    server = stack.enter_context(ServerThread(tmp_path / "run"))
    command, policy = python(WAITING, tmp_path), Policy(approve=True)
    agent = AgentThread(server.address, tmp_path / "state", command, policy=policy)
    stack.callback(agent.stop)
    wait_for(agent.folder.record)
    monkeypatch.setattr(sys, "stdin", terminal := io.StringIO("\nyes\n"))
    terminal.isatty = lambda: True
    approve(server.address, **at_site(tmp_path))
    assert agent.folder.decision() is None and not agent.folder.record().is_approved
    approve(server.address, **at_site(tmp_path))
    pids(tmp_path, 1)


def test_a_revoked_site_stops_with_its_command(hub, stand_apart, tmp_path, capfd):
    agent = stand_apart(python(WAITING, tmp_path))
    hub.offer(1)
    (pid,) = pids(tmp_path, 1)
    hub.refusal = grpc.StatusCode.UNAUTHENTICATED, "the invite has been revoked"
    assert agent.wait(PATIENCE) == 77
    assert "refused alice: the invite has been revoked" in capfd.readouterr().err
    assert not is_alive(pid)


def test_a_site_has_one_agent(hub, stand):
    stand(python("pass"))
    hub.wait("IDLE")
    with pytest.raises(StorageError, match="another `localsgd site` is running for alice"):
        stand(python("pass")).done.result(PATIENCE)


def test_no_process_outlives_the_agent_however_it_ends(hub, stand_apart, tmp_path):
    command = python(f"os.fork()\n{WAITING}", tmp_path)
    hub.offer(1)
    for number, count in (signal.SIGKILL, 2), (signal.SIGTERM, 4):
        agent = stand_apart(command)
        started = pids(tmp_path, count)
        assert not any("torch" in each.path for each in psutil.Process(agent.pid).memory_maps())
        agent.send_signal(number)
        assert agent.wait(PATIENCE) == (0 if number == signal.SIGTERM else -number)
        wait_for(lambda started=started: not any(map(is_alive, started)), "the orphans' end")
    assert hub.states[-1].restarts == 0


def test_a_worker_that_has_left_the_group_dies_with_its_command(hub, stand, tmp_path):
    worker = f"""import os, sys, time
if os.fork(): time.sleep(1000)
os.setsid()
from localsgd_client.oversight.turn import current_turn
current_turn()
{WAITING}"""
    stand([sys.executable, "-c", worker, str(tmp_path)])
    hub.offer(1)
    (pid,) = pids(tmp_path, 1)
    hub.end(Notice.STOPPED)
    wait_for(lambda: not is_alive(pid))


@pytest.mark.parametrize(
    ("command", "words"), [([], "give a command"), (["python train.py"], "no shell is used")]
)
def test_a_command_that_cannot_start_is_refused_at_once(command, words):
    with pytest.raises(SettingsError, match=words):
        site("127.0.0.1:1", *command, name="alice", insecure=True)


def test_a_log_with_a_torn_line_goes_on_and_a_newer_one_is_refused(tmp_path):
    log = RunLog(tmp_path)
    log.path.write_bytes(b'[]\n\xff\n{"format": 1, "ti')
    log.add("asked", round=2)
    assert [each["event"] for each in log.read()] == ["damaged"] * 3 + ["asked"]
    log.path.write_text(json.dumps({"format": 2, "time": "", "event": "new"}))
    with pytest.raises(StorageError, match="newer localsgd"):
        list(log.read())
