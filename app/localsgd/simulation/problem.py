"""What a simulation trains, and on whose data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from localsgd_common.errors import DataError, SettingsError

Batch = tuple[Tensor, Tensor]
ClientData = Batch | Dataset[Any] | DataLoader[Any]
Scorer = Callable[[nn.Module], Mapping[str, float]]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A model, how each client trains it, and each client's data."""

    model: Callable[[], nn.Module]
    """Builds the model, under the run's seed."""
    loss: Callable[[Tensor, Tensor], Tensor]
    """From a batch's outputs and targets to one number."""
    optimizer: Callable[[nn.Module], Optimizer]
    """Builds one client's optimizer."""
    clients: Sequence[ClientData]
    """Each client's inputs and targets: as two tensors, a data set of pairs, or a loader."""
    batch_size: int | None = 32
    """Rows drawn, with replacement, for each step. None takes them all. A loader has its own."""
    scheduler: Callable[[Optimizer], LRScheduler] | None = None
    """Builds one client's learning-rate schedule."""
    scheduler_interval: Literal["step", "epoch"] = "step"
    """Whether the schedule advances after each step, or after each pass over the client's data."""
    evaluate: Scorer | Sequence[Scorer] | None = None
    """Scores the global model. With one for each client, their scores are averaged by examples."""
    speeds: Sequence[float] | None = None
    """Each client's steps per unit of time. Default: 1."""

    def __post_init__(self) -> None:
        for name in ("model", "optimizer", "scheduler"):
            if isinstance(getattr(self, name), nn.Module | Optimizer | LRScheduler):
                raise SettingsError(f"`{name}` must be a function that builds the {name}")
        if isinstance(self.clients, Dataset | DataLoader):
            raise DataError("`clients` must be a list, with a data set or a loader for each client")
        if not self.clients:
            raise DataError("the problem has no clients")
        if self.batch_size is not None and self.batch_size < 1:
            raise SettingsError(f"`batch_size` cannot be {self.batch_size}")
        if self.scheduler_interval not in ("step", "epoch"):
            raise SettingsError('`scheduler_interval` must be "step" or "epoch"')
        if isinstance(self.evaluate, Sequence) and len(self.evaluate) != len(self.clients):
            raise SettingsError("`evaluate` must be one function, or one for each client")
        if self.speeds and (len(self.speeds) != len(self.clients) or not min(self.speeds) > 0):
            raise SettingsError("`speeds` needs one positive number for each client")
