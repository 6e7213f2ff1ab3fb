"""What a site says about its data. Nothing here may reveal the value of a single row."""

import logging
import math
import re
from dataclasses import dataclass

import numpy as np

from localsgd_client.nocode.column import Column, Indices, Numbers
from localsgd_client.nocode.images import ImageFiles, Images
from localsgd_client.nocode.source import Source, check_size
from localsgd_common.errors import DataError
from localsgd_common.nocode.schema import (
    MAX_INPUTS,
    MAX_TEXT,
    MAX_VALUES,
    MIN_ROWS,
    ColumnSummary,
    ImageSummary,
    Moments,
    Summary,
    column_key,
    value_key,
)

MIN_NUMBERS = 2 * MIN_ROWS
"""Fewer numbers than this have no mean that leaves the site."""
_MAX_CATEGORIES = 100
_MAX_NUMBERED_CLASSES = 20
_MAX_CATEGORY_LENGTH = 60
_IMAGE_SAMPLE = 256

_PERSON = "(patient|subject|participant|customer|client|user|person|employee|record|case|account)"
_PRIVATE_NAME = re.compile(
    r"(.*_)?(id|identifier|uuid|guid|mrn|ssn|e_?mail|(tele)?phone|address"
    r"|surname|(first|last|full|given|family)_?name|notes?|comments?|remarks?)"
    r"|id_.*|name|index|row|unnamed:_\d+"
    rf"|(phone|social_security|passport|serial)_?(number|no)|{_PERSON}_?(id|name|no|nr|number|code)"
    r"|patient|participant|user|customer"
)
# A spreadsheet may have turned the dates into serial numbers.
_DATE_NAME = re.compile(r"(?!.*_to_date$)(.*_)?(date|datetime|timestamp|dob|birthdate)|date_.*")
_PRIVATE_VALUE = re.compile(r"\S@\S+\.\w|\d{6}|\d{3}[- ]\d{2,3}[- ]\d{4}")

_log = logging.getLogger("localsgd")


@dataclass(frozen=True)
class ColumnChoices:
    """What the user says about columns, by name."""

    ignore: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()


def summarise(source: Source, target: Column, rows: Indices, choices: ColumnChoices) -> Summary:
    """Describe the training `rows`."""

    def named(names: tuple[str, ...]) -> set[Column]:
        own = column_key(target.name)
        return {target if column_key(name) == own else source.require(name) for name in names}

    ignored, categorical = named(choices.ignore), named(choices.categorical)
    vouched = named(choices.include) | categorical
    columns = []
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
        if column not in vouched and (reason := _reason_to_withhold(column)):
            _log.warning(
                "`%s` looks like %s, so it stays here and the model leaves it out; "
                "--include overrides that",
                column.name,
                reason,
            )
            columns.append(ColumnSummary(name=column.name, kind="withheld"))
        else:
            columns.append(_describe(column, rows, column in categorical, column in vouched))
    return Summary(
        rows=len(rows),
        target=_describe_target(target, rows, target in categorical or source.labels is not None),
        columns=tuple(sorted(columns, key=lambda column: column_key(column.name))),
        sparse=source.sparse,
        images=_describe_images(source, source.images, rows) if source.images else None,
    )


def _reason_to_withhold(column: Column) -> str | None:
    key = column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column.name))  # PatientID is two words.
    if _PRIVATE_NAME.fullmatch(key):
        return "an identifier or a personal note"
    if column.kind == "date" or _DATE_NAME.fullmatch(key):
        return "a date"
    if column.kind == "number" and len(column) >= 20:
        numbers = column.numbers
        if (np.diff(numbers) == 1).all():
            return "a row number"
        low, high = numbers.min(), numbers.max()
        same_length = low >= 1e8 and int(math.log10(low)) == int(math.log10(high))
        if same_length and not (numbers % 1).any() and (numbers % 10).any():
            return "an identifier"
    return None


