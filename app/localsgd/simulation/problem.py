"""What a simulation trains, and on whose data."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from localsgd_common.errors import DataError, SettingsError

Batch = tuple[Tensor, Tensor]

_STEPS_PER_DRAW = 256


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A model, how each client trains it, and each client's data."""

    model: Callable[[], nn.Module]
    """Builds the model, under the run's seed."""
    loss: Callable[[Tensor, Tensor], Tensor]
    """From a batch's outputs and targets to one number."""
    optimizer: Callable[[nn.Module], torch.optim.Optimizer]
    """Builds one client's optimizer."""
    clients: Sequence[Batch]
    """Each client's inputs and targets."""
    batch_size: int | None = 32
    """Rows drawn, with replacement, for each step. None takes all of a client's rows."""
    evaluate: Callable[[nn.Module], Mapping[str, float]] | None = None
    """Scores the global model."""
    speeds: Sequence[float] | None = None
    """Each client's steps per unit of time. Default: 1."""

    def __post_init__(self) -> None:
        if isinstance(self.model, nn.Module):
            raise SettingsError("`model` must be a function that builds the model, not a model")
        if not self.clients:
            raise DataError("the problem has no clients")
        for index, (inputs, targets) in enumerate(self.clients):
            if len(inputs) != len(targets) or len(inputs) == 0:
                raise DataError(
                    f"client {index} has {len(inputs)} inputs and {len(targets)} targets"
                )
            if (row := _row_form(inputs, targets)) != (first := _row_form(*self.clients[0])):
                raise DataError(f"client {index} has rows of {row}, but client 0 of {first}")
        if self.batch_size is not None and self.batch_size < 1:
            raise SettingsError(f"`batch_size` cannot be {self.batch_size}")
        if self.speeds and (len(self.speeds) != len(self.clients) or not min(self.speeds) > 0):
            raise SettingsError("`speeds` needs one positive number for each client")


def _row_form(inputs: Tensor, targets: Tensor) -> str:
    return " and ".join(f"{part.dtype}{list(part.shape[1:])}" for part in (inputs, targets))


class Batches:
    """Draws batches for several clients at once. A client's draws depend on nobody else's."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self._size = problem.batch_size
        self._inputs = torch.cat([inputs for inputs, _ in problem.clients])
        self._targets = torch.cat([targets for _, targets in problem.clients])
        self._counts = [len(targets) for _, targets in problem.clients]
        self._starts = np.cumsum([0, *self._counts]).tolist()
        self._random = [np.random.default_rng([seed, index]) for index in range(len(self._counts))]

    def size(self, client: int) -> int:
        return self._size or self._counts[client]

    def draw(self, clients: Sequence[int], steps: int) -> Iterator[Batch]:
        """Yield a batch for each step, stacked over `clients`, whose sizes must be equal."""
        starts = np.array([self._starts[client] for client in clients])[:, None]
        if self._size is None:
            yield from itertools.repeat(self._all_rows(clients, starts), steps)
            return
        counts = np.array([self._counts[client] for client in clients])[:, None]
        for done in range(0, steps, _STEPS_PER_DRAW):
            shape = (min(_STEPS_PER_DRAW, steps - done), self._size)
            shares = np.stack([self._random[client].random(shape) for client in clients], axis=1)
            for rows in torch.from_numpy((shares * counts).astype(np.int64) + starts):
                yield self._take(rows)

    def _all_rows(self, clients: Sequence[int], starts: NDArray[np.int64]) -> Batch:
        shape = (len(clients), self._counts[clients[0]])
        if clients[-1] - clients[0] >= len(clients):
            return self._take(torch.from_numpy(starts + np.arange(shape[1])))
        span = slice(self._starts[clients[0]], self._starts[clients[-1] + 1])
        return self._inputs[span].unflatten(0, shape), self._targets[span].unflatten(0, shape)

    def _take(self, rows: Tensor) -> Batch:
        flat = rows.view(-1)
        inputs, targets = self._inputs.index_select(0, flat), self._targets.index_select(0, flat)
        return inputs.unflatten(0, rows.shape), targets.unflatten(0, rows.shape)
