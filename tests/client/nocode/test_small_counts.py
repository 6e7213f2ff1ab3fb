"""What can be solved from a site's scores and from its sums for the report."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.linalg import eigvalsh
from sklearn.metrics import roc_auc_score

from localsgd.commands.client import client
from localsgd_client.nocode.answers import Answers
from localsgd_client.nocode.models import build_model
from localsgd_client.nocode.readers import read
from localsgd_client.nocode.site import prepare_site
from localsgd_client.nocode.small_counts import blurred, blurred_matrix
from localsgd_client.nocode.source import ReadOptions
from localsgd_client.nocode.summary import ColumnChoices
from localsgd_client.nocode.sums import SiteSums
from localsgd_common.errors import ProtocolError
from localsgd_common.nocode import sums
from localsgd_common.nocode.schema import Feature, ModelCard, Scaling
from localsgd_common.secure import scalars
from localsgd_protos import training_pb2 as pb
from localsgd_server.run.inquiry import Inquiry

CARD = ModelCard(
    model="logistic",
    target="y",
    classes=("no", "yes"),
    features=(
        Feature(name="age", scaling=Scaling(mean=60, scale=10)),
        Feature(name="smoker", scaling=Scaling(mean=0.3, scale=1), flag_missing=True),
        Feature(name="sex", categories=("f", "m")),
        Feature(name="ward", categories=("east", "north", "west")),
    ),
    rows=200,
    row_norm=5,
)


def patients(seed=0, people=200, most_rows=1):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"who": range(people), "age": random.normal(60, 10, people).round(2)})
    table["smoker"] = random.choice([0, 1, np.nan], people, p=[0.6, 0.3, 0.1])
    table["sex"] = random.choice(["f", "m"], people)
    table["ward"] = random.choice(["east", "north", "west"], people, p=[0.6, 0.3, 0.1])
    table["y"] = random.choice(["no", "yes"], people)
    return table.loc[table.index.repeat(random.integers(1, most_rows + 1, people))]


@pytest.fixture
def site_sums(tmp_path):
    def make(table, exact=False):
        table.to_csv(tmp_path / "site.csv", index=False)
        source = read(tmp_path / "site.csv", ReadOptions())
        site = prepare_site(source, source, "y", 0, ColumnChoices(person=("who",)))
        return SiteSums(site, CARD, *site.encode(CARD), exact)

    return make


def answers(sites, **options):
    made = {
        name: Answers(own, build_model(CARD), name, secure=False, **options)
        for name, own in sites.items()
    }
    for name, site in made.items():
        site._seed = list(name.encode())  # So that two inquiries can be compared.
    return made


def total(sites, about, **fields):
    """Ask as a coordinator of one's own would. Return the total, or None if a site declines."""

    def reports(question):
        found = {name: pb.Report() for name in sites}
        for name, site in sites.items():
            site.add(question.to_json(), found[name])
        return found

    keys = {
        name: each.mask_key.hex() for name, each in reports(sums.Question(about="keys")).items()
    }
    question = sums.Question(about=about, keys=keys, **fields)
    masked = [each.masked_answer for each in reports(question).values()]
    return np.array(scalars.unpack(scalars.add(masked), len(masked))) if all(masked) else None


def ask(inquiry, sites):
    """Put the open question to these sites, and return their reports."""
    reports = {name: pb.Report() for name in sites}
    for name, site in sites.items():
        site.add(inquiry.question, reports[name])
    inquiry.take(reports, None)
    return reports


def totals_of(sites):
    inquiry, sites = Inquiry(CARD, sums.Totals(round=1, model_version=1)), answers(sites)
    while inquiry.question:
        ask(inquiry, sites)
    return inquiry.totals


@pytest.fixture
def three(site_sums):
    return {name: site_sums(patients(seed)) for seed, name in enumerate("abc")}


