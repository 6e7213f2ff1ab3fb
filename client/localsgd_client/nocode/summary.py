"""What a site says about its data. Nothing here may reveal the value of a single person."""

import math
import re
from dataclasses import dataclass

import numpy as np

from localsgd_client.nocode.column import Column, Indices
from localsgd_client.nocode.identifiers import could_number_people, reason_to_withhold
from localsgd_client.nocode.images import ImageFiles, Images
from localsgd_client.nocode.moments import coarse_count, moments, rounded
from localsgd_client.nocode.people import People
from localsgd_client.nocode.source import Source, check_size
from localsgd_common.errors import DataError, ProblemsError
from localsgd_common.nocode.schema import (
    MAX_INPUTS,
    MAX_TEXT,
    MAX_VALUES,
    MIN_ROWS,
    ColumnSummary,
    Dictionary,
    ImageSummary,
    Summary,
    column_key,
    value_key,
)

_MAX_CATEGORIES = 100
_MAX_NUMBERED_CLASSES = 20
_MAX_CATEGORY_LENGTH = 60
_IMAGE_SAMPLE = 256
_TREND_SAMPLE, _TREND_PEOPLE, _CLEAR_TREND = 5000, 20, 3.0
_PRIVATE_VALUE = re.compile(r"\S@\S+\.\w|\d{6}|\d{3}[- ]\d{2,3}[- ]\d{4}")


@dataclass(frozen=True)
class ColumnChoices:
    """What the user says about columns, by name."""

    ignore: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    person: tuple[str, ...] = ()
    """The columns that tell people apart, in place of a search for them."""
    one_row_each: bool = False
    """Whether the user vouches that no person has two rows."""


def _chosen(source: Source, target: Column, names: tuple[str, ...]) -> set[Column]:
    """Find the named columns. The target may be kept apart from the others."""
    own = column_key(target.name)
    return {target if column_key(name) == own else source.require(name) for name in names}


