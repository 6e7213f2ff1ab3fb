"""What a simulation leaves behind."""

import math
from dataclasses import dataclass, field

from torch import nn

from localsgd_common.settings import Settings
from localsgd_common.status import RoundRecord, metric_sign


@dataclass(frozen=True)
class Point:
    """The run after one round."""

    record: RoundRecord
    time: float
    """Steps so far, counting each round's cost."""
    metrics: dict[str, float]
    """The problem's evaluation, or nothing if none was due."""


@dataclass(frozen=True)
class LeftOut:
    """An update that did not count, because it was wild or not finite."""

    round: int
    client: int
    reason: str


@dataclass
class Result:
    """A simulated run so far."""

    settings: Settings
    round_cost: float
    model: nn.Module
    """The global model."""
    points: list[Point] = field(default_factory=list)
    failure: str | None = None
    """Why the run could not go on: the model blew up, or a round got too few good updates."""
    stopped: str | None = None
    """Why `stop_at` or `patience` ends the run, once one of them does."""
    left_out: list[LeftOut] = field(default_factory=list)
    client_models: list[nn.Module] = field(default_factory=list)
    """Under `private`, the global model with each client's own private tensors."""
    epsilon: dict[int, float] = field(default_factory=dict)
    """What each client with `privacy` has spent."""

    @property
    def metrics(self) -> dict[str, float]:
        """The last evaluation."""
        return next((point.metrics for point in reversed(self.points) if point.metrics), {})

    def first(self, metric: str, value: float) -> Point | None:
        """Return the first round after which `metric` was at least as good as `value`."""
        return next((each for each in self.points if self.reaches(each, metric, value)), None)

    def reaches(self, point: Point, metric: str, value: float) -> bool:
        found = point.metrics.get(metric, math.nan)
        return (found - value) * metric_sign(metric, self.settings.metric_mode) >= 0
