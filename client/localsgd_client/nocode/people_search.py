"""Which rows of a table may belong to one person, judged by its structure.

A person's rows repeat that person's number, name or birth date. So a column may tell people apart
if other columns stay the same within its values, if each value's rows lie together, or if it has
many values with few rows each. Without such a column, people show as stretches of rows in which
several columns stay the same, or as combinations of values that recur far too often for chance.

The structure cannot prove any of this, so every such grouping is kept, and a value counts as
shared by as many people as the strictest of them allows.
"""

from collections.abc import Iterator
from functools import cache, cached_property
from itertools import filterfalse

import numpy as np

from localsgd_client.nocode.column import Column, Mask, Numbers
from localsgd_client.nocode.groups import Constancy, Groups
from localsgd_client.nocode.identifiers import (
    are_serial_codes,
    are_spread_evenly,
    could_number_people,
    names_a_person,
)
from localsgd_client.nocode.people import FEW_ROWS, RARE_ROWS, Grouping, People
from localsgd_client.nocode.source import Source
from localsgd_common.nocode.schema import MIN_ROWS, column_key
from localsgd_common.nocode.words import AGE

_SEVERAL_GROUPS, _MANY_GROUPS = 4, 7  # Effective counts: people's rows are rarely even.
_CROWD = 25
"""So many groups are better taken for people than for categories, even on weak evidence."""
_CONSTANT = 0.95  # Real files have typing errors.
_PARTLY = 0.25  # And two people may share a birth year, or a town.
_MAX_NUMBER_COLUMNS = 100
_MAX_TEXT_COLUMNS = 300
_SCREENED_ROWS = 20_000
_SMALL_TABLE = 20 * FEW_ROWS
_ALIKE = 5.0  # Chance gives such agreement less than once in e^5 tries.
_STARTS = 3
_LONGEST_KEY = 8


def find_people(source: Source, target: Column, vouched: set[Column]) -> People:
    """Search all columns, ignored ones too. `vouched` ones are not suspected for size alone."""
    columns = [column for column in source.columns.values() if column is not target]
    if source.images or source.sparse or not columns:
        return People()
    search = _Search(columns, vouched)
    found: dict[bytes, Grouping] = {}
    for grouping in sorted(
        filterfalse(_is_weight, search.groupings()), key=lambda each: -each.signs
    ):
        # Groups are numbered as they first appear, so equal groupings have equal codes.
        found.setdefault(grouping.groups.codes.tobytes(), grouping)
    possible = tuple(found.values())

    def people(likeliest: Grouping | None) -> People:
        if search.shows_a_crowd(likeliest):
            return People(likeliest, possible, search.varied())
        unvouched, few = frozenset(columns) - vouched, search.seem_few()
        return People(likeliest, possible, search.varied(), unvouched=unvouched, seem_few=few)

    if not (likely := [grouping for grouping in possible if _is_likely(grouping)]):
        return people(None)
    best = likely[0]
    around = [each for each in possible if best.groups.lie_within(each.groups)]
    if best.signs >= 2 and best.groups.effective_count >= _CROWD:
        # Once the people are plain to see, a drug that changes between their rows is no person.
        possible = tuple(
            each
            for each in possible
            if each.signs > 0 or each.groups.count > best.groups.count or each in around
        )
    # Admissions lie within patients, and it is the patients who must be held out whole. Nearly
    # as many groups are not another level, but people who share a birthday.
    wider = [
        each
        for each in around
        if each.signs > 1
        and each in likely
        and each.groups.count < 0.7 * best.groups.count
        and each.groups.typical_size <= RARE_ROWS
    ]
    return people(min(wider, key=lambda each: each.groups.count, default=best))


def _is_likely(grouping: Grouping) -> bool:
    """Whether to hold rows out by it. Few groups and large groups each call for another sign."""
    groups = grouping.groups
    few, large = groups.effective_count < _CROWD, groups.typical_size > FEW_ROWS
    return grouping.signs >= 2 * few + large


def _is_weight(grouping: Grouping) -> bool:
    """Survey weights repeat a little and go with sex, but lie far apart and bunch up."""
    column, groups = grouping.key[0], grouping.groups
    is_weak = grouping.signs <= 2 and max(RARE_ROWS, len(column) / 2) < groups.count
    if column.kind != "number" or not is_weak or np.isnan(numbers := column.comparable).any():
        return False
    return bool(np.ptp(numbers) >= 10 * groups.count and not are_spread_evenly(numbers))


