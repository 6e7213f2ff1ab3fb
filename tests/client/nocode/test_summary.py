"""What a site sends says nothing of any single row."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localsgd_client.nocode.agreement import summary_text
from localsgd_client.nocode.moments import moments
from localsgd_client.nocode.people import People
from localsgd_client.nocode.readers import from_arrow, read
from localsgd_client.nocode.site import prepare_site
from localsgd_client.nocode.source import ReadOptions
from localsgd_client.nocode.summary import ColumnChoices
from localsgd_common.errors import DataError


def site_of(columns, holdout=0.0, **choices):
    source = from_arrow("t", pa.table(columns), ReadOptions())
    return prepare_site(source, None, "y", holdout, ColumnChoices(**choices))


def moments_of(numbers):
    return moments(np.array(numbers, float), np.arange(len(numbers)), People())


def patients():
    random = np.random.default_rng(1)
    return {
        "PatientID": [f"P-{index // 10}" for index in range(100)],
        "ref": [f"secret-{index}" for index in range(100)],
        "contact": [f"secret{index // 10}@example.org" for index in range(100)],
        "insurance": random.integers(10**8, 10**9, 100),
        "counter": np.arange(700, 800),
        "seen": ["2024-03-04"] * 100,
        "story": [f"secret remark {index}" for index in range(90)] + ["secret, all fine"] * 10,
        "hidden": ["secret"] * 100,
        "ward": ["north"] * 50 + ["South"] * 46 + ["secret ward"] * 4,
        "salary": [*random.normal(50, 5, 99), 987654.0],
        "windfall": [0.0] * 98 + [31337.0, 31337.0],
        "y": ["well"] * 60 + ["ill"] * 38 + ["secret disease"] * 2,
    }


def test_identifiers_free_text_rare_values_and_extremes_stay_at_the_site():
    summary = site_of(patients(), ignore=("hidden",), one_row_each=True).summary
    text = summary_text(summary)
    for private in ("secret", "P-", "2024", "hidden", "9876", "3133"):
        assert private not in text
    columns = {column.name: column for column in summary.columns}
    withheld = {name for name, column in columns.items() if column.kind == "withheld"}
    assert withheld == {"PatientID", "insurance", "counter", "seen"}
    assert columns["ward"].values == ("north", "South")
    assert summary.target.values == ("ill", "well")
    assert columns["salary"].moments.mean == pytest.approx(50, abs=1)
    assert (columns["windfall"].moments.mean, columns["windfall"].moments.deviation) == (0, 0)


def test_the_user_can_vouch_for_a_column_but_rare_values_still_stay():
    summary = site_of(
        patients(), categorical=("patientid", "ref"), include=("counter",), one_row_each=True
    ).summary
    columns = {column.name: column for column in summary.columns}
    assert len(columns["PatientID"].values) == 10
    assert columns["ref"].values == ()
    assert columns["counter"].kind == "number"


@settings(deadline=None, max_examples=60)
@given(st.lists(st.integers(-1000, 1000), min_size=10, max_size=60), st.integers(2000, 10**9))
def test_the_size_of_the_largest_value_changes_nothing(values, largest):
    assert moments_of([*values, largest]) == moments_of([*values, 1001])


@pytest.mark.parametrize("rows", [40, 50, 51, 53, 200])
@pytest.mark.parametrize("values", [(0, 1), (2, 1)])
def test_no_small_count_follows_from_the_summary(rows, values):
    usual, other = values

    def sent(count):
        flags = [other] * count + [usual] * (rows - count)
        gaps = [None] * count + [7] * (rows - count)
        return site_of({"flag": flags, "gaps": gaps, "y": flags}).summary

    for band in (range(5), range(5, 10), range(10, 15)):
        assert len({sent(count) for count in band}) == 1
    assert sent(12).target.moments.mean == pytest.approx(
        usual + (other - usual) * 12 / rows, abs=2.5 / rows
    )


def test_a_rare_third_value_and_a_few_measurements_leave_no_trace():
    def sent(count):
        grades = [1] * 20 + [2] * count + [0] * (40 - count)
        tests = [3.5] * count + [None] * (60 - count)
        return site_of({"grade": grades, "test": tests, "y": [0, 1] * 30}).summary

    assert len({sent(count) for count in range(5)}) == 1


def test_record_numbers_and_dates_stay_whatever_they_are_called():
    random = np.random.default_rng(0)
    days = np.datetime64("2020-01-01") + random.integers(0, 28, 200)
    private = {
        "ascending": np.sort(random.choice(5000, 200, replace=False)),
        "six digits": random.choice(900_000, 200, replace=False) + 100_000,
        "shuffled count": random.permutation(200),
        "packed": [int(f"{day:%Y%m%d}") for day in days.tolist()],
        "day first": [int(f"{day:%d%m%Y}") for day in days.tolist()],
        "sas": [f"{day:%d%b%Y}".upper() for day in days.tolist()],
        "stamp": [f"{day}T00:15:00" for day in days],
        "month": [str(day)[:7] for day in days],
        "visit_date": random.integers(43000, 43050, 200),
    }
    ordinary = {
        "titre": random.choice(["1:40", "1:80", "1:160"], 200),
        "age_at_index_date": random.integers(30, 90, 200),
        "grams": random.normal(3400, 500, 200).round(),
        "platelets": random.normal(250, 40, 200).round() * 1000,
    }
    summary = site_of(private | ordinary | {"y": [0, 1] * 100}, one_row_each=True).summary
    assert {c.name for c in summary.columns if c.kind == "withheld"} == set(private)
    assert {c.name for c in summary.columns if c.values or c.moments} == set(ordinary)


@pytest.mark.parametrize(
    "form",
    ["{} janv. 2021", "{}. März 2021", "2021年3月{}日", "令和3年3月{}日", "Tue Mar {} 2021",
     "{} de enero de 2021", "{}.III.2021", "2021-W0{}", "2021_00{}", "0{} 03 21", "Q{} 2021",
     "{}MAR21:00:15", "٢٠٢١/٣/{}"],
)  # fmt: skip
def test_a_date_stays_however_it_is_spelt_and_however_many_share_it(form):
    days = [form.format(day) for day in (1, 2, 3)] * 40
    site = site_of({"x": days, "y": [0, 1] * 60})
    assert "a date" in site.withheld["x"]


@pytest.mark.parametrize(
    "values",
    [("T1N0M0", "T2N1M0"), ("500 mg", "1000 mg", "2000 mg"), ("18-39", "40-64"), ("HPV-16", "B12")],
)
def test_codes_with_digits_are_not_dates(values):
    site = site_of({"x": values * 60, "y": [0, 1] * 30 * len(values)})
    assert set(site.summary.columns[0].values) == set(values)


def test_a_few_numbers_have_no_moments():
    assert moments_of(range(9)) is None
    with pytest.raises(DataError, match="4 rows to train on"):
        site_of({"x": [1, 2, 3, 4], "y": [0, 1, 0, 1]})


def test_held_out_rows_are_apart_from_training_and_from_the_summary():
    site = site_of(patients() | {"y": [None] * 10 + [0, 1] * 45}, holdout=0.2, one_row_each=True)
    assert sorted([*site.training.rows, *site.held_out.rows]) == list(range(10, 100))
    assert (site.summary.rows, len(site.held_out.rows)) == (72, 18)


def test_a_rare_libsvm_feature_is_not_even_named(tmp_path):
    (tmp_path / "t").write_text("1 1:1\n0 2:1\n" * 10 + "1 4711:1\n")
    site = prepare_site(read(tmp_path / "t", ReadOptions()), None, None, 0, ColumnChoices())
    assert [column.name for column in site.summary.columns] == ["1", "2"]


def test_a_site_s_only_class_may_be_none():
    assert site_of({"x": [1.0] * 6, "y": ["None"] * 6}).summary.target.values == ("None",)


def test_folders_of_splits_are_not_classes(tmp_path):
    for split in ("Train", "test"):
        (tmp_path / split / "cat").mkdir(parents=True)
        (tmp_path / split / "cat" / "1.png").touch()
    with pytest.raises(DataError, match="splits, not classes"):
        prepare_site(read(tmp_path, ReadOptions()), None, None, 0, ColumnChoices())