def _describe(column: Column, rows: Indices, categorical: bool, vouched: bool) -> ColumnSummary:
    if column.kind == "number" and not categorical:
        numbers = column.numbers[rows]
        numbers = numbers[~np.isnan(numbers)]
        if not len(numbers):
            return ColumnSummary(name=column.name, kind="empty")
        return ColumnSummary(
            name=column.name, kind="number", present=len(numbers), moments=moments(numbers)
        )
    values, share = _common_values(column, rows)
    if not vouched and (
        share < 0.5
        or len(values) > _MAX_CATEGORIES
        or any(len(v) > _MAX_CATEGORY_LENGTH or _PRIVATE_VALUE.search(v) for v in values)
    ):
        _log.warning(
            "`%s` looks like free text or identifiers, so none of its values are sent; "
            "--categorical overrides that",
            column.name,
        )
        values = ()
    return ColumnSummary(name=column.name, kind="text", values=_within_limits(column, values))


def _describe_target(target: Column, rows: Indices, may_be_classes: bool) -> ColumnSummary:
    name = target.name[:MAX_TEXT]
    if not is_quantity(target):
        values, share = _common_values(target, rows)
        sent = _within_limits(target, values if share >= 0.5 else ())
        return ColumnSummary(name=name, kind="text", values=sent)
    numbers = target.numbers[rows]
    classes = None
    if len(np.unique(numbers)) <= (MAX_VALUES if may_be_classes else _MAX_NUMBERED_CLASSES):
        values, share = _common_values(target, rows)
        classes = values if share >= 0.5 else None
    return ColumnSummary(
        name=name, kind="number", present=len(rows), moments=moments(numbers), values=classes
    )


def is_quantity(target: Column) -> bool:
    """Whether it holds numbers. A site's only class may be "none", which is no missing number."""
    return target.kind == "number" and not np.isnan(target.numbers).all()


def _common_values(column: Column, rows: Indices) -> tuple[tuple[str, ...], float]:
    """Return the values that enough rows share, and the share of filled cells that they cover."""
    labels = column.labels
    codes = labels.codes[rows]
    counts = np.bincount(codes[codes >= 0], minlength=len(labels.keys))
    common = np.flatnonzero(counts >= MIN_ROWS)
    values = sorted((labels.spellings[code] for code in common), key=value_key)
    return tuple(values), counts[common].sum() / max(1, counts.sum())


def _within_limits(column: Column, values: tuple[str, ...]) -> tuple[str, ...]:
    if len(values) > MAX_VALUES or any(len(value) > MAX_TEXT for value in values):
        raise DataError(
            f"column `{column.name}` passes the limit of {MAX_VALUES:,} categories "
            f"of up to {MAX_TEXT} characters"
        )
    return values


def moments(numbers: Numbers) -> Moments | None:
    """Return a mean and deviation that are good enough to scale by and too coarse to invert."""
    if len(numbers) < MIN_NUMBERS:
        return None
    # One extreme row would dominate both statistics, and could be read back from them.
    trim = min(MIN_ROWS - 1, len(numbers) // MIN_NUMBERS)
    places = [trim, len(numbers) // 2, len(numbers) - 1 - trim]
    low, median, high = np.partition(numbers, places)[places]
    kept = numbers[(numbers >= low) & (numbers <= high)]
    whole = not (kept % 1).any()
    usual = np.count_nonzero(kept == median)
    if len(kept) - usual < MIN_ROWS:  # So could the few rows of a column that is nearly constant.
        return Moments(mean=median, deviation=0, whole=whole) if usual >= MIN_ROWS else None
    return _rounded(float(kept.mean()), float(kept.std()), whole)


def _rounded(mean: float, deviation: float, whole: bool) -> Moments:
    digits = 1 - math.floor(math.log10(deviation or 1))
    return Moments(mean=round(mean, digits), deviation=round(deviation, digits), whole=whole)


def _describe_images(source: Source, images: Images, rows: Indices) -> ImageSummary:
    shape = images.shape
    if math.prod(shape) > MAX_INPUTS:
        raise DataError(f"{source.origin}: an image may hold at most {MAX_INPUTS:,} numbers")
    check_size(source.origin, source.rows, math.prod(shape), table=False)
    pixels = images.load(shape, rows[:: len(rows) // _IMAGE_SAMPLE + 1])
    spread = _rounded(float(pixels.mean()), float(pixels.std()), whole=False)
    return ImageSummary(shape=shape, resizable=isinstance(images, ImageFiles), moments=spread)
