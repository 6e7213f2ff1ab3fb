"""The image, docker-compose.yml and the recipes in docs/deploy.md, on a real Docker engine."""

import json
import os
import re
import secrets
import shutil
import subprocess
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import ROOT, free_port, wait_for
from manual.pages import block

pytestmark = [pytest.mark.compose, pytest.mark.timeout(1800)]

SITES = ("alice", "bob", "carol", "dave")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Project:
    """A compose project with a name and a port of its own, so that a real one is left alone."""

    def __init__(self):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.variables = {"COMPOSE_PROJECT_NAME": f"test-{secrets.token_hex(4)}"}
        self.variables["STATUS_PORT"] = str(port)

    def __call__(self, *arguments):
        return run("docker", "compose", *arguments, cwd=ROOT, env=os.environ | self.variables)

    def inspect(self, service):
        return json.loads(run("docker", "inspect", self("ps", "-aq", service).strip()))[0]

    def wait_until(self, condition, run="first"):
        def reached():
            time.sleep(0.3)
            try:
                status = httpx.get(f"{self.url}/runs/{run}/status").raise_for_status().json()
            except httpx.HTTPError:
                return None
            assert status["state"] != "failed", status["reason"]
            return condition(status) and status

        return wait_for(reached, "the run", timeout=300)


@pytest.fixture(scope="module", autouse=True)
def image():
    if (
        not shutil.which("docker")
        or subprocess.run(["docker", "info"], capture_output=True).returncode
    ):
        pytest.skip("there is no Docker engine")
    Project()("build")
    return "localsgd:local"


@pytest.fixture
def compose():
    project = Project()
    yield project
    print(project("logs", "--tail", "30"))
    project("down", "--volumes", "--timeout", "1")


def test_up_trains_with_each_site_kept_apart(compose, tmp_path):
    compose("up", "--detach")
    status = compose.wait_until(lambda status: status["state"] == "finished")
    assert status["round"] == 100
    assert status["metrics"]["accuracy"] >= 0.9
    second = block("docs/deploy.md", "sh", "localsgd submit").split()
    compose("exec", "-T", *second[3:])
    assert compose.wait_until(lambda status: status["state"] == "finished", "second")["round"]
    table = compose("exec", "-T", "coordinator", "localsgd", "compare", "--dir", "hub")
    assert "mlp" in table and "logistic" in table
    assert [compose.inspect(site)["RestartCount"] for site in SITES] == [0] * 4
    assert httpx.get(f"{compose.url}/runs/first/model").status_code == 401
    assert httpx.get(f"{compose.url}/status", headers={"Host": "a.example"}).status_code == 403
    compose("cp", "coordinator:/work/hub/runs/first/model.safetensors", tmp_path)
    assert load_file(tmp_path / "model.safetensors")

    coordinator = compose.inspect("coordinator")
    assert coordinator["State"]["Health"]["Status"] == "healthy"
    assert coordinator["HostConfig"]["PortBindings"]["8000/tcp"][0]["HostIp"] == "127.0.0.1"
    assert int(compose("exec", "-T", "coordinator", "id", "-u")) != 0
    digits = []
    for site in SITES:
        (mount,) = compose.inspect(site)["Mounts"]
        assert mount["Name"].endswith(f"_{site}")
        compose("cp", f"{site}:/work", tmp_path / site)
        (invite,) = (tmp_path / site).rglob("*.invite")
        assert json.loads(invite.read_text())["name"] == site
        rows = np.loadtxt(tmp_path / site / "train.csv", delimiter=",", skiprows=1)
        digits += set(rows[:, -1])
    assert sorted(digits) == list(range(10))


