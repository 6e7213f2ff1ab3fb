"""The sums over their rows that sites send for the report, and what is read from their totals."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, TypeAdapter

from localsgd_common.nocode.defaults import is_linear
from localsgd_common.nocode.schema import ModelCard

Array = NDArray[np.float64]

DOCUMENT = "report_sums"
MAX_COEFFICIENTS = 300
"""Two matrices of this size, at 64 bytes a number in a secure sum, fit in one message."""
CELLS, LARGEST_LOGIT = 400, 10.0
"""Predicted risks are counted in this many equal steps of their logit, for each of two classes."""

COHORT, MODEL, HELD_OUT, TRAINING = "cohort", "model", "held_out", "training"
PARTS = (HELD_OUT, TRAINING)
FINAL_NAMES = (COHORT, TRAINING)
"""Those that come only with a run's last evaluation."""
UNBLURRED = "unblurred"
"""Held-out events, those at a risk of a half or more, and the pairs that the blurred AUC misses."""
NAMES = (*FINAL_NAMES, HELD_OUT, UNBLURRED)
ANSWER = "answer"
"""The name under which the answer to a `Question` goes into a secure sum."""
COHORT_COUNTS = (
    *("training_rows", "training_people", "held_out_rows", "held_out_people"),
    *("no_outcome", "unknown_class"),
)


@dataclass(frozen=True, kw_only=True)
class Question:
    """What the coordinator asks the sites once training is over. It reads only their total.

    | About | Each site answers with |
    |---|---|
    | keys | only its key, as it does for every question |
    | risks | for each of `PARTS`, both classes' rows by cell, blurred |
    | ranks | for each of `PARTS`, a `Ranking` among the total of those, which is in `values` |
    | traits | its people, and those of each class and trait if few, without rows of `rare` traits |
    | derivatives, products | the `Derivatives` of those rows at the coefficients in `values` |
    """

    about: Literal["keys", "risks", "ranks", "traits", "derivatives", "products"]
    values: list[float] = field(default_factory=list)
    rare: list[int] = field(default_factory=list)
    keys: dict[str, str] = field(default_factory=dict)
    """The sites that are asked, each with its public key in hexadecimal."""
    nonce: str = ""
    """Gives each question masks of its own."""

    def to_json(self) -> str:
        return _QUESTION.dump_json(self).decode()

    @staticmethod
    def from_json(text: str) -> "Question":
        return _QUESTION.validate_json(text)


_QUESTION = TypeAdapter(Question)


@dataclass(frozen=True)
class Ranking:
    """Exact sums over the rows of each of two classes."""

    rows: Array
    ranks: Array
    """From `ranks_among`."""
    flagged: Array
    """For each of the `thresholds`, the rows that reach it."""
    missed: float
    """The pairs within a site that `ranked_auc` fails to count."""
    LENGTH: ClassVar = 9

    def pack(self) -> Array:
        return np.array([*self.rows, *self.ranks, *self.flagged.ravel(), self.missed])

    @staticmethod
    def unpack(values: Array) -> "Ranking":
        return Ranking(values[:2], values[2:4], values[4:-1].reshape(2, 2), values[-1])


class Derivatives(NamedTuple):
    """Sums over rows, at some coefficients. Only the matrices' upper triangles travel."""

    rows: float
    people: float
    loss: float
    """The deviance, or the squared error. The rest are the derivatives of half of it."""
    gradient: Array
    hessian: Array
    products: Array | None
    """Those of each person's gradient with itself, if they were asked for."""

    def pack(self) -> Array:
        upper = np.triu_indices(len(self.gradient))
        matrices = [each[upper] for each in (self.hessian, self.products) if each is not None]
        return np.concatenate([[self.rows, self.people, self.loss], self.gradient, *matrices])

    @staticmethod
    def unpack(values: Array, size: int) -> "Derivatives":
        lines, columns = np.triu_indices(size)
        triangles = values[3 + size :].reshape(-1, len(lines))
        matrices = np.zeros((len(triangles), size, size))
        matrices[:, lines, columns] = matrices[:, columns, lines] = triangles
        (rows, people, loss), (hessian, products, *_) = values[:3], (*matrices, None)
        assert hessian is not None
        return Derivatives(rows, people, loss, values[3 : 3 + size], hessian, products)


