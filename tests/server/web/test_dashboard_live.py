"""The dashboard in Chromium, while a real run goes wrong."""

import math
import threading
from contextlib import suppress

import pytest
import torch
from playwright.sync_api import expect

from harness import PATIENCE, ServerThread, in_thread, results, wait_for
from localsgd_common.errors import SettingsError
from support.dashboard import curves, remember_token, ringed, tile

pytestmark = pytest.mark.usefixtures("quick_feed")

TARGETS = {"alice": 1.0, "bob": 2.0, "carol": 3.0}


class CrashError(Exception):
    pass


class Sites:
    """Three sites that pull a weight towards their targets, as far as the test lets them."""

    def __init__(self, server, rounds):
        self.server = server
        self.rates = dict.fromkeys(TARGETS, 0.01)
        self.crashed = set()
        self._allowed = dict.fromkeys(TARGETS, rounds)
        self._changed = threading.Condition()
        self._done = [in_thread(self._train, name) for name in TARGETS]

    def allow(self, rounds, names=TARGETS):
        with self._changed:
            self._allowed |= dict.fromkeys(names, rounds)
            self._changed.notify_all()

    def train_to(self, round):
        self.allow(round)
        wait_for(lambda: self.server.status()["round"] == round, f"round {round}")

    def finish(self):
        with suppress(SettingsError):
            self.server.call(lambda view: view.stop())
        self.allow(math.inf)
        results(self._done)

    def _train(self, name):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def error(model):
            return (model.weight - TARGETS[name]).square().sum()

        def evaluate(model):
            return {"size": model.weight.item(), "error": error(model).item()}

        joining = self.server.join(name, model, optimizer, evaluate=evaluate)
        with suppress(CrashError), joining as run:
            while not run.finished:
                with self._changed:
                    self._changed.wait_for(lambda: run.round < self._allowed[name], PATIENCE)
                if name in self.crashed:
                    raise CrashError
                optimizer.param_groups[0]["lr"] = self.rates[name]
                optimizer.zero_grad()
                (loss := error(model)).backward()
                optimizer.step()
                run.log(loss=loss)


@pytest.fixture
def begin(tmp_path, stack, open_page):
    """Start a run and its dashboard, and hold the sites after `held_at` rounds."""

    def begin(held_at, **settings):
        settings = {"clients": 3, "rounds": 100, "evaluate_every": 1, "metric": "error"} | settings
        server = stack.enter_context(ServerThread(tmp_path / "run", **settings))
        sites = Sites(server, held_at)
        stack.callback(sites.finish)
        page = open_page(server.url)
        remember_token(page, (server.directory / "access" / "token").read_text().strip())
        sites.train_to(held_at)
        return server, sites, page

    return begin


def test_a_lost_site_stays_in_view_through_a_restart_the_end_and_a_rerun(begin, open_page):
    server, sites, page = begin(3, rounds=8, local_steps=2, min_clients=2)
    sites.crashed.add("carol")
    sites.train_to(6)
    first, carol = page.locator("#tiles > div").first, page.locator("#clients tbody tr").first
    expect(first).to_contain_text("2 of 3 sites, without carol")
    expect(tile(page, "sites")).to_contain_text("2 of 31 left the run")
    expect(page.locator("#tiles > div").last).to_contain_text("2 of 3 sites")  # Heterogeneity.
    expect(page.locator("#holdup")).to_contain_text("Not taking part: carol (since round 4)")
    expect(page.locator("h1")).to_have_text("6 of 8 rounds")
    row, drawn = carol.locator("td").all_text_contents(), curves(page, "training", 6)
    assert row[:2] == ["carol", "left"]
    assert row[-2] != "0 B"
    assert [round for round, loss in drawn["carol"].items() if loss] == [1, 2, 3]

    def reopened():
        """A fresh page, so that nothing on it is left over from the earlier coordinator."""
        server.stop()
        server.start()
        page.reload()
        expect(carol.locator("td").first).to_have_text("carol")

    reopened()
    expect(carol.locator("td")).to_have_text(row)
    expect(first).to_contain_text("2 of 3 sites, without carol")
    assert curves(page, "training", 6) == drawn

    sites.allow(8)
    server.wait()
    expect(page.locator("h1")).to_have_text("Finished after 8 rounds, without carol")
    expect(page.locator("#reason")).to_contain_text("without carol since round 4")
    expect(page.locator("#facts")).to_contain_text("Last round with every site: 3")
    curves(page, "training", 8)
    assert list(ringed(page, "training")) == [4, 5, 6, 7, 8]
    places = page.locator(".summary, #clients, #holdup, #faults, #others")
    ending = places.all_text_contents()

    reopened()
    expect(places).to_have_text(ending)
    assert curves(page, "training", 8)["carol"][3] == drawn["carol"][3]


