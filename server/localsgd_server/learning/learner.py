"""The coordinator's half of an algorithm: it plans each round and learns from its updates.

Like the state machine it does no I/O, so the gRPC coordinator and the simulator both drive it.
"""

import json
import math
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from localsgd_common.model.framing import Framings
from localsgd_common.model.layout import Layout
from localsgd_common.settings import Settings
from localsgd_common.settings.algorithms import ALGORITHMS
from localsgd_common.settings.choice import choose_algorithm
from localsgd_common.status import RoundRecord
from localsgd_common.update.codecs import make_framings
from localsgd_common.update.overlap import NEXT_FIELDS, plan_ahead
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.advice import advise
from localsgd_server.learning.aggregates import Aggregate, choose_aggregates, clipping_factors
from localsgd_server.learning.auto import Tuner, whitening_floor
from localsgd_server.learning.combine import ReadableUpdates
from localsgd_server.learning.controls import DELAYED_GAIN, ControlMean, sections_for
from localsgd_server.learning.diagnostics import describe_round
from localsgd_server.learning.forecast import Brake, Forecaster
from localsgd_server.learning.global_model import GlobalModel
from localsgd_server.learning.guard import RECENT_ROUNDS, Guard, Limit, Standing
from localsgd_server.learning.health import BlownUpError, Health, check_outer_step
from localsgd_server.learning.outer import OuterFactory, choose_outer
from localsgd_server.learning.summed import Summed
from localsgd_server.learning.updates import Turnout, Update
from localsgd_server.learning.variances import Variances, growth_limit
from localsgd_server.learning.whitened import Whitened


@dataclass(frozen=True)
class CustomParts:
    """A user's own functions, in place of the parts that the settings name."""

    aggregate: Aggregate | None = None
    outer: OuterFactory | None = None

    def names(self) -> list[str]:
        return [name for name, function in vars(self).items() if function]


def sections_of(settings: Settings) -> list[str]:
    """Return a run's sections. Only a fixed setting decides them, so sites outlast any restart."""
    return sections_for(ALGORITHMS[settings.algorithm].correction)


def has_narrow_sections(settings: Settings) -> bool:
    """Whether control variates change in bfloat16. In a secure sum, sites must know c exactly."""
    return ALGORITHMS[settings.algorithm].tuned and not settings.secure_aggregation


def framings_for(layout: Layout, settings: Settings) -> Framings:
    sections, narrow = sections_of(settings), has_narrow_sections(settings)
    return make_framings(layout, settings.compression, settings.top_k, sections, narrow)


class Memory(BaseModel):
    """All that the learner carries from round to round, apart from tensors."""

    round: int = 0
    """The last round that has been applied."""
    steps: int = 0
    epochs: int = 0
    rollbacks: int = 0
    counted: dict[str, tuple[int, int]] = {}
    """For each site: the last round in which its update counted, and its steps in all of them."""
    wild: set[str] = set()
    """Sites whose last update was wild."""
    is_adaptive: bool = False
    """No site of the last round took SGD's steps, whose length follows the gradient's."""
    promised: dict[str, Any] = {}
    """Under `overlap`, what the last plan said of this round, whose steps have begun."""
    controls: ControlMean = ControlMean()
    tuner: Tuner = Tuner()
    forecaster: Forecaster = Forecaster()
    brake: Brake = Brake()
    guard: Guard = Guard()
    health: Health = Health()