class Total(BaseModel):
    sites: list[str]
    values: list[float]


class Totals(BaseModel):
    """What the sites' sums for one global model add up to."""

    version: Literal[1, 2] = 2
    round: int
    model_version: int
    by_name: dict[str, Total] = {}
    asked: list[str] = []
    """The sites whose answers to a question have been added up."""
    is_complete: bool = False
    """No question is left, or none that these sites can answer."""
    auc: dict[str, Total] = {}
    flagged: dict[str, dict[int, list[float]]] = {}
    """By part and cell, each class's exact rows from that cell on, at the sites of the `auc`."""
    coefficients: list[float] = []
    """Those at which the `MODEL` total holds the `Derivatives`."""
    has_too_few: bool = False
    """There are too few people or events for the matrices that intervals need."""

    def risks(self, part: str) -> tuple[Array, list[str]] | None:
        """Return each class's counts by cell and the sites behind them, if both classes occur."""
        total = self.by_name.get(part)
        if total is None or len(total.values) != 2 * CELLS:
            return None
        counts = np.reshape(total.values, (2, CELLS))
        return (counts, total.sites) if counts.min() >= 0 and counts.sum(1).all() else None

    def pooled_metrics(self) -> dict[str, float]:
        """Return the scores of all held-out rows together that no mean over sites can give."""
        if flagged := self.flagged.get(HELD_OUT):
            sensitivity = flagged[CELLS // 2][1] / flagged[0][1]
            return {"auc": self.auc[HELD_OUT].values[0], "sensitivity": sensitivity}
        found, exact = self.risks(HELD_OUT), self.by_name.get(UNBLURRED)
        if not (found and exact and len(exact.values) == 3 and exact.values[0]):
            return {}
        (counts, _), (events, caught, missed) = found, exact.values
        area = np.clip(auc(counts) + missed / counts.sum(1).prod(), 0, 1)
        return {"auc": float(area), "sensitivity": caught / events}


def coefficient_count(card: ModelCard) -> int:
    """With classes, each but the first has an intercept and a coefficient for every input."""
    return max(1, len(card.classes) - 1) * (1 + card.inputs)


def has_coefficients(card: ModelCard) -> bool:
    """Whether the report gives them."""
    return is_linear(card) and bool(card.features) and coefficient_count(card) <= MAX_COEFFICIENTS


def fewest_people(card: ModelCard) -> int:
    """With under two people for each input, the matrices could be solved for their rows."""
    return 2 * (1 + card.inputs)


def auc(counts: Array) -> float:
    """Return the chance that an event outranks a non-event, with ties counting half."""
    others, events = counts
    return float(events @ (others.cumsum() - others / 2) / (events.sum() * others.sum()))


def ranks_among(own: Array, blurred: Array) -> Array:
    """Sum, for each class's `own` rows, the share of the other class that is on the right side."""
    below = (blurred.cumsum(1) - blurred / 2) / blurred.sum(1, keepdims=True).clip(1)
    return np.array([own[0] @ (1 - below[1]), own[1] @ below[0]])


def ranked_auc(rows: Array, ranks: Array, blurred: Array) -> float:
    """Return the two mean ranks less the blurred AUC, or 0 if a class is absent.

    The AUC is linear in each class's distribution, so this misses it only by the product of the
    two blurs.
    """
    return float((ranks / rows).sum() - auc(blurred)) if rows.all() else 0.0


def thresholds(counts: Array) -> tuple[int, int]:
    """Return the cells at which the share of events begins as a risk, and a risk of a half.

    A rare outcome seldom reaches the second.
    """
    others, events = counts.sum(1)
    usual = round((np.log(events / others) / LARGEST_LOGIT + 1) * CELLS / 2)
    return min(max(usual, 1), CELLS - 1), CELLS // 2
