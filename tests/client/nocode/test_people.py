"""With several rows a person, a site counts people: in what it sends and in what it holds out."""

import contextlib
import json
import string

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from harness import cli
from localsgd_client.nocode.agreement import summary_text
from localsgd_client.nocode.readers import from_arrow
from localsgd_client.nocode.site import prepare_site
from localsgd_client.nocode.source import ReadOptions
from localsgd_client.nocode.summary import ColumnChoices
from localsgd_common.errors import DataError

TRAITS = ("code", "number", "surname", "born", "town", "height", "year")


def site_of(columns, holdout=0.0, target="y", **choices):
    source = from_arrow("t", pa.table(columns), ReadOptions())
    return prepare_site(source, None, target, holdout, ColumnChoices(**choices))


def sent_values(site):
    return {column.name: set(column.values or ()) for column in site.summary.columns}


def words(random, count):
    return np.array(["".join(w) for w in random.choice(list(string.ascii_lowercase), (count, 9))])


def visits(seed, people, fewest, most, traits, shuffled):
    """Return a table with a row for each visit, and each row's person."""
    random = np.random.default_rng(seed)
    person = np.repeat(np.arange(people), random.integers(fewest, most + 1, people))
    if shuffled:
        random.shuffle(person)
    rows = len(person)

    def skewed(count):  # A few values are common, and many belong to one person.
        shares = 1 / np.arange(1, count + 1)
        return random.choice(words(random, count), people, p=shares / shares.sum())

    days = (np.datetime64("1940-01-01") + random.integers(0, 20_000, people)).tolist()
    own = {
        "code": words(random, people),
        "number": random.choice(900_000, people, replace=False) + 100_000,
        "surname": skewed(10 * people),
        "born": np.array([f"{day:%Y_%j}" for day in days]),  # A form that no pattern knows.
        "town": skewed(people // 2 + 1),
        "height": random.normal(170, 9, people).round(),
        "year": random.integers(1940, 1990, people),
        "sex": np.array(["female", "male"])[random.permutation(people) % 2],
    }
    columns = {name: own[name][person] for name in (*traits, "sex")}
    # Each row has its own ward, and one person alone is on a rare drug.
    columns["ward"] = random.choice(["north", "south", "east"], rows)
    columns["drug"] = np.where(person == 0, "orphan", random.choice(["aspirin", "statin"], rows))
    columns["pressure"] = (
        random.normal(130, 10, people)[person] + random.normal(0, 9, rows)
    ).round()
    columns["y"] = random.choice(["ill", "well"], rows)
    return columns, person


def drawn(seed):
    """Return the arguments of `visits`. A third of the sites have 5 to 12 people."""
    random = np.random.default_rng([seed, 1])
    people = random.integers(*[(5, 13), (13, 50), (50, 300)][seed % 3])
    most = random.integers(1, random.choice([6, 51]))
    traits = list(random.choice(TRAITS, random.integers(1, 5), replace=False))
    return seed, people, random.choice([1, most]), most, traits, bool(random.integers(2))


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 900), marks=pytest.mark.slow)], ids=str
)
def test_no_person_s_value_is_sent_and_ordinary_categories_are(seeds):
    for seed in seeds:
        check_table(drawn(seed))


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.slow)], ids=str
)
def test_no_person_s_trait_is_sent_from_a_few_people_s_rows_in_order(seeds):
    for seed in seeds:
        random = np.random.default_rng([seed, 2])
        people, most = random.integers(5, 20), random.integers(2, random.choice([6, 51]))
        columns, person = visits(seed, people, 1, most, ["town" if seed % 3 else "surname"], False)
        del columns["ward"]
        columns["drug"] = np.where(person == 0, "orphan", "")
        with contextlib.suppress(DataError):
            assert_values_are_shared(site_of(columns), columns, person)


def test_one_person_s_trait_stays_in_a_file_in_order_of_date():
    random = np.random.default_rng(0)
    person = random.permutation(np.repeat(np.arange(12), 15))
    columns = {"origin": np.array(["a"] * 11 + ["b"])[person], "y": random.integers(0, 2, 180)}
    columns |= {"sex": np.array(["f", "m"])[person % 2], "pulse": random.integers(50, 120, 180)}
    site = site_of(columns)
    assert not sent_values(site)["origin"] and "--one-row-each" in site.withheld["origin"]
    with_ages = site_of(columns | {"age": random.integers(20, 90, 180)})
    assert sent_values(with_ages)["origin"] == {"a", "b"}


