"""One column's cells, read as numbers or as labels."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from localsgd_common.errors import DataError
from localsgd_common.nocode.schema import MIN_ROWS, number_text, value_key

Numbers = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
DecimalMark = Literal[".", ","]

MISSING = ("", "?", "na", "n/a", "nan", "null", "#n/a")
# These can be real categories, so they mean "missing" only among numbers.
_NO_NUMBER = r"^(|[-–—.]|none|#(div/0!|value!|ref!|name\?|num!|null!))$"
_NUMBER = {
    mark: rf"^[+-]?((\d+|[1-9]\d{{0,2}}([{group} '’]\d{{3}})+)(\{mark}\d*)?|\{mark}\d+)"
    r"(e[+-]?\d+)?$"
    for mark, group in ((".", ","), (",", "."))
}
_NUMBER_WITH_UNIT = r"^[(+\-<>~\p{Sc} ]*\p{Nd}[\p{Nd}.,'’ ]*\P{Nd}{0,6}$"
_DATE_OR_TIME = (
    r"^(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(\b|t)|\d\d?\.?[ -]\pL{3,9}\.?[ -]\d\d|\pL{3,9} \d\d?, \d{4}"
    r"|\d\d?\pL{3}(\d\d){1,2}\b|(19|20)\d\d[-/](0\d|1[0-2])$|\d\d?/(19|20)\d\d$"
    r"|.*\PN(19|20)\d\d(\PN|$)|(19|20)\d\d\PN+\d\d?\d?(\PN|$)"  # A year and more, in any language.
    r"|[^\pN\p{Latin}]{0,2}\pN{1,4}([^\pN\p{Latin}]{1,2}\pN\pN?){2}"
    r"|([02-9]|\d\d):\d\d\b|1:\d\d[: ])"  # 1:80 is a titre.
)
_MARKS: tuple[DecimalMark, ...] = (".", ",")
_FEW_VALUES = 20
_SAMPLE = 1000


@dataclass(frozen=True)
class Notation:
    """How a file writes its cells."""

    decimal: DecimalMark | None = None
    """The decimal mark, if the user named it or the file's numbers show it."""
    any_locale: bool = False
    """Unless commas separate the cells, 1.234 may well be over a thousand."""
    missing: tuple[str, ...] = ()
    """The user's own markers of a missing value."""


def decimal_mark_shown(columns: list[pa.ChunkedArray]) -> DecimalMark | None:
    """Return the only decimal mark that the first rows' columns of numbers can be using."""
    marks: set[DecimalMark] = set()
    for cells in columns:
        texts = _tidy(cells[:_SAMPLE].drop_null())
        fits = {mark: _matches(texts, _NUMBER[mark]) for mark in _MARKS}
        if (fits["."] | fits[","]).sum() > len(texts) / 2:
            for mark, other in zip(_MARKS, reversed(_MARKS), strict=True):
                telling = fits[mark] & ~fits[other]
                if telling.any() and not _doubtful(texts, fits, mark).any():
                    marks.add(mark)
    return marks.pop() if len(marks) == 1 else None


def _doubtful(texts: pa.Array, fits: dict[DecimalMark, Mask], mark: DecimalMark) -> Mask:
    """Find cells such as 1.234 that `mark` would make thousands on the word of a slip or two."""
    either = fits["."] & fits[","]
    grouped = either & _matches(texts, "," if mark == "." else r"\.")
    outnumber = grouped.sum() > 10 * (fits[mark] & ~either).sum()
    return grouped if outnumber else np.zeros_like(grouped)


@dataclass(frozen=True)
class Labels:
    """A column as categories. Spellings of one category share a code; -1 is missing."""

    codes: Indices
    keys: list[str]
    spellings: list[str]

    def positions(self, values: tuple[str, ...]) -> Indices:
        """Return each row's place among `values`, or -1."""
        places = {value_key(value): place for place, value in enumerate(values)}
        lookup = np.array([*(places.get(key, -1) for key in self.keys), -1], dtype=np.intp)
        return lookup[self.codes]


