"""The report of whole no-code runs, against statsmodels and scikit-learn on the pooled rows."""

import concurrent.futures
import importlib
import json
import shutil
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.metrics import roc_auc_score

import localsgd
from harness import ROOT, ServerThread, in_thread, results, shared_data, wait_for
from localsgd.commands.client import client
from localsgd.commands.report import report
from localsgd.report.coefficients import COLLINEAR, MISSING, SEPARATED
from localsgd.report.study import read_study, render
from localsgd_client.nocode.answers import Answers
from localsgd_client.nocode.readers import read
from localsgd_client.nocode.site import prepare_site
from localsgd_client.nocode.source import ReadOptions
from localsgd_client.nocode.summary import ColumnChoices
from localsgd_common.errors import DataError, SettingsError
from localsgd_common.nocode import sums
from localsgd_server.run.inquiry import Inquiry
from localsgd_server.run.results import Results
from support import chromium

WARDS = ["north", "<b>south", "west"]
DICTIONARY = f"""
version = 1
target = "y"
[columns]
y = {{ type = "category", codes = ["no", "yes"] }}
age = {{ type = "number", range = [0, 120], unit = "year" }}
ward = {{ type = "category", codes = {WARDS} }}
"""


def patients(rows=900, shift=0.0):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.normal(60, 12, rows).round(1)})
    table["ward"] = random.choice(WARDS, rows, p=[0.5, 0.3, 0.2])
    table["signal"] = (table.age - 60) / 10 + (table.ward == "west") + random.logistic(size=rows)
    return table.assign(y=np.where(table.signal > shift, "yes", "no"))


def federate(folder, tables, options=None, own=None, **settings):
    """Train on a table for each site, or on thirds of one. `own` has single sites' options."""
    if isinstance(tables, pd.DataFrame):
        thirds = np.array_split(np.arange(len(tables)), 3)
        tables = {name: tables.iloc[rows] for name, rows in zip("abc", thirds, strict=True)}

    def site(name):
        tables[name].drop(columns="signal", errors="ignore").to_csv(folder / name, index=False)
        given = {"holdout": 0, "one_row_each": True} | (options or {}) | (own or {}).get(name, {})
        out = folder / f"{name}.safetensors"
        client(server.address, data=folder / name, name=name, insecure=True, out=out, **given)

    settings = {"clients": len(tables), "target": "y", "rounds": 12, "local_steps": 10} | settings
    with ServerThread(folder / "run", **settings) as server:
        results([in_thread(site, name) for name in tables])
        server.wait()
    return server.directory


def assert_like(study, expected, outcome=None):
    """Compare with statsmodels' estimates and errors, which are named as patsy does."""
    found = {}
    for each in study.fit.coefficients:
        term = each.term
        name = f"{term.column}[T.{term.level}]" if term.reference else term.column
        if outcome in (None, each.outcome) and not each.problem:
            found[name.replace("(intercept)", "Intercept")] = each.estimate, each.error
    estimates, errors = expected
    assert found.keys() == set(estimates.index)
    for name, (estimate, error) in found.items():
        assert estimate == pytest.approx(estimates[name], rel=1e-3, abs=1e-3 * error), name
        assert error == pytest.approx(errors[name], rel=1e-2), name


def problems(study):
    named = {c.term.level if c.term.reference else c.term.column: c for c in study.fit.coefficients}
    return {name: each.problem for name, each in named.items() if each.problem}


def coded(table, wards=WARDS):
    return table.assign(ward=pd.Categorical(table.ward, wards), event=(table.y == "yes") * 1)


def logit(table, formula="event ~ age + ward", **options):
    fitted = smf.logit(formula, table).fit(disp=False, **options)
    return fitted.params, fitted.bse


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    """A 5% outcome, with a fifth of each site held out and some outcomes unknown."""
    table = patients(3000, shift=4)
    table.loc[:11, "y"] = table.loc[1500:1502, "y"] = None
    return federate(tmp_path_factory.mktemp("rare"), table, {"holdout": 0.2}, rounds=20)


def held_out(paths):
    choices = ColumnChoices(one_row_each=True)
    sites = {
        path: prepare_site(read(path, ReadOptions()), None, "y", 0.2, choices) for path in paths
    }
    return pd.concat(pd.read_csv(path).iloc[site.held_out.rows] for path, site in sites.items())


