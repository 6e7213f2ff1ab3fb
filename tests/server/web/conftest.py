import httpx
import pytest

from localsgd_server.web.serve import serve_hub_http
from support import chromium
from support.fake_hub import FakeHub
from support.fake_run import FakeRun, serving


@pytest.fixture
def run(tmp_path):
    run = FakeRun(tmp_path)
    yield run
    run.history.close()


@pytest.fixture
def quick_feed(monkeypatch):
    monkeypatch.setattr("localsgd_server.web.feed.POLL_SECONDS", 0.2)


@pytest.fixture
def url(run):
    with serving(run) as url:
        yield url


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def hub(tmp_path):
    hub = FakeHub(tmp_path)
    yield hub
    if hub.open:
        hub.end()


@pytest.fixture
def hub_url(hub):
    with serving(hub, serve=serve_hub_http) as url:
        yield url


@pytest.fixture(scope="module")
def browser():
    if chromium.EXECUTABLE is None:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium.EXECUTABLE, args=chromium.FLAGS)


@pytest.fixture
def open_page(browser):
    """Opens dashboards. Each must end with no script error and no request to another host."""
    problems, contexts = [], []

    def open_page(url, **options):
        contexts.append(context := browser.new_context(**options))
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda sent: url in sent.url or problems.append(sent.url))
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems
