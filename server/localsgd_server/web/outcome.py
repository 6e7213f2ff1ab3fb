"""What one run came to, read from its folder for a comparison."""

import json
import sqlite3
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, JsonValue

from localsgd_common.errors import StorageError
from localsgd_common.hub import QueuedRun, QueueState
from localsgd_common.nocode.schema import CARD_DOCUMENT, ModelCard
from localsgd_common.settings import Settings
from localsgd_common.settings.fields import Lifetime, lifetime
from localsgd_common.status import ABSENT_STATES, Evaluation, Metrics, Status, sites_behind
from localsgd_common.text import some
from localsgd_server.storage.history import History
from localsgd_server.storage.stored_status import (
    counted_rounds,
    is_running,
    read_status,
    status_in_queue,
)

LOGGED = "train/"
"""Precedes what sites pass to `run.log`, so that it is never set against a held-out score."""
LOGGING_ROUNDS = 12
"""How far back to look for the final value of what is not logged in every round."""

_TOTALS = """
SELECT total(json_extract(json, '$.seconds')), count(DISTINCT json_extract(json, '$.config')),
    count(DISTINCT json_extract(json, '$.local_steps')) FROM rounds
"""


class Source(NamedTuple):
    """A run to compare. One of a hub's has an `entry`, and until it begins no `directory`."""

    name: str
    directory: Path | None
    entry: QueuedRun | None = None


class Score(BaseModel):
    value: float | None = Field(description="Null if it was not finite.")
    round: int
    sites: list[str] = Field(description="Who scored it; nobody, if `on_round` did.")


class Caveat(BaseModel):
    """A reason not to take a run's figures at face value."""

    mark: str = Field(description="A word or two, for a legend.")
    text: str


class Outcome(BaseModel):
    name: str
    run_id: str
    folder: Path | None = Field(description="Null if it has no history to read.")
    state: QueueState | Literal["stopped"]
    settings: dict[str, JsonValue] = Field(description="A value of `config` is `config.NAME`.")
    round: int
    rounds: int
    metric: str | None = Field(description="The one that picked its best model.")
    best: Score | None = Field(default=None, description="By the metric of the comparison.")
    final: Score | None = Field(default=None, description="Likewise.")
    metrics: Metrics = Field(default={}, description="The last value of each.")
    examples: dict[str, int] = Field(description="How many each site has.")
    epsilon: float | None = Field(description="The most that a site with privacy has spent.")
    seconds: float = Field(default=0, description="The sum of its rounds' times.")
    bytes: int = Field(description="To and from all sites.")
    caveats: list[Caveat] = []

    def warn(self, mark: str, text: str) -> None:
        self.caveats.append(Caveat(mark=mark, text=text))


