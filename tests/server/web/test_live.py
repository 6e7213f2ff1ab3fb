"""Watching and steering real runs."""

import csv
import io
import json
import math
import re
import signal
import subprocess
import sys
import time

import httpx
import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load

from harness import COMMAND, ServerProcess, ServerThread, cli, in_thread, results, wait_for
from support.fuzzing import assert_schemathesis_passes

TARGETS = {"alice": 1.0, "bob": 3.0}


def train(server, name, pause=0.0):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def error(model):
        return (model.weight - TARGETS[name]).square().sum()

    with server.join(name, model, optimizer, evaluate=lambda m: {"error": error(m).item()}) as run:
        while not run.finished:
            optimizer.zero_grad()
            (loss := error(model)).backward()
            run.log(loss=loss, broken=math.nan)
            time.sleep(pause)
            optimizer.step()
    return model.weight.item()


def start_clients(server, pause=0.0):
    return [in_thread(train, server, name, pause) for name in TARGETS]


def token_of(server):
    return (server.directory / "access" / "token").read_text().strip()


def test_the_api_steers_a_run(tmp_path):
    with (
        ServerThread(tmp_path / "run", rounds=10**6, local_steps=2, tensorboard=True) as server,
        httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http,
    ):
        http.headers["Authorization"] = f"Bearer {token_of(server)}"
        assert http.get("/model").status_code == 409
        clients = start_clients(server, pause=0.002)
        status = wait_for(lambda: (now := server.status())["round"] >= 3 and now)
        assert status["estimated_finish"] > time.time()
        assert status["metrics"]["broken"] is None

        assert http.post("/pause").json()["state"] == "paused"
        wait_for(lambda: {each["state"] for each in server.status()["clients"]} == {"reported"})
        paused_at = server.status()["round"]
        # Each step shrinks the distance to the mean of the targets by 2%.
        weight = load(http.get("/model").content)["weight"].item()
        assert weight == pytest.approx(2 * (1 - 0.98 ** (2 * paused_at)), rel=1e-4)
        assert http.patch("/settings", json={"rounds": 1}).status_code == 409
        json_body = {"Content-Type": "application/json"}
        refused = http.patch("/settings", content=r'{"config": {"a": "\ud800"}}', headers=json_body)
        assert (refused.status_code, "`config`" in refused.text) == (409, True)
        http.patch("/settings", json={"rounds": paused_at + 4, "local_steps": 5}).raise_for_status()
        assert server.status()["round"] == paused_at
        http.post("/resume").raise_for_status()
        results(clients)
        server.wait()

        steps = [record["local_steps"] for record in http.get("/rounds?limit=1000").json()["items"]]
        assert steps == [2] * (paused_at + 1) + [5] * 3
        assert http.post("/pause").status_code == 409
        assert f"localsgd_committed_rounds {len(steps)}.0" in http.get("/metrics").text
    assert list((server.directory / "tensorboard").iterdir())


@pytest.mark.slow
def test_schemathesis_finds_no_error_in_a_live_run(tmp_path):
    with ServerThread(tmp_path / "run", rounds=10**6, local_steps=2) as server:
        start_clients(server, pause=0.01)
        wait_for(lambda: server.status()["round"] >= 10)
        assert_schemathesis_passes(server.url, token_of(server), tmp_path, examples=60)


def test_a_dashboard_follows_a_run_through_a_kill_and_reopens_it(tmp_path, open_page):
    def drawn(page):
        page.wait_for_selector("#training.drawn")
        return page.evaluate("() => document.getElementById('drift').data[0].x")

    with ServerProcess(tmp_path / "run", rounds=10**6, local_steps=2, evaluate_every=2) as server:
        page = open_page(server.url)
        watch = in_thread(cli, "status", server.url, "--watch")
        expect(page.locator("h1")).to_have_text("Waiting to start")
        clients = start_clients(server, pause=0.15)
        expect(page.locator("#state")).to_have_text("training")
        expect(page.locator("#clients tbody tr")).to_have_count(2)
        page.wait_for_selector("#evaluation.drawn")
        expect(page.locator("#training-metric")).to_have_value("loss")

        server.stop(signal.SIGKILL)
        expect(page.locator("#state")).to_have_text("disconnected")
        expect(page.locator("#connection")).to_contain_text("No answer from the coordinator")
        killed = json.loads(cli("status", "--dir", server.directory, "--json").stdout)
        assert (killed["state"], killed["round"]) == ("paused", len(server.rounds()))

        server.start()
        expect(page.locator("#state")).to_have_text("training")
        expect(page.locator("#connection")).to_be_hidden()
        wait_for(lambda: drawn(page)[-1] > killed["round"] + 1)

        page.click("#stop")
        page.get_by_role("button", name="Finish").click()
        page.get_by_label("Token", exact=True).fill(token_of(server))
        page.keyboard.press("Enter")
        weights = results(clients)
        server.wait()

    rounds = [record.round for record in server.rounds()]
    expect(page.locator("#connection")).to_contain_text("has exited")
    expect(page.locator("h1")).to_have_text(f"Finished after {len(rounds)} rounds")
    watched = watch.result(120)
    assert watched.returncode == 0, watched.stderr
    assert "finished: stopped by the operator" in watched.stdout.splitlines()[-1]
    table = csv.DictReader(io.StringIO(cli("history", "--dir", server.directory).stdout))
    assert [int(row["round"]) for row in table] == rounds

    command = [*COMMAND, "dashboard", "--dir", server.directory, "--http", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as reopened:
        try:
            url = re.search(r"http://\S+", reopened.stdout.readline())[0]
            page = open_page(url)
            expect(page.locator("#state")).to_have_text("finished")
            assert drawn(page) == rounds
            headers = {"Authorization": f"Bearer {token_of(server)}"}
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
                assert load(http.get("/model").content)["weight"].item() == weights[0]
                assert http.post("/resume").status_code == 409
        finally:
            reopened.terminate()


def test_the_library_logs_and_configures_nothing(tmp_path):
    script = """
import logging, sys, torch, localsgd
def configuration():
    loggers = [logging.root, logging.getLogger("localsgd"), logging.getLogger("localsgd.client")]
    return [(each.level, each.propagate, list(each.handlers)) for each in loggers]
before = configuration()
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with localsgd.join(sys.argv[1], model, optimizer, examples=1, name="a", insecure=True) as run:
    while not run.finished:
        optimizer.step()
assert configuration() == before
"""
    with ServerThread(tmp_path / "run", clients=1, rounds=2) as server:
        done = subprocess.run([sys.executable, "-c", script, server.address], capture_output=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, b"")
