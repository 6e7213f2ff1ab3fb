"""The rules for HTTP, around an application that would answer anything."""

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from localsgd_common.settings import Settings
from localsgd_server.web.authorisation import guard

TOKEN = "0123456789abcdef"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
LOOPBACK, EXPOSED = {}, {"http": "0.0.0.0:8000"}
PUBLIC = EXPOSED | {"public_status": True}


def browser(settings):
    app = guard(PlainTextResponse("ok"), TOKEN, Settings(**settings))
    return TestClient(app, base_url="http://127.0.0.1:8000")


@pytest.mark.parametrize(("settings", "status"), [(LOOPBACK, 200), (EXPOSED, 401), (PUBLIC, 200)])
def test_what_needs_the_token(settings, status):
    http = browser(settings)
    assert http.get("/healthz").status_code == 200
    for method, path, expected in [
        ("GET", "/status", status),
        ("GET", "/", status),
        ("GET", "/model", 401),
        ("HEAD", "/model/best", 401),
        ("GET", "/%6dodel", 401),
        ("GET", f"/model?token={TOKEN}", 401),
        ("POST", "/stop", 401),
        ("POST", "/healthz", 401),
        ("PATCH", "/settings", 401),
    ]:
        assert http.request(method, path).status_code == expected, path
        assert http.request(method, path, headers=BEARER).status_code == 200, path


@pytest.mark.parametrize(
    "header", [b"", b"Bearer", b"Bearer \xff", b"Bearer 0123", b"Basic \xff", b"Basic a", b"x y"]
)
def test_a_wrong_token_is_refused(header):
    response = browser(EXPOSED).get("/status", headers={b"Authorization": header})
    assert response.status_code == 401
    assert TOKEN not in response.text


def test_a_browsers_password_reads_but_does_not_control():
    http = browser(EXPOSED)
    assert http.get("/").headers["WWW-Authenticate"].startswith("Basic ")
    assert http.get("/", auth=("anyone", TOKEN)).status_code == 200
    assert http.get("/", auth=(TOKEN, "wrong")).status_code == 401
    assert http.post("/stop", auth=("anyone", TOKEN)).status_code == 401


def test_loopback_answers_only_to_its_own_names():
    def status(settings, host):
        return browser(settings).get("/status", headers=BEARER | {"Host": host}).status_code

    for host in ["localhost", "localhost:9000", "127.0.0.1:8000", "[::1]:8000"]:
        assert status(LOOPBACK, host) == 200
    for host in ["", "a.example", "localhost.example:8000", "127.0.0.1.example", "[", "0.0.0.0"]:
        assert status(LOOPBACK, host) == 403
    assert status(EXPOSED, "a.example") == 200


@pytest.mark.parametrize("settings", [LOOPBACK, PUBLIC])
def test_http_hosts_are_the_only_other_names(settings):
    http = browser(settings | {"http_hosts": "Coordinator, 10.0.0.5"})
    for host in ["coordinator:8000", "10.0.0.5", "localhost:8000", "127.0.0.1:8000"]:
        assert http.get("/status", headers={"Host": host}).status_code == 200
    for host in ["", "a.example:8000", "coordinator.example"]:
        assert http.get("/status", headers={"Host": host}).status_code == 403
