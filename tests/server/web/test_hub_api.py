import gc
import json
import threading
import time
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from localsgd_server.web.feed import RunFeed
from support.fake_run import AUTHORIZED, TOKEN
from support.fuzzing import assert_schemathesis_passes

HANDLES = Path("/proc/self/fd")


@pytest.fixture
def http(hub, hub_url):
    """The hub has a run that has finished, one that is open, and a queued sweep."""
    for name in ("done", "open"):
        hub.add(name)
    for name in ("lr-1", "lr-2"):
        hub.add(name, sweep="lr")
    hub.begin("done").train(30)
    hub.end()
    hub.begin("open").train(5)
    with httpx.Client(base_url=hub_url, timeout=60, trust_env=False) as client:
        yield client


def names(reply):
    body = reply.json()
    return [run["name"] for run in (body["items"] if isinstance(body, dict) else body)]


def test_the_queue_is_listed_added_to_and_cancelled(http):
    assert names(http.get("/runs?limit=3")) == ["done", "open", "lr-1"]
    assert http.get("/runs?limit=3").json()["next"] == 3
    assert names(http.get("/runs?after=3")) == ["lr-2"]
    assert names(http.get("/runs?sweep=lr&state=queued")) == ["lr-1", "lr-2"]
    assert names(http.get("/sites")) == ["alice", "bob"]
    assert names(http.post("/runs", json={"name": "new"}, headers=AUTHORIZED)) == ["new"]
    assert http.post("/runs", json={"name": "new"}, headers=AUTHORIZED).status_code == 422
    assert names(http.post("/runs/lr/cancel", headers=AUTHORIZED)) == ["lr-1", "lr-2"]
    assert http.get("/runs/lr-2").json()["state"] == "cancelled"
    assert http.get("/runs/lr-2/status").json()["state"] == "failed"
    status = http.get("/status").json()
    assert status["running"]["name"] == "open"
    assert status["runs"] == {"queued": 1, "running": 1, "finished": 1, "failed": 0, "cancelled": 2}


def test_each_run_has_the_routes_of_a_single_one(hub, http):
    assert len(http.get("/runs/done/rounds").json()["items"]) == 30
    assert len(http.get("/runs/open/history.csv").text.splitlines()) == 1 + 5
    assert http.post("/runs/open/pause", headers=AUTHORIZED).json()["state"] == "paused"
    assert http.get("/runs/open/model", headers=AUTHORIZED).content == hub.open.model
    for name in ("done", "lr-1"):
        assert http.post(f"/runs/{name}/stop", headers=AUTHORIZED).status_code == 409
    assert hub.open.current.state == "paused"
    for route in ("rounds", "curves", "history.csv", "model"):
        refusal = http.get(f"/runs/lr-1/{route}", headers=AUTHORIZED)
        assert refusal.json() == {"detail": "the run lr-1 has not begun"}


def test_weights_and_changes_need_the_token(hub, http):
    for path in ("model", "model/", "%6Dodel", "model%0A"):
        assert http.get(f"/runs/open/{path}").status_code == 401
    assert http.get("/runs/open%2Fmodel").status_code == 401
    for path in ("/runs", "/runs/open/cancel", "/runs/open/stop"):
        assert http.post(path, json={"name": "new"}).status_code == 401
    hub.add("model")
    assert http.get("/runs/model/status").status_code == 200


@pytest.mark.parametrize("name", ["%2E%2E", "..%2Fruns%2Fdone", "done%00", "DONE", "x" * 5000])
def test_a_name_that_is_not_in_the_queue_goes_no_further(http, name):
    for route in ("", "/", "/status", "/rounds", "/events", "/model"):
        assert http.get(f"/runs/{name}{route}", headers=AUTHORIZED).status_code == 404
    assert http.post(f"/runs/{name}/cancel", headers=AUTHORIZED).status_code == 404


def test_metrics_are_the_hubs_and_the_open_runs(hub, http):
    def scrape():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}

    found = scrape()
    assert found["localsgd_hub_runs", "queued"] == found["localsgd_hub_sites", "idle"] == 2
    assert found["localsgd_hub_running", "open"] == 1
    assert found["localsgd_committed_rounds",] == 5
    hub.end()
    assert {name for name, *_ in scrape()} == {"localsgd_hub_runs", "localsgd_hub_sites"}


def test_a_stream_follows_a_run_from_the_queue_to_its_end(hub, quick_feed, http):
    hub.end()
    with http.stream("GET", "/runs/lr-1/events") as stream:
        lines = stream.iter_lines()

        def wait_for(kind, **fields):
            for line in lines:
                if line == f"event: {kind}":
                    frame = json.loads(next(lines).removeprefix("data: "))
                    if fields.items() <= frame.items():
                        return frame
            raise AssertionError(f"the stream ended before {fields}")

        assert wait_for("status")["reason"] == "it waits for its turn"
        hub.begin("lr-1").train(3)
        assert wait_for("source", steerable=True)["queue_state"] == "running"
        assert wait_for("status", round=3)["state"] == "training"
        hub.end()
        assert wait_for("source", queue_state="finished")["steerable"] is False


@pytest.mark.skipif(not HANDLES.is_dir(), reason="counts handles in /proc")
def test_runs_that_were_opened_leave_nothing_behind(hub, http):
    def held():
        gc.collect()
        feeds = sum(type(each) is RunFeed for each in gc.get_objects())
        return feeds, len(list(HANDLES.iterdir())), threading.active_count()

    def visit(name):
        with http.stream("GET", f"/runs/{name}/events") as stream:
            next(stream.iter_lines())
        assert http.get(f"/runs/{name}/curves").json()["rounds"]

    hub.end()
    visit("done")
    before = held()
    for index in range(20):
        hub.add(f"r{index}")
        hub.begin(f"r{index}").train(2)
        hub.end()
        visit(f"r{index}")
    deadline = time.monotonic() + 30
    while any(now > then for now, then in zip(held(), before, strict=True)):
        assert time.monotonic() < deadline, (before, held())


@pytest.mark.slow
def test_schemathesis_finds_no_error(hub, http, hub_url, tmp_path_factory):
    hub.open.model = b"weights"
    folder = tmp_path_factory.mktemp("fuzz")
    # Half of the requests name a run that there is, so that they get past the look-up.
    (folder / "schemathesis.toml").write_text(
        '[dictionaries.runs]\nvalues = ["done", "open", "lr-1"]\n'
        '[parameters]\n"path.name" = { dictionary = "runs", probability = 0.5 }\n'
    )
    assert_schemathesis_passes(hub_url, TOKEN, folder, examples=10)
