"""Which `config` values a site accepts. They come from the coordinator, and so may be hostile."""

import json
import math
import re
import reprlib
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, JsonValue, model_validator

from localsgd_common.limits import MAX_CONFIG_BYTES

# It cannot begin a flag or leave a folder, and no shell, URL or format string gives it a meaning.
_WORD = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,63}")
_DEEPEST = 8


class Range(BaseModel):
    """The numbers from `min` to `max`, with both ends."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _require_order(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`")
        return self

    def holds(self, value: object) -> bool:
        low = -math.inf if self.min is None else self.min
        high = math.inf if self.max is None else self.max
        return _is_number(value) and low <= value <= high  # type: ignore[operator]


Kind = Literal["plain", "any"]
ValueRule = Range | list[JsonValue] | Kind
"""A list gives the choices."""
ConfigRules = dict[str, ValueRule] | Kind


def objection_to_config(rules: ConfigRules, text: str) -> str | None:
    """Return why the table in `text` breaks the rules, or None if it does not."""
    if rules == "any":
        return None
    try:
        table = json.loads(text or "{}") if len(text) <= MAX_CONFIG_BYTES else None
    except (ValueError, RecursionError):
        table = None
    if not isinstance(table, dict):
        return "accepts only a table as `config`"
    for name, value in table.items():
        label = reprlib.repr(name)
        if rules == "plain" and not _WORD.fullmatch(name):
            return f"accepts only plain words as names in `config`, and {label} is none"
        if (rule := rules if isinstance(rules, str) else rules.get(name)) is None:
            return f"does not list {label} in its `config`"
        if wanted := _unmet(rule, value):
            return f"accepts only {wanted} as {label} in `config`, not {reprlib.repr(value)}"
    return None


def _unmet(rule: ValueRule, value: Any) -> str | None:
    """Return what `rule` wants, unless `value` is that."""
    if isinstance(rule, Range):
        ends = (("from", rule.min), ("up to", rule.max))
        words = [f"{word} {end:g}" for word, end in ends if end is not None]
        return None if rule.holds(value) else " ".join(["a number", *words])
    if isinstance(rule, list):  # The choices may be the site's own paths, so they are not told.
        return None if any(_is_same(value, each) for each in rule) else "one of its choices"
    return None if rule == "any" or _is_plain(value) else "numbers, switches and plain words"


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_same(value: object, choice: object) -> bool:
    return value == choice and isinstance(value, bool) == isinstance(choice, bool)


def _is_plain(value: Any, depth: int = 0) -> bool:
    if isinstance(value, list | dict):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return depth < _DEEPEST and all(_is_plain(each, depth + 1) for each in parts)
    if isinstance(value, str):
        return bool(_WORD.fullmatch(value))
    return value is None or isinstance(value, bool) or _is_number(value)
