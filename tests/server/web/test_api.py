import asyncio
import json
import logging
import math
import shutil
import signal
import socket
import subprocess
from urllib.parse import urlsplit

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from localsgd_common.errors import NetworkError, SettingsError
from localsgd_common.settings import Settings
from localsgd_common.status import Coverage
from localsgd_server.web import feed, queries
from localsgd_server.web.schema import Curves
from localsgd_server.web.serve import serve_http
from support.fake_run import AUTHORIZED, TOKEN, FakeRun, loss_of, serving
from support.fuzzing import assert_schemathesis_passes

AWKWARD = 'a"b\\c\n<i>é'


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def all_pages(http, path, limit):
    pages = [http.get(path, params={"limit": limit}).json()]
    while pages[-1]["next"] is not None:
        pages.append(http.get(path, params={"limit": limit, "after": pages[-1]["next"]}).json())
    return [page["items"] for page in pages]


def frames(response):
    kind = None
    for line in response.iter_lines():
        if line.startswith("event: "):
            kind = line.removeprefix("event: ")
        elif line.startswith("data: "):
            yield kind, strict_json(line.removeprefix("data: "))


def test_pages_hold_every_item_once(run, http):
    run.train(40)
    for index in range(5):
        run.note("joined", None, str(index))

    def keys(path, limit, key):
        return [[item[key] for item in page] for page in all_pages(http, path, limit)]

    assert keys("/rounds", 20, "round") == [list(range(1, 21)), list(range(21, 41))]
    assert keys("/evaluations", 3, "round") == [[10, 20, 30], [40]]
    assert keys("/log", 2, "message") == [["0", "1"], ["2", "3"], ["4"]]
    assert keys("/clients", 2, "name") == [["alice", "bob"], ["carol"]]
    assert http.get("/clients?state=lost").json() == {"items": [], "next": None}


def test_a_page_of_wide_rounds_ends_early(tmp_path):
    run = FakeRun(tmp_path, [f"site-{index}" for index in range(1000)])
    run.train(24)
    with serving(run) as url, httpx.Client(base_url=url, trust_env=False) as http:
        pages = all_pages(http, "/rounds", 1000)
    assert len(pages) > 1
    assert [record["round"] for page in pages for record in page] == list(range(1, 25))


def test_numbers_that_are_not_finite_give_valid_json(run, http):
    metrics = {"loss": math.nan, "gain": math.inf}
    run.train(1, metrics=metrics, heterogeneity=math.inf)
    nulls = {"loss": None, "gain": None}
    assert strict_json(http.get("/status").text)["metrics"] == nulls
    assert strict_json(http.get("/rounds").text)["items"][0]["metrics"] == nulls
    assert strict_json(http.get("/curves").text)["rounds"][0]["metrics"] == nulls
    with http.stream("GET", "/events") as stream:
        assert next(body for kind, body in frames(stream) if kind == "status")["metrics"] == nulls


def test_curves_sample_a_long_run_and_zoom_to_every_round(run, http):
    run.train(3001)

    def curves(**params):
        return Curves.model_validate_json(http.get("/curves", params=params).text)

    whole = curves(client=["bob", "nobody"])
    assert [point.round for point in whole.rounds] == [1, *range(8, 3001, 8), 3001]
    for point in whole.rounds:
        assert point.metrics == {"loss": loss_of(point.round)}
        assert point.clients == {"bob": {"loss": loss_of(point.round, 1)}}
        assert point.drift == pytest.approx(1 / point.round)
    assert [point.round for point in whole.evaluations] == list(range(10, 3001, 10))
    assert whole.evaluations[0].clients == {"bob": {"accuracy": 0.9}}
    assert [point.round for point in curves(first=95, last=105).rounds] == list(range(95, 106))
    news = curves(rounds_from=2992, evaluations_from=3000)
    assert [point.round for point in news.rounds + news.evaluations] == [2992, 3000, 3001, 3000]
    assert curves(first=9, last=3).rounds == []


