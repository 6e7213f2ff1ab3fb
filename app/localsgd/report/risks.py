"""How well predicted risks rank and match the outcome, from counts of both classes by risk."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from localsgd_common.nocode.schema import MIN_ROWS
from localsgd_common.nocode.sums import CELLS, LARGEST_LOGIT, Array, Totals, auc

_EDGES = expit(np.linspace(-LARGEST_LOGIT, LARGEST_LOGIT, CELLS + 1))
_RISKS = (_EDGES[:-1] + _EDGES[1:]) / 2
_EVENTS_PER_POINT, _MOST_POINTS = 15, 10


@dataclass(frozen=True)
class Threshold:
    risk: float
    sensitivity: float
    specificity: float
    ppv: float | None


@dataclass(frozen=True)
class Performance:
    sites: list[str]
    plotted: list[str]
    """The sites behind the two curves."""
    rows: int
    events: int
    auc: float
    roc: list[tuple[float, float]]
    thresholds: list[Threshold]
    """Only from exact counts: blurred ones could turn 14 events of 15 into all of them."""
    calibration: list[tuple[float, float]]
    """The mean predicted risk and the share of events, in groups of rising risk."""


def performance(totals: Totals, part: str, *, flipped: bool) -> Performance | None:
    """If `flipped`, the first class is the event."""
    if (found := totals.risks(part)) is None:
        return None
    counts, sites = found
    counts = np.flip(counts) if flipped else counts
    above = np.flip(np.flip(counts, 1).cumsum(1), 1)
    false_alarms, found_events = above / above[:, :1]
    exact = {cell: np.array(rows) for cell, rows in totals.flagged.get(part, {}).items()}
    rows = exact.pop(0, counts.sum(1))
    if flipped and exact:
        exact = {CELLS - cell: np.flip(rows - flagged) for cell, flagged in exact.items()}
        rows = np.flip(rows)
    area = totals.auc.get(part)
    return Performance(
        sites=area.sites if area and exact else sites,
        plotted=sites,
        rows=round(rows.sum()),
        events=round(rows[1]),
        auc=area.values[0] if area else auc(counts),
        roc=[*dict.fromkeys(zip(false_alarms, found_events, strict=True)), (0, 0)],
        thresholds=[_threshold(cell, exact[cell], rows) for cell in sorted(exact)],
        calibration=_calibration(counts),
    )


def _threshold(cell: int, flagged: Array, rows: Array) -> Threshold:
    false_alarms, found = flagged / rows
    ppv = flagged[1] / flagged.sum() if flagged.sum() >= MIN_ROWS else None
    return Threshold(_EDGES[cell], found, 1 - false_alarms, ppv)


def _calibration(counts: Array) -> list[tuple[float, float]]:
    rows = counts.sum(0)
    points = np.clip(counts.sum(1).min() // _EVENTS_PER_POINT, 2, _MOST_POINTS)
    groups = ((rows.cumsum() - rows / 2) / rows.sum() * points).astype(np.intp)
    by_group = (np.bincount(groups, each) for each in (rows, rows * _RISKS, counts[1]))
    return [(risk / n, events / n) for n, risk, events in zip(*by_group, strict=True) if n >= 1]
