"""Unpenalised coefficients and their standard errors, from the sums of the fit after training."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from localsgd_common.errors import SettingsError
from localsgd_common.nocode.schema import ModelCard
from localsgd_common.nocode.sums import Array, Derivatives

MISSING, SEPARATED, COLLINEAR = "(missing)", "no estimate: separation", "left out: collinear"
TOO_FEW = "too few people"
_EMPTY, _DEPENDENT = 1e-13, 1e-11
_NEAR = 1e-3
"""The squared length of the next Newton step, in standard errors, up to which intervals hold."""
_LONGEST_STEP = 0.1
"""That step in one coefficient. Under separation it stays at about 1, however many are taken."""


@dataclass(frozen=True)
class Term:
    column: str
    level: str = ""
    """A category, or a number's unit."""
    reference: str | None = None
    """The category that this one is compared with."""
    mean: float = 0
    scale: float = 1
    per: float = 1
    """The units to show a coefficient for. An odds ratio for one dollar would print as 1.000."""


@dataclass(frozen=True)
class Coefficient:
    outcome: str
    term: Term
    trained: float
    """The model's own value, with its penalty. All are in the columns' original units.

    With too few people it is NaN, since its sign would be their outcome.
    """
    estimate: float = math.nan
    error: float = math.nan
    problem: str | None = None


@dataclass(frozen=True)
class Fit:
    coefficients: list[Coefficient]
    is_converged: bool
    is_clustered: bool
    people: int
    rows: int
    quantile: float
    """A 95% interval reaches this many standard errors."""


def fit(
    card: ModelCard,
    sums: Derivatives,
    point: Array,
    trained: Array,
    baseline: int,
    references: Mapping[str, str],
) -> Fit:
    """`sums` were taken at the coefficients `point`. `baseline` is the class to compare with."""
    rows, people = sums.rows, sums.people
    terms, design = _terms(card, sums.hessian.diagonal(), references)
    outcomes, contrasts = _outcomes(card, baseline)
    change = np.kron(contrasts, design)
    gradient, hessian = change.T @ sums.gradient, change.T @ sums.hessian @ change
    is_empty = hessian.diagonal() <= _EMPTY * hessian[0, 0]
    kept = _independent(hessian, is_empty)
    inverse = np.zeros_like(hessian)
    inverse[np.ix_(kept, kept)] = np.linalg.inv(hessian[np.ix_(kept, kept)])
    step, estimate = inverse @ gradient, np.linalg.solve(change, point)
    # The terms that stay take over the part of the collinear ones.
    estimate = estimate * kept + inverse @ hessian @ (estimate * ~(kept | is_empty)) - step
    gain, freedom = max(0.0, gradient @ step), max(rows - kept.sum(), 1)
    variance = 1.0 if card.classes else max(sums.loss - gain, 1e-300) / freedom
    covariance, quantile = variance * inverse, stats.norm.ppf(0.975)
    is_clustered, is_converged = people < rows, bool(gain <= _NEAR)
    if is_clustered and sums.products is not None:
        correction = people / max(people - 1, 1) * (rows - 1) / freedom
        covariance = correction * inverse @ change.T @ sums.products @ change @ inverse
    elif is_clustered:
        is_converged = False
    if is_clustered or not card.classes:
        quantile = stats.t.ppf(0.975, max(1, people - 1 if is_clustered else freedom))

    units, offset = _to_original_units(card, terms, len(outcomes))
    errors = np.sqrt(np.maximum((units @ covariance @ units.T).diagonal(), 0))
    trained, estimate = units @ np.linalg.solve(change, trained) + offset, units @ estimate + offset
    # If the classes are wholly separated the deviance vanishes, and no coefficient has a value.
    is_separated = (abs(step) > _LONGEST_STEP) | (sums.loss < 1)
    coefficients = []
    for index, (outcome, term) in enumerate((o, t) for o in outcomes for t in terms):
        problem = None
        if is_empty[index]:
            if term.level == MISSING:
                continue
            problem = TOO_FEW
        elif not kept[index]:
            problem = COLLINEAR
        elif not is_converged:
            problem = "no interval"
        elif card.classes and is_separated[index]:
            problem = SEPARATED
        value, error = (math.nan, math.nan) if problem else (estimate[index], errors[index])
        own = math.nan if problem == TOO_FEW else trained[index]
        coefficients.append(Coefficient(outcome, term, own, value, error, problem))
    return Fit(coefficients, is_converged, is_clustered, int(people), int(rows), quantile)


def _terms(
    card: ModelCard, information: Array, references: Mapping[str, str]
) -> tuple[list[Term], Array]:
    """Name the terms, and return the matrix that turns the model's inputs into them.

    The model has an input for every category, and none for a missing one. Here the reference
    category gives its place to that.
    """
    terms, design = [Term("(intercept)")], np.eye(1 + card.inputs)
    for feature in card.features:
        name, start = feature.name, len(terms)
        if scaling := feature.scaling:
            unit = card.dictionary.columns[name].unit if card.dictionary else ""
            mean, scale = scaling.mean, scaling.scale
            per = 1 if 0.1 <= scale < 100 else 10.0 ** math.floor(math.log10(scale))
            terms.append(Term(name, f"per {per:,g} {unit}".strip(), None, mean, scale, per))
            terms += [Term(name, MISSING, f"{mean:.4g}")] * feature.flag_missing
            continue
        own = slice(start, start + feature.width)
        largest = int(information[own].argmax())
        first_of_two = feature.width == 2 and information[own].all()
        reference = references.get(name, feature.categories[0 if first_of_two else largest])
        if name in references and not information[start + feature.categories.index(reference)]:
            raise SettingsError(f"--reference: too few people have {reference!r} for `{name}`")
        others = [place for place, level in enumerate(feature.categories) if level != reference]
        terms += [Term(name, feature.categories[place], reference) for place in others]
        terms.append(Term(name, MISSING, reference))
        design[own, own] = np.column_stack(
            [np.eye(feature.width)[:, others], -np.ones(feature.width)]
        )
        design[0, own.stop - 1] = 1
    return terms, design


def _outcomes(card: ModelCard, baseline: int) -> tuple[list[str], Array]:
    """Name the other classes, and return what turns their logits into those against the first."""
    if not card.classes:
        return [card.target], np.eye(1)
    others = [place for place in range(len(card.classes)) if place != baseline]
    logits = np.eye(len(card.classes))[:, others]
    return [card.classes[place] for place in others], logits[1:] - logits[0]


def _independent(hessian: Array, is_empty: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Mark the columns that the earlier ones do not explain, by Gaussian elimination."""
    rest, kept = hessian.copy(), np.zeros(len(hessian), bool)
    for index in np.flatnonzero(~is_empty):
        if rest[index, index] > _DEPENDENT * hessian[index, index]:
            kept[index] = True
            rest -= np.outer(rest[index], rest[index]) / rest[index, index]
    return kept


def _to_original_units(card: ModelCard, terms: list[Term], outcomes: int) -> tuple[Array, Array]:
    units, offset = np.diag([1 / term.scale for term in terms]), np.zeros(outcomes * len(terms))
    units[0] -= [term.mean / term.scale for term in terms]
    if scaling := card.target_scaling:
        units, offset[0] = units * scaling.scale, scaling.mean
    return np.kron(np.eye(outcomes), units).astype(float), offset