class Learner:
    """Call `begin` or `restore` once. Then each round is `plan_round`, `screen` and `learn`."""

    def __init__(
        self, settings: Settings, framings: Framings, published: Tensor, parts: CustomParts
    ) -> None:
        self.algorithm = choose_algorithm(settings, own_aggregate=bool(parts.aggregate))
        outer = parts.outer or choose_outer(self.algorithm, framings.layout)
        self.model = GlobalModel(framings, published, outer)
        self.memory = Memory()
        self.plan = pb.Plan()
        """What the open round asks of the sites."""
        self._settings = settings
        self._parts = parts
        self._aggregates = choose_aggregates(settings, parts.aggregate)
        self._variances = Variances(framings)
        self._model_length = cache(self.model.length)

    def begin(self, examples: Mapping[str, int], plain_rates: Sequence[float]) -> None:
        """Start a run with the sites that have joined."""
        weights = {name: self._weight(count) for name, count in examples.items()}
        self.memory.controls.begin(weights, plain_rates)

    def state(self) -> dict[str, Any]:
        """Return tensors and JSON values from which `restore` carries on bit for bit."""
        return self.model.state() | {"memory": self.memory}

    def restore(self, state: Mapping[str, Any], rollbacks: int) -> bool:
        """Carry on from `state`. Return whether the run has gone back since it was saved."""
        self.model.restore(state)
        self.memory = Memory.model_validate(state["memory"])
        if went_back := rollbacks != self.memory.rollbacks:
            # The sites' control variates come from rounds that no longer count.
            self.memory.rollbacks, self.memory.controls = rollbacks, ControlMean(broken=True)
            self.memory.promised = {}
        return went_back

    # Planning

    def plan_round(self, settings: Settings) -> pb.Plan:
        """Plan the next round, under the settings that hold for it. Only the learner changes the
        plan, and the same memory and `settings` always give the same one.
        """
        self._settings = settings
        memory, algorithm, tuner = self.memory, self.algorithm, self.memory.tuner
        steps, every = settings.local_steps, settings.evaluate_every
        # Control variates from the short round that times a run would overcorrect the next ones.
        timing = steps == "auto" and not memory.round and not algorithm.tuned
        uncorrected = tuner.correction.rest or (timing and algorithm.correction == "control")
        terms: dict[str, Any] = {
            "local_steps": tuner.period.steps if steps == "auto" else steps,
            "local_epochs": settings.local_epochs,
            "seconds": settings.round_seconds,
            "config": json.dumps(settings.config) if settings.config else "",
        }
        tuner.outer.is_delayed = settings.overlap
        if settings.overlap:
            rate, _ = self._outer_rates()
            forecast = memory.forecaster.choose(algorithm, rate, own_outer=bool(self._parts.outer))
            ahead = {} if memory.brake.rest else {"next": terms, "forecast": forecast}
            terms = terms | memory.promised | ahead
        plan = self.plan = pb.Plan(
            **terms,
            round=memory.round + 1,
            rounds=settings.rounds,
            steps_before=memory.steps,
            epochs_before=memory.epochs,
            evaluate=every > 0 and memory.round > 0 and memory.round % every == 0,
            rollbacks=memory.rollbacks,
            sound_round=memory.health.sound_round,
            correction="none" if uncorrected else algorithm.correction,
            lean_scale=memory.controls.lean_scale,
            drop_momentum=algorithm.tuned,
        )
        aligns = settings.batch_norm == "global" or (algorithm.tuned and not settings.batch_norm)
        if aligns and not self._is_one_shot():
            plan.global_batch_norm = True
            if asked := settings.clients_per_round:
                plan.absent_share = max(0.0, 1 - asked / max(settings.clients, len(memory.counted)))
        if plan.correction == "control":
            plan.control_strength = tuner.correction.strength if algorithm.tuned else 1.0
            plan.control_gain = tuner.correction.gain if algorithm.tuned else 1.0
            plan.spare_unreached = algorithm.tuned and memory.is_adaptive
            if settings.overlap:
                plan.control_gain = DELAYED_GAIN
                plan.lean_scale *= DELAYED_GAIN
            sampled = bool(settings.clients_per_round)
            memory.controls.fill_plan(plan, may_be_lean=self._may_be_lean(), sampled=sampled)
        elif plan.correction != "none":
            plan.proximal = settings.proximal
        return plan

    def assign(self, task: pb.Plan.Task, evaluate: bool) -> None:
        """Set what the plan asks of the sites. Until then it asks them to train."""
        self.plan.task, self.plan.evaluate = task, evaluate

    def start_for(self, name: str, resting: Collection[str] = ()) -> pb.Start:
        """Return the algorithm's part of the Start that asks one site for the planned round.

        The sites that will be `resting` in the next round take no steps ahead.
        """
        round, steps = self.memory.counted.get(name, (0, 0))
        start = pb.Start(plan=self.plan, counted_round=round, counted_steps=steps)
        if name in resting:
            start.plan.ClearField("next")
        if (control_round := self.memory.controls.round_of(name)) is not None:
            start.control_round = control_round
        return start

    def retreat(self) -> None:
        """Make the open round as safe as can be, for sites that are asked again after diverging.

        What travels stays the same, so answers to the earlier plan still count.
        """
        if self.algorithm.tuned:
            self.memory.tuner.retreat(self.memory.round)
            self.plan.control_strength = 0.0

    def _may_be_lean(self) -> bool:
        """Whether the next model will tell each site Δ − Δ_m exactly, after equal step counts."""
        algorithm, model = self.algorithm, self.model
        return (
            algorithm.lean
            and self._outer_rates() == (1, 0)
            and algorithm.outer not in ("adam", "yogi")
            and not (algorithm.normalise or self.plan.local_epochs or self._parts.names())
            and model.framings.codec is None
            and model.layout.uniform
        )

    def _outer_rates(self) -> tuple[float, float]:
        """Return the outer learning rate and momentum."""
        algorithm = self.algorithm
        if algorithm.tuned:
            rate, momentum = self.memory.tuner.outer.taken()
            return algorithm.outer_lr * rate, momentum
        return algorithm.outer_lr, algorithm.outer_momentum

    # Judging

    def screen(self, updates: Sequence[Update]) -> dict[str, str]:
        """Return the senders of wild updates, which must not count, each with the reason."""
        if not self._settings.guard:
            return {}
        wild = self.memory.guard.find_wild(updates, self._standing, self._model_length)
        wild |= self._variances.find_wild(updates, self.model.published, self.memory.round > 0)
        self.memory.wild.update(wild)
        return wild

    def limits(
        self, updates: Sequence[Update], measures: Sequence[Sequence[float]]
    ) -> dict[str, list[Limit]]:
        """In place of `screen` for a secure sum: return the sizes from which each site is wild."""
        if not self._settings.guard or self.plan.task != pb.Plan.TRAIN:
            return {update.name: [Limit()] * len(measures) for update in updates}
        limits = self.memory.guard.find_limits(updates, self._standing, self._model_length)
        growth = growth_limit(measures[-1], self.memory.round > 0)
        return {name: [*own, growth] for name, own in limits.items()}

    def note_wild(self, name: str) -> None:
        """A site has found that its update reaches one of its `limits`."""
        self.memory.wild.add(name)

    def _standing(self, update: Update) -> Standing:
        memory, was_wild = self.memory, update.name in self.memory.wild
        if not (last_round := memory.counted.get(update.name, (0, 0))[0]):
            return Standing.REFUSED if was_wild else Standing.NEW
        away = last_round <= memory.round - RECENT_ROUNDS or update.report.control_lost
        return Standing.RETURNING if away and not was_wild else Standing.SETTLED

    def check_evaluations(self, reports: Iterable[pb.Report]) -> None:
        """Raise `BlownUpError` if the sites' evaluations show that the model has diverged."""
        if self._settings.guard:
            self.memory.health.observe_evaluation(reports)

    # Learning

    def learn(
        self,
        updates: Sequence[Update],
        turnout: Turnout,
        roster: Collection[str],
        seconds: float,
        summed: Summed | None = None,
    ) -> RoundRecord:
        """Apply a round's updates, which are in name order. `roster` is who the next may expect.

        If they were `summed` in secret, the updates only stand in for the sites.
        After a `BlownUpError` this learner is spoilt, and only a saved state can carry on.
        """
        plan, model, memory, settings = self.plan, self.model, self.memory, self._settings
        if settings.guard:
            memory.health.observe(plan.round, updates, memory.counted, self._model_length)
            memory.guard.observe(updates)
        else:
            memory.health.sound_round = memory.round
        weights = [self._weight(update.examples) for update in updates]
        combined = summed or self._combine(updates, weights)
        rate = self.algorithm.outer_lr
        # A plain mean of finite weights is finite, and lies among them.
        before = self._model_length() if model.outer or rate > 1 else None
        squared = model.apply(combined, rate)
        spread = combined.spread(squared)
        record = describe_round(plan, updates, combined.shares, spread, squared, turnout, seconds)
        if isinstance(model.outer, Whitened):
            record.slope_left = model.outer.slope_left()
        record.advice = advise(record, updates, settings)
        diverged = len(turnout.diverged)
        highest = self._variances.highest_rate(plan)
        record.decision = memory.tuner.observe(record, diverged, settings, self.algorithm, highest)
        if settings.overlap:
            self._watch_swings(record)

        self._step(record, _idle_everywhere(updates), before)
        if plan.correction == "control":
            memory.controls.observe(plan, updates, weights, combined, model)
            memory.controls.audit(roster, turnout)
        else:
            memory.controls = ControlMean(broken=True)
        model.publish(plan.sections)
        if not model.fits_its_dtypes():
            raise BlownUpError("the weights have outgrown float16")
        self._count(updates)
        return record

    def _watch_swings(self, record: RoundRecord) -> None:
        """`auto` needs no brake, since it shortens its own step."""
        forecaster, brake = self.memory.forecaster, self.memory.brake
        forecaster.observe(record)
        if not self.algorithm.tuned and (news := brake.observe(record, forecaster.length)):
            record.decision = "; ".join(filter(None, [record.decision, news]))

    def _weight(self, examples: int) -> float:
        return float(examples) if self._settings.weighting == "examples" else 1.0

    def _combine(self, updates: Sequence[Update], weights: Sequence[float]) -> ReadableUpdates:
        """Return the updates as one, with changes scaled for unequal work, and clipped."""
        settings, model, paces = self._settings, self.model, [1.0] * len(updates)
        combined = ReadableUpdates(
            updates, weights, self._aggregates, model.framings, model.published
        )
        if self.algorithm.normalise:
            work = [update.report.step_sum for update in updates]
            if not all(work):
                work = [update.report.steps for update in updates]
            typical = sum(map(math.prod, zip(combined.shares, work, strict=True)))
            if settings.aggregate != "mean":
                typical = statistics.median(work)  # Or one false claim would scale every change.
            paces = [typical / amount for amount in work]
        if self.algorithm.normalise or settings.aggregate == "clipped-mean":
            scales = torch.tensor(paces, dtype=torch.float64)
            if settings.aggregate == "clipped-mean":
                scales *= clipping_factors(combined.norms() * scales, settings.clip)
            combined.scale(scales, paces)
        return combined

    def _step(self, record: RoundRecord, idle: set[int], before: float | None) -> None:
        """Take the outer step, and check the model's length if that was measured `before`."""
        model = self.model
        rate, momentum = record.outer_lr, record.outer_momentum = self._outer_rates()
        if model.outer and not self._parts.outer:
            group = model.outer.param_groups[0]
            group.update(lr=rate, momentum=momentum)
            if self.algorithm.tuned:
                floor = whitening_floor(self.memory.tuner.alike)
                group.update(floor=floor, local_steps=record.local_steps)
                group["plain"] = self._plain_share(record)
        model.step(idle)
        self._model_length.cache_clear()
        if before is not None:
            if not math.isfinite(after := self._model_length()):
                raise BlownUpError("the outer step left weights that are huge or not finite")
            if self._settings.guard:
                check_outer_step(before, record.update_norm, after)

    def _plain_share(self, record: RoundRecord) -> float:
        """No round would mend a last step that overshot, so like sites end on their average."""
        if record.round < self.plan.rounds:
            return 0.0
        return 1.0 if self._is_one_shot() else self.memory.tuner.alike

    def _is_one_shot(self) -> bool:
        """Whether one round must give BatchNorm its statistics. Those suit only a plain average."""
        return self._settings.rounds == 1 and bool(self._variances.names)

    def _count(self, updates: Sequence[Update]) -> None:
        memory, plan = self.memory, self.plan
        memory.round, ahead = plan.round, plan_ahead(plan)
        memory.promised = {name: getattr(ahead, name) for name in NEXT_FIELDS} if ahead else {}
        memory.is_adaptive = not any(update.report.step_sum for update in updates)
        memory.epochs += plan.local_epochs
        memory.steps += 0 if plan.local_epochs or plan.seconds else plan.local_steps
        for update in updates:
            steps = memory.counted.get(update.name, (0, 0))[1] + update.report.steps
            memory.counted[update.name] = plan.round, steps
            memory.wild.discard(update.name)


def _idle_everywhere(updates: Sequence[Update]) -> set[int]:
    return set(updates[0].report.idle).intersection(*(each.report.idle for each in updates[1:]))
