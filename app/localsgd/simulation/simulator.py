"""A whole run in one process: the coordinator's own state machine and algorithms."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from localsgd.simulation.cohort import Cohort
from localsgd.simulation.problem import Problem, Scorer
from localsgd.simulation.stepper import bind
from localsgd_client.model.weights import Weights
from localsgd_common.errors import ModelError, RunFailedError, SettingsError
from localsgd_common.model.layout import FROZEN, allocate
from localsgd_common.settings import Settings, parse_settings
from localsgd_common.status import RoundRecord
from localsgd_server.learning.diagnostics import weighted_means
from localsgd_server.learning.learner import CustomParts, Learner, framings_for
from localsgd_server.learning.updates import Update
from localsgd_server.run.evaluation import metric_sign
from localsgd_server.run.round import Ask, Close, Fail, Phase, RoundMachine, Screen


@dataclass(frozen=True)
class Point:
    """The run after one round."""

    record: RoundRecord
    time: float
    """Steps so far, counting each round's cost."""
    metrics: dict[str, float]
    """The problem's evaluation, or nothing if none was due."""


@dataclass
class Result:
    settings: Settings
    round_cost: float
    model: nn.Module
    """The global model."""
    points: list[Point] = field(default_factory=list)
    failure: str | None = None
    """Why the run ended early, if it diverged."""
    client_models: list[nn.Module] = field(default_factory=list)
    """Under `private`, the global model with each client's own private tensors."""

    @property
    def metrics(self) -> dict[str, float]:
        """The last evaluation."""
        return next((point.metrics for point in reversed(self.points) if point.metrics), {})

    def first(self, metric: str, value: float) -> Point | None:
        """Return the first round after which `metric` was at least as good as `value`."""
        return next((each for each in self.points if self.reaches(each, metric, value)), None)

    def reaches(self, point: Point, metric: str, value: float) -> bool:
        found = point.metrics.get(metric, math.nan)
        return (found - value) * metric_sign(metric, self.settings) >= 0


class Simulation:
    """A run that is advanced a round at a time, so that clients can be made to fail."""

    def __init__(
        self, problem: Problem, *, round_cost: float = 0.0, batched: bool = True, **values: Any
    ) -> None:
        given = {"clients": len(problem.clients), "evaluate_every": 1} | values
        settings = self.settings = parse_settings(given)
        _check(problem, settings, round_cost)
        self._problem = problem
        self._random = torch.Generator().manual_seed(settings.seed).get_state()
        with self._own_randomness():
            model = problem.model()
            layout = Weights(model, settings.private).layout
            if not layout.uniform or next(model.parameters()).device.type != "cpu":
                raise ModelError("the simulator needs a float32 or float64 model on the CPU")
            framings = framings_for(layout, settings)
            published = self._published = allocate(framings.snapshot.nbytes)
            tensors = model.state_dict()
            for slot in layout.slots:
                if slot.kind != FROZEN:
                    slot.view(published).copy_(tensors[slot.name])
            cohort = self._cohort = Cohort(problem, settings, model, framings, published, batched)
        bind(model, layout, published)
        self.result = Result(settings, round_cost, model, client_models=cohort.models)
        self._now = 0.0
        self._indices = {name: index for index, name in enumerate(cohort.names)}
        self._rounds = RoundMachine(settings)
        for name in cohort.names:
            self._rounds.join(name, self._now)
        self._rounds.decide(self._now)
        self._learner = Learner(settings, framings, published, CustomParts())
        examples = dict(zip(cohort.names, cohort.examples, strict=True))
        self._learner.begin(examples, [cohort.plain_rate])

    def restart(self, client: int) -> None:
        """Restart a client without its optimizer's or its algorithm's state."""
        self._cohort.restart(client)

    def step(self, absent: Collection[int] = ()) -> Point:
        """Run one round. The `absent` clients leave as it opens, and are back for the next."""
        rounds, began = self._rounds, self._now
        asked = rounds.open(Phase.TRAINING, self._learner.plan_round(self.settings).round, began)
        away = [self._cohort.names[client] for client in absent]
        for name in away:
            rounds.leave(name)
        updates: dict[str, Update] = {}
        decision: object = Ask([name for name in asked if name not in away])
        with self._own_randomness():
            while isinstance(decision, Ask | Screen):
                if isinstance(decision, Ask):
                    if decision.diverged:
                        self._learner.retreat()
                    updates |= self._collect(decision.names)
                else:
                    wild = self._learner.screen([updates[name] for name in decision.names])
                    for name, reason in wild.items():
                        rounds.reject(name, reason, self._now, diverged=True)
                        self._cohort.reset_optimizer(self._indices[name])
                decision = rounds.decide(self._now)
            if not isinstance(decision, Close):
                raise RunFailedError(
                    decision.reason if isinstance(decision, Fail) else rounds.reason
                )
            for name in away:
                rounds.join(name, self._now)
            turnout, roster = decision.turnout, rounds.roster.expected()
            counted = [updates[name] for name in turnout.counted]
            record = self._learner.learn(counted, turnout, roster, self._now - began, self.settings)
            rounds.ready()
            point = Point(record, self._now, self._evaluate(record.round))
        self.result.points.append(point)
        return point

    def _collect(self, names: list[str]) -> dict[str, Update]:
        starts = {self._indices[name]: self._learner.start_for(name) for name in names}
        updates, began = {}, self._now
        if not starts:
            return {}
        for client, update in self._cohort.train(starts, self.result.round_cost):
            name = self._cohort.names[client]
            if update is None:
                self._rounds.reject(name, "it holds NaN or infinity", self._now, diverged=True)
                self._cohort.reset_optimizer(client)
                continue
            arrival = began + update.report.compute_seconds + update.upload_seconds
            self._now = max(self._now, arrival)
            self._rounds.answer(name, arrival)
            updates[name] = update
        return updates

    def _evaluate(self, round: int) -> dict[str, float]:
        every, evaluate = self.settings.evaluate_every, self._problem.evaluate
        if evaluate is None or not (round == self.settings.rounds or (every and not round % every)):
            return {}
        model, personal, examples = (
            self.result.model,
            self.result.client_models,
            self._cohort.examples,
        )
        if callable(evaluate) and not personal:
            return _score(evaluate, model)
        scorers = [evaluate] * len(examples) if callable(evaluate) else evaluate
        scores = list(map(_score, scorers, personal or [model] * len(examples)))
        means = weighted_means(scores, examples)
        return {name: math.nan if mean is None else mean for name, mean in means.items()}

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Dropout and initial weights follow the seed, and the caller's generator is left alone."""
        outer = torch.get_rng_state()
        torch.set_rng_state(self._random)
        try:
            yield
        finally:
            self._random = torch.get_rng_state()
            torch.set_rng_state(outer)


