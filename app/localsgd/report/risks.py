"""How well predicted risks rank and match the outcome, from counts of both classes by risk."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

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
    rows: int
    events: int
    auc: float
    roc: list[tuple[float, float]]
    thresholds: list[Threshold]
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
    # A rare outcome seldom reaches a risk of a half, so its own share is a threshold too.
    usual = int(abs(_EDGES[:-1] - above[1, 0] / counts.sum()).argmin())
    thresholds = []
    for cell in sorted({usual, CELLS // 2}):
        flagged = above[:, cell].sum()
        ppv = above[1, cell] / flagged if flagged >= 1 else None
        thresholds.append(Threshold(_EDGES[cell], found_events[cell], 1 - false_alarms[cell], ppv))
    return Performance(
        sites=sites,
        rows=round(counts.sum()),
        events=round(counts[1].sum()),
        auc=totals.auc[part].values[0] if part in totals.auc else auc(counts),
        roc=[*dict.fromkeys(zip(false_alarms, found_events, strict=True)), (0, 0)],
        thresholds=thresholds,
        calibration=_calibration(counts),
    )


def _calibration(counts: Array) -> list[tuple[float, float]]:
    rows = counts.sum(0)
    points = np.clip(counts.sum(1).min() // _EVENTS_PER_POINT, 2, _MOST_POINTS)
    groups = ((rows.cumsum() - rows / 2) / rows.sum() * points).astype(np.intp)
    by_group = (np.bincount(groups, each) for each in (rows, rows * _RISKS, counts[1]))
    return [(risk / n, events / n) for n, risk, events in zip(*by_group, strict=True) if n >= 1]
