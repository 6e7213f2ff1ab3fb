from contextlib import asynccontextmanager, closing

import pytest
from playwright.sync_api import expect

from localsgd_common.hub import StandingSite
from localsgd_server.web.serve import serve_hub_http
from localsgd_server.web.stored_hub import StoredHub
from support.dashboard import PHONE, curves, remember_token
from support.fake_run import TOKEN, serving

HOSTILE = '<img src=x onerror="throw 1">'


def play_sweep(hub):
    for index, scores in enumerate([[0.5, 0.7], [0.9, {"alice": 0.6}]], 1):
        config = {"lr": index, HOSTILE: HOSTILE * index}
        varied = {f"config.{HOSTILE}": HOSTILE}
        hub.play(f"lr-{index}", scores, {"config": config}, sweep="lr", varied=varied)


def test_the_queue_is_followed_compared_and_cancelled(hub, quick_feed, hub_url, open_page):
    play_sweep(hub)
    hub.standing.append(StandingSite(name="carol", activity="failed", reason=HOSTILE))
    for name in ("lr-3", "lr-4", "lr-5"):
        hub.add(name, sweep="lr", reason=HOSTILE)
    page = open_page(hub_url)
    expect(page.locator("#runs tbody a")).to_have_text(["lr-3", "lr-4", "lr-5", "lr-2", "lr-1"])
    expect(page.locator("#sites li").first).to_have_text(f"failedcarol {HOSTILE}")

    page.get_by_role("button", name="lr", exact=True).first.click()
    expect(page.locator("#compared tbody a")).to_have_text(["lr-2", "lr-1", "lr-3", "lr-4", "lr-5"])
    expect(page.locator("#compared tbody tr").first).to_contain_text("without bob, carol")
    expect(page.locator("#compared thead")).to_contain_text(f"config.{HOSTILE}")
    page.wait_for_function("() => evaluation.data?.every(line => line.x.length)")
    assert curves(page, "evaluation", 20) == {
        "lr-1": {10: 0.5, 20: 0.7},
        "lr-2": {10: 0.9, 20: 0.6},
    }
    assert page.locator("main img").count() == 0

    hub.play("lr-3", [0.1, 0.2, 0.95], state="running", sweep="lr").save()
    expect(page.locator("#headline")).to_contain_text("lr-3")
    hub.end()
    expect(page.locator("#counts")).to_have_text("2 queued · 3 finished")
    page.wait_for_function("() => evaluation.data.some(line => line.y.includes(0.95))")

    remember_token(page, TOKEN)
    page.get_by_role("button", name="Cancel lr-4").click()
    page.get_by_label("and the rest of lr: 1 more").check()
    page.get_by_role("button", name="Cancel it").click()
    expect(page.locator("#counts")).to_have_text("3 finished · 2 cancelled")
    assert hub.entries["lr-5"].state == "cancelled"


def test_a_runs_page_follows_it_from_the_queue_to_its_end(hub, quick_feed, hub_url, open_page):
    hub.add("first")
    page = open_page(hub_url)
    page.get_by_role("link", name="first").click()
    expect(page.locator("#state")).to_have_text("queued")
    expect(page.locator("#pause")).to_be_hidden()
    hub.begin("first").train(12)
    assert len(curves(page, "training", 12)["overall"]) == 12
    remember_token(page, TOKEN)
    page.locator("#pause").click()
    expect(page.locator("#state")).to_have_text("paused")
    hub.end("cancelled")
    expect(page.locator("#headline")).to_have_text("Cancelled after round 12")
    expect(page.locator("#pause")).to_be_hidden()
    page.get_by_role("link", name="All runs").click()
    expect(page.locator("#counts")).to_have_text("1 cancelled")


@pytest.mark.slow
def test_a_stopped_hub_of_many_runs_on_a_phone_with_the_password(hub, open_page, monkeypatch):
    monkeypatch.setattr("localsgd_server.web.authorisation.is_loopback", lambda host: False)
    play_sweep(hub)
    for index in range(198):
        hub.add(f"run-{index}")
    hub.store()

    @asynccontextmanager
    async def serve(directory, settings, token):
        with closing(StoredHub(directory)) as stored:
            async with serve_hub_http(stored, settings, token) as url:
                yield url

    with serving(hub.directory, serve=serve) as url:
        page = open_page(url, http_credentials={"username": "", "password": TOKEN}, **PHONE)
        expect(page.locator("#shown")).to_have_text("50 of 200 runs")
        expect(page.locator("#state")).to_have_text("stopped")
        expect(page.get_by_role("button", name="Cancel run-0")).to_be_hidden()
        page.get_by_label("Filter runs").fill("finished")
        page.get_by_label("Compare lr-1").check()
        assert curves(page, "evaluation", 20) == {"lr-1": {10: 0.5, 20: 0.7}}
        assert page.evaluate("() => document.documentElement.scrollWidth <= innerWidth")