def test_a_rare_outcome_gets_pooled_auc_sensitivity_and_calibration(rare):
    run, rows = rare, held_out(rare.parent / name for name in "abc")
    risks, events = localsgd.load_model(run).predict(rows).probabilities["yes"], rows.y == "yes"
    study = read_study(run)
    found = study.performance["Held-out rows"]
    assert found.auc == pytest.approx(roc_auc_score(events, risks), abs=0.002)
    assert study.status.metrics["auc"] == found.auc
    assert study.status.metrics["accuracy"] > 0.9 > 0.2 > study.status.metrics["sensitivity"]
    assert "sensitivity" not in study.status.coverage  # It would read "0 of 3 sites".
    assert study.status.metrics["sensitivity"] == pytest.approx(np.mean(risks[events] >= 0.5))
    usual = found.thresholds[0]
    assert usual.ppv == pytest.approx(events[risks >= usual.risk].mean())
    assert usual.specificity == pytest.approx(np.mean(risks[~events] < usual.risk))
    predicted, observed = np.mean(study.performance["Training rows"].calibration, 0)
    assert predicted == pytest.approx(observed, abs=0.01)
    assert study.cohort["no_outcome"] == 10  # Of 12 at one site, and 3 at another.
    assert all("alone_auc" in scores for scores in study.evaluation.clients.values())


def test_references_can_be_chosen_and_are_checked(rare):
    usual, other = read_study(rare), read_study(rare, ["Ward=West", "y=yes"])
    west = next(each for each in usual.fit.coefficients if each.term.level == "west")
    north = next(each for each in other.fit.coefficients if each.term.level == "north")
    assert (north.estimate, north.error) == pytest.approx((west.estimate, west.error))
    flipped, unflipped = (each.performance["Held-out rows"].auc for each in (other, usual))
    assert flipped == pytest.approx(unflipped)
    flipped, unflipped = (each.performance["Held-out rows"].thresholds for each in (other, usual))
    assert flipped[-1].sensitivity == pytest.approx(unflipped[0].specificity)
    with pytest.raises(SettingsError, match="and not 'east'"):
        read_study(rare, ["ward=east"])


@pytest.mark.skipif(not chromium.EXECUTABLE, reason="needs Chromium")
def test_the_page_stands_alone_in_a_browser_and_prints(rare, tmp_path):
    from playwright.sync_api import sync_playwright

    report(dir=rare, out=(path := tmp_path / "report.html"))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium.EXECUTABLE, args=chromium.FLAGS
        )
        page, requests = browser.new_page(viewport={"width": 680, "height": 900}), []
        page.on("request", lambda sent: requests.append(sent.url))
        page.goto(path.as_uri())
        assert "<b>south vs north" in page.inner_text(".coefficients")
        assert page.locator("svg polyline").count() == 8
        assert page.evaluate("document.documentElement.scrollWidth") <= 680
        assert page.pdf().count(b"/Type /Page\n") <= 2
    assert requests == [path.as_uri()]


def test_secure_sums_give_the_pooled_fit_of_the_sites_without_a_budget(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "study.toml").write_text(DICTIONARY)
    table = patients()
    tables = {name: table[start::3] for start, name in enumerate("abc")} | {"d": table[:200]}
    own = {"d": {"epsilon": 50.0}}
    settings = {"dictionary": tmp_path / "study.toml", "secure_aggregation": True}
    study = read_study(federate(tmp_path, tables, own=own, rounds=2, **settings))
    assert_like(study, logit(coded(table)))
    assert "a, b, c, and not d" in render(study)


@pytest.mark.slow
def test_a_secure_run_that_stops_early_still_gets_its_sums(tmp_path):
    (tmp_path / "study.toml").write_text(DICTIONARY)
    settings = {"dictionary": tmp_path / "study.toml", "secure_aggregation": True}
    run = federate(
        tmp_path, patients(), {"holdout": 0.2}, stop_at=0.6, evaluate_every=2, **settings
    )
    study = read_study(run)
    assert study.status.round < 12
    assert study.totals.by_name.keys() == {sums.MODEL, *sums.NAMES}
    assert not any(study.evaluation.clients.values())


