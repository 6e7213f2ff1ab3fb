"""Means, deviations and counts that are good enough to scale by and too coarse to invert."""

import math

import numpy as np

from localsgd_client.nocode.column import Indices, Mask, Numbers, all_whole
from localsgd_client.nocode.people import People
from localsgd_common.nocode.schema import MIN_ROWS, Moments

MIN_NUMBERS = 2 * MIN_ROWS
"""The numbers of fewer people than this have no mean that leaves the site."""
_FEW_VALUES = 4
"""With up to so many different values, a mean and a deviation could be solved for their counts."""
_SAMPLE = 1000


def coarse_count(filled: Mask, rows: Indices, people: People) -> int:
    """Count the `rows` that are filled, so that neither this nor the rest is a small count."""
    gaps = rows[~filled]
    if people.count(gaps) < MIN_ROWS:
        return len(rows)
    step = _step(rows, people)
    return len(rows) - max(MIN_ROWS, len(gaps) // step * step)


def _step(rows: Indices, people: People) -> int:
    """Return the number of rows that `MIN_ROWS` people have on average."""
    return round(MIN_ROWS * len(rows) / people.count(rows))


def moments(numbers: Numbers, rows: Indices, people: People) -> Moments | None:
    """Describe the `numbers` of `rows`, none of them missing."""
    if people.count(rows) < MIN_NUMBERS:
        return None
    kept = _without_extremes(numbers, rows, people)
    total, step = len(rows), _step(rows, people)
    numbers, rows = numbers[kept], rows[kept]
    sample = numbers[:: len(numbers) // _SAMPLE + 1]
    if len(np.unique(sample)) <= _FEW_VALUES and len(values := np.unique(numbers)) <= _FEW_VALUES:
        codes = np.searchsorted(values, numbers)
        common = people.sharing(codes, rows) >= MIN_ROWS
        return _from_bands(values[common], np.bincount(codes)[common], total, step)
    # The few people who differ in a column that is nearly constant could be read back too.
    usual = float(np.median(sample))
    if people.count(rows[numbers != usual]) < MIN_ROWS:
        return rounded(usual, 0, usual.is_integer())
    return rounded(float(numbers.mean()), float(numbers.std()), all_whole(numbers))


def _without_extremes(numbers: Numbers, rows: Indices, people: People) -> Mask:
    """One extreme person would dominate both statistics, and could be read back from them."""
    trim = min(MIN_ROWS - 1, people.count(rows) // MIN_NUMBERS)
    lows = highs = numbers
    if people.likeliest:
        persons = people.of(rows)
        lows, highs = np.full(persons.max() + 1, np.inf), np.full(persons.max() + 1, -np.inf)
        np.minimum.at(lows, persons, numbers)
        np.maximum.at(highs, persons, numbers)
    low, high = np.partition(lows, trim)[trim], np.partition(highs, -1 - trim)[-1 - trim]
    return np.asarray((numbers >= low) & (numbers <= high))


def _from_bands(values: Numbers, counts: Indices, total: int, step: int) -> Moments | None:
    """Work from counts in bands of `step` rows, since n times the mean of a flag is its count."""
    if not len(values):
        return None
    if len(values) == 1:
        return rounded(float(values[0]), 0, all_whole(values))
    weights = (counts // step + 0.5) * step
    # The commonest value takes the rest: a band of its own would narrow down the others'.
    weights[counts.argmax()] = 0
    weights[counts.argmax()] = max(total - weights.sum(), step)
    mean = float(np.average(values, weights=weights))
    deviation = math.sqrt(np.average((values - mean) ** 2, weights=weights))
    return rounded(mean, deviation, all_whole(values))


def rounded(mean: float, deviation: float, whole: bool) -> Moments:
    """Keep two digits of the deviation, and the mean to the same place."""
    if not deviation:
        return Moments(mean=mean, deviation=0, whole=whole)
    digits = 1 - math.floor(math.log10(deviation))
    return Moments(mean=round(mean, digits), deviation=round(deviation, digits), whole=whole)