def test_the_timeline_names_who_holds_the_run_up(tmp_path):
    run = FakeRun(tmp_path, [f"site-{index}" for index in range(20)])
    run.train(30)
    run.train(1, rejected={"site-10": "NaN"})
    timeline = queries.timeline(run.history)
    assert list(timeline.rounds) == list(range(20, 32))
    assert (timeline.clients, len(timeline.lanes)) == (20, 12)
    assert timeline.lanes[0].name == "site-19"
    assert {lane.name: lane.missed for lane in timeline.lanes if lane.missed} == {"site-10": [31]}
    assert timeline.total.computing == pytest.approx(12 * 21)


def test_many_joins_do_not_hide_a_fault(run):
    run.note("lost", "bob", "gone")
    for _ in range(100):
        run.note("joined", "carol", "here")
    assert [event.message for event in queries.recent_events(run.history).faults] == ["gone"]


def test_controls_need_the_token_and_reach_the_run(run, http):
    run.train(5)
    for method, path in [
        ("POST", "/pause"), ("POST", "/resume"), ("POST", "/stop"), ("PATCH", "/settings"),
        ("GET", "/model"),
    ]:  # fmt: skip
        assert http.request(method, path).status_code == 401
    assert run.current.state == "training"

    http.headers.update(AUTHORIZED)
    assert http.post("/pause").json()["state"] == "paused"
    assert http.post("/resume").json()["state"] == "training"
    changed = http.patch("/settings", json={"local_steps": 7}).json()
    assert (changed["local_steps"], changed["rounds"]) == (7, 1_000_000)
    assert http.patch("/settings", json={"local_steps": "auto"}).json()["round_length"] == "auto"
    run.set(config={"lr": 0.1, "decay": 0.5})
    changed = http.patch("/settings", json={"config": {"lr": 0, "new": None}}).json()
    assert changed["config"] == {"lr": 0, "decay": 0.5, "new": None}
    refused = http.patch("/settings", json={"rounds": 2})
    assert (refused.status_code, refused.json()) == (
        409,
        {"detail": "5 rounds are done; `rounds` cannot be less"},
    )
    assert http.post("/stop").json()["state"] == "finished"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ('{"rounds": NaN}', "rounds"),
        ('{"rounds": true}', "rounds"),
        ('{"local_steps": 0}', "local_steps"),
        (
            '{"local_steps": "many"}',
            "`local_steps`: should be a valid integer, or should be 'auto'",
        ),
        ('{"config": "lr=1"}', "config"),
        ('{"algorithm": "diloco"}', "algorithm"),
        ("{", "JSON"),
    ],
)
def test_a_bad_change_is_refused_by_name(run, http, body, named):
    before = run.current
    headers = AUTHORIZED | {"Content-Type": "application/json"}
    reply = http.patch("/settings", content=body, headers=headers)
    assert reply.status_code == 422
    assert named in reply.json()["detail"]
    assert run.current == before


def test_a_download_leaves_nothing_behind_even_if_abandoned(run, http):
    before = set(run.directory.iterdir())
    assert http.get("/model", headers=AUTHORIZED).content == run.model
    with http.stream("GET", "/model", headers=AUTHORIZED) as reply:
        assert int(reply.headers["Content-Length"]) == len(run.model)
        assert set(run.directory.iterdir()) == before


def test_what_a_killed_download_left_is_removed_at_the_next_start(run):
    left = run.directory / ".download-abc"
    left.mkdir()
    (left / "model.safetensors").write_bytes(run.model)
    with serving(run):
        assert not left.exists()


