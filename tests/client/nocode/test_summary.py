"""What a site sends says nothing of any single row."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localsgd_client.nocode.agreement import summary_text
from localsgd_client.nocode.readers import from_arrow, read
from localsgd_client.nocode.site import prepare_site
from localsgd_client.nocode.source import ReadOptions
from localsgd_client.nocode.summary import ColumnChoices, moments
from localsgd_common.errors import DataError


def site_of(columns, holdout=0.0, **choices):
    source = from_arrow("t", pa.table(columns), ReadOptions())
    return prepare_site(source, None, "y", holdout, ColumnChoices(**choices))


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
    summary = site_of(patients(), ignore=("hidden",)).summary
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
    summary = site_of(patients(), categorical=("patientid", "ref"), include=("counter",)).summary
    columns = {column.name: column for column in summary.columns}
    assert len(columns["PatientID"].values) == 10
    assert columns["ref"].values == ()
    assert columns["counter"].kind == "number"


@settings(deadline=None, max_examples=60)
@given(st.lists(st.integers(-1000, 1000), min_size=10, max_size=60), st.integers(2000, 10**9))
def test_the_size_of_the_largest_value_changes_nothing(values, largest):
    assert moments(np.array([*values, largest], float)) == moments(np.array([*values, 1001.0]))


def test_a_few_numbers_have_no_moments():
    assert moments(np.arange(9.0)) is None
    with pytest.raises(DataError, match="4 rows to train on"):
        site_of({"x": [1, 2, 3, 4], "y": [0, 1, 0, 1]})


def test_held_out_rows_are_apart_from_training_and_from_the_summary():
    site = site_of(patients() | {"y": [None] * 10 + [0, 1] * 45}, holdout=0.2)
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
