"""The rules that keep a site's scores and sums from standing for fewer than five people."""

import math
import secrets

import numpy as np

from localsgd_client.nocode.column import Indices, Mask, Numbers
from localsgd_client.nocode.encoding import Inputs
from localsgd_common.nocode.schema import MIN_ROWS, ModelCard
from localsgd_common.nocode.sums import CELLS, Array

_FEW_VALUES = 3
"""A count, a sum and a sum of squares can be solved for the counts of this many values."""
_BLUR = 0.015
"""A standard error goes with the root of the Hessian, and so moves by at most half of this."""


def headcount(persons: Indices) -> int:
    return int(np.count_nonzero(np.bincount(persons)))


def rarest_class(targets: Numbers, persons: Indices) -> int:
    """Count the people of the rarest class that anyone has."""
    classes = np.unique(targets[~np.isnan(targets)])
    return min((headcount(persons[targets == each]) for each in classes), default=0)


def can_be_scored(card: ModelCard, targets: Numbers, persons: Indices) -> bool:
    """With two events, the accuracy would be their count, and the AUC their ranks."""
    people = rarest_class(targets, persons) if len(card.classes) == 2 else headcount(persons)
    return people >= MIN_ROWS


def blurred(cells: Indices, persons: Indices) -> Array:
    """Count rows by cell. Neighbours are merged into groups of five people or more.

    A group shows its size, and roughly its mean and deviation. Put at its mean, it would flatter
    the AUC.
    """
    sizes, order = np.bincount(cells, minlength=CELLS), cells.argsort()
    by_cell = np.split(persons[order], sizes.cumsum()[:-1])
    groups: list[list[int]] = [[]]
    people: set[int] = set()
    for cell in np.flatnonzero(sizes).tolist():
        groups[-1].append(cell)
        people.update(np.unique(by_cell[cell])[:MIN_ROWS].tolist())
        if len(people) >= MIN_ROWS:
            groups.append([])
            people.clear()
    rest, counts = groups.pop(), np.zeros(CELLS)
    for group in groups:
        members = group + rest if group is groups[-1] else group
        rows = np.repeat(members, sizes[members])
        if len(members) <= _FEW_VALUES:
            counts[int(np.quantile(rows, 0.5, method="nearest"))] += len(rows)
            continue
        step = 2.0 ** math.floor(math.log2(rows.std() / 2))
        # An even spread that reaches √3 deviations has the same deviation.
        middle, reach = (round(x / step) * step for x in (rows.mean(), math.sqrt(3) * rows.std()))
        shares = (reach + 0.5 - abs(np.arange(CELLS) - middle)).clip(0, 1)
        counts += len(rows) * shares / shares.sum()
    return counts


def traits(card: ModelCard, inputs: Inputs, targets: Numbers) -> Mask:
    """Mark the rows of each class, and then those of each thing that sets a row apart.

    A matrix has a line for each input. One that rested on one person would spell out their row.
    """
    found = [targets == each for each in range(len(card.classes))]
    start = 0
    for feature in card.features:
        block = inputs[:, start : (start := start + feature.width)]
        found += [*(block != 0).T]  # A missing number is 0, and may have a flag beside it.
        if feature.scaling:
            numbers, given = block[:, 0], block[:, 0] != 0
            usual = np.quantile(numbers[given], 0.5, method="lower") if given.any() else 0
            # The second are so far out that each outweighs the spread of all the sites' rows.
            found += [given & (numbers != usual), np.square(numbers) > card.rows]
        else:
            found.append(~block.any(1))
    return np.column_stack(found)


def holders(traits: Mask, persons: Indices) -> Indices:
    """Count the people who have each trait."""
    return np.array([headcount(persons[rows]) for rows in traits.T])


def veiled(counts: Indices, enough: Indices) -> Array:
    """Put a fresh random number, no smaller, in the place of each count that is `enough`.

    A total then still says whether it is enough. Two exact ones, with and without a rare person,
    would differ by that person's traits and class.
    """
    return np.where(counts < enough, counts, enough + [secrets.randbelow(2**30) for _ in counts])


def blurred_matrix(matrix: Array, seed: int) -> Array:
    """Change a sum of xxᵀ by up to `_BLUR` in each direction, so that no entry is exact.

    One entry may rest on one person, and all its digits would then single out their row. Columns
    that are empty or collinear stay so. One secret `seed` serves all of a site's matrices, since
    fresh noise could be averaged away.
    """
    scale = np.sqrt(matrix.diagonal())
    divisor = np.where(scale > 0, scale, np.inf)
    values, vectors = np.linalg.eigh(matrix / divisor / divisor[:, None], "U")
    root = scale[:, None] * (vectors * np.sqrt(values * (values > 1e-13))) @ vectors.T
    noise = np.random.default_rng(seed).normal(size=matrix.shape)
    noise += noise.T
    noise *= _BLUR / abs(np.linalg.eigvalsh(noise)).max()
    return np.asarray(root @ (np.eye(len(matrix)) + noise) @ root.T)


def without_rare(traits: Mask, persons: Indices) -> Mask:
    """Mark the most rows among which five people or none have each trait."""
    kept: Mask = np.ones(len(persons), bool)
    while (
        leaving := traits[:, holders(traits[kept], persons[kept]) < MIN_ROWS].any(1) & kept
    ).any():
        kept = kept & ~leaving
    return kept
