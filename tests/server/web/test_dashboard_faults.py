"""The dashboard in Chromium, while a scripted run goes wrong."""

from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from localsgd_common.status import Coverage, Evaluation
from localsgd_server.web.stored_run import StoredRun
from support.dashboard import PHONE, curves, remember_token, ringed, tile
from support.fake_run import TOKEN, FakeRun, serving

pytestmark = pytest.mark.usefixtures("quick_feed")


def test_figures_say_which_sites_they_cover_and_the_ending_names_the_absent(run, url, open_page):
    run.train(3)
    alice, bob, carol = run.record(4).clients
    run.train(1, clients=[alice, bob.model_copy(update={"metrics": {"loss": None}}), carol])
    run.train(2, clients=[alice, bob], missing=["carol"])
    scores = {"accuracy": 0.9, "precision": 0.8, "recall": 0.7, "margin": -2.0, "f1": 0.75}
    for round, names in [(3, run.names), (6, ["alice", "bob"])]:
        clients = dict.fromkeys(names, metrics := scores | {"central": 1.0})
        evaluation = Evaluation(round=round, metrics=metrics, clients=clients, worst={}, sites=3)
        evaluation.central = ["central"]
        run.history.add_evaluation(evaluation)
    run.current.clients[2].state, run.current.clients[2].rounds_missed = "excluded", 2
    lacking = dict.fromkeys(scores, Coverage(sites=2, of=3, absent=["carol"]))
    run.set(metrics=scores, evaluation=evaluation, coverage=lacking, metric="f1", best_round=3)
    page = open_page(url)

    first = page.locator("#tiles > div").first
    expect(first.locator("dt, dd")).to_contain_text(
        ["f1", "0.75", "2 of 3 sites, without carol", "best in round 3"]
    )
    expect(page.locator("#tiles .coverage")).to_have_count(3)
    expect(tile(page, "sites")).to_contain_text("2 of 31 excluded")
    expect(page.locator("#clients tbody tr").first.locator("td")).to_contain_text(
        ["carol", "excluded", "cpu", "100", "4", "2"]
    )
    assert curves(page, "evaluation", 6)["overall"] == {3: 0.75, 6: 0.75}
    assert ringed(page, "training") == dict.fromkeys([4, 5, 6], "2 of 3 sites")
    assert ringed(page, "drift") == dict.fromkeys([5, 6], "2 of 3 sites")
    assert ringed(page, "evaluation") == {6: "2 of 3 sites"}
    expect(page.locator("#legend")).to_contain_text("lacks a site")
    page.hover("#training", position={"x": 480, "y": 100})
    expect(page.locator("#readout")).to_contain_text("overall 2 of 3 sites")

    page.check("#evaluation-log")
    page.select_option("#evaluation-metric", "margin")
    expect(page.locator("#evaluation-log")).to_be_disabled()
    assert (
        page.evaluate("() => document.getElementById('evaluation').layout.yaxis.type") == "linear"
    )
    page.select_option("#evaluation-metric", "central")
    expect(page.locator("#evaluation-log")).to_be_enabled()
    assert page.evaluate("() => !document.getElementById('evaluation').data.at(-1).customdata")

    run.set(state="stopping", reason="waiting for bob")
    expect(page.locator("#state")).to_have_text("stopping")
    expect(page.locator("#finish")).to_be_empty()
    expect(page.locator("#stop")).to_be_hidden()
    run.set(state="finished", reason="carol took no part after round 4", complete_round=4)
    expect(page.locator("h1")).to_have_text("Finished after 6 rounds, without carol")
    expect(page.locator("#reason")).to_have_text("carol took no part after round 4")
    expect(page.locator("#facts")).to_contain_text("Last round with every site: 4")
    expect(page).to_have_title("finished, not with every site · localsgd")


def test_a_rollback_and_a_new_run_leave_nothing_of_the_old_rounds(run, tmp_path, open_page):
    run.train(9)
    run.note("decision", None, "round 9: doubled H")
    run.set(run_id="first", in_force=["H is 40, since an exchange costs 30 steps."])
    with serving(run) as url:
        page = open_page(url)
        assert curves(page, "training", 9)["overall"][5] < 2
        expect(page.locator("#auto li")).to_contain_text(["H is 40", "round 9: doubled H"])

        # All between two polls, so that the number of the last round gives nothing away.
        run.history.database.execute("BEGIN")
        for round in range(5, 10):
            run.history.add_round(run.record(round, metrics={"loss": 7.0}, missing=["dave"]))
        run.note("rollback", None, "went back to round 4")
        run.history.database.execute("COMMIT")
        run.set(rollbacks=1, state="paused", reason="the model blew up in round 9")
        expect(page.locator("#faults")).to_contain_text("rollback went back to round 4")
        expect(page.locator("#holdup")).to_contain_text("dave (5)")
        expect(page.locator("#reason")).to_have_text("The model blew up in round 9")
        page.wait_for_function("() => document.getElementById('training').data?.at(-1).y[4] === 7")
        page.get_by_label("bob").uncheck()

    (tmp_path / "second").mkdir()
    second = FakeRun(tmp_path / "second", ["erin"])
    second.set(run_id="second")
    with serving(second, urlsplit(url).netloc):
        expect(page.locator("h1")).to_have_text("Waiting to start")
        expect(page.locator("#holdup")).to_have_text("No rounds yet.")
        expect(page.locator("#timeline > *, #phases > *, .drawn, .events li")).to_have_count(0)
        expect(page.locator("#auto")).to_be_hidden()
        second.train(2)
        assert list(curves(page, "training", 2)) == ["erin", "overall"]


