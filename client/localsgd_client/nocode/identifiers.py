"""Columns that are identifiers or dates, and so neither leave the site nor enter the model."""

import math
import re

import numpy as np

from localsgd_client.nocode.column import Column, Indices, Numbers, all_whole
from localsgd_common.nocode.schema import column_key

# Names are a second line of defence, for files in English. The values must be enough without them.
_PERSON = "(patient|subject|participant|customer|client|user|person|employee|record|case|account)"
_PERSON_NAME = re.compile(rf"{_PERSON}_?(id|name|no|nr|number|code)|mrn|ssn")
_PRIVATE_NAME = re.compile(
    r"(.*_)?(id|identifier|uuid|guid|mrn|ssn|e_?mail|(tele)?phone|address"
    r"|surname|(first|last|full|given|family)_?name|notes?|comments?|remarks?)"
    r"|id_.*|name|index|row|unnamed:_\d+"
    r"|(phone|social_security|passport|serial)_?(number|no)"
    r"|patient|participant|user|customer"
)
_DATE_NAME = re.compile(r"(?!.*_to_date$)(.*_)?(date|datetime|timestamp|dob|birthdate)|date_.*")
_YEAR, _MONTH, _DAY = r"(19|20)\d\d", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_PACKED_DATES = [
    re.compile(pattern)
    for pattern in (
        f"{_YEAR}{_MONTH}{_DAY}",
        f"00{_YEAR}{_MONTH}",
        f"{_DAY}{_MONTH}{_YEAR}",
        f"{_MONTH}{_DAY}{_YEAR}",
    )
]
_ENOUGH = 10
_SAMPLE = 200


def names_a_person(name: str) -> bool:
    return bool(_PERSON_NAME.fullmatch(_words(name)))


def _words(name: str) -> str:
    return column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))  # PatientID is two words.


def reason_to_withhold(column: Column, one_row_each: Indices) -> str | None:
    """Say what the column looks like, if it should stay. `one_row_each` has a row a person."""
    name = _words(column.name)
    if names_a_person(column.name) or _PRIVATE_NAME.fullmatch(name):
        return "an identifier or a personal note"
    if column.kind != "number":
        return "a date" if column.kind == "date" or _DATE_NAME.fullmatch(name) else None
    # A spreadsheet counts dates in thousands of days, unlike an `age_at_index_date`.
    if _DATE_NAME.fullmatch(name) and (np.abs(column.numbers) >= 1000).any():
        return "a date"
    if not all_whole(_filled(column.numbers[:_SAMPLE])):
        return None
    numbers = _filled(column.numbers)
    if len(numbers) < _ENOUGH or not all_whole(numbers):
        return None
    if _are_packed_dates(numbers):
        return "a date"
    if len(numbers) >= 2 * _ENOUGH and (np.diff(numbers) == 1).all():
        return "a row number"
    if (_digits(numbers) >= 9 and (numbers % 10).any()) or _are_record_numbers(numbers):
        return "an identifier"
    if len(one_row_each) < len(column) and _are_record_numbers(
        _filled(column.numbers[one_row_each])
    ):
        return "an identifier"
    return None


def are_serial_codes(column: Column) -> bool:
    """Whether the values are one text around numbers of three digits or more, as in P-0012."""
    if column.kind != "text":
        return False
    forms = {re.sub(r"\d+", "0", key) for key in column.labels.keys}
    return len(forms) == 1 and all(re.search(r"\d{3}", key) for key in column.labels.keys)


def _filled(numbers: Numbers) -> Numbers:
    return numbers[~np.isnan(numbers)]


def _are_packed_dates(numbers: Numbers) -> bool:
    """Whether they are written as 20200128 is. A few may be placeholders, such as 99999999."""
    texts = [f"{number:08.0f}" for number in numbers[:: len(numbers) // _SAMPLE + 1].tolist()]
    fitting = (sum(bool(form.fullmatch(text)) for text in texts) for form in _PACKED_DATES)
    return max(fitting) >= 0.8 * len(texts)


def _digits(numbers: Numbers) -> int:
    """Return the length that all the numbers have, or 0."""
    low, high = (int(math.log10(max(end, 1))) + 1 for end in (numbers.min(), numbers.max()))
    return low if low == high else 0


def could_number_people(numbers: Numbers) -> bool:
    """Whether these could be record numbers at all. Ages and years could not."""
    low, high = numbers.min(), numbers.max()
    ages, years = low > 1 and high < 110, low >= 1900 and high <= 2100
    return bool(low >= 0 and not ages and not years and all_whole(numbers))


def _are_record_numbers(numbers: Numbers) -> bool:
    """Whether these whole numbers were handed out, one to each, and not measured."""
    if len(numbers) < _ENOUGH or not could_number_people(numbers):
        return False
    if np.ptp(numbers) < 0.9 * len(numbers):  # Too narrow a range to be mostly distinct.
        return False
    steps = np.diff(np.sort(numbers))
    repeats = np.count_nonzero(steps == 0)
    if _digits(numbers) >= 5 and (numbers % 10).any() and are_spread_evenly(numbers):
        return bool(repeats <= 0.5 * len(numbers))
    if repeats > 0.05 * len(numbers):
        return False
    # Measurements are equal about half as often as they are 1 apart.
    crowded = np.count_nonzero(steps == 1) >= 2 * _ENOUGH * (repeats + 1)
    return bool(crowded or (np.diff(numbers) >= 0).all())


def are_spread_evenly(numbers: Numbers) -> bool:
    """Whether their middle half takes about half of their range. Incomes bunch up instead."""
    low, high = np.quantile(numbers, [0.25, 0.75])
    return bool(high - low >= min(0.4, 0.5 - 1.5 / math.sqrt(len(numbers))) * np.ptp(numbers))