@pytest.mark.slow
def test_the_most_coefficients_fit_in_a_secure_sum(tmp_path):
    levels = [f"w{index}" for index in range(sums.MAX_COEFFICIENTS - 6)]
    (tmp_path / "study.toml").write_text(DICTIONARY.replace(str(WARDS), str(WARDS + levels)))
    settings = {"dictionary": tmp_path / "study.toml", "secure_aggregation": True}
    study = read_study(federate(tmp_path, patients(), {"holdout": 0.2}, **settings))
    assert sums.coefficient_count(study.card) == sums.MAX_COEFFICIENTS
    assert sum(not each.problem for each in study.fit.coefficients) == 4


def test_several_rows_a_person_give_cluster_robust_errors(tmp_path):
    table = patients(300).loc[np.repeat(np.arange(300), 3)].rename_axis("who").reset_index()
    table["age"] += np.tile([0, 1, 2], 300)
    run = federate(tmp_path, table, {"one_row_each": False, "person": ("who",)}, rounds=1)
    expected = logit(coded(table), cov_type="cluster", cov_kwds={"groups": table.who})
    assert_like(read_study(run), expected)


def test_a_linear_model_leaves_out_a_collinear_column(tmp_path):
    table = patients().assign(y=lambda t: 100 + 7 * t.signal, months=lambda t: 12 * t.age)
    study = read_study(federate(tmp_path, table, rounds=1))
    fitted = smf.ols("y ~ age + ward", coded(table)).fit()
    assert_like(study, (fitted.params, fitted.bse))
    assert problems(study) == {"months": COLLINEAR}


def test_a_category_needs_five_people_in_all_and_a_separated_one_has_no_estimate(tmp_path):
    wards = [*WARDS, "east", "hospice", "spread"]
    (tmp_path / "study.toml").write_text(DICTIONARY.replace(str(WARDS), str(wards)))
    table = patients()
    table.loc[[0, 1, 400, 800], "ward"] = "east"
    table.loc[10:17, ["ward", "y"]] = "hospice", "yes"
    table.loc[[2, 3, 402, 403, 802, 803], "ward"] = "spread"
    table.loc[[2, 402], "y"] = "yes", "no"
    run = federate(tmp_path, table, dictionary=tmp_path / "study.toml", rounds=1)
    study, rest = read_study(run), table[~table.ward.isin(["east", "hospice"])]
    assert problems(study) == {"east": "too few people", "hospice": SEPARATED}
    assert study.fit.people == 896
    assert np.isnan(next(c.trained for c in study.fit.coefficients if c.term.level == "east"))
    assert_like(study, logit(coded(rest, [*WARDS, "spread"])))
    with pytest.raises(SettingsError, match="too few people have 'east'"):
        read_study(run, ["ward=east"])


def test_wholly_separated_classes_have_no_estimates(tmp_path):
    table = patients().assign(y=lambda t: np.where(t.age > 60, "yes", "no"))
    found = read_study(federate(tmp_path, table, rounds=1)).fit.coefficients
    assert all(each.problem for each in found)


def test_a_site_with_few_events_counts_among_three_but_not_among_two(tmp_path):
    table = patients()
    few = table[600:].drop(table[600:].query("y == 'yes'").index[2:])
    tables = {"a": table[:300], "b": table[300:600], "few": few}
    study = read_study(run := federate(tmp_path, tables, rounds=3))
    pooled = coded(pd.concat(tables.values()))
    assert_like(study, logit(pooled))
    risks = localsgd.load_model(run).predict(pd.concat(tables.values())).probabilities["yes"]
    found = study.performance["Training rows"]
    assert (found.plotted, found.sites) == (["a", "b"], ["a", "b", "few"])
    assert found.auc == pytest.approx(roc_auc_score(pooled.event, risks), abs=0.002)

    (tmp_path / "two").mkdir()
    study = read_study(federate(tmp_path / "two", {"a": tables["a"], "few": few}, rounds=1))
    assert_like(study, logit(coded(tables["a"])))
    assert "a, and not few" in render(study)