@pytest.mark.parametrize("sites", ["a", "ab", "abc"])
@pytest.mark.parametrize(("column", "odd"), [("smoker", np.nan), ("ward", "west"), ("age", 900)])
def test_a_person_whom_under_five_resemble_is_in_no_matrix(site_sums, sites, column, odd):
    def matrices(sex):
        tables = {
            name: patients(seed).dropna().query("ward != 'west'") for seed, name in enumerate(sites)
        }
        tables["a"].loc[tables["a"].index[0], [column, "sex"]] = odd, sex
        return totals_of({n: site_sums(table) for n, table in tables.items()}).by_name[sums.MODEL]

    assert matrices("f") == matrices("m")


def test_one_of_two_sites_keeps_what_is_rare_there(site_sums):
    table = patients()
    table.loc[table.index[table.ward == "west"][2:], "ward"] = "east"
    totals = totals_of({"a": site_sums(table), "b": site_sums(patients(1))})
    assert totals.by_name[sums.MODEL].values[0] == 398


def test_no_answer_can_be_read_without_all_the_others(three):
    inquiry, sites = Inquiry(CARD, sums.Totals(round=1, model_version=1)), answers(three)
    ask(inquiry, sites)
    seen = []
    while inquiry.question:
        masked = [report.masked_answer for report in ask(inquiry, sites).values()]
        for some in (*combinations(masked, 1), *combinations(masked, 2)):
            assert min(map(abs, scalars.unpack(scalars.add(some), len(some)))) > 1e50
        seen += [each[:64] for each in masked]
    assert len(set(seen)) == len(seen) > 12


@pytest.mark.parametrize("asked", [1, 2, 5])
def test_sites_may_restart_but_not_change_once_a_total_is_open(three, asked):
    def after(change):
        inquiry, sites = Inquiry(CARD, sums.Totals(round=1, model_version=1)), answers(three)
        for _ in range(asked):
            ask(inquiry, sites)
        change(sites)
        while inquiry.question:
            ask(inquiry, sites)
        return inquiry.totals

    whole = totals_of(three)
    assert after(lambda sites: sites.update(answers({"b": three["b"]}))) == whole
    assert after(lambda sites: sites.update(answers({"late": three["b"]}))) == whole
    rest = after(lambda sites: sites.pop("c"))
    assert rest.asked == (["a", "b"] if asked == 1 else ["a", "b", "c"])
    assert all(total.sites == rest.asked for total in rest.by_name.values())


@pytest.mark.parametrize("most_rows", [1, 10])
def test_a_few_events_show_in_no_score_risk_or_matrix(site_sums, three, most_rows):
    table = patients(most_rows=most_rows)
    few = site_sums(table.assign(y=np.where(table.who < 4, "yes", "no")))
    assert site_sums(table).may_score(sums.HELD_OUT) and not few.may_score(sums.HELD_OUT)
    assert few.of(build_model(CARD), is_final=True).keys() == {sums.COHORT}
    assert not totals_of({"few": few}).asked
    assert totals_of({"few": few, "a": three["a"]}).asked == ["a"]


def test_too_few_people_or_events_give_no_matrix(site_sums):
    totals = totals_of({name: site_sums(patients(people=5)) for name in "abc"})
    assert totals.has_too_few and not totals.by_name
    table = patients(most_rows=4)
    rare = site_sums(table.assign(y=np.where(table.who < 2, "yes", "no")))
    totals = totals_of(dict.fromkeys("abc", rare))
    found = sums.Derivatives.unpack(np.array(totals.by_name[sums.MODEL].values), 1 + CARD.inputs)
    assert totals.has_too_few and found.products is None


def test_a_malformed_question_or_answer_ends_cleanly(three):
    inquiry, sites = Inquiry(CARD, sums.Totals(round=1, model_version=1)), answers(three)
    ask(inquiry, sites)
    for question in ("{", inquiry.question.replace("risks", "derivatives")):
        with pytest.raises(ProtocolError):
            sites["a"].add(question, pb.Report())
    while inquiry.question:
        inquiry.take({name: pb.Report(mask_key=b"k", masked_answer=b"x") for name in sites}, None)
    assert not inquiry.totals.asked


