import json
import re
import signal
import subprocess

import psutil
import pytest

from harness import COMMAND, cli, wait_for


def test_federation_beats_every_site_alone(tmp_path):
    demo = cli("demo", "--dir", tmp_path / "run")
    assert demo.returncode == 0, demo.stderr
    scores = dict(re.findall(r"(\w+ alone|federated|pooled)[^%\n]* ([\d.]+)%", demo.stdout))
    federated, pooled = float(scores.pop("federated")), float(scores.pop("pooled"))
    assert federated >= 90
    assert pooled >= 90
    assert len(scores) == 4
    assert all(float(alone) < 45 for alone in scores.values())

    status = json.loads(cli("status", "--dir", tmp_path / "run", "--json").stdout)
    assert (status["state"], status["algorithm"]) == ("finished", "auto")
    assert status["metrics"]["accuracy"] * 100 == pytest.approx(federated, abs=0.051)
    assert (tmp_path / "run" / "model.safetensors").exists()


def test_ctrl_c_leaves_no_process_and_no_traceback():
    with subprocess.Popen([*COMMAND, "demo"], stderr=subprocess.PIPE, text=True) as demo:
        while "clients connect to" not in (line := demo.stderr.readline()):
            assert line
        children = psutil.Process(demo.pid).children(recursive=True)
        demo.send_signal(signal.SIGINT)
        assert "Traceback" not in demo.stderr.read()
    assert (demo.returncode, len(children)) == (130, 4)
    wait_for(lambda: not any(child.is_running() for child in children), "the clients to end")