def test_three_classes_are_compared_with_the_first(tmp_path):
    table = patients().assign(y=lambda t: np.digitize(t.signal, [-1, 1]))
    study = read_study(federate(tmp_path, table, rounds=1))
    fitted = smf.mnlogit("y ~ age + ward", coded(table)).fit(disp=False)
    for index in (0, 1):
        assert_like(study, (fitted.params[index], fitted.bse[index]), str(index + 1))
    assert "2 against 0" in render(study)


def test_a_site_that_joins_late_is_in_the_report(tmp_path):
    table = patients()

    def site(index):
        name = "abc"[index]
        table[index::3].drop(columns="signal").to_csv(tmp_path / name, index=False)
        given = {"holdout": 0, "insecure": True, "out": tmp_path / f"{name}.safetensors"}
        client(server.address, data=tmp_path / name, name=name, **given)

    with ServerThread(
        tmp_path / "run", clients=2, target="y", rounds=10**5, local_steps=2
    ) as server:
        sites = [in_thread(site, index) for index in (0, 1)]
        wait_for(server.rounds)
        sites.append(in_thread(site, 2))
        wait_for(lambda: len(server.rounds()[-1].clients) == 3)
        server.call(lambda view: view.coordinator.stop("enough"))
        results(sites)
        server.wait()
    study = read_study(server.directory)
    assert study.cohort["training_rows"] == 900
    assert_like(study, logit(coded(table)))