def test_a_killed_coordinator_and_a_restart_both_resume_and_a_revocation_holds(compose):
    def train_on(names):
        since = compose.wait_until(lambda status: True)["round"]
        return compose.wait_until(
            lambda status: (
                {c["name"] for c in status["clients"] if c["last_round"] > since + 2} == names
            )
        )["round"]

    compose.variables["LOCALSGD_ROUNDS"] = "1000000"
    compose("up", "--detach")
    reached = train_on(set(SITES))
    compose("kill", "coordinator")
    compose("start", "coordinator")
    assert compose.wait_until(lambda status: True)["round"] >= reached
    reached = train_on(set(SITES))
    assert [compose.inspect(site)["RestartCount"] for site in SITES] == [0] * 4

    compose("exec", "-T", "coordinator", "localsgd", "revoke", "dave", "--dir", "hub")
    compose("restart")
    assert compose.wait_until(lambda status: True)["round"] >= reached
    train_on({"alice", "bob", "carol"})
    wait_for(lambda: compose.inspect("dave")["State"]["Status"] == "exited", "dave to give up")
    assert "has been revoked" in compose("logs", "--tail", "1", "dave")

    token = compose("exec", "-T", "coordinator", "cat", "hub/access/token").strip()
    httpx.post(f"{compose.url}/runs/first/stop", headers={"Authorization": f"Bearer {token}"})
    compose.wait_until(lambda status: status["state"] == "finished")
    assert compose("logs", "coordinator").count("resumed after round") == 2


def test_the_proxy_that_docker_gives_every_container_is_not_used(compose, tmp_path):
    usual = Path(os.environ.get("DOCKER_CONFIG", Path.home() / ".docker"))
    for entry in usual.glob("*"):  # The plugins and contexts.
        if entry.is_dir():
            (tmp_path / entry.name).symlink_to(entry)
    config = usual / "config.json"
    settings = json.loads(config.read_text()) if config.exists() else {}
    nothing = "http://127.0.0.1:9"  # In each container, a port of its own that is closed.
    settings["proxies"] = {"default": {"httpProxy": nothing, "httpsProxy": nothing}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    compose.variables |= {"DOCKER_CONFIG": str(tmp_path), "LOCALSGD_ROUNDS": "2"}
    compose("up", "--detach", "--no-build")
    assert f"https_proxy={nothing}" in compose.inspect("alice")["Config"]["Env"]
    assert compose.wait_until(lambda status: status["state"] == "finished")["round"] == 2


def test_the_gpu_override_gives_each_site_the_gpus(compose):
    files = ["-f", "docker-compose.yml", "-f", "deploy/compose.gpu.yml"]
    services = json.loads(compose(*files, "config", "--format", "json"))["services"]
    assert {name for name, service in services.items() if "nvidia" in str(service)} == set(SITES)


def test_the_recipes_for_separate_hosts(image, tmp_path):
    section = (ROOT / "docs" / "deploy.md").read_text().partition("## Docker on separate hosts")[2]
    name, port = f"test-{secrets.token_hex(4)}", free_port()
    for example, ours in {
        "hub.example.org:50051": f"127.0.0.1:{port}",
        "-p 50051": f"-p 127.0.0.1:{port}",
        "hub": name,
        "--clients 3": "--clients 1 --rounds 5",
        "\n  localsgd ": f"\n  {image} ",
        "--rm": "--rm --network host",
        "$(id -u)": str(owner := os.getuid() or 4321),  # A user whom the image does not know.
    }.items():
        section = section.replace(example, ours)
    coordinator, client = re.findall(r"```sh\n(.*?)```", section, re.S)
    rows = (f"{age},{'high' if age > 50 else 'low'}\n" for age in list(range(20, 80)) * 3)
    (tmp_path / "site.csv").write_text("age,income\n" + "".join(rows))
    try:
        run("sh", "-ec", coordinator, cwd=tmp_path)
        for path in (tmp_path, *tmp_path.iterdir()):
            shutil.chown(path, owner)
        run("sh", "-ec", client, cwd=tmp_path)
        assert load_file(tmp_path / "alice.safetensors")
        assert "finished" in run("docker", "exec", name, "localsgd", "status", "--dir", "run")
    finally:
        subprocess.run(["sh", "-c", f"docker rm -f {name}; docker volume rm {name}"])
