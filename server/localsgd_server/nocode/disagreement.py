"""Sites that write one thing in different codes or units, as far as their summaries show it.

Sites may also just have different patients, and must then train. So each rule asks for a mark
that patients hardly leave: another spelling of one value, or one factor on mean and deviation.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache

from localsgd_common.nocode.schema import (
    ColumnSummary,
    Moments,
    Summary,
    column_key,
    listed,
    number_text,
    value_key,
)
from localsgd_common.nocode.words import AGE, OPPOSITES, SYNONYMS

Codes = frozenset[str]
Split = tuple[str, list[str], Callable[[str], str]]
"""The most usual site, those that disagree with it, and a way to say what a site has."""

_OLDEST = 110
_LARGE_FACTOR, _LARGE_FACTOR_ACROSS_AGES, _HUGE_FACTOR = 8, 15, 100


def find_disagreements(
    summaries: Mapping[str, Summary], allowed: Collection[str], *, classes: bool
) -> dict[str, str]:
    """Return, by site, all that it must settle. Without a majority, that goes for both sides.

    `allowed` names the columns not to compare, and `classes` says whether the target holds those.
    """
    sites = dict(sorted(summaries.items()))
    by_key: dict[str, dict[str, ColumnSummary]] = {}
    for site, summary in sites.items():
        for column in () if summary.sparse else summary.columns:
            by_key.setdefault(column_key(column.name), {})[site] = column
        if images := summary.images:
            pixels = ColumnSummary(name="pixels", kind="number", moments=images.moments)
            by_key.setdefault("pixels", {})[site] = pixels
    ages = [columns for key, columns in by_key.items() if AGE.fullmatch(key)]
    targets = {site: summary.target for site, summary in sites.items() if summary.target}
    # Folders of images are commonly dealt out by class, so only their spellings are compared.
    is_outcome = not any(summary.images for summary in sites.values())

    def splits() -> Iterator[tuple[dict[str, ColumnSummary], Split | None]]:
        yield targets, _codes(targets, is_outcome) if classes else _scales(targets, ages)
        yield targets, _swapped(sites) if classes else None
        for columns in by_key.values():
            yield columns, _codes(columns, is_outcome=False) or _scales(columns, ages)

    problems: dict[str, list[str]] = {}
    names: dict[str, list[str]] = {}
    for columns, split in splits():
        if not split or column_key(name := columns[split[0]].name) in map(column_key, allowed):
            continue
        usual, odd, describe = split
        for site in odd if 2 * len(odd) < len(columns) else columns:
            other = site if site in odd else odd[0]
            problem = f"`{name}` has {describe(other)} at {other} but {describe(usual)} at {usual}"
            problems.setdefault(site, []).append(problem)
            names.setdefault(site, []).append(name)
    return {
        site: f"{listed(found, '; ')}. Give all sites the same codes and units, in their files or "
        "with a data dictionary. If only the patients differ, start the coordinator with "
        f"`--allow-different '{','.join(names[site])}'`"
        for site, found in problems.items()
    }


def _codes(columns: Mapping[str, ColumnSummary], is_outcome: bool) -> Split | None:
    codes = {site: frozenset(map(value_key, c.values)) for site, c in columns.items() if c.values}
    if len(distinct := set(codes.values())) < 2:
        return None
    widest = [own for own in distinct if not any(own < other for other in distinct)]
    usual = max(codes, key=lambda site: sum(own <= codes[site] for own in codes.values()))

    @cache
    def disagrees(own: Codes) -> bool:
        theirs = codes[usual]
        if any(own | theirs <= each for each in widest):  # A site has them all, side by side.
            return False
        respelt = any(_respelt(a, b) for a in own - theirs for b in theirs - own)
        # Yes and no leave no room for a third answer, though a site may have only `unknown`.
        apart = own.isdisjoint(theirs) and (is_outcome or min(len(own), len(theirs)) > 1)
        if respelt or (apart and (_are_opposites(own) or _are_opposites(theirs))):
            return True
        return is_outcome and _recoded(own, theirs, len(widest))

    def describe(site: str) -> str:
        return "the values " + listed(columns[site].values or ())

    odd = [site for site, own in codes.items() if disagrees(own)]
    return (usual, odd, describe) if odd else None


def _swapped(sites: Mapping[str, Summary]) -> Split | None:
    """Find sites with the same two codes, at which every column that tells goes the other way."""
    trends = {
        site: {column_key(c.name): c.trend for c in summary.columns if c.trend}
        for site, summary in sites.items()
    }
    codes = {s: tuple(map(value_key, t.values or ())) for s in sites if (t := sites[s].target)}

    def opposed(first: str, second: str) -> bool:
        shared = trends[first].keys() & trends[second].keys()
        differ = all(trends[first][key] != trends[second][key] for key in shared)
        return len(shared) >= 2 and differ and codes[first] == codes[second]

    def describe(site: str) -> str:
        told = sorted(trends[usual].keys() & trends[site if site in odd else odd[0]].keys())
        ways = (f"{'higher' if trends[site][key] > 0 else 'lower'} `{key}`" for key in told[:3])
        return f"{codes[site][1]} with {', '.join(ways)}"

    opponents = {site: [other for other in codes if opposed(site, other)] for site in codes}
    if not any(opponents.values()):
        return None
    usual = min(filter(opponents.get, codes), key=lambda site: len(opponents[site]))
    odd = opponents[usual]
    return usual, odd, describe


def _are_opposites(codes: Codes) -> bool:
    words = {code for code in codes if not code.isdigit()}
    return len(codes) == 2 and any(words & one and words & other for one, other in OPPOSITES)


def _respelt(first: str, second: str) -> bool:
    """Whether they look like one value: `m` and `male`, `dead` and `died`, or `01` and `1`."""
    if any(first in words and second in words for words in SYNONYMS):
        return True
    try:
        return float(first) == float(second)
    except ValueError:
        short, long = sorted((re.sub(r"[\s_-]", "", text) for text in (first, second)), key=len)
    numeral = not long.removeprefix(short).strip("ivx")  # Stage I does not abbreviate stage II.
    return short == long or (long.isalpha() and long.startswith(short) and not numeral)


def _recoded(first: Codes, second: Codes, codings: int) -> bool:
    """Whether two different sets of classes look like two codings of one outcome."""
    if len(first) != len(second) or len(first) < 2:
        return False
    counted = [{str(start + n) for n in range(len(first))} for start in (0, 1)]
    if all(each in (*counted, {"-1", "1"}) for each in (first, second)):
        return True
    if codings > 2:  # Many sites with a few classes each are a study of many classes.
        return False
    if all(map(str.isdecimal, both := first | second)):  # So are numbers without a gap.
        return len(first) == 2 and max(map(int, both)) - min(map(int, both)) >= len(both)
    return first.isdisjoint(second)


def _scales(
    columns: Mapping[str, ColumnSummary], ages: list[dict[str, ColumnSummary]]
) -> Split | None:
    spread = {site: c.moments for site, c in columns.items() if c.moments and c.moments.deviation}
    if len(spread) < 2:
        return None
    usual = sorted(spread, key=lambda site: spread[site].mean)[len(spread) // 2]
    flags = {site: _lower_code(moments) for site, moments in spread.items()}
    only_flags = set(flags.values()) == {0, 1}

    def disagrees(site: str) -> bool:
        if only_flags:
            return flags[site] != flags[usual]
        by_age = [age for age in ages if _are_other_ages(age.get(site), age.get(usual))]
        if any(age is columns for age in by_age):
            return False
        return _rescaled(spread[site], spread[usual], other_ages=bool(by_age))

    def describe(site: str) -> str:
        if only_flags:
            return "the values 1, 2" if flags[site] else "the values 0, 1"
        mean, deviation = map(number_text, (spread[site].mean, spread[site].deviation))
        return f"mean {mean} and deviation {deviation}"

    odd = [site for site in spread if disagrees(site)]
    return (usual, odd, describe) if odd else None


def _lower_code(moments: Moments) -> int | None:
    """Return the lower of two neighbouring whole numbers, if only those can give such moments."""
    low, share = divmod(moments.mean, 1)
    two = moments.whole and abs(moments.deviation**2 - share * (1 - share)) < 0.02
    return int(low) if two else None


def _are_other_ages(first: ColumnSummary | None, second: ColumnSummary | None) -> bool:
    """Whether both can be in years, and are as far apart as those of children and adults."""
    if not (first and first.moments and second and second.moments):
        return False
    both = first.moments, second.moments
    return all(m.mean + m.deviation < _OLDEST for m in both) and _separation(*both) > 1


def _separation(first: Moments, second: Moments) -> float:
    return abs(first.mean - second.mean) / (first.deviation + second.deviation or math.inf)


def _rescaled(first: Moments, second: Moments, *, other_ages: bool) -> bool:
    """Whether one is the other in another unit. The smaller the factor, the more it takes."""
    low, high = sorted((first, second), key=lambda moments: abs(moments.mean))
    widening = high.deviation / low.deviation
    if max(widening, 1 / widening) >= _HUGE_FACTOR:
        return True
    is_mostly_zero = low.whole and abs(low.mean) < min(1, low.deviation / 2)
    # The mean of a rare or signed quantity, such as a capital gain, says little of its unit.
    if low.mean * high.mean <= 0 or low.deviation > 3 * abs(low.mean) or is_mostly_zero:
        return False
    factor = high.mean / low.mean
    large = _LARGE_FACTOR_ACROSS_AGES if other_ages else _LARGE_FACTOR
    if factor >= large and widening >= large / 2:
        return True
    # Pounds overlap kilograms, so both factors must match. °F lie far from °C, at any age.
    mismatch = max(factor / widening, widening / factor)
    needed = 15 if other_ages else 1.4 if mismatch < 1.35 or min(factor, widening) >= 4 else 3
    return factor >= 1.5 and _separation(low, high) > needed
