"""What a client logs during a round, and what its `evaluate` function returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import SupportsFloat

import torch
from torch import Tensor, nn

from localsgd_client.model.modes import in_mode
from localsgd_common.errors import SettingsError
from localsgd_common.limits import MAX_METRIC_NAME, MAX_METRICS
from localsgd_protos import training_pb2 as pb

Evaluate = Callable[[nn.Module], Mapping[str, SupportsFloat]]
Appraise = Callable[[int, bool], tuple[Mapping[str, float], Mapping[str, Iterable[float]]]]
"""Takes a global model's round and whether it is the last. Returns more metrics, and sums."""


class MetricLog:
    """Tensors are summed where they lie, so logging never waits for a GPU."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._sums: dict[str, tuple[Tensor | float, int]] = {}

    def add(self, name: str, value: SupportsFloat) -> None:
        if name not in self._names:
            if len(self._names) >= MAX_METRICS or len(name) > MAX_METRIC_NAME:
                raise SettingsError(
                    f"cannot report `{name[:40]}`, which is metric {len(self._names) + 1} and has "
                    f"{len(name)} characters: the limit is {MAX_METRICS} metrics, with names "
                    f"of up to {MAX_METRIC_NAME} characters"
                )
            self._names.add(name)
        number: Tensor | float
        try:
            if isinstance(value, Tensor) and not value.is_cpu:
                number = value.detach().reshape(()).float()
            else:
                number = value.item() if isinstance(value, Tensor) else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise SettingsError(f"the metric `{name}` must be one number") from None
        total, count = self._sums.get(name, (0.0, 0))
        self._sums[name] = total + number, count + 1

    def take(self) -> dict[str, float]:
        """Return the means since the last call."""
        sums, self._sums = self._sums, {}
        return {name: float(total) / count for name, (total, count) in sums.items()}


def mean_of(ranks: Sequence[Mapping[str, float]]) -> list[pb.Metric]:
    """Average each metric over the ranks of a site that have it."""
    values: dict[str, list[float]] = {}
    for metrics in ranks:
        for name, value in metrics.items():
            values.setdefault(name, []).append(value)
    return [pb.Metric(name=name, value=sum(each) / len(each)) for name, each in values.items()]


def add_appraisal(
    report: pb.Report, metrics: Mapping[str, float], sums: Mapping[str, Iterable[float]]
) -> None:
    report.evaluation.extend(mean_of([metrics]))
    for name, values in sums.items():
        report.sums[name].values.extend(values)


def show_model(model: nn.Module, function: Callable[[nn.Module], object]) -> object:
    """Call `function` without gradients, and leave each module in the mode that it was in."""
    with in_mode(model, training=False), torch.no_grad():
        return function(model)


def read_metrics(results: object, function: str) -> dict[str, float]:
    """Check what a user's `function` returned."""
    if not isinstance(results, Mapping):
        raise SettingsError(f"`{function}` must return a dict of metrics, like {{'accuracy': 0.9}}")
    log = MetricLog()
    for name, value in results.items():
        log.add(str(name), value)
    return log.take()