def simulate(
    problem: Problem,
    *,
    round_cost: float = 0.0,
    time_limit: float = math.inf,
    batched: bool = True,
    on_round: Callable[[Point], object] | None = None,
    **settings: Any,
) -> Result:
    """Train `problem` under the coordinator's `settings`, such as `algorithm` and `local_steps`.

    Time is counted in steps, and a round costs `round_cost` of them on top of its own. The run ends
    after `rounds`, at `stop_at` or once `time_limit` has passed. One that diverges returns its
    `failure`. Without `batched`, clients train one at a time.
    """
    run = Simulation(problem, round_cost=round_cost, batched=batched, **settings)
    result, goal = run.result, run.settings.stop_at
    for _ in range(run.settings.rounds):
        try:
            point = run.step()
        except RunFailedError as error:
            result.failure = str(error)
            break
        if on_round:
            on_round(point)
        metric = run.settings.metric or next(iter(point.metrics), "")
        if point.metrics and metric not in point.metrics:
            raise SettingsError(f"`metric` must be one of {', '.join(point.metrics)}, not {metric}")
        if point.time >= time_limit or (goal is not None and result.reaches(point, metric, goal)):
            break
    return result


@torch.no_grad()
def _score(scorer: Scorer, model: nn.Module) -> dict[str, float]:
    return {name: float(value) for name, value in scorer(model.eval()).items()}


def _check(problem: Problem, settings: Settings, round_cost: float) -> None:
    if not 0 <= round_cost < math.inf:
        raise SettingsError(f"`round_cost` cannot be {round_cost}")
    if settings.clients != len(problem.clients):
        raise SettingsError(
            f"the problem has {len(problem.clients)} clients, not {settings.clients}"
        )
    if settings.stop_at is not None and problem.evaluate is None:
        raise SettingsError("`stop_at` needs a problem with `evaluate`")
    for name in ("init", "patience", "round_timeout"):
        if getattr(settings, name) != Settings.model_fields[name].default:
            raise SettingsError(f"the simulator does not model `{name}`")
