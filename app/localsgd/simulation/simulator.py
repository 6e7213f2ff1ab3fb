"""A whole run in one process: the coordinator's own state machine and algorithms."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from localsgd.simulation.cohort import Cohort
from localsgd.simulation.problem import Problem, Scorer
from localsgd.simulation.result import LeftOut, Point, Result
from localsgd.simulation.secure_sums import SecureSums
from localsgd.simulation.stepper import bind
from localsgd_client.model.weights import Weights
from localsgd_client.privacy.terms import Privacy
from localsgd_common.errors import ModelError, RunFailedError, SettingsError
from localsgd_common.model.layout import FROZEN, allocate
from localsgd_common.settings import Settings, parse_settings
from localsgd_common.settings.fields import AlgorithmSettings, EvaluationSettings
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.diagnostics import as_metrics
from localsgd_server.learning.health import BlownUpError
from localsgd_server.learning.learner import CustomParts, Learner, framings_for
from localsgd_server.learning.summed import Summed
from localsgd_server.learning.updates import Turnout, Update
from localsgd_server.run.evaluation import Scoreboard
from localsgd_server.run.phases import Ask, Close, Fail, Phase, Screen, Sum
from localsgd_server.run.round import RoundMachine
from localsgd_server.run.summation import AbandonedError
from localsgd_server.run.waiting import reason_of
from localsgd_server.transport.upload import BadUpdateError

# Any other setting is refused, and so is a new one until it is listed here.
MODELLED = {
    *AlgorithmSettings.model_fields,
    *EvaluationSettings.model_fields,
    *("clients", "min_clients", "required", "clients_per_round", "weighting", "max_weight"),
    *("rounds", "local_steps", "local_epochs", "round_seconds", "overlap", "seed", "private"),
}
Budgets = Privacy | Sequence[Privacy | None] | None


class Simulation:
    """A run that is advanced a round at a time, so that clients can be made to fail."""

    def __init__(
        self,
        problem: Problem,
        *,
        round_cost: float = 0.0,
        batched: bool = True,
        privacy: Budgets = None,
        **values: Any,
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
            published = allocate(framings.snapshot.nbytes)
            tensors = model.state_dict()
            for slot in layout.slots:
                if slot.kind != FROZEN:
                    slot.view(published).copy_(tensors[slot.name])
            cohort = self._cohort = Cohort(
                problem, settings, model, framings, published, batched, _for_each(problem, privacy)
            )
        bind(model, layout, published)
        self.result = Result(settings, round_cost, model, client_models=cohort.models)
        self._now = 0.0
        self._indices = {name: index for index, name in enumerate(cohort.names)}
        self._machine = RoundMachine(settings)
        self._scoreboard = Scoreboard(settings)
        examples = dict(zip(cohort.names, cohort.examples, strict=True))
        self._gather(examples)
        self._learner = Learner(settings, framings, published, CustomParts())
        self._learner.begin(examples, [cohort.plain_rate])
        self._sums = SecureSums(examples, settings) if settings.secure_aggregation else None
        self._summed: Summed | None = None

    def restart(self, client: int) -> None:
        """Restart a client without its optimizer's or its algorithm's state."""
        self._cohort.restart(client)

    def step(self, absent: Collection[int] = (), wild: Mapping[int, float] | None = None) -> Point:
        """Run one round, or raise `RunFailedError`, which ends the run.

        The `absent` clients leave as it opens, and are back for the next. Each client in `wild` has
        the gradient of its middle step multiplied by the factor given.
        """
        result, began = self.result, self._now
        if result.failure:
            raise RunFailedError(result.failure)
        try:
            with self._own_randomness():
                updates, turnout = self._run_round(absent, wild or {})
                roster = self._machine.roster.expected()
                seconds = self._now - began
                record = self._learner.learn(updates, turnout, roster, seconds, self._summed)
                record.sites = len(roster)
                self._machine.ready()
                result.points.append(point := Point(record, self._now, {}))
                protections = self._cohort.protections.items()
                result.epsilon = {index: each.budget.epsilon for index, each in protections}
                self._evaluate(point)
        except BlownUpError as sign:
            result.failure = f"the model blew up after round {len(result.points)} ({sign})"
            raise BlownUpError(result.failure) from None
        except RunFailedError as error:
            result.failure = str(error)
            raise
        return point

    def _gather(self, examples: Mapping[str, int]) -> None:
        machine, settings = self._machine, self.settings
        if strangers := set(settings.required) - examples.keys():
            first, *_, last = *examples, max(examples)
            raise SettingsError(
                f"`required` names {min(strangers)}, but the clients are {first} to {last}"
            )
        for name, count in examples.items():
            machine.join(name, self._now)
            machine.roster.describe(name, count, "cpu", self._problem.evaluate is not None)
        heavy = machine.roster.too_heavy(name, count, settings.max_weight)
        if heavy and settings.weighting == "examples":
            raise SettingsError(
                f"{heavy[0]} would hold {heavy[2]:.2%} of the weight, and `max_weight` is "
                f"{settings.max_weight:g}"
            )
        machine.decide(self._now)

    def _run_round(
        self, absent: Collection[int], wild: Mapping[int, float]
    ) -> tuple[list[Update], Turnout]:
        """Carry out the state machine's decisions until the round has closed."""
        machine, learner = self._machine, self._learner
        asked = machine.open(Phase.TRAINING, learner.plan_round(self.settings).round, self._now)
        away = [self._cohort.names[client] for client in absent]
        for name in away:
            machine.leave(name)
        updates = self._collect([name for name in asked if name not in away], wild)
        while True:
            match machine.decide(self._now):
                case Ask(names, diverged):
                    if diverged:
                        learner.retreat()
                    updates |= self._collect(names, {})
                case Screen(names):
                    for name, reason in learner.screen([updates[each] for each in names]).items():
                        self._leave_out(name, reason)
                case Sum(names):
                    updates |= self._sum({name: updates[name] for name in names})
                case Close(_, turnout):
                    for name in away:
                        machine.join(name, self._now)
                    return [updates[name] for name in turnout.counted], turnout
                case Fail(reason, blame_model):
                    blown_up = blame_model and self.result.points
                    raise (BlownUpError if blown_up else RunFailedError)(reason)
                case _:
                    raise RunFailedError(reason_of(machine))

    def _collect(self, names: list[str], wild: Mapping[int, float]) -> dict[str, Update]:
        resting = self._machine.resting_next()
        starts = {self._indices[name]: self._learner.start_for(name, resting) for name in names}
        updates, began, cost = {}, self._now, self.result.round_cost
        for name, seconds, update in self._cohort.train(starts, wild, began, cost):
            arrival = began + seconds + cost
            self._now = max(self._now, arrival)
            if isinstance(update, BadUpdateError):
                self._leave_out(name, str(update))
            else:
                self._machine.answer(name, arrival)
                updates[name] = update
        return updates

    def _sum(self, updates: Mapping[str, Update]) -> dict[str, Update]:
        """Make one attempt at a secure sum. Return the stand-ins of its updates, if it succeeds."""
        assert self._sums is not None
        try:
            known, self._summed = self._sums.sum(self._learner, updates, self._cohort.draft_of)
        except AbandonedError as error:
            for name, refusal in error.left_out.items():
                self._learner.note_wild(name)
                self._leave_out(name, refusal.reason)
            return {}
        self._machine.end_sum(updates.keys())
        return {update.name: update for update in known}

    def _leave_out(self, name: str, reason: str) -> None:
        self._machine.reject(name, reason, self._now, diverged=True)
        self._cohort.reject(self._indices[name])
        self.result.left_out.append(LeftOut(self._machine.round, self._indices[name], reason))

    def _evaluate(self, point: Point) -> None:
        """Fill in the point's metrics if they are due, and judge them as the coordinator does."""
        round, result, board = point.record.round, self.result, self._scoreboard
        every, evaluate = self.settings.evaluate_every, self._problem.evaluate
        if evaluate is None or not (round == self.settings.rounds or (every and not round % every)):
            return
        names = self._cohort.names
        if callable(evaluate) and not result.client_models:
            reports = [_score(evaluate, result.model)]
            evaluation = board.from_coordinator(round, as_metrics(reports[0].evaluation))
        else:
            scorers = [evaluate] * len(names) if callable(evaluate) else evaluate
            reports = [*map(_score, scorers, result.client_models or [result.model] * len(names))]
            by_name = dict(zip(names, reports, strict=True))
            if (combined := board.from_sites(round, by_name, self._machine.roster)) is None:
                return
            evaluation = combined
        point.metrics.update(
            {k: math.nan if v is None else v for k, v in evaluation.metrics.items()}
        )
        self._learner.check_evaluations(reports)
        if board.is_best(evaluation):
            board.crown(evaluation)
        if unmet := board.unmet():
            raise SettingsError(unmet)
        result.stopped = result.stopped or board.count(evaluation)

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
    privacy: Budgets = None,
    on_round: Callable[[Point], object] | None = None,
    **settings: Any,
) -> Result:
    """Train `problem` under the coordinator's `settings`, such as `algorithm` and `local_steps`.

    Time is counted in steps, and a round costs `round_cost` of them on top of its own, or under
    `overlap` beside the next round's. The run ends after `rounds`, by `stop_at` or `patience`, or
    once `time_limit` has passed. One that blows up returns its `failure`. Without `batched`,
    clients train one at a time. `privacy` is every client's, or a list with one or None for each.
    """
    run = Simulation(problem, round_cost=round_cost, batched=batched, privacy=privacy, **settings)
    for _ in range(run.settings.rounds):
        try:
            point = run.step()
        except RunFailedError:
            break
        if on_round:
            on_round(point)
        if point.time >= time_limit or run.result.stopped:
            break
    return run.result