def summarise(
    source: Source, target: Column, rows: Indices, people: People, choices: ColumnChoices
) -> tuple[Summary, dict[str, str]]:
    """Describe the training `rows`. Also say, by column, why all its values stay and the remedy."""
    ignored = _chosen(source, target, choices.ignore)
    categorical = _chosen(source, target, choices.categorical)
    vouched = _chosen(source, target, choices.include) | categorical
    first_rows = people.first_rows(np.arange(source.rows))

    def describe(column: Column) -> tuple[ColumnSummary, str | None]:
        if column not in vouched and (reason := looks_like(column, people, first_rows)):
            reason = f"it looks like {reason}; if it is not, use --include"
            return ColumnSummary(name=column.name, kind="withheld"), reason
        if column.kind == "number" and column not in categorical:
            return _describe_numbers(column, rows, people), None
        values, share = _common_values(column, rows, people)
        reason = _reason_to_keep_text(column, rows, values, share, people, column in vouched)
        values = () if reason else _within_limits(column, values)
        return ColumnSummary(name=column.name, kind="text", values=values), reason

    columns, reasons = [], {}
    problems = list(target.parsed[1]) if is_quantity(target) else []
    for column in () if source.images else source.columns.values():
        if column is target or column in ignored:
            continue
        if source.sparse and np.count_nonzero(column.numbers[rows]) < MIN_ROWS:
            continue  # Merely naming it would reveal a rare value.
        if len(column.name) > MAX_TEXT:
            raise DataError(
                f"{source.origin}: the column name `{column.name[:40]}...` is longer than "
                f"{MAX_TEXT} characters"
            )
        try:
            described, reason = describe(column)
        except ProblemsError as error:
            problems += error.problems
            continue
        columns.append(described)
        if reason:
            reasons[column.name] = reason
    if problems:
        raise ProblemsError(problems)
    may_be_classes = target in categorical or source.labels is not None
    # An outcome often follows from a category, which must not make its classes look rare.
    outcome = _describe_target(target, rows, people.without_doubts(), may_be_classes)
    if outcome.values and len(outcome.values) == 2 and not source.sparse:
        sample = people.first_rows(rows)
        sample = sample[:: len(sample) // _TREND_SAMPLE + 1]
        classes = target.labels.positions(outcome.values)[sample]
        columns = [_with_trend(each, source, sample, classes) for each in columns]
    summary = Summary(
        rows=len(rows),
        target=outcome,
        columns=tuple(sorted(columns, key=lambda column: column_key(column.name))),
        sparse=source.sparse,
        images=_describe_images(source, source.images, rows) if source.images else None,
    )
    return summary, reasons


def summarise_under(
    dictionary: Dictionary, source: Source, rows: Indices, people: People
) -> Summary:
    """Describe a table that conforms. Its only text is the dictionary's own names."""
    columns = {
        column.name: ColumnSummary(name=column.name, kind="text")
        if dictionary.columns[column.name].codes
        else _describe_numbers(column, rows, people)
        for column in source.columns.values()
    }
    target = columns.pop(dictionary.target)
    return Summary(rows=len(rows), target=target, columns=tuple(columns.values()))


def looks_like(column: Column, people: People, first_rows: Indices) -> str | None:
    """Say what the column looks like, if the model should do without it."""
    own = people.grouping_by(column)
    if own and own.signs == np.inf:
        return "an identifier"
    if own is None or own.signs < 0 or column.kind != "number":
        return reason_to_withhold(column, first_rows)
    numbers = column.comparable[own.groups.firsts]
    # Visit numbers have equally many rows each, and a file may be sorted by them.
    mere_doubt = people.likeliest not in (None, own) and own.signs <= 1 and own.groups.even
    if not mere_doubt and could_number_people(numbers):
        return "an identifier"
    return reason_to_withhold(column, np.arange(len(column)))


def _describe_numbers(column: Column, rows: Indices, people: People) -> ColumnSummary:
    numbers = column.numbers[rows]
    filled = ~np.isnan(numbers)
    if people.count(having := rows[filled]) < MIN_ROWS:
        return ColumnSummary(name=column.name, kind="empty")
    return ColumnSummary(
        name=column.name,
        kind="number",
        present=coarse_count(filled, rows, people),
        moments=moments(numbers[filled], having, people),
    )


def _with_trend(
    described: ColumnSummary, source: Source, rows: Indices, classes: Indices
) -> ColumnSummary:
    """Add which class has more numbers above the mean, which is what shows swapped codes."""
    if not (described.moments and described.moments.deviation):
        return described
    numbers = source.require(described.name).numbers[rows]
    is_high, filled = numbers > described.moments.mean, ~np.isnan(numbers)
    first, second = (is_high[filled & (classes == each)] for each in (0, 1))
    highs, count = first.sum() + second.sum(), len(first) + len(second)
    if min(len(first), len(second), highs, count - highs) < _TREND_PEOPLE:
        return described
    error = math.sqrt(highs * (count - highs) / count / len(first) / len(second))
    score = (second.mean() - first.mean()) / error
    is_clear = abs(score) > _CLEAR_TREND
    return described.model_copy(update={"trend": int(np.sign(score)) if is_clear else None})


def _reason_to_keep_text(
    column: Column,
    rows: Indices,
    values: tuple[str, ...],
    share: float,
    people: People,
    vouched: bool,
) -> str | None:
    own = people.grouping_by(column)
    if own and not values and own.groups.typical_size > 1:
        remedy = "--person or --one-row-each" if own.signs > 0 else "--categorical"
        return f"each value may be one person's; if not, use {remedy}"
    if not column.labels.keys:
        return None
    if share < 0.5 and _common_values(column, rows, people.without_doubts())[1] >= 0.5:
        doubt = "its rows may be only a few people's; if not, use --person or --one-row-each"
        return None if vouched and values else doubt
    if vouched:
        return None
    if share < 0.5:
        return f"most values belong to fewer than {MIN_ROWS} people; --categorical sends the others"
    if len(values) > _MAX_CATEGORIES or any(
        len(value) > _MAX_CATEGORY_LENGTH or _PRIVATE_VALUE.search(value) for value in values
    ):
        return "it looks like free text or identifiers; if it is not, use --categorical"
    return None


def _describe_target(
    target: Column, rows: Indices, people: People, may_be_classes: bool
) -> ColumnSummary:
    name = target.name[:MAX_TEXT]
    if not is_quantity(target):
        values, share = _common_values(target, rows, people)
        sent = _within_limits(target, values if share >= 0.5 else ())
        return ColumnSummary(name=name, kind="text", values=sent)
    numbers = target.numbers[rows]
    classes = None
    if len(np.unique(numbers)) <= (MAX_VALUES if may_be_classes else _MAX_NUMBERED_CLASSES):
        values, share = _common_values(target, rows, people)
        classes = values if share >= 0.5 else None
    spread = moments(numbers, rows, people)
    return ColumnSummary(
        name=name, kind="number", present=len(rows), moments=spread, values=classes
    )


def is_quantity(target: Column) -> bool:
    """Whether it holds numbers. A site's only class may be "none", which is no missing number."""
    return target.kind == "number" and not np.isnan(target.parsed[0]).all()


def _common_values(column: Column, rows: Indices, people: People) -> tuple[tuple[str, ...], float]:
    """Return the values that enough people share, and the share of filled cells that they cover."""
    labels = column.labels
    rows = rows[labels.codes[rows] >= 0]
    counts = np.bincount(labels.codes[rows])
    common = np.flatnonzero(people.sharing_label(column, rows) >= MIN_ROWS)
    values = sorted((labels.spellings[code] for code in common), key=value_key)
    return tuple(values), counts[common].sum() / max(1, counts.sum())


def _within_limits(column: Column, values: tuple[str, ...]) -> tuple[str, ...]:
    if len(values) > MAX_VALUES or any(len(value) > MAX_TEXT for value in values):
        raise DataError(
            f"column `{column.name}` passes the limit of {MAX_VALUES:,} categories "
            f"of up to {MAX_TEXT} characters"
        )
    return values


def _describe_images(source: Source, images: Images, rows: Indices) -> ImageSummary:
    shape = images.shape
    if math.prod(shape) > MAX_INPUTS:
        raise DataError(f"{source.origin}: an image may hold at most {MAX_INPUTS:,} numbers")
    check_size(source.origin, source.rows, math.prod(shape), table=False)
    pixels = images.load(shape, rows[:: len(rows) // _IMAGE_SAMPLE + 1])
    spread = rounded(float(pixels.mean()), float(pixels.std()), whole=False)
    return ImageSummary(shape=shape, resizable=isinstance(images, ImageFiles), moments=spread)
