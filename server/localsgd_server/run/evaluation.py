"""Evaluations of the global model: their means, the best round so far, and when to stop."""

import math
import re
from collections.abc import Mapping

from localsgd_common.settings import Settings
from localsgd_common.status import Evaluation, Metrics, WorstClient
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.diagnostics import as_metrics, weighted_means

_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|entropy|(\b|_)(r?mse|mae|mape|nll|ppl|wer|cer|err|brier|gap)(\b|_)",
    re.I,
)


def metric_sign(metric: str, settings: Settings) -> int:
    """Return 1 if the metric that picks the best model should rise, and −1 if it should fall."""
    if settings.metric_mode:
        return 1 if settings.metric_mode == "max" else -1
    return _usual_sign(metric)


def _usual_sign(metric: str) -> int:
    return -1 if _LOWER_IS_BETTER.search(metric) else 1


class Scoreboard:
    """Holds nothing that the stored evaluations do not, so a resumed run replays them."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metric = settings.metric
        self.latest: Evaluation | None = None
        self.metrics: Metrics = {}
        """The latest value of each metric."""
        self.best_round: int | None = None
        self._best_score = -math.inf
        self._rounds_since_best: set[int] = set()
        self._evaluators: set[str] = set()

    def from_clients(
        self, round: int, reports: Mapping[str, pb.Report], examples: Mapping[str, int]
    ) -> Evaluation | None:
        """Combine the evaluations that came with these reports, if any did."""
        clients = {name: as_metrics(r.evaluation) for name, r in reports.items() if r.evaluation}
        if not clients:
            return None
        equal = self.settings.weighting == "equal"
        weights = [1 if equal else reports[n].evaluation_examples or examples[n] for n in clients]
        metrics = weighted_means(list(clients.values()), weights)
        self.metric = self.metric or next(iter(metrics), None)
        worst = {}
        for metric in metrics:
            values = {
                name: v for name, each in clients.items() if (v := each.get(metric)) is not None
            }
            if values:
                name = min(values, key=lambda name: self._sign(metric) * values[name])
                worst[metric] = WorstClient(name=name, value=values[name])
        if metrics.get("rmse") is not None:
            # The pooled root mean square is the root of the mean of the squares.
            squares: list[Metrics] = [
                {"rmse": value * value if (value := each.get("rmse")) is not None else None}
                for each in clients.values()
            ]
            mean_square = weighted_means(squares, weights)["rmse"]
            metrics["rmse"] = mean_square and math.sqrt(mean_square)
        return self.merged(Evaluation(round=round, metrics=metrics, clients=clients, worst=worst))

    def merged(self, evaluation: Evaluation) -> Evaluation:
        """Add what is already known of the same round: central and clients' metrics come apart."""
        earlier = self.latest
        if earlier is None or earlier.round != evaluation.round:
            return evaluation
        return Evaluation(
            round=evaluation.round,
            # The earlier ones stay first, because the first of all is the default `metric`.
            metrics=earlier.metrics | evaluation.metrics | earlier.metrics,
            clients=evaluation.clients | earlier.clients,
            worst=evaluation.worst | earlier.worst,
        )

    def unmet(self) -> str | None:
        """Say so if the settings wait for a metric that no evaluation so far has held."""
        settings = self.settings
        if settings.metric and self.metrics and settings.metric not in self.metrics:
            known = ", ".join(f"`{name}`" for name in self.metrics)
            return f"`metric` is `{settings.metric}`, but the evaluations hold only {known}"
        wanted = settings.metric or settings.patience or settings.stop_at is not None
        if wanted and not self.metrics:
            return "`metric`, `patience` and `stop_at` need clients that give `join` an `evaluate`"
        return None

    def is_best(self, evaluation: Evaluation) -> bool:
        score = self._score(evaluation)
        return (
            score is not None and score > self._best_score and not self._lacks_clients(evaluation)
        )

    def _lacks_clients(self, evaluation: Evaluation) -> bool:
        """A mean that the hardest client has dropped out of would look like progress."""
        from_clients = self.metric in evaluation.worst and not self.settings.clients_per_round
        return from_clients and not self._evaluators <= evaluation.clients.keys()

    def add(self, evaluation: Evaluation) -> str | None:
        """Enter an evaluation. Return a reason to stop training, if it gives one."""
        self.latest = evaluation
        self.metrics |= evaluation.metrics
        score, settings = self._score(evaluation), self.settings
        self.metric = self.metric or next(iter(evaluation.metrics), None)
        lacks_clients = self._lacks_clients(evaluation)
        self._evaluators = set(evaluation.clients) or self._evaluators
        if lacks_clients or self.metric not in evaluation.metrics:
            return None
        if score is not None and score > self._best_score:
            self._best_score, self.best_round = score, evaluation.round
            self._rounds_since_best.clear()
        elif evaluation.round != self.best_round:
            self._rounds_since_best.add(evaluation.round)
        goal = settings.stop_at
        if goal is not None and score is not None and score >= self._sign(self.metric) * goal:
            return f"{self.metric} reached {evaluation.metrics[self.metric]:.6g}"
        if settings.patience and len(self._rounds_since_best) >= settings.patience:
            return f"{self.metric} has not improved since round {self.best_round or 0}"
        return None

    def _score(self, evaluation: Evaluation) -> float | None:
        metric = self.metric or next(iter(evaluation.metrics), "")
        value = evaluation.metrics.get(metric)
        return None if value is None else metric_sign(metric, self.settings) * value

    def _sign(self, metric: str) -> int:
        return metric_sign(metric, self.settings) if metric == self.metric else _usual_sign(metric)