class _Search:
    """One table's columns, and the ways in which people show in them."""

    def __init__(self, columns: list[Column], vouched: set[Column]) -> None:
        # Wide tables begin with what describes the person.
        texts = [column for column in columns if column.kind != "number"][:_MAX_TEXT_COLUMNS]
        numbers = [column for column in columns if column.kind == "number"][:_MAX_NUMBER_COLUMNS]
        searched = {*texts, *numbers}
        self._columns = [c for c in columns if c in searched or names_a_person(c.name)]
        self._dates = {i for i, column in enumerate(self._columns) if column.kind == "date"}
        self._vouched = vouched
        self._constancy = Constancy(self._columns)
        self._groups = cache(lambda index: Groups.of(self._columns[index].comparable))

    def groupings(self) -> Iterator[Grouping]:
        worthwhile = [index for index in range(len(self._columns)) if self._worth_grouping(index)]
        repeating = [index for index in worthwhile if self._groups(index).repeated]
        alone = [grouping for index in repeating if (grouping := self._alone(index))]
        yield from alone
        yield from self._headed_blocks()
        for index in filter(self._is_doubtful, repeating):
            yield Grouping((self._columns[index],), self._groups(index), -1)
        if any(grouping.signs > 2 for grouping in alone):
            return
        # A column that runs on by itself says little, if others do so together.
        stretches = list(self._stretches())
        yield from [each for each in stretches if each.signs] or stretches
        starts = sorted(repeating, key=lambda index: -self._promise(index))[:_STARTS]
        yield from filter(None, map(self._together, starts))

    def varied(self) -> tuple[Column, ...]:
        """Return the columns in which two rows are seldom equal."""
        seldom = max(0.1, 3 / len(self._columns[0]))
        return tuple(
            c for c, p in zip(self._columns, self._constancy.chance, strict=True) if p < seldom
        )

    def shows_a_crowd(self, likeliest: Grouping | None) -> bool:
        """Whether the table has many groups of rows, many ages, or a named identifier's values."""
        if likeliest and likeliest.signs and likeliest.groups.count >= _CROWD:
            return True
        return any(
            self._groups(index).count >= min(_CROWD, len(column) / 2)
            for index, column in enumerate(self._columns)
            if AGE.fullmatch(column_key(column.name)) or names_a_person(column.name)
        )

    def seem_few(self) -> bool:
        """Whether a small table has a value whose few rows agree elsewhere, as one person's do.

        Among many different words, some would by chance. A tiny table can show nothing.
        """
        columns = self._columns
        if len(columns[0]) > _SMALL_TABLE:
            return False
        groups = [self._groups(index) for index in range(len(columns))]
        if any(
            c.kind == "text" and g.count >= _CROWD for c, g in zip(columns, groups, strict=True)
        ):
            return False
        if len(columns[0]) < FEW_ROWS:
            return True
        codes = np.column_stack([each.codes + 1 for each in groups])
        sizes = np.column_stack([np.bincount(each)[each] for each in codes.T])
        for column, own in zip(columns, groups, strict=True):
            if column.kind == "number" or column in self._vouched:
                continue
            for code in np.flatnonzero((own.sizes >= 3) & (own.sizes <= FEW_ROWS)):
                first, *others = np.flatnonzero(own.codes == code)
                agree = (codes[others] == codes[first]).all(0) & (codes[first] > 0)
                agree &= sizes[first] > own.sizes[code]  # A label agrees with its own code.
                chance = np.log(sizes[first, agree] / len(codes)).sum() * len(others)
                if chance < -_ALIKE:
                    return True
        return False

    def _is_doubtful(self, index: int) -> bool:
        """Whether another column tends to stay the same within this one's small groups.

        A small table cannot prove more. Chance does this only where few rows share a value, and
        then such a grouping holds little back.
        """
        column, groups = self._columns[index], self._groups(index)
        if column in self._vouched or groups.count < 3:
            return False
        rare = groups.sizes[groups.sizes <= RARE_ROWS]
        is_list = column.kind != "number" and len(rare) > _MANY_GROUPS
        # A rare town has a few people, and so is only partly of one sex.
        if is_list and 4 * rare.sum() >= len(column):
            return bool((self._within_rare(groups)[~self._implied_by(index)] >= _PARTLY).any())
        if len(column) > _SMALL_TABLE or groups.typical_size > FEW_ROWS:
            return False
        constancy = self._constancy.within(groups.pairs(), least_surprise=2)
        constancy[index] = 0
        constancy[self._follows(index)] = 0
        if groups.count < MIN_ROWS:  # That would hold back every category, so it takes two.
            return bool(np.count_nonzero(constancy >= 2 * _PARTLY) >= 2)
        return bool(constancy.max() >= (_PARTLY if column.kind == "number" else 2 * _PARTLY))

    def _worth_grouping(self, index: int) -> bool:
        """Spare a large table the grouping of measurements that a sample shows to be no key."""
        column = self._columns[index]
        if len(column) <= _SCREENED_ROWS or column.kind != "number" or names_a_person(column.name):
            return True
        rows = np.random.default_rng(0).choice(len(column), _SCREENED_ROWS, replace=False)
        first, second = Groups.of(column.comparable[rows]).pairs()
        constancy = self._constancy.within((rows[first], rows[second]))
        constancy[index] = 0
        return bool(constancy.max() > 0.3 or self._runs_on[index] > 0.3)

    def _alone(self, index: int) -> Grouping | None:
        """Return the column's groups, if they could be people."""
        column, groups = self._columns[index], self._groups(index)
        if names_a_person(column.name):
            return Grouping((column,), groups, np.inf)
        small = groups.typical_size <= FEW_ROWS
        few = groups.effective_count < (_SEVERAL_GROUPS if small else _MANY_GROUPS)
        if few and not small and not self._dates:
            return None
        constant = self._constancy.within(groups.pairs()) >= _CONSTANT
        traits = [
            each for each in np.flatnonzero(constant & ~self._follows(index)) if each != index
        ]
        # A table may be sorted by age, or have equally many rows for each year.
        labels = column.kind != "number" or could_number_people(column.comparable[groups.firsts])
        is_sorted = labels and self._runs_on[index] > 0 and groups.contiguous
        contiguous = is_sorted and column not in self._vouched
        signs = len(traits) + int(contiguous)
        if few:
            # As few as the arms of a trial, which have a code and a label too, but no birthday.
            dated = not self._dates.isdisjoint(traits)
            suspect = len(traits) >= 2 and (dated or (small and groups.count > 2))
            suspect |= small and labels and self._could_be_people(column, groups)
        elif small:
            suspect = signs > 0 or (labels and self._could_be_people(column, groups))
        else:
            # A trait that many groups share, such as sex, is more than the category's own code.
            shared = any(2 * self._groups(each).count < groups.count for each in traits)
            suspect = (
                len(traits) >= 2 or contiguous or (shared and groups.typical_size <= RARE_ROWS)
            )
            suspect |= column not in self._vouched and are_serial_codes(column)
        return Grouping((column,), groups, signs) if suspect else None

    def _could_be_people(self, column: Column, groups: Groups) -> bool:
        """Whether small groups are suspect for their number alone."""
        # One or two long stays can fill most of a small site's rows. So can an amount's zeros.
        is_tiny = groups.sizes.max() <= FEW_ROWS and (
            column.kind != "number" or column.comparable.all()
        )
        many = (groups.count if is_tiny else groups.effective_count) >= _MANY_GROUPS
        if column in self._vouched:
            return False
        if column.kind != "number":
            return many or groups.count >= 2 * _MANY_GROUPS
        return many and ((groups.even and groups.count >= _CROWD) or _are_far_apart(column, groups))

    def _follows(self, index: int) -> Mask:
        """Find the columns that follow from a number, as age band and birth year do from age."""
        column = self._columns[index]
        if column.kind != "number":
            return np.zeros(len(self._columns), dtype=np.bool_)
        rows = self._groups(index).firsts
        rows = rows[np.argsort(column.comparable[rows])]
        follows = self._constancy.along(rows) >= 0.6
        if not could_number_people(column.comparable[rows]):
            for place, other in enumerate(self._columns):
                steps = np.diff(other.comparable[rows[:_SCREENED_ROWS]])
                follows[place] |= other.kind == "number" and (
                    (steps > 0).all() or (steps < 0).all()
                )
        return follows

    def _headed_blocks(self) -> Iterator[Grouping]:
        """Find people whose details are written in their first row only."""
        blanks = [np.isnan(column.comparable[:_SCREENED_ROWS]) for column in self._columns]
        for index, (column, blank) in enumerate(zip(self._columns, blanks, strict=True)):
            beginning = Groups.of(column.comparable[:_SCREENED_ROWS])
            if not (beginning.are_headings and (groups := self._groups(index)).are_headings):
                continue
            alike = sum(np.array_equal(blank, other) for other in blanks)
            if column.kind != "number" or could_number_people(column.comparable[groups.firsts]):
                yield Grouping((column,), groups.filled_down(), alike - 1)

    def _stretches(self) -> Iterator[Grouping]:
        """Find stretches of rows at whose ends several columns change at once, or one of text."""
        for index in np.flatnonzero(self._runs_on >= 0.2)[: 2 * _LONGEST_KEY]:
            runs = Groups.runs_of(self._groups(index).codes)
            if runs.effective_count < _MANY_GROUPS or runs.typical_size > RARE_ROWS:
                continue
            traits = self._constancy.within(runs.pairs()) >= 0.9
            traits &= self._constancy.along(runs.firsts) < 0.6
            traits &= ~self._implied_by(index)
            if traits.any():
                key = sorted([index, *np.flatnonzero(traits)])
                for trait in key:  # Neighbours may share one trait, but hardly all.
                    runs = runs.split_by(Groups.runs_of(self._groups(trait).codes))
                yield Grouping(tuple(self._columns[each] for each in key), runs, len(key))
            elif self._columns[index].kind != "number" and runs.count > self._groups(index).count:
                yield Grouping((self._columns[index],), runs, 0)

    def _implied_by(self, index: int) -> Mask:
        """A code says nothing new about its label, nor a town about its county."""
        implied = self._constancy.within(self._groups(index).pairs()) >= _CONSTANT
        implied[index] = True
        return implied | self._follows(index)

    def _promise(self, index: int) -> float:
        """Measure how far the other columns stay the same within this one's rare values."""
        return float(np.delete(self._within_rare(self._groups(index)), index).sum())

    def _within_rare(self, groups: Groups) -> Numbers:
        """Return each column's constancy within the small groups, if there are several."""
        rare = np.count_nonzero((groups.sizes > 1) & (groups.sizes <= RARE_ROWS))
        return self._constancy.within(groups.pairs(RARE_ROWS)) * (rare >= _SEVERAL_GROUPS)

    def _together(self, start: int) -> Grouping | None:
        """Split a column's groups by whichever column is most constant in them, again and again.

        Among people, each split leaves the remaining columns more constant, until they are wholly.
        """
        key, groups, convinced = [start], self._groups(start), False
        implied = np.zeros(len(self._columns), dtype=np.bool_)
        while len(key) < _LONGEST_KEY:
            implied |= self._implied_by(key[-1])
            constancy = np.where(implied, 0, self._within_rare(groups))
            best = int(constancy.argmax())
            settled = convinced and groups.typical_size <= FEW_ROWS
            if constancy[best] < (0.8 if settled else 0.1):
                break
            convinced |= bool(constancy[best] >= 0.6)
            key.append(best)
            groups = groups.split_by(self._groups(best))
        # Related categories recur too, but a few of their combinations take most of the rows.
        lopsided = groups.effective_count < max(_MANY_GROUPS, 0.35 * groups.count)
        if not convinced or lopsided or not 1 < groups.typical_size <= 2 * FEW_ROWS:
            return None
        return Grouping(tuple(self._columns[index] for index in key), groups, len(key) - 1)

    @cached_property
    def _runs_on(self) -> Numbers:
        """How constant each column is from one row to the next."""
        rows = np.arange(1, len(self._columns[0]))
        if len(rows) > _SCREENED_ROWS:  # At random, since a stride could match the rows a person.
            rows = np.random.default_rng(0).choice(rows, _SCREENED_ROWS)
        return self._constancy.within((rows - 1, rows))


def _are_far_apart(column: Column, groups: Groups) -> bool:
    """Whether numbers repeat although they are too far apart to meet by chance."""
    steps = np.diff(np.sort(column.comparable[groups.firsts])).clip(max=2**53).astype(np.int64)
    return bool(groups.typical_size > 1 and np.median(steps) > 20 * np.gcd.reduce(steps))
