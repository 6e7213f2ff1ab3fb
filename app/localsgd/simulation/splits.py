"""Ways to deal rows out to clients, from alike to very different."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from localsgd_common.errors import DataError, SettingsError

SplitName = Literal["iid", "dirichlet", "shards", "order", "column"]
Rows = NDArray[np.intp]

_DIRICHLET_ATTEMPTS = 100


def split_rows(
    labels: ArrayLike,
    clients: int = 10,
    by: SplitName = "iid",
    *,
    alpha: float = 0.5,
    shards: int = 2,
    seed: int = 0,
) -> list[Rows]:
    """Return each client's row numbers. Every row goes to exactly one client.

    `iid` shuffles. `order` keeps the rows' order. `shards` sorts by label and deals each client
    that many pieces. `dirichlet` shares out each label in proportions drawn with concentration
    `alpha`. `column` makes a client of each distinct value in `labels`, whatever `clients` is.
    """
    values = np.asarray(labels)
    if values.ndim != 1:
        raise DataError(f"a split needs one label for each row, not the shape {values.shape}")
    if by == "column":
        return _rows_by_value(values)
    if clients < 1 or shards < 1 or not 0 < alpha < math.inf:
        raise SettingsError("`clients`, `shards` and `alpha` must be positive")
    if len(values) < (pieces := clients * (shards if by == "shards" else 1)):
        raise DataError(f"{len(values)} rows cannot be cut into {pieces} parts")
    random = np.random.default_rng(seed)
    if by == "iid":
        return np.array_split(random.permutation(len(values)), clients)
    if by == "order":
        return np.array_split(np.arange(len(values)), clients)
    if by == "shards":
        parts = np.array_split(np.argsort(values, kind="stable"), pieces)
        hands = random.permutation(pieces).reshape(clients, shards)
        return [np.concatenate([parts[piece] for piece in hand]) for hand in hands]
    if by == "dirichlet":
        return _dirichlet(values, clients, alpha, random)
    raise SettingsError(f"there is no split called `{by}`")


def _rows_by_value(values: NDArray[Any]) -> list[Rows]:
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(counts)[:-1])


def _dirichlet(
    values: NDArray[Any], clients: int, alpha: float, random: np.random.Generator
) -> list[Rows]:
    """Hsu, Qi and Brown, arXiv 1909.06335, drawn per label so that all rows are used."""
    classes = _rows_by_value(values)
    for _ in range(_DIRICHLET_ATTEMPTS):
        owners = np.empty(len(values), np.intp)
        for rows in classes:
            owners[rows] = random.choice(clients, len(rows), p=random.dirichlet([alpha] * clients))
        if len(parts := _rows_by_value(owners)) == clients:
            return parts
    raise DataError(
        f"a Dirichlet split with `alpha` {alpha:g} leaves some of {clients} clients without rows; "
        "raise `alpha` or use fewer clients"
    )