class Column:
    """Cells as the file had them: text, or numbers with NaN for missing."""

    def __init__(
        self, name: str, cells: Numbers | pa.ChunkedArray, origin: str, notation: Notation
    ) -> None:
        self.name = name
        self.cells = cells
        self._origin = origin
        self._notation = notation

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def numbers(self) -> Numbers:
        """Every cell as a number, with NaN for missing. Any other cell is an error."""
        numbers = self._plain_numbers if self._plain_numbers is not None else self._parse()
        for marker in self._notation.missing:
            with contextlib.suppress(ValueError):
                numbers = np.where(numbers == float(marker), np.nan, numbers)
        if (huge := np.abs(numbers) > 1e100).any():
            raise self._error(int(huge.argmax()), "is infinite or too large; empty the cell")
        return numbers

    @cached_property
    def labels(self) -> Labels:
        if isinstance(self.cells, np.ndarray):
            values, codes = np.unique(self.numbers, return_inverse=True)
            texts = [number_text(value) for value in values.tolist()]
        else:
            codes, texts = self._distinct[0], self._distinct[1].to_pylist()
        missing = {value_key(marker) for marker in (*MISSING, *self._notation.missing)}
        places: dict[str, int] = {}
        spellings = []
        merged = np.full(len(texts), -1, dtype=np.intp)
        # The commonest spelling comes first, and so names the category.
        for index in np.argsort(-np.bincount(codes), kind="stable").tolist():
            key = value_key(texts[index])
            if key not in missing:
                if key not in places:
                    places[key] = len(places)
                    spellings.append(" ".join(texts[index].split()))
                merged[index] = places[key]
        return Labels(merged[codes], list(places), spellings)

    @cached_property
    def comparable(self) -> Numbers:
        """Numbers that are equal where the cells are, with NaN for missing. It never fails."""
        if self.kind == "number":
            with contextlib.suppress(DataError):
                return self.numbers
        if isinstance(self.cells, np.ndarray):
            return self.cells
        spellings = self._texts.dictionary_encode().indices.to_numpy()
        return np.where(self._blank, np.nan, spellings)[self._distinct[0]]

    @cached_property
    def kind(self) -> Literal["number", "text", "date"]:
        """What the cells are meant as. Numbers with a few stray words are meant as numbers."""
        if self._plain_numbers is not None:
            return "number"
        counts = np.bincount(self._distinct[0]) * ~self._blank
        numeric = self._fits["."] | self._fits[","]
        if numeric.all():
            return "number"
        if counts[_matches(self._texts, _DATE_OR_TIME) & ~numeric].sum() > counts.sum() / 2:
            return "date"
        few = np.count_nonzero(counts) <= _FEW_VALUES
        if counts[numeric].sum() > counts.sum() / 2:  # Unless they are 0, 1, 2 and "3+".
            return "text" if few and counts[~numeric].min() >= MIN_ROWS else "number"
        if np.count_nonzero(counts[numeric]) >= 10 and np.count_nonzero(~numeric) <= 2:
            return "number"  # A measurement that is mostly "unknown".
        if counts[_matches(self._texts, _NUMBER_WITH_UNIT)].sum() > counts.sum() / 2:
            repeated = counts[counts >= MIN_ROWS].sum() > counts.sum() / 2  # As "9th" would be.
            return "text" if few and repeated else "number"
        return "text"

    @cached_property
    def _plain_numbers(self) -> Numbers | None:
        """The quick way, for cells that all look as a program would write them."""
        if isinstance(self.cells, np.ndarray):
            return self.cells
        if self._default_mark != ".":
            return None
        try:
            self.cells[:_SAMPLE].cast(pa.float64())  # A cast that fails is slow, so try a few.
            return np.asarray(self.cells.cast(pa.float64()).to_numpy(), dtype=np.float64)
        except pa.ArrowInvalid:
            return None

    @property
    def _default_mark(self) -> DecimalMark | None:
        return self._notation.decimal or (None if self._notation.any_locale else ".")

    @cached_property
    def _distinct(self) -> tuple[Indices, pa.Array]:
        encoded = pc.fill_null(self.cells, "").dictionary_encode().combine_chunks()
        return encoded.indices.to_numpy(), encoded.dictionary

    @cached_property
    def _texts(self) -> pa.Array:
        return _tidy(self._distinct[1])

    @cached_property
    def _blank(self) -> Mask:
        markers = _tidy(pa.array([*MISSING, *self._notation.missing]))
        marked = np.asarray(pc.is_in(self._texts, markers), dtype=np.bool_)
        return marked | _matches(self._texts, _NO_NUMBER)

    @cached_property
    def _fits(self) -> dict[DecimalMark, Mask]:
        """Which distinct cells can be read with each decimal mark."""
        return {mark: _matches(self._texts, _NUMBER[mark]) | self._blank for mark in _MARKS}

    def _parse(self) -> Numbers:
        codes, fits = self._distinct[0], self._fits
        marks = [mark for mark in _MARKS if fits[mark].all()]
        if not marks:
            nearest = max(fits.values(), key=lambda fit: int(fit[codes].sum()))
            raise self._error(
                int(nearest[codes].argmin()),
                "is not a plain number. Correct it, or use --missing if it marks a missing value, "
                "--categorical if the column holds categories, or --ignore",
            )
        texts = pc.if_else(self._blank, "nan", self._texts)
        mark = marks[0] if len(marks) == 1 else self._default_mark or "."
        if not self._notation.decimal:
            unclear = _doubtful(texts, fits, mark)
            if len(marks) == 2 and self._notation.any_locale:
                unclear |= _doubtful(texts, fits, ",")
            if unclear.any():
                raise self._error(
                    int(unclear[codes].argmax()),
                    "may have a decimal mark or a thousands separator; "
                    "name the file's decimal mark with `--decimal .` or `--decimal ,`",
                )
        texts = pc.replace_substring_regex(texts, "[, '’]" if mark == "." else "[. '’]", "")
        values = pc.replace_substring(texts, ",", ".").cast(pa.float64()).to_numpy()
        return np.asarray(values[codes], dtype=np.float64)

    def _error(self, row: int, problem: str) -> DataError:
        cell = str(self.cells[row])[:60]
        place = f"{self._origin}, column `{self.name}`, data row {row + 1}"
        return DataError(f"{place}: {cell!r} {problem}")


def all_whole(numbers: Numbers) -> bool:
    return bool((np.floor(numbers) == numbers).all())


def _tidy(texts: pa.Array) -> pa.Array:
    texts = pc.utf8_lower(pc.utf8_trim(pc.utf8_trim_whitespace(texts), '"'))
    texts = pc.replace_substring_regex(texts, "[\u00a0\u202f]", " ")
    return pc.replace_substring(texts, "\u2212", "-")


def _matches(texts: pa.Array, pattern: str) -> Mask:
    return np.asarray(pc.match_substring_regex(texts, pattern), dtype=np.bool_)