def check_table(table):
    columns, person = visits(*table)
    names = dict(zip(columns, words(np.random.default_rng(table[0] + 1), 20), strict=False))
    try:
        site = site_of({names[name]: cells for name, cells in columns.items()}, 0.2, names["y"])
    except DataError:  # Two of five people can look like one.
        assert table[1] < 8, table
        return
    sent, rows = sent_values(site), site.training.rows
    for name, cells in columns.items():
        for value in sent.get(names[name], ()):
            assert len(set(person[rows][cells[rows] == value])) >= 5, (table, name)
    if "number" in columns and table[1] >= 12:
        assert names["number"] in site.withheld
    if table[1] >= 50:
        assert sent[names["sex"]] == {"female", "male"}
        assert sent[names["ward"]] == {"north", "south", "east"}
        assert site.summary.target.values == ("ill", "well")
        if {"code", "number"} & set(columns):
            assert not set(person[rows]) & set(person[site.held_out.rows])


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("traits", [["code"], ["number"], ["town", "year", "height"]])
def test_whole_people_are_held_out(traits, shuffled):
    columns, person = visits(0, 100, 2, 20, traits, shuffled)
    site = site_of(columns, 0.2)
    held_out = set(person[site.held_out.rows])
    assert not held_out & set(person[site.training.rows])
    assert 18 <= len(held_out) <= 24


def assert_values_are_shared(site, columns, person):
    rows = site.training.rows
    for name, values in sent_values(site).items():
        for value in values:
            assert len(set(person[rows][columns[name][rows] == value])) >= 5, (name, value)


def assert_people_stay(columns, person, /, **choices):
    """Check what is sent and held out against the true people."""
    site = site_of(columns, 0.2, **choices)
    assert_values_are_shared(site, columns, person)
    sent, rows = sent_values(site), site.training.rows
    assert (sent["ward"], sent["drug"]) == ({"north", "south", "east"}, {"aspirin", "statin"})
    assert not set(person[rows]) & set(person[site.held_out.rows])
    return site


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(("fewest", "most"), [(2, 2), (1, 4), (1, 40), (200, 200)])
@pytest.mark.parametrize("form", ["{}", "{}.0", "{:05}", "患者{}", "Ασθενής-{}"])
def test_people_who_are_numbered_from_one(form, fewest, most, shuffled):
    columns, person = visits(0, 80, fewest, most, ["year"], shuffled)
    columns["номер"] = np.array([form.format(number + 1) for number in person])
    site = assert_people_stay(columns, person)
    assert set(site.withheld) == {"номер"}


def test_a_file_in_order_of_visit_with_typing_errors():
    columns, person = visits(0, 60, 8, 8, ["code", "surname", "year"], False)
    columns["visit"] = np.arange(len(person)) % 8 + 1
    columns["year"][::70] += 1
    columns["code"][::9] = np.char.upper(columns["code"][::9])
    order = np.argsort(columns["visit"], kind="stable")
    site = assert_people_stay({n: cells[order] for n, cells in columns.items()}, person[order])
    assert not {"visit", "year"} & set(site.withheld)


def test_one_frequent_visitor_among_people_with_one_row():
    columns, _ = visits(0, 400, 1, 1, ["number", "surname", "year", "height"], False)
    person = np.random.default_rng(0).permutation(np.r_[np.arange(400), [0] * 12])
    assert_people_stay({name: cells[person] for name, cells in columns.items()}, person)


@pytest.mark.parametrize("choices", [{}, {"person": ("code",)}])
def test_details_that_are_written_in_a_person_s_first_row_only(choices):
    columns, person = visits(0, 40, 6, 12, ["code", "surname"], False)
    for name in ("code", "surname", "sex"):
        columns[name] = np.where(np.diff(person, prepend=-1), columns[name], "")
    assert assert_people_stay(columns, person, **choices).training.headcount == 32


@pytest.mark.parametrize("people", [200, 1000])
@pytest.mark.parametrize("traits", [["year"], ["town", "year"]])
def test_rare_values_stay_where_nothing_tells_all_people_apart(people, traits):
    columns, person = visits(1, people, 5, 20, traits, True)
    site = site_of(columns)
    assert_values_are_shared(site, columns, person)
    assert sent_values(site)["drug"] == {"aspirin", "statin"}


