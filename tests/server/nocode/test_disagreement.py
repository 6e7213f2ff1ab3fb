"""Other codes and units stop a run. Other patients do not."""

import importlib

import numpy as np
import pyarrow as pa
import pytest
from sklearn.datasets import load_digits

from harness import ROOT, shared_data
from localsgd_client.nocode.readers import from_arrow
from localsgd_client.nocode.site import prepare_site
from localsgd_client.nocode.source import ReadOptions
from localsgd_client.nocode.summary import ColumnChoices
from localsgd_server.nocode.disagreement import find_disagreements

ROWS = 120


def disagreements(*tables, target="y", classes=True):
    def summary(table):
        source = from_arrow("t", pa.table(table), ReadOptions())
        return prepare_site(source, None, target, 0, ColumnChoices(one_row_each=True)).summary

    summaries = {f"s{index}": summary(table) for index, table in enumerate(tables)}
    return find_disagreements(summaries, (), classes=classes)


def coded(column, sites):
    """`sites` is written as `a,b c,d`."""
    plain = {"y": [0, 1] * (ROWS // 2)}
    return [plain | {column: np.resize(site.split(","), ROWS)} for site in sites.split()]


def measured(seed, **columns):
    random = np.random.default_rng(seed)
    drawn = {
        name: random.gamma((mean / deviation) ** 2, deviation**2 / mean, ROWS)
        for name, (mean, deviation) in columns.items()
    }
    return {"y": [0, 1] * (ROWS // 2)} | drawn


@pytest.mark.parametrize(
    ("column", "sites"),
    [
        ("y", "Yes,No Y,N"),
        ("y", "Yes,No Y,N ja,nein"),
        ("y", "Yes,No N"),
        ("y", "0,1 1,2"),
        ("y", "-1,1 0,1"),
        ("y", "0,1 2,4"),
        ("y", "0,1,2 1,2,3"),
        ("y", "dead,alive yes,no"),
        ("y", "dead,alive died,alive"),
        ("y", "yes,no alive"),
        ("y", "yes,no alive,dead,lost"),
        ("y", "yes,no relapse,remission event,censored"),
        ("smoker", "yes,no current,former,ex"),
        ("sex", "M,F Male,Female"),
        ("sex", "M,F m,w"),
        ("sex", "0,1 1,2"),
        ("smoker", "non-smoker,current nonsmoker,current"),
    ],
)
def test_other_codes_stop_the_run(column, sites):
    (message, *_) = disagreements(*coded(column, sites)).values()
    assert message.startswith(f"`{column}` has the values")
    assert "at s0" in message and "at s1" in message


@pytest.mark.parametrize(
    ("column", "sites"),
    [
        ("y", "Adelie,Gentoo Adelie,Chinstrap Adelie"),
        ("y", "0,1 0"),
        ("y", "0,1 1,2 0,1,2"),
        ("y", "0,1 2,3"),
        ("y", "cat,dog ant,bee cow,hen"),
        ("band", "infant,child adult,senior"),
        ("smoker", "yes,no unknown"),
        ("stage", "I,IV II,IV"),
        ("blood", "A,O AB,O A,AB,O"),
    ],
)
def test_sites_may_lack_classes_and_categories(column, sites):
    assert not disagreements(*coded(column, sites))


def test_swapped_outcome_codes_stop_the_odd_site_out():
    def site(seed, swapped=False):
        table = measured(seed, age=(60, 10), glucose=(6, 1))
        ill = np.array(table["y"])
        shifted = {"age": table["age"] + 12 * ill, "glucose": table["glucose"] - 1.2 * ill}
        return shifted | {"y": 1 - ill if swapped else ill}

    assert not disagreements(site(0), site(1))
    found = disagreements(site(0, swapped=True), site(1), site(2))
    assert list(found) == ["s0"]
    assert "`y` has 1 with lower `age`, higher `glucose` at s0 but 1 with higher" in found["s0"]


UNITS = {
    "glucose": ((6.5, 2), (117, 36)),
    "creatinine": ((1, 0.5), (88, 44)),
    "bilirubin": ((1, 1), (17, 17)),
    "haemoglobin": ((13.5, 1.5), (135, 15)),
    "weight": ((75, 15), (165, 33)),
    "height": ((67, 4), (170, 10)),
    "temperature": ((37, 0.7), (98.6, 1.26)),
    "glucose_in_diabetes": ((5.5, 1), (150, 60)),
    "temperature_without_fever": ((37, 1), (98.6, 1.1)),
    "hba1c": ((7, 1.5), (53, 16)),
    "oxygen": ((12, 3), (90, 35)),
    "crp": ((2, 4), (20, 40)),
    "age": ((8, 5), (96, 60)),
}


@pytest.mark.parametrize("name", UNITS)
def test_other_units_stop_the_odd_site_out(name):
    usual, other = ({name: spread} for spread in UNITS[name])
    found = disagreements(measured(0, **usual), measured(1, **usual), measured(2, **other))
    assert list(found) == ["s2"] and f"`{name}` has mean" in found["s2"]


def test_a_quantity_to_predict_is_compared_too():
    assert disagreements(measured(0, y=(6.5, 2)), measured(1, y=(117, 36)), classes=False)


@pytest.mark.parametrize(
    "young",
    [
        {"age": (10, 3), "weight": (36, 8), "height": (138, 20), "creatinine": (0.5, 0.15)},
        {"age": (1, 0.5), "weight": (9, 2), "height": (74, 7), "creatinine": (0.3, 0.1)},
    ],
)
def test_children_may_train_beside_adults_but_not_in_other_units(young):
    adults = {"age": (55, 17), "weight": (80, 18), "height": (170, 10), "creatinine": (1, 0.4)}
    assert not disagreements(measured(0, **young), measured(1, **adults))
    found = disagreements(measured(0, **young), measured(1, **adults | {"creatinine": (88, 35)}))
    assert "--allow-different 'creatinine'" in found["s0"]


@pytest.mark.parametrize(("name", "splits"), [("heart", [0]), ("penguins", [0]), ("adult", [])])
def test_public_studies_with_unlike_sites_agree(monkeypatch, name, splits):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    study = getattr(importlib.import_module("nocode_sites"), name)
    study = study(shared_data("heart").parent, *splits)
    tables = [pa.Table.from_pylist(rows) for rows in study.sites.values()]
    assert not disagreements(*tables, target=study.target)


@pytest.mark.parametrize(
    "groups", ["012 345 67 89", "01 23 45 67 89", "0123 3456 6789", "05 16 2789"]
)
def test_sites_that_hold_other_digits_agree(groups):
    pixels, digits = load_digits(return_X_y=True)
    tables = []
    for group in groups.split():
        own = np.isin(digits, list(map(int, group)))
        columns = {f"pixel_{n}": values.astype(int) for n, values in enumerate(pixels[own].T)}
        tables.append(columns | {"y": digits[own]})
    assert not disagreements(*tables)
