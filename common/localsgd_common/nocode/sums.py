"""The sums over their rows that sites send for the report, and what is read from their totals."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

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
NAMES = (*FINAL_NAMES, HELD_OUT)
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
    | ranks | for each of `PARTS`, both classes' rows, and their summed ranks among `values` |
    | traits | its people, and those of each class and trait, without the rows of `rare` traits |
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
        if (found := self.risks(HELD_OUT)) is None:
            return {}
        events = found[0][1]
        return {
            "auc": self.auc[HELD_OUT].values[0] if HELD_OUT in self.auc else auc(found[0]),
            "sensitivity": float(events[CELLS // 2 :].sum() / events.sum()),
        }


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
