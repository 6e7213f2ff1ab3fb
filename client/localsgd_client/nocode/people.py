"""The people behind a table's rows, so that a site can count them and hold them out whole."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from localsgd_client.nocode.column import Column, Indices, Mask, Numbers
from localsgd_client.nocode.groups import Groups
from localsgd_common.errors import DataError
from localsgd_common.nocode.schema import MIN_ROWS

FEW_ROWS = 50
"""A group of up to this many rows is the size of a person."""
RARE_ROWS = (MIN_ROWS - 1) * FEW_ROWS
"""A value with up to this many rows could belong to too few people."""


@dataclass(frozen=True, eq=False)
class Grouping:
    """Rows that agree in `key`, and so may be one person's."""

    key: tuple[Column, ...]
    groups: Groups
    signs: float
    """How many things point to people, besides the groups' number and size. A doubt has −1."""

    @property
    def names(self) -> str:
        return ", ".join(f"`{column.name}`" for column in self.key)


@dataclass(frozen=True)
class People:
    """The people of a table. Without any grouping, each row is one."""

    likeliest: Grouping | None = None
    """What rows are held out by."""
    possible: tuple[Grouping, ...] = ()
    """All groupings, the likeliest included. A value must be common under each of them."""
    varied: tuple[Column, ...] = ()
    """Columns such as age, in which five people would hardly have under five values."""
    is_stated: bool = False
    """Whether the user has said who they are."""
    unvouched: frozenset[Column] = frozenset()
    """If the people may be few: the columns of which the user has said nothing."""
    seem_few: bool = False
    """Whether some value's rows are as alike as one person's, in a table that is small."""

    def of(self, rows: Indices) -> Indices:
        """Number the person of each row."""
        return self.likeliest.groups.completed[rows] if self.likeliest else rows

    def count(self, rows: Indices) -> int:
        return int(np.count_nonzero(np.bincount(self.of(rows)))) if self.likeliest else len(rows)

    def first_rows(self, rows: Indices) -> Indices:
        """Return each person's first row, in the file's order."""
        if not self.likeliest:
            return rows
        return rows[np.sort(np.unique(self.of(rows), return_index=True)[1])]

    def sharing(self, codes: Indices, rows: Indices) -> Indices:
        """Count the people who have each code, given the codes of `rows`."""
        counts = np.bincount(codes)
        for grouping in self.possible:
            groups = grouping.groups
            # A row whose key was left blank may be anyone's, unless blank is the rule.
            persons = (
                groups.codes + 1 if groups.sizes.sum() > len(groups.codes) / 2 else groups.completed
            )
            counts = np.minimum(counts, _distinct(persons[rows], codes, len(counts)))
        return np.minimum(counts, self._sharing_by_likeness(codes, rows, counts >= MIN_ROWS))

    def sharing_label(self, column: Column, rows: Indices) -> Indices:
        """Do the same for a column's labels, given the `rows` that have one."""
        labels = column.labels
        codes = labels.codes[rows]
        counts = self.sharing(codes, rows)
        if column not in self.unvouched or not np.ptp(labels.codes):  # A constant is the site's.
            return counts
        # Each stretch of one label may be a single person's.
        stretches = np.bincount(codes[np.diff(codes, prepend=-1) != 0])
        bound = np.minimum(counts, 1 if self.seem_few else stretches)
        return np.where(np.bincount(codes) <= RARE_ROWS, bound, counts)

    def _sharing_by_likeness(self, codes: Indices, rows: Indices, common: Mask) -> Indices:
        """Bound the people of each rare code: ten rows with one age may be one person's."""
        counts = np.bincount(codes)
        rare = (common & (counts <= RARE_ROWS))[codes]
        for column in self.varied if rare.any() else ():
            values = Groups.of(column.comparable[rows[rare]]).completed
            different = _distinct(values, codes[rare], len(counts))
            few = (different > 0) & (different < MIN_ROWS)
            if few.any() and not _follows(column.comparable[rows], codes):
                counts = np.where(few, np.minimum(counts, different), counts)
        return counts

    def grouping_by(self, column: Column) -> Grouping | None:
        """Return the grouping that this column makes by itself, if there is one."""
        return next((each for each in self.possible if each.key == (column,)), None)

    def without_doubts(self) -> "People":
        return People(self.likeliest, (self.likeliest,) if self.likeliest else ())


def _distinct(values: Indices, codes: Indices, size: int) -> Indices:
    """Count the different values that go with each code below `size`."""
    pairs = pa.array(values * size + codes).unique().to_numpy()
    return np.bincount(pairs % max(1, size), minlength=size)


def _follows(values: Numbers, codes: Indices) -> bool:
    """Whether the values follow from all codes, common ones too, as a county does from a town."""
    first, second = Groups(codes).pairs()
    return bool(np.mean(np.abs(values[first] - values[second]) > 0) < 0.05)


def people_by(key: Sequence[Column]) -> People:
    """Take the user's word for the columns that tell people apart."""
    groups = Groups.of(key[0].comparable)
    if not groups.count:
        raise DataError(f"--person names `{key[0].name}`, but that column is empty")
    if groups.are_headings:
        groups = groups.filled_down()
    else:
        for column in key[1:]:
            groups = groups.split_by(Groups.of(column.comparable))
    grouping = Grouping(tuple(key), groups, np.inf)
    return People(grouping, (grouping,), is_stated=True)
