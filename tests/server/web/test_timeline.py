"""Who holds the run up."""

import random

import pytest

from localsgd_server.web.timeline import find_holdup, make_timeline
from support.fake_run import FakeRun


def rounds_of(folder, seconds, *, noise=0.2, seed=0, count=12, idle=0.0, doubling=False):
    """Each site computes for its `seconds`, give or take `noise` of that."""
    folder.mkdir(exist_ok=True)
    run, draw = FakeRun(folder, [f"s{index}" for index in range(len(seconds))]), random.Random(seed)
    run.history.close()
    records = []
    for round in range(1, count + 1):
        scale = 2**round if doubling else 1
        run.compute_seconds = [scale * s * draw.uniform(1 - noise, 1 + noise) for s in seconds]
        records.append(run.record(round, seconds=max(run.compute_seconds) + 0.05 + idle))
    return records


@pytest.mark.parametrize(("sites", "count"), [(2, 12), (3, 12), (18, 12), (3, 1), (3, 3)])
def test_nobody_is_blamed_among_equal_sites(tmp_path, sites, count):
    for seed in range(30):
        timeline = make_timeline(rounds_of(tmp_path, [10] * sites, seed=seed, count=count))
        assert timeline.summary == "No site is steadily slower than the others."


@pytest.mark.parametrize("doubling", [False, True])
@pytest.mark.parametrize(
    "seconds", [[10] * 15 + [30] * 3, [10, 10, 30], [10, 30], [10, 30, 30], [10] * 200 + [30]]
)
def test_slow_sites_are_named_with_what_they_cost(tmp_path, seconds, doubling):
    holdup = find_holdup(rounds_of(tmp_path, seconds, noise=0.1, doubling=doubling))
    slow = {f"s{index}": 3 for index, own in enumerate(seconds) if own == 30}
    assert holdup.slow == pytest.approx(slow, rel=0.15)
    assert holdup.saving == pytest.approx(2 / 3, abs=0.08)


def test_a_lag_that_does_not_matter_is_not_blamed(tmp_path):
    assert not find_holdup(rounds_of(tmp_path, [10, 10, 10.3], noise=0)).slow
    assert not find_holdup(rounds_of(tmp_path, [1, 1, 3], idle=100)).slow
    one_stall = (
        rounds_of(tmp_path, [10, 10, 10], count=11) + rounds_of(tmp_path, [10, 10, 900])[-1:]
    )
    assert not find_holdup(one_stall).slow


def test_the_summary_names_slow_and_missing_sites(tmp_path):
    records = rounds_of(tmp_path, [0.95] * 15 + [2.95, 3.95, 2.45], noise=0)
    records[-1].missing, records[-2].rejected = ["gone"], {"gone": "wild"}
    assert make_timeline(records).summary == (
        "s16 (4.0×), s15 (3.0×) and s17 (2.5×) take longer than a typical site. "
        "At the pace of the others, rounds would be 75% shorter. "
        "Rounds missed, of the last 12: gone (2)."
    )
    assert make_timeline([]).summary == make_timeline(rounds_of(tmp_path, [1])).summary == ""


def test_a_slow_site_that_has_gone_holds_nothing_up(tmp_path):
    records = rounds_of(tmp_path, [10, 10, 30], noise=0)
    for record in records[8:]:
        record.clients.pop()
    records[8].missing = ["s2"]
    assert make_timeline(records).summary == (
        "No site is steadily slower than the others. Not taking part: s2 (since round 9)."
    )