def test_counts_with_and_without_a_rare_person_do_not_differ_by_their_traits(site_sums):
    tables = {name: patients(seed).query("ward != 'west'") for seed, name in enumerate("abc")}
    tables["a"].loc[tables["a"].index[0], "ward"] = "west"
    sites = answers({name: site_sums(table) for name, table in tables.items()})
    before = total(sites, "traits")[1:]
    (west,) = np.flatnonzero(before == 1).tolist()
    after = total(sites, "traits", rare=[west])[1:]
    assert np.flatnonzero(before - after == 1).tolist() == [west]
    np.testing.assert_array_equal(after, total(sites, "traits", rare=[west])[1:])


def test_a_site_answers_for_one_set_of_sites_and_rows_only(three):
    sites, zero = answers(three | {"d": three["a"]}), [0.0] * (1 + CARD.inputs)
    assert total(sites, "derivatives", values=zero, rare=[0, 1])[0] == 800  # Both are common.
    assert total(sites, "derivatives", values=zero, rare=[0]) is None
    assert total(sites, "traits") is not None
    del sites["d"]
    assert total(sites, "traits") is None


def test_a_site_holds_the_questions_to_its_terms(three):
    assert total(answers(three, fewest_sites=4), "risks") is None
    assert total(answers(three, fits=False), "risks") is not None
    assert total(answers(three, fits=False), "traits") is None


def test_no_entry_of_a_matrix_is_exact_and_no_direction_is_far_off(three):
    zero, size = [0.0] * (1 + CARD.inputs), 1 + CARD.inputs
    sent = sums.Derivatives.unpack(total(answers(three), "derivatives", values=zero), size).hessian
    rows = np.concatenate([own.training.inputs for own in three.values()]).astype(float)
    rows = np.column_stack([np.ones(len(rows)), rows])
    exact = rows.T @ rows / 4
    assert (abs(sent - exact) > 1e-5).all()
    assert np.linalg.matrix_rank(sent, 1e-9) == np.linalg.matrix_rank(exact, 1e-9) < size
    some = np.ix_(range(5), range(5))
    assert abs(eigvalsh(sent[some], exact[some]) - 1).max() <= 0.015
    assert not blurred_matrix(np.diag([2.0, 0.0]), 0)[1].any()


def test_each_evaluation_has_the_exact_scores_of_a_single_site(site_sums):
    table = patients(people=26).assign(
        age=np.r_[66.5, 41:51, 58, 61:75], y=["no"] * 11 + ["yes"] * 15
    )
    model = build_model(CARD)
    torch.nn.init.ones_(model[1].weight[:, :1])
    sent = site_sums(table).of(model, is_final=False)
    by_name = {name: sums.Total(sites=["a"], values=list(each)) for name, each in sent.items()}
    found = sums.Totals(round=1, model_version=1, by_name=by_name).pooled_metrics()
    auc = roc_auc_score(table.y, table.age)
    assert found == pytest.approx({"auc": auc, "sensitivity": 14 / 15})


def test_risks_hide_the_few_people_of_a_cell():
    def counts(cells):
        return blurred(np.array(cells), np.arange(len(cells)))

    assert not blurred(np.full(40, 100), np.arange(40) % 4).any()
    np.testing.assert_array_equal(counts([50] + [200] * 11), counts([200] * 12))
    np.testing.assert_array_equal(counts([50] * 4 + [200] * 8), counts([200] * 12))
    alike = counts([100, 106, 108, 120, 113]), counts([101, 104, 111, 119, 116])
    np.testing.assert_allclose(*alike)
    assert alike[0].sum() == pytest.approx(5)


@pytest.mark.parametrize("exact", [False, True])
def test_the_dry_run_lists_what_follows_the_summary(tmp_path, capsys, monkeypatch, exact):
    monkeypatch.setenv("COLUMNS", "250")
    patients().to_csv(tmp_path / "site.csv", index=False)
    client(data=tmp_path / "site.csv", target="y", dry_run=True, exact_sums=exact)
    shown = capsys.readouterr().out
    for part in (
        "held-out scores",
        "predicted risk",
        "excluded rows",
        "pair",
        "Updates are exact",
        "--no-fit",
    ):
        assert part in shown
    assert ("however few people" in shown) == exact