def test_slow_sites_with_long_names_are_readable_on_a_phone(tmp_path, open_page):
    long = [f"{'University-Hospital-' * 3}wes{end}" for end in "123"]
    run = FakeRun(tmp_path, [*(f"site-{index}" for index in range(15)), *long])
    run.compute_seconds = [0.95] * 15 + [2.95] * 3
    run.train(12)
    with serving(run) as url:
        page = open_page(url, **PHONE)
        expect(page.locator("#holdup")).to_contain_text(f"and {long[2]} (3.0×) take longer")
        expect(page.locator("#holdup")).to_contain_text("rounds would be 67% shorter")
        expect(page.locator("#timeline .slow")).to_have_text(long)
        page.fill("#filter", "hospital")
        for name in long:
            page.get_by_label(name).check()
        page.wait_for_function("() => document.getElementById('training').data?.length === 4")
        page.tap("#training")
        expect(page.locator("#readout")).to_be_in_viewport(ratio=1)
        for place in ("#readout", "#legend", "#timeline", "#clients"):
            for name in long:
                label = page.locator(place).get_by_text(name, exact=True)
                assert label.evaluate(
                    """node => node.scrollWidth <= node.clientWidth + 1
                        && node.getBoundingClientRect().right <= 390"""
                ), place
        assert page.evaluate("() => document.documentElement.scrollWidth") == 390
        page.tap("h1")
        expect(page.locator("#readout")).to_be_hidden()

        run.compute_seconds = [1 + index / 100 for index in range(18)]
        run.train(12)
        expect(page.locator("#holdup")).to_contain_text("No site is steadily slower")
        expect(page.locator("#timeline .slow")).to_have_count(0)


def test_changes_are_reversible_and_a_failed_one_keeps_its_dialog(run, open_page):
    run.train(5)
    config = {"lr": 0.1, "note": "1", "layers": [4, 4]}
    run.set(round_length="auto", config=config)
    with serving(run) as url:
        page = open_page(url)
        remember_token(page, TOKEN)
        dialog, steps = page.locator("#change-dialog"), tile(page, "local steps H")
        problem, automatic = dialog.get_by_role("alert"), page.get_by_label("H automatically")
        expect(steps).to_contain_text("20chosen automatically")
        page.click("#change")
        page.get_by_label("Local steps (H)").fill("7")
        expect(automatic).not_to_be_checked()
        page.get_by_label("config note").fill("2")
        page.get_by_label("config lr").fill("fast")
        page.get_by_label("Rounds in all").fill("2")
        page.keyboard.press("Enter")
        expect(problem).to_have_text("lr must be a number.")
        page.get_by_label("config lr").fill("3e-4")
        page.keyboard.press("Enter")
        expect(problem).to_have_text("5 rounds are done; rounds cannot be less")
        page.get_by_label("Rounds in all").fill("")

    expect(page.locator("#state")).to_have_text("disconnected")
    page.keyboard.press("Enter")
    expect(problem).to_contain_text("The coordinator does not answer")
    expect(page.get_by_label("Rounds in all")).to_be_focused()
    with serving(run, urlsplit(url).netloc):
        page.keyboard.press("Enter")
        expect(steps).to_contain_text("7fixed")
        expect(page.locator("#change")).to_be_focused()
        expect(page.locator("#facts")).to_contain_text("lr = 0.0003, note = 2, layers = [4,4]")
        page.click("#change")
        automatic.check()
        page.get_by_role("button", name="Apply").click()
        expect(steps).to_contain_text("chosen automatically")
        assert run.changes == [
            {"local_steps": 7, "config": {"lr": 3e-4, "note": "2"}},
            {"local_steps": "auto"},
        ]

        run.set(round_length="epochs")
        expect(steps).to_contain_text("set by local_epochs")
        page.click("#change")
        expect(dialog).to_contain_text("H cannot be set")
        expect(automatic).to_be_hidden()
        page.keyboard.press("Escape")

    # A refusal outside a dialog hides no other notice, and can be closed.
    page.click("#pause")
    refusal, connection = page.locator("#refusal"), page.locator("#connection")
    expect(refusal).to_contain_text("The coordinator does not answer")
    expect(connection).to_be_visible()
    expect(page.locator("#pause")).to_be_focused()
    page.locator("footer").scroll_into_view_if_needed()
    above, below = connection.bounding_box(), refusal.bounding_box()
    assert 0 <= above["y"] < above["y"] + above["height"] <= below["y"]
    page.click("#dismiss")
    expect(refusal).to_be_hidden()


def test_a_folder_has_no_controls_and_its_links_outlast_the_server(tmp_path, open_page):
    (folder := tmp_path / "my run").mkdir()
    run = FakeRun(folder)
    run.train(3)
    run.save()
    with serving(StoredRun(folder)) as url:
        page = open_page(url)
        expect(page.locator("#reason")).to_contain_text("The coordinator is not running")
        expect(page.locator("nav button:visible")).to_have_text(["Download model"])
        with page.expect_download() as download:
            page.get_by_role("link", name="rounds").click()
        assert len(download.value.path().read_text().splitlines()) == 4
    expect(page.locator("#connection")).to_contain_text(f"localsgd dashboard --dir '{folder}'")
    page.get_by_role("link", name="events").click()
    expect(page.locator("#refusal")).to_contain_text(f"history --dir '{folder}' --table events")
    expect(page.locator("h1")).to_have_text("3 of 1,000,000 rounds")