def test_h_can_be_set_and_handed_back_and_a_stuck_site_shows_as_stopping(begin):
    server, sites, page = begin(3, algorithm="auto", local_steps="auto", config={"a": 1, "b": 2})
    steps, in_force = tile(page, "local steps H"), page.locator("#in-force li")
    expect(steps).to_contain_text("chosen automatically")
    expect(in_force).to_contain_text(["steps a round", "correct", "momentum"])

    page.click("#change")
    page.get_by_label("Local steps (H)").fill("7")
    page.get_by_label("config a").fill("5")
    page.keyboard.press("Enter")
    expect(steps).to_contain_text("7fixed")
    expect(in_force).to_contain_text(["correct", "momentum"])
    expect(in_force).to_have_count(2)
    sites.train_to(5)
    last = wait_for(lambda: server.rounds()[4:])[0]
    assert (last.local_steps, last.config) == (7, {"a": 5, "b": 2})

    page.click("#change")
    page.get_by_label("H automatically").check()
    page.get_by_role("button", name="Apply").click()
    expect(steps).to_contain_text("chosen automatically")
    expect(in_force).to_have_count(3)
    sites.train_to(7)

    sites.allow(100, ["alice", "bob"])
    expect(page.locator("#reason")).to_have_text("Round 8: waiting for carol")
    page.click("#stop")
    page.get_by_role("button", name="Finish").click()
    expect(page.locator("#state")).to_have_text("stopping")
    expect(page.locator("#reason")).to_contain_text("carol")
    expect(page.locator("#finish")).to_be_empty()
    sites.allow(100)
    expect(page.locator("h1")).to_have_text("Finished after 7 rounds")


def test_left_out_updates_and_a_blow_up_are_plain_to_see(begin):
    server, sites, page = begin(6, local_steps=2, min_clients=2)
    sites.rates["carol"] = 1000
    sites.train_to(7)
    expect(page.locator("#clients tbody tr").first).to_contain_text("carolexcluded")
    expect(page.locator("#faults")).to_contain_text("rejected carol")
    expect(tile(page, "sites")).to_contain_text("2 of 31 excluded")
    sites.rates["carol"] = 0.01
    sites.train_to(9)
    expect(page.locator("#holdup")).to_contain_text("Rounds missed, of the last 9: carol (1)")

    sites.rates = dict.fromkeys(TARGETS, 3.0)
    sites.allow(100)
    expect(page.locator("#state")).to_have_text("paused")
    expect(page.locator("#reason")).to_contain_text("The model blew up")
    expect(page.locator("#faults li").first).to_contain_text("rollback")
    expect(page.locator("#facts")).to_contain_text("Rollbacks: 1")
    sound = server.status()["round"]
    assert max(curves(page, "training", sound)["overall"].values()) < 10

    sites.rates = dict.fromkeys(TARGETS, 0.01)
    sites.allow(sound + 2)
    page.get_by_role("button", name="Resume").click()
    assert max(curves(page, "training", sound + 2)["overall"].values()) < 10
    expect(page.locator("#facts")).to_contain_text("Rollbacks: 1")