@pytest.mark.parametrize("secure", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_site_that_leaves_during_the_fit_ends_it_without_intervals(tmp_path, monkeypatch, secure):
    (tmp_path / "study.toml").write_text(DICTIONARY)
    add, take, totals = Answers.add, Inquiry.take, []

    def add_or_leave(self, text, report):
        question = sums.Question.from_json(text)
        if question.about == "derivatives" and any(question.values) and self._name == "d":
            raise InterruptedError
        add(self, text, report)

    def note_total(self, reports, summed):
        totals.extend(summed.vectors.values() if summed else ())
        take(self, reports, summed)

    monkeypatch.setattr(Answers, "add", add_or_leave)
    monkeypatch.setattr(Inquiry, "take", note_total)
    monkeypatch.setattr(sys.modules[__name__], "results", concurrent.futures.wait)
    tables = {name: patients()[start::4] for start, name in enumerate("abcd")}
    settings = {"dictionary": tmp_path / "study.toml", "secure_aggregation": secure}
    study = read_study(federate(tmp_path, tables, rounds=2, **settings))
    assert all(total.sites == list("abcd") for total in totals) and bool(totals) == secure
    assert set(problems(study).values()) == {"no interval"}
    assert "the fit did not finish" in render(study)


@pytest.mark.slow
@pytest.mark.parametrize("secure", [False, True])
def test_a_coordinator_that_restarts_during_the_fit_begins_it_again(tmp_path, monkeypatch, secure):
    (tmp_path / "study.toml").write_text(DICTIONARY)
    take, wait = Results.take_answers, ServerThread.wait

    async def take_and_suspend(self, reports, summed):
        await take(self, reports, summed)
        if self._inquiry.totals.coefficients and len(servers) == 1:
            servers[0].served.view.coordinator.suspend()

    def restart(server):
        wait(server)
        server.stop()
        servers.append(server.start())

    def enter(server):
        servers.append(server.start())
        in_thread(restart, server)
        return server

    servers = []
    monkeypatch.setattr(Results, "take_answers", take_and_suspend)
    monkeypatch.setattr(ServerThread, "__enter__", enter)
    settings = {"dictionary": tmp_path / "study.toml", "secure_aggregation": secure}
    study = read_study(federate(tmp_path, table := patients(), rounds=2, **settings))
    assert len(servers) == 2 and study.cohort["training_rows"] == 900
    assert_like(study, logit(coded(table)))


def test_totals_of_the_first_version_still_give_a_report(rare, tmp_path):
    run, study = shutil.copytree(rare, tmp_path / "run"), read_study(rare)
    for left_out in (0, 5):
        old = study.totals.model_dump(include={"round", "model_version", "by_name"})
        old["by_name"]["model"]["values"][2:3] = left_out, 0
        with closing(sqlite3.connect(run / "history.db")) as history, history:
            document = json.dumps(old | {"version": 1}), sums.DOCUMENT
            history.execute("UPDATE documents SET json = ? WHERE name = ?", document)
        found = read_study(run)
        assert "ROC curve" in render(found)
        assert found.fit is None if left_out else found.fit.is_converged


def test_a_run_that_only_evaluates_has_exact_scores_and_no_fit(rare, tmp_path):
    table, model = patients(130), rare / "model.safetensors"
    table["age"] += 25
    study = read_study(federate(tmp_path, {"va": table}, {"holdout": 0.2}, init=model, rounds=0))
    rows = held_out([tmp_path / "va"])
    risks, events = localsgd.load_model(rare).predict(rows).probabilities["yes"], rows.y == "yes"
    assert study.status.metrics["auc"] == pytest.approx(roc_auc_score(events, risks))
    assert study.status.metrics["sensitivity"] == pytest.approx(np.mean(risks[events] >= 0.5))
    page = render(study)
    assert study.fit is None and "only evaluated" in page
    assert "Trained on" not in page and "Training rows" not in page


def test_a_run_from_an_earlier_model_fits_the_sites_that_agree_to_it(rare, tmp_path):
    (tmp_path / "policy.toml").write_text("min_local_steps = 5")
    tables = {name: patients()[start::4] for start, name in enumerate("abcd")}
    own = {"c": {"no_fit": True}, "d": {"policy": tmp_path / "policy.toml"}}
    run = federate(
        tmp_path, tables, own=own, init=rare / "model.safetensors", rounds=2, overlap=True
    )
    study = read_study(run)
    assert_like(study, logit(coded(pd.concat([tables["a"], tables["b"]]))))
    assert "a, b, and not c, d" in render(study)


@pytest.mark.parametrize(
    "changed",
    [{"age": lambda table: 12 * table.age}, {"y": lambda table: table.y.str[0]}],
    ids=["units", "codes"],
)
def test_a_site_must_have_the_units_and_codes_of_an_earlier_model(rare, tmp_path, changed):
    with pytest.raises(DataError, match="at the earlier model"):
        tables = {"va": patients().assign(**changed)}
        federate(tmp_path, tables, init=rare / "model.safetensors", rounds=0)


def test_a_network_has_curves_and_no_coefficients(tmp_path):
    page = render(read_study(federate(tmp_path, patients(), model="mlp", rounds=2)))
    assert "no coefficients to read" in page
    assert "ROC curve" in page


@pytest.mark.slow
@pytest.mark.parametrize("data", ["heart", "adult"])
def test_real_data_matches_statsmodels(tmp_path, monkeypatch, data):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    sites, folder = importlib.import_module("nocode_sites"), shared_data("heart").parent
    source = sites.heart(folder, 0) if data == "heart" else sites.adult(folder)
    tables = {name: pd.DataFrame(rows) for name, rows in source.sites.items()}
    options = {"categorical": source.categorical, "one_row_each": False}
    study = read_study(run := federate(tmp_path, tables, options, target=source.target))
    pooled = pd.concat(pd.read_csv(tmp_path / name) for name in tables)
    risks = localsgd.load_model(run).predict(pooled).probabilities[study.card.classes[1]]
    events = (pooled[source.target] == study.card.classes[1]).to_numpy()
    found = study.performance["Training rows"].auc
    assert found == pytest.approx(roc_auc_score(events, risks), abs=0.001)

    def column(term):
        cells = pooled.get(term.column, pd.Series(1, pooled.index))
        if term.level == MISSING:  # With the categories that are rare at every site.
            named = next(f.categories for f in study.card.features if f.name == term.column)
            return ~cells.astype(str).isin(named)
        return cells.astype(str) == term.level if term.reference else cells

    terms = [each for each in study.fit.coefficients if each.problem != COLLINEAR]
    design = np.column_stack([column(each.term) for each in terms]).astype(float)
    assert len(terms) == np.linalg.matrix_rank(design / abs(design).max(0))
    fitted = sm.GLM(events, design, sm.families.Binomial()).fit()
    for each, estimate, error in zip(terms, fitted.params, fitted.bse, strict=True):
        if each.problem:
            assert each.problem == SEPARATED and error > 100
        else:
            assert each.estimate == pytest.approx(estimate, rel=1e-3)
            assert each.error == pytest.approx(error, rel=0.008)