def test_rows_without_an_identifier_are_no_further_people():
    columns, _ = visits(0, 40, 30, 30, ["code"], True)
    columns["code"][::3] = ""
    assert sent_values(site_of(columns))["drug"] == {"aspirin", "statin"}


def test_a_category_that_changes_within_people_is_sent():
    columns, person = visits(0, 60, 6, 6, ["code", "year"], True)
    random = np.random.default_rng(1)
    columns["reason"] = random.choice(words(random, 12), len(person))
    assert sent_values(assert_people_stay(columns, person))["reason"] == set(columns["reason"])


def test_an_ignored_identifier_still_tells_people_apart():
    columns, _ = visits(0, 40, 10, 10, ["code"], True)
    site = site_of(columns, ignore=("code",))
    assert (site.training.headcount, sent_values(site)["drug"]) == (40, {"aspirin", "statin"})


def test_a_patient_with_many_admissions_is_one_person():
    columns, person = visits(0, 40, 30, 30, ["code", "surname"], False)
    admission = np.arange(len(person)) // 5
    random = np.random.default_rng(1)
    columns |= {name: words(random, 240)[admission] for name in ("stay", "bed", "doctor")}
    site = site_of(columns, 0.2)
    assert site.training.headcount == 32
    assert sent_values(site)["code"] == sent_values(site)["surname"] == set()


def test_a_large_shuffled_table_and_long_series():
    for people, rows_each in ((3000, 10), (30, 1000)):
        columns, _ = visits(0, people, rows_each, rows_each, ["number", "year"], True)
        site = site_of(columns)
        assert site.training.headcount == people
        assert sent_values(site)["drug"] == {"aspirin", "statin"}


def test_one_person_s_many_numbers_do_not_show():
    def sent(theirs):
        columns, person = visits(0, 40, 20, 20, ["code", "year"], True)
        columns["pressure"][person == 3] = theirs
        columns["flag"] = np.where(person < 3, theirs, 0)
        columns["rare test"] = np.where(person < 3, theirs, np.nan)
        return summary_text(site_of(columns).summary)

    assert sent(300) == sent(900)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_few_people_with_long_series(shuffled):
    columns, person = visits(0, 6, 300, 300, ["code", "born"], shuffled)
    assert_values_are_shared(site_of(columns), columns, person)
    columns, person = visits(0, 12, 300, 300, [], shuffled)
    columns["x"] = np.array([f"Nr. {number:03}" for number in person])
    assert_values_are_shared(site_of(columns), columns, person)


def test_the_arms_of_a_trial_are_not_people():
    columns, person = visits(0, 120, 5, 5, ["code", "year"], False)
    arms = {"arm": ["placebo", "low", "high"], "arm code": ["p", "l", "h"], "dose": [0, 54, 81]}
    site = site_of(columns | {name: np.array(each)[person % 3] for name, each in arms.items()})
    assert (site.training.headcount, set(site.withheld)) == (120, {"code"})


def test_a_site_of_four_people_is_refused():
    columns, _ = visits(0, 4, 30, 30, ["code", "born", "number"], True)
    with pytest.raises(DataError, match=r"4 people to train on.*`code`.*--person"):
        site_of(columns)


def test_an_empty_column_cannot_tell_people_apart():
    with pytest.raises(DataError, match="`x`, but that column is empty"):
        site_of({"x": [""] * 20, "y": [0, 1] * 10}, person=("x",))


def test_a_study_of_twelve_patients_sends_no_name_place_or_birthday():
    person = np.arange(120) // 10
    forms = {"USUBJID": "ST1-07-10{:02}", "Nachname": "Name{:c}", "CP": "ZZ{} 9ZZ"}
    forms |= {"BRTHDT": "{:02}JAN1940", "mois": "1940-{:02}"}
    start = {"Nachname": ord("A")}
    columns = {n: [form.format(p + start.get(n, 1)) for p in person] for n, form in forms.items()}
    site = site_of(columns | {"sbp": np.arange(120) % 47 + 100, "y": ["no", "yes"] * 60}, 0.2)
    assert set(site.withheld) == set(forms)
    assert not any(sent_values(site).values())
    assert (site.training.headcount, site.held_out.headcount) == (10, 2)