@torch.no_grad()
def _score(scorer: Scorer, model: nn.Module) -> pb.Report:
    scores = scorer(model.eval()).items()
    return pb.Report(evaluation=[pb.Metric(name=name, value=float(v)) for name, v in scores])


def _for_each(problem: Problem, privacy: Budgets) -> list[Privacy | None]:
    budgets = list(privacy) if isinstance(privacy, Sequence) else [privacy] * len(problem.clients)
    if len(budgets) != len(problem.clients) or {*map(type, budgets)} - {Privacy, type(None)}:
        raise SettingsError("`privacy` must be a `Privacy`, or a list with one or None a client")
    return budgets


def _check(problem: Problem, settings: Settings, round_cost: float) -> None:
    if not 0 <= round_cost < math.inf:
        raise SettingsError(f"`round_cost` cannot be {round_cost}")
    if settings.clients != len(problem.clients):
        raise SettingsError(
            f"the problem has {len(problem.clients)} clients, not {settings.clients}"
        )
    for name in settings.model_dump(exclude_defaults=True):
        if name not in MODELLED:
            raise SettingsError(f"the simulator does not model `{name}`")
        if name in ("metric", "stop_at", "patience") and problem.evaluate is None:
            raise SettingsError(f"`{name}` needs a problem with `evaluate`")