class RunReading:
    """A run's `outcome`, and the scores from which a comparison picks those of its metric."""

    def __init__(self, source: Source) -> None:
        name, directory, entry = source
        self._scores: dict[str, list[tuple[float | None, int, frozenset[str]]]] = {}
        status = (
            status_in_queue(entry, directory) if entry else read_status(directory or Path(name))
        )
        self._best_round = status.best_round
        spent = [client.epsilon for client in status.clients if client.epsilon is not None]
        self.outcome = outcome = Outcome(
            name=name,
            run_id=status.run_id,
            folder=None,
            state=_state(source, status),
            settings=_flat(entry.settings) if entry else {},
            round=status.round,
            rounds=status.rounds,
            metric=status.metric,
            examples={client.name: client.examples for client in status.clients},
            epsilon=max(spent, default=None),
            bytes=sum(client.bytes_up + client.bytes_down for client in status.clients),
        )
        if outcome.state != "finished":
            reason = "" if outcome.state in ("queued", "running") else status.reason
            outcome.warn(outcome.state, reason or f"it is {outcome.state}")
        if directory:
            try:
                with closing(History(directory)) as history:
                    self._read(history, status, entry.sites if entry else ())
                outcome.folder = directory
            except (StorageError, sqlite3.Error, ValueError) as error:
                # One damaged run must not hide the others.
                self._scores = {}
                outcome.warn("unreadable", f"its history cannot be read: {error}")
        if entry:
            outcome.settings |= {"site_task": entry.site_task, "init_from": entry.init_from}
            if entry.init_from:
                outcome.settings["init"] = None  # That is only the path of the same file.

    def score(self, metric: str, sign: int) -> None:
        """Fill in the best and the final value of `metric`."""
        if not (scores := self._scores.get(metric)):
            return
        outcome = self.outcome
        finite = [(len(sites), sign * v, -round) for v, round, sites in scores if v is not None]
        # As for the best model, a score that lacks a site does not compete with a whole one.
        best_round = -max(finite)[2] if finite and not metric.startswith(LOGGED) else None
        if metric == outcome.metric and self._best_round is not None:
            best_round = self._best_round
        for value, round, sites in scores:
            if round in (best_round, scores[-1][1]):
                outcome.final = Score(value=value, round=round, sites=sorted(sites))
                outcome.best = outcome.final if round == best_round else outcome.best

    def all_scores(self) -> Hashable:
        return frozenset((metric, *scores) for metric, scores in self._scores.items())

    def _read(self, history: History, status: Status, expected: Collection[str]) -> None:
        outcome = self.outcome
        # An older version stored fewer settings, and would resume with the others' defaults.
        stored = json.loads(history.document("settings") or "{}")
        settings = Settings().model_dump(mode="json") | stored
        if document := history.document(CARD_DOCUMENT):
            card = ModelCard.model_validate_json(document)
            settings |= {"target": card.target, "task": card.task}  # They need not be given.
        outcome.settings = _flat(settings)
        known: dict[frozenset[str], frozenset[str]] = {}  # A long run repeats a few large sets.
        for evaluation in _evaluations(history):
            for metric, value in evaluation.metrics.items():
                sites = _scorers(metric, evaluation)
                score = value, evaluation.round, known.setdefault(sites, sites)
                self._scores.setdefault(metric, []).append(score)
        outcome.metric = outcome.metric or settings["metric"] or next(iter(self._scores), None)
        logged = {}
        for record in history.rounds(history.last_round() - LOGGING_ROUNDS):
            by_site = {client.name: client.metrics for client in record.clients}
            for metric, value in record.metrics.items():
                sites = frozenset(sites_behind(metric, by_site, record.summed))
                logged[LOGGED + metric] = [(value, record.round, sites)]
        self._scores |= {name: last for name, last in logged.items() if name not in self._scores}
        outcome.metrics = {metric: scores[-1][0] for metric, scores in self._scores.items()}

        outcome.seconds, configs, lengths = history.database.execute(_TOTALS).fetchone()
        if configs > 1:
            outcome.warn("changed", "`config` changed during the run; the last values are shown")
        is_fixed = isinstance(settings["local_steps"], int) and not (
            settings["local_epochs"] or settings["round_seconds"]
        )
        if lengths > 1 and is_fixed:
            outcome.warn("changed", "`local_steps` changed during the run; the last is shown")
        if status.rollbacks:
            outcome.warn("rolled back", "it went back to an earlier round")
        if outcome.state == "finished" and not status.round:
            outcome.warn("not trained", "it only evaluated its first model")
        if absences := _absences(history, status, expected, bool(settings["clients_per_round"])):
            outcome.warn("lacks a site", f"it went without {some(absences)}")


def _state(source: Source, status: Status) -> QueueState | Literal["stopped"]:
    if source.entry and (source.entry.state != "running" or source.directory is None):
        return source.entry.state
    if status.state == "finished" or status.state == "failed":
        return status.state
    return "running" if source.directory and is_running(source.directory) else "stopped"


def _flat(settings: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
    """Return the settings that bear on the result, with those of `config` among them."""
    config = settings.get("config")
    table = config if isinstance(config, dict) else {}
    return {f"config.{name}": value for name, value in table.items()} | {
        name: settings[name]
        for name in Settings.model_fields
        if name in settings and name != "config" and lifetime(name) is not Lifetime.PER_START
    }


def _evaluations(history: History) -> Iterator[Evaluation]:
    after = -1
    while batch := history.evaluations(after, 64):
        yield from batch
        after = batch[-1].round


def _scorers(metric: str, evaluation: Evaluation) -> frozenset[str]:
    if metric in evaluation.central:
        return frozenset()
    # A score that is pooled from counts has a value, though no site has one of its own.
    return frozenset(
        sites_behind(metric, evaluation.clients, evaluation.summed) or evaluation.clients
    )


def _absences(
    history: History, status: Status, expected: Collection[str], is_sampled: bool
) -> list[str]:
    """Return each site that the run went without, and when."""
    counted = counted_rounds(history)
    absences = []
    for client in status.clients:
        unused = 0 if is_sampled else status.round - counted.get(client.name, (0, 0))[1]
        if missed := max(client.rounds_missed, unused):
            absences.append(f"{client.name} in {missed} of {status.round} rounds")
        elif status.state == "finished" and client.state in ABSENT_STATES:
            absences.append(f"{client.name} at the end")
    if status.round or status.state == "finished":
        joined = {client.name for client in status.clients}
        absences += [f"{name} throughout" for name in expected if name not in joined]
    return absences