def test_a_doubtful_column_stays_until_the_site_releases_it():
    random = np.random.default_rng(0)
    jobs = words(random, 12)
    columns = {"job": random.choice(jobs, 240), "age": random.integers(20, 70, 240)}
    columns |= {"row": np.arange(240), "y": [0, 1] * 120}
    site = site_of(columns, 0.2)
    assert (sent_values(site)["job"], len(site.held_out.rows)) == (set(), 48)
    assert "--categorical" in site.withheld["job"]
    for choice in ({"categorical": ("job",)}, {"one_row_each": True}, {"person": ("row",)}):
        assert sent_values(site_of(columns, **choice))["job"] == set(jobs)


def test_a_file_that_is_sorted_by_a_column_of_categories():
    codes = ["038.9", "38.9", "714.3", "714.30", "V45.1"]
    site = site_of({"dx": np.repeat(codes, 10), "y": [0, 1] * 25}, categorical=("dx",))
    assert (sent_values(site)["dx"], site.people_note) == (set(codes), None)


def test_a_site_that_says_who_its_people_are_gets_no_advice():
    columns, _ = visits(0, 40, 10, 10, ["code"], True)
    assert "--person" in site_of(columns).people_note
    assert site_of(columns, person=("code",)).people_note is None


def test_survey_weights_that_repeat_are_not_people():
    random = np.random.default_rng(0)
    cell = random.integers(0, 4000, 3000)
    columns = {"weight": random.lognormal(12, 0.6, 4000).round()[cell], "y": [0, 1] * 1500}
    site = site_of(columns | {"sex": np.array(["f", "m"])[cell % 2]})
    assert (site.training.headcount, site.withheld) == (3000, {})


def test_columns_that_follow_from_each_other_are_not_people():
    random = np.random.default_rng(0)
    age, smoking = random.integers(20, 80, 400), random.integers(0, 3, 400)
    columns = {"age": age, "born": 2020 - age, "band": [f"{a // 10}0s" for a in age]}
    columns |= {"code": smoking, "smoking": np.array(["never", "once", "now"])[smoking]}
    site = site_of(columns | {"y": [0, 1] * 200})
    assert (site.people_note, site.withheld) == (None, {})


def test_sorted_rows_and_related_categories_are_not_people():
    random = np.random.default_rng(0)
    age, sex = np.sort(random.integers(20, 80, 600)), random.choice(["f", "m"], 600)
    married = random.random(600) < 0.5
    single = random.choice(["child", "lodger", "alone"], 600)
    columns = {"age": age, "sex": sex, "status": np.where(married, "married", "single")}
    columns["role"] = np.where(married, np.where(sex == "f", "wife", "husband"), single)
    columns["gain"] = np.where(random.random(600) < 0.1, random.integers(1, 9, 600) * 1111, 0)
    columns["income"] = random.normal(52_000, 9000, 600).round()
    site = site_of(columns | {"y": [0, 1] * 300})
    assert (site.people_note, site.withheld) == (None, {})


def test_two_long_stays_do_not_hide_the_people_of_a_small_site():
    who = np.random.default_rng(0).permutation([0] * 40 + [1] * 25 + [*range(2, 12)])
    columns = {"a": np.array([f"name{chr(97 + each)}" for each in who]), "y": who % 2}
    columns["gain"] = np.r_[[0] * 50, np.arange(1, 26) ** 2 * 101]
    site = site_of(columns)
    assert site.withheld.keys() == {"a"}


def test_the_dry_run_shows_all_that_is_sent_and_why_the_rest_stays(tmp_path, monkeypatch):
    columns, _ = visits(0, 40, 10, 10, ["code", "born"], False)
    columns["[bold]\x1b[2J"] = columns.pop("ward")
    pyarrow.csv.write_csv(pa.table(columns), tmp_path / "t.csv")
    monkeypatch.setenv("COLUMNS", "200")
    command = ["client", "--dry-run", "--data", tmp_path / "t.csv", "--target=y", "--ignore=born"]
    shown, summary = cli(*command).stdout, json.loads(cli(*command, "--json").stdout)
    table = [[cell.strip() for cell in line.split("|")] for line in shown.splitlines()]
    cells = {row[0]: row[1:] for row in table}
    assert cells["born"] == ["nothing", "the name and all values"]
    assert cells["code"][0] == "the name only"
    assert cells[r"[bold]\x1b[2J"][0] == 'the values "east", "north", "south"'
    (pressure,) = [column for column in summary["columns"] if column["name"] == "pressure"]
    assert "mean {mean:g}, deviation {deviation:g}".format(**pressure["moments"]) in shown
    assert "32 people train, with 320 rows; 8 are held out" in shown
    assert "Rows that agree in `code`" in shown
