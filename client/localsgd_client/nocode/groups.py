"""Groups of rows that share a value, and how far the other columns stay the same within them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from localsgd_client.nocode.column import Column, Indices, Numbers

_SAMPLED_GROUPS = 300
_SAMPLED_ROWS = 4000
_SURPRISE = 16.0  # Chance gives such agreement less than once in e^16 tries.

Pairs = tuple[Indices, Indices]


class Groups:
    """A numbering of rows by group. A row numbered -1 is in none."""

    def __init__(self, codes: Indices) -> None:
        self.codes = codes
        self.sizes = np.bincount(codes + 1)[1:]
        self.count = int(np.count_nonzero(self.sizes))

    @classmethod
    def of(cls, values: NDArray[np.generic]) -> "Groups":
        """Group equal values. NaN is in no group."""
        encoded = pa.array(values, from_pandas=True).dictionary_encode()
        return cls(encoded.indices.fill_null(-1).to_numpy().astype(np.intp))

    @classmethod
    def runs_of(cls, codes: Indices) -> "Groups":
        """Group the rows that follow each other with one code."""
        return cls(np.r_[0, np.cumsum(codes[1:] != codes[:-1])])

    def filled_down(self) -> "Groups":
        """Put each row that is in no group into that of the row above."""
        return Groups(np.cumsum(self.codes >= 0) - 1)

    def split_by(self, other: "Groups") -> "Groups":
        return Groups.of((self.codes + 1) * (len(other.sizes) + 1) + other.codes + 1)

    @cached_property
    def completed(self) -> Indices:
        """The codes, with a group of its own for each row that is in none."""
        loose = self.codes < 0
        return np.where(loose, len(self.sizes) + np.cumsum(loose) - 1, self.codes)

    @cached_property
    def firsts(self) -> Indices:
        """The first row of each group, given that groups are numbered as they appear."""
        return np.flatnonzero(np.diff(np.maximum.accumulate(self.codes), prepend=-1))

    @property
    def repeated(self) -> bool:
        return bool(self.sizes.max(initial=0) > 1)

    @property
    def even(self) -> bool:
        """Whether the sizes differ far less than those of randomly filled groups."""
        return bool(self.sizes.var() < 0.1 * (self.sizes.mean() - 1))

    @property
    def are_headings(self) -> bool:
        """Whether each value is written once, from the first row on, above a run of blanks."""
        blank = self.codes < 0
        followed = np.count_nonzero(blank[1:] & ~blank[:-1])
        return not (blank[0] or self.repeated) and bool(followed > max(2, self.count / 3))

    @cached_property
    def typical_size(self) -> int:
        """The size of the median row's group."""
        sizes = np.sort(self.sizes)
        return int(sizes[np.searchsorted(sizes.cumsum(), sizes.sum() / 2)])

    @property
    def effective_count(self) -> float:
        """The number of equal groups in which two rows would meet as often."""
        return float(self.sizes.sum() ** 2 / np.square(self.sizes).sum())

    @property
    def contiguous(self) -> bool:
        """Whether the rows of a group nearly always follow each other."""
        codes = self.codes[self.codes >= 0]
        returns = np.count_nonzero(codes[1:] != codes[:-1]) + 1 - self.count
        return bool(returns <= 0.1 * min(self.count, len(codes) - self.count))

    def lie_within(self, other: "Groups") -> bool:
        first, second = self.pairs()
        same = np.count_nonzero(other.codes[first] == other.codes[second])
        return bool(same >= 0.95 * len(first))

    def pairs(self, largest: float = np.inf) -> Pairs:
        """Draw pairs of rows, each from one group of at most `largest` rows."""
        random = np.random.default_rng(0)
        eligible = np.flatnonzero((self.sizes > 1) & (self.sizes <= largest))
        if not len(eligible):
            return eligible, eligible
        chosen = np.zeros(len(self.sizes) + 1, dtype=np.bool_)
        chosen[eligible[:: len(eligible) // _SAMPLED_GROUPS + 1]] = True
        rows = np.flatnonzero(chosen[self.codes])
        rows = random.choice(rows, min(len(rows), _SAMPLED_ROWS), replace=False)
        rows = rows[np.argsort(self.codes[rows], kind="stable")]
        same = self.codes[rows[1:]] == self.codes[rows[:-1]]
        return rows[1:][same], rows[:-1][same]


class Constancy:
    """Measures how much more often than by chance each column is equal in pairs of rows."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._values = [column.comparable for column in columns]
        first, second = np.random.default_rng(0).integers(len(columns[0]), size=(2, _SAMPLED_ROWS))
        equal, filled = self._count((first, second))
        self.chance = (equal + 1) / (filled + 2)

    def within(self, pairs: Pairs, least_surprise: float = _SURPRISE) -> Numbers:
        """Return, by column, 1 if always equal, down to 0 if chance could explain it."""
        equal, filled = self._count(pairs)
        share, chance = equal / np.maximum(filled, 1), self.chance
        surprise = equal * np.log(np.maximum(share, 1e-9) / chance)
        surprise += (filled - equal) * np.log(np.maximum(1 - share, 1e-9) / (1 - chance))
        telling = (share > chance) & (surprise > least_surprise) & (chance < 0.9)
        return np.where(telling, (share - chance) / (1 - chance), 0.0)

    def along(self, rows: Indices) -> Numbers:
        """Return the same for neighbours among `rows`, however few they are."""
        step = len(rows) // _SAMPLED_ROWS + 1
        equal, filled = self._count((rows[1::step], rows[:-1:step]))
        return (equal / np.maximum(filled, 1) - self.chance) / (1 - self.chance)

    def _count(self, pairs: Pairs) -> tuple[Numbers, Numbers]:
        first, second = (np.array([values[rows] for values in self._values]) for rows in pairs)
        return (first == second).sum(1), (~np.isnan(first + second)).sum(1)