def test_readers_share_one_poll_and_hear_how_the_run_ended(run):
    with httpx.Client(trust_env=False, timeout=60) as http:
        with serving(run) as url:
            assert run.status_calls == 0
            request = http.build_request("GET", f"{url}/events")
            streams = [frames(http.send(request, stream=True)) for _ in range(20)]
            run.train(3)
            run.note("lost", "bob", AWKWARD)
            run.set(state="finished")
        heard = [list(stream) for stream in streams]
    for last in map(dict, heard):
        assert last["status"]["state"] == "finished"
        assert last["log"]["faults"][0]["message"] == AWKWARD
        assert list(last["timeline"]["rounds"]) == ["1", "2", "3"]
    ticks = sum(kind == "clock" for kind, _ in heard[0])
    assert run.status_calls <= ticks + 3


def test_a_stalled_reader_holds_up_neither_others_nor_the_exit(run, monkeypatch):
    monkeypatch.setattr(feed, "POLL_SECONDS", 0.001)
    with socket.socket() as stalled, serving(run) as url:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", urlsplit(url).port))
        stalled.sendall(b"GET /events HTTP/1.1\r\nHost: localhost\r\n\r\n")
        with httpx.stream("GET", f"{url}/events", trust_env=False, timeout=60) as stream:
            statuses = (body for kind, body in frames(stream) if kind == "status")
            for round in range(1, 60):  # 30 MB, which no socket buffer holds.
                run.set(round=round, reason="x" * 500_000)
                assert any(status["round"] == round for status in statuses)


def test_serving_leaves_signals_and_logging_alone(run):
    def process_state():
        access = logging.getLogger("uvicorn.access")
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, list(logging.root.handlers), list(access.handlers), access.propagate

    async def serve():
        before = process_state()
        async with (
            serve_http(run, Settings(http="127.0.0.1:0"), TOKEN) as url,
            httpx.AsyncClient(trust_env=False) as http,
        ):
            assert (await http.get(f"{url}/healthz")).json() == {"status": "ok"}
            assert process_state() == before

    asyncio.run(serve())


def test_a_busy_port_and_a_bad_address_are_named(run, url):
    address = urlsplit(url).netloc
    with pytest.raises(NetworkError, match=f"{address}: Address already"), serving(run, address):
        pass
    with pytest.raises(SettingsError, match="HOST:PORT"), serving(run, "8000"):
        pass


def samples(text):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_prometheus_series_do_not_grow_with_clients(run, http):
    run.train(4, metrics={AWKWARD: 0.5, "loss": None})
    run.note("lost", "bob", "gone")
    run.set(coverage={"loss": Coverage(sites=2, of=3, absent=["bob"])}, rollbacks=2)
    few = samples(http.get("/metrics").text)
    assert few["localsgd_metric_coverage_ratio", "loss"] == 2 / 3
    assert few["localsgd_rollbacks_total",] == few["localsgd_slow_clients",] == 2
    assert few["localsgd_committed_rounds",] == 4
    assert few["localsgd_state", "training"] == few["localsgd_events_total", "lost"] == 1
    assert few["localsgd_metric", AWKWARD] == 0.5
    assert math.isnan(few["localsgd_metric", "loss"])

    client = run.current.clients[0]
    run.set(clients=[client.model_copy(update={"name": f"c{index}"}) for index in range(500)])
    many = samples(http.get("/metrics").text)
    assert many.keys() == few.keys()
    assert many["localsgd_clients", "training"] == 500
    assert many["localsgd_transferred_bytes_total", "down"] == 500 * 2000


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on PATH")
def test_promtool_accepts_the_metrics(run, http):
    run.train(10, metrics={AWKWARD: 0.5, "loss": None})
    run.set(drift=1.0, heterogeneity=2.0, model_bytes=3, evaluation=run.history.evaluations()[0])
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=http.get("/metrics").content, capture_output=True
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, b"")


def test_schemathesis_finds_no_error(run, url, tmp_path_factory):
    run.train(30)
    run.note("lost", "bob", "gone")
    run.model = b"weights"
    assert_schemathesis_passes(url, TOKEN, tmp_path_factory.mktemp("fuzz"), examples=20)
