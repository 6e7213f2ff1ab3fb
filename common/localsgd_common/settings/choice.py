"""The algorithm that a run's settings choose."""

from dataclasses import replace

from localsgd_common.settings.algorithms import ALGORITHMS, Algorithm
from localsgd_common.settings.fields import Settings


def choose_algorithm(settings: Settings, own_aggregate: bool = False) -> Algorithm:
    """Return the named algorithm, with the parts that the other `settings` replace."""
    algorithm = ALGORITHMS[settings.algorithm]
    if settings.outer and settings.outer != algorithm.outer:
        rate = 0.01 if settings.outer in ("adam", "yogi") else 1.0
        algorithm = replace(algorithm, outer=settings.outer, outer_lr=rate)
    if settings.outer_lr is not None:
        algorithm = replace(algorithm, outer_lr=settings.outer_lr)
    if algorithm.outer == "none":
        algorithm = replace(algorithm, outer_momentum=0.0)
    elif settings.outer_momentum is not None:
        algorithm = replace(algorithm, outer_momentum=settings.outer_momentum)
    if settings.round_seconds:
        algorithm = replace(algorithm, normalise=True)
    if algorithm.tuned and (own_aggregate or settings.aggregate != "mean"):
        algorithm = replace(algorithm, correction="none")  # Control variates need a plain mean.
    return algorithm
