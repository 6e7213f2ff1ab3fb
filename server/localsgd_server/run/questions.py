"""What the coordinator asks of a no-code run's sites after training, for the report. No I/O.

Each function yields questions, and is sent the total of the sites' answers to each.
"""

from collections.abc import Generator
from dataclasses import replace

import numpy as np

from localsgd_common.nocode import sums
from localsgd_common.nocode.schema import MIN_ROWS, ModelCard
from localsgd_common.nocode.sums import Array, Derivatives, Question, Ranking, Total, Totals

Questions = Generator[Question, Array, None]

_MOST_STEPS = 30
_SETTLED = 1e-5
"""The squared length of a Newton step, in standard errors, at which the fit has converged."""


def questions(card: ModelCard, sites: list[str], totals: Totals) -> Questions:
    """Ask all that the report needs, and put the results in `totals`. Round 0 only evaluates."""
    if len(card.classes) == 2:
        yield from _pooled_scores(sites, totals)
    if totals.round and sums.has_coefficients(card):
        yield from _unpenalised_fit(card, sites, totals)


def _pooled_scores(sites: list[str], totals: Totals) -> Questions:
    """Rank each row among the blurred risks of the other class, and count rows above two risks."""
    blurred = yield Question(about="risks")
    ranks = yield Question(about="ranks", values=blurred.tolist())
    by_part = blurred.reshape(2, 2, sums.CELLS), map(Ranking.unpack, ranks.reshape(2, -1))
    for part, counts, found in zip(sums.PARTS, *by_part, strict=True):
        if counts.sum(1).all() and found.rows.all():
            auc = (
                sums.ranked_auc(found.rows, found.ranks, counts) + found.missed / found.rows.prod()
            )
            totals.auc[part] = Total(sites=sites, values=[np.clip(auc, 0, 1)])
            cells, rows = (0, *sums.thresholds(counts)), (found.rows, *found.flagged)
            totals.flagged[part] = dict(zip(cells, np.array(rows).tolist(), strict=True))


def _unpenalised_fit(card: ModelCard, sites: list[str], totals: Totals) -> Questions:
    """Leave out the rows of rare traits, and run Newton's method on the rest, from zero."""
    rare: list[int] = []
    while True:  # Leaving some out can make others rare.
        people, *counts = yield Question(about="traits", rare=rare)
        if not any(0 < count < MIN_ROWS for i, count in enumerate(counts) if i not in rare):
            break
        rare = [i for i, count in enumerate(counts) if count < MIN_ROWS or i in rare]
    classes = [count for count in counts[: len(card.classes)] if count]
    if people < sums.fewest_people(card) or (card.classes and len(classes) < 2):
        totals.has_too_few = True
        return

    point, step, last_loss = np.zeros(sums.coefficient_count(card)), np.zeros(0), np.inf
    for _ in range(_MOST_STEPS):
        question = Question(about="derivatives", rare=rare, values=point.tolist())
        found = Derivatives.unpack(total := (yield question), len(point))
        if found.loss > last_loss * (1 + 1e-9) and len(step):
            point = point + (step := step / 2)
            continue
        totals.by_name[sums.MODEL] = Total(sites=sites, values=total.tolist())
        totals.coefficients, last_loss = point.tolist(), found.loss
        step = _newton_step(found)
        if found.gradient @ step < _SETTLED:
            break
        point = point - step
    if found.people < found.rows:
        # The products of a few events' gradients could be taken apart into their rows.
        totals.has_too_few = min(classes, default=people) <= card.inputs
        if not totals.has_too_few:
            total = yield replace(question, about="products", values=totals.coefficients)
            totals.by_name[sums.MODEL] = Total(sites=sites, values=total.tolist())


def _newton_step(found: Derivatives) -> Array:
    """Return the shortest one, since every category has an input and others may be collinear."""
    diagonal = found.hessian.diagonal()
    scale = np.where(diagonal > 0, diagonal, np.inf) ** -0.5
    scaled = found.hessian * np.outer(scale, scale)
    return np.asarray(scale * np.linalg.lstsq(scaled, scale * found.gradient, rcond=1e-12)[0])
