"""The settings with which the built-in models need no tuning."""

from collections.abc import Mapping
from typing import Any

from localsgd_common.algorithms import choose_algorithm
from localsgd_common.schema import ModelCard, Recipe
from localsgd_common.settings import Settings

# The L2 penalty times the number of rows. Logistic regression's is scikit-learn's C = 1.
_PENALTY = {"logistic": 1.0, "linear": 0.01, "mlp": 5.0, "cnn": 5.0}


def nocode_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults of a no-code run, which go beneath what the user has `given`."""
    if not (given.get("target") or given.get("model")):
        return {}
    # Plain averaging settles short of the pooled optimum when sites differ. Control variates
    # remove that gap, but cannot be combined with an aggregate that resists wild updates.
    robust = given.get("aggregate", "mean") != "mean"
    return {
        "algorithm": "local-sgd" if robust else "scaffold",
        "local_steps": 20 if given.get("model") in ("mlp", "cnn") else 40,
    }


def is_linear(card: ModelCard) -> bool:
    return card.model in ("linear", "logistic")


def smoothness(card: ModelCard, row_norm: float, l2: float) -> float:
    """Bound the curvature of a linear model's loss on rows of this mean squared length."""
    if card.task == "regression":
        return row_norm + l2
    return row_norm / (4 if card.outputs == 1 else 2) + l2


def choose_recipe(card: ModelCard, settings: Settings) -> Recipe:
    l2 = _PENALTY[card.model] / card.rows if settings.l2 is None else settings.l2
    # A rate set by hand means plain SGD, and momentum at both ends would overshoot.
    accelerate = not settings.learning_rate and choose_algorithm(settings).outer == "none"
    if is_linear(card):
        rate = 1 / smoothness(card, card.row_norm, l2)
    else:
        rate = 0.02 if accelerate else 0.05
    return Recipe(
        learning_rate=settings.learning_rate or rate,
        momentum=0.9 if accelerate else 0.0,
        l2=l2,
        batch_size=settings.batch_size or (512 if is_linear(card) else 64),
        seed=settings.seed,
        fixed_rate=settings.learning_rate is not None,
        fixed_l2=settings.l2 is not None,
    )
