"""Evaluations of the global model: their means, the best round so far, and when to stop.

A mean that the hardest site has dropped out of would look like progress, so only scores over the
same sites compete. One that lacks a site is recorded, but picks no best model and stops nothing.
One that covers more sites than the best so far starts the competition afresh.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from localsgd_common.settings import Settings
from localsgd_common.status import Evaluation, Metrics, WorstClient, metric_sign, sites_behind
from localsgd_common.text import some
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.diagnostics import (
    as_metrics,
    shown,
    summed_by_site,
    unknown_means,
    weighted_means,
)
from localsgd_server.run.roster import Roster


@dataclass(frozen=True)
class _Best:
    round: int
    score: float
    sites: frozenset[str]


class Scoreboard:
    """Holds nothing that the stored evaluations do not, so a resumed run replays them."""

    def __init__(self, settings: Settings, extended_after: int = -1) -> None:
        """Evaluations up to round `extended_after` have had their say in stopping the run."""
        self.metric = settings.metric
        self.latest: Evaluation | None = None
        self._settings = settings
        self._extended_after = extended_after
        self._known: dict[str, None] = {}
        self._best: _Best | None = None
        self.crowned: list[int] = []
        """The best round and the one that it beat, which a rollback may need again."""
        self._rounds_since_best: set[int] = set()

    @property
    def best_round(self) -> int | None:
        return self._best.round if self._best else None

    def replay(self, evaluations: Iterable[Evaluation], best_round: int | None) -> None:
        """Enter stored evaluations. `best_round` is that of the best model on disk, if any."""
        for evaluation in evaluations:
            was_best = self.is_best(evaluation) and evaluation.round < (best_round or 0)
            if was_best or evaluation.round == best_round:
                self.crown(evaluation)
            elif self._best:
                self.count(evaluation)

    # Making evaluations

    def from_sites(
        self, round: int, reports: Mapping[str, pb.Report], roster: Roster
    ) -> Evaluation | None:
        """Combine the evaluations that came with these reports, if any did."""
        clients = {name: as_metrics(r.evaluation) for name, r in reports.items() if r.evaluation}
        if not clients:
            return None
        weights = self._weights({name: reports[name] for name in clients}, roster)
        metrics = weighted_means(list(clients.values()), weights)
        metrics |= unknown_means(report.evaluation for report in reports.values())
        self.metric = self.metric or next(iter(metrics), None)
        summed, worst = summed_by_site({name: reports[name].evaluation for name in clients}), {}
        for metric in metrics:
            values = {n: v for n, each in clients.items() if (v := each.get(metric)) is not None}
            is_summed = any(metric in each for each in summed.values())
            if metrics[metric] is not None and not is_summed:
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
        own = {name: shown(reports[name].evaluation) for name in clients}
        evaluation = Evaluation(
            round=round, metrics=metrics, clients=own, summed=summed, worst=worst
        )
        evaluation.sites = len(roster.sites)
        # A site that answered with no metrics, as a trainer's validation may, is not absent.
        evaluation.absent = sorted(roster.attendance.evaluators - reports.keys())
        return self._merged(evaluation)

    def from_coordinator(self, round: int, metrics: Metrics) -> Evaluation:
        central = list(metrics)
        return self._merged(
            Evaluation(round=round, metrics=metrics, clients={}, worst={}, central=central)
        )

    def _weights(self, reports: Mapping[str, pb.Report], roster: Roster) -> list[int]:
        if self._settings.weighting == "equal":
            return [1] * len(reports)
        examples = [roster.sites[name].examples for name in reports]
        given = [
            r.evaluation_examples or n for r, n in zip(reports.values(), examples, strict=True)
        ]
        return examples if distrusts_counts(given, self._settings) else given

    def _merged(self, new: Evaluation) -> Evaluation:
        """Add what is known of the same round: central and sites' metrics come apart."""
        old = self.latest
        if old is None or old.round != new.round:
            return new
        central = {name: each.metrics[name] for each in (old, new) for name in each.central}
        by_sites = new if new.clients.keys() >= old.clients.keys() else old
        return by_sites.model_copy(
            update={
                # The earlier names stay first, because the first of all is the default `metric`.
                "metrics": old.metrics | new.metrics | by_sites.metrics | central,
                "central": list(central),
            }
        )

    # Judging them

    def lacking(self, evaluation: Evaluation) -> set[str]:
        """Return the sites without which this evaluation's score cannot be compared."""
        if self.metric in evaluation.central:
            return set()
        wanted = set(self._best.sites if self._best else ())
        if evaluation.metrics.get(self.metric or "", 0) is None:
            # Too few values for a secure sum are no sign that the model has stopped improving.
            wanted |= {name for name, own in evaluation.clients.items() if self.metric not in own}
        return {*evaluation.absent, *(wanted - self._scorers(evaluation))}

    def is_best(self, evaluation: Evaluation) -> bool:
        self._note(evaluation)
        score, best = self._score(evaluation), self._best
        if score is None or self.lacking(evaluation):
            return False
        return best is None or score > best.score or self._scorers(evaluation) != best.sites

    def crown(self, evaluation: Evaluation) -> None:
        """This evaluation's model has been kept as the best."""
        if (score := self._score(evaluation)) is not None:
            self._best = _Best(evaluation.round, score, self._scorers(evaluation))
            self.crowned = [*{*self.crowned[-1:]} - {evaluation.round}, evaluation.round]
            self._rounds_since_best.clear()

    def count(self, evaluation: Evaluation) -> str | None:
        """Count an evaluation towards the end. Return a reason to stop, if it gives one."""
        metric, settings = self.metric, self._settings
        if evaluation.round <= self._extended_after or metric not in evaluation.metrics:
            return None
        if self.lacking(evaluation):
            return None
        if evaluation.round != self.best_round:
            self._rounds_since_best.add(evaluation.round)
        score, goal = self._score(evaluation), settings.stop_at
        by_site = {} if metric in evaluation.central else evaluation.clients
        undefined = [name for name, own in by_site.items() if own.get(metric, 0) is None]
        has_goal = goal is not None and score is not None and score >= self._sign(metric) * goal
        if has_goal and not undefined:
            return f"{metric} reached {evaluation.metrics[metric]:.6g}"
        if settings.patience and len(self._rounds_since_best) >= settings.patience:
            aside = f", which is NaN at {some(undefined)}," if undefined else ""
            return f"{metric}{aside} has not improved since round {self.best_round or 0}"
        return None

    def unmet(self) -> str | None:
        """Say so if the settings wait for a metric that no evaluation so far has held."""
        settings = self._settings
        if settings.metric and self._known and settings.metric not in self._known:
            known = ", ".join(f"`{name}`" for name in self._known)
            return f"`metric` is `{settings.metric}`, but the evaluations hold only {known}"
        wanted = settings.metric or settings.patience or settings.stop_at is not None
        if wanted and not self._known:
            return (
                "`metric`, `patience` and `stop_at` need clients that give `join` an `evaluate`; "
                "a site with a privacy budget keeps its scores, unless it has `public_evaluation`"
            )
        return None

    def _note(self, evaluation: Evaluation) -> None:
        self.latest = evaluation
        self._known |= dict.fromkeys(evaluation.metrics)
        self.metric = self.metric or next(iter(evaluation.metrics), None)

    def _scorers(self, evaluation: Evaluation) -> frozenset[str]:
        if self.metric is None or self.metric in evaluation.central:
            return frozenset()
        return frozenset(sites_behind(self.metric, evaluation.clients, evaluation.summed))

    def _score(self, evaluation: Evaluation) -> float | None:
        value = evaluation.metrics.get(self.metric or "")
        return None if value is None else self._sign(self.metric or "") * value

    def _sign(self, metric: str) -> int:
        return metric_sign(metric, self._settings.metric_mode if metric == self.metric else None)


def distrusts_counts(counts: Collection[int], settings: Settings) -> bool:
    """An `evaluation_examples` that would make the mean one site's score is taken for a mistake."""
    return max(counts, default=0) > settings.max_weight * sum(counts)
