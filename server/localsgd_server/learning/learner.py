"""The coordinator's half of an algorithm: it plans each round and learns from its updates.

Like the state machine it does no I/O, so the gRPC coordinator and the simulator both drive it.
"""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from localsgd_common.model.framing import Framings
from localsgd_common.model.layout import Layout
from localsgd_common.settings import Settings
from localsgd_common.settings.algorithms import choose_algorithm
from localsgd_common.status import RoundRecord
from localsgd_common.update.codecs import make_codec
from localsgd_common.update.controls import CONTROLS
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.advice import advise
from localsgd_server.learning.aggregates import Aggregate, choose_aggregates, clipping_factors
from localsgd_server.learning.auto import Tuner
from localsgd_server.learning.controls import Ledger
from localsgd_server.learning.diagnostics import Update, cosine, describe_round
from localsgd_server.learning.global_model import GlobalModel
from localsgd_server.learning.outer import OuterFactory, choose_outer
from localsgd_server.run.round import Close

# Rounding slowly parts c from the mean of the c_m, so it is rebuilt now and then.
REBUILD_EVERY_ROUNDS = 1000


@dataclass(frozen=True)
class CustomParts:
    """A user's own parts, in place of those that the settings name."""

    aggregate: Aggregate | None = None
    outer: OuterFactory | None = None


def framings_for(layout: Layout, settings: Settings) -> Framings:
    controls = choose_algorithm(settings).correction == "control"
    return Framings(layout, make_codec(settings.compression, settings.top_k), [CONTROLS] * controls)


class Learner:
    """Call `begin` or `restore` once, and then `learn` for each round. `plan` is the next round."""

    def __init__(
        self, settings: Settings, framings: Framings, published: Tensor, parts: CustomParts
    ) -> None:
        self.settings = settings
        self.algorithm = choose_algorithm(settings)
        self.parts = parts
        outer = parts.outer or choose_outer(self.algorithm, framings.layout)
        self.model = GlobalModel(framings, published, outer)
        self.ledger = Ledger()
        self.tuner = Tuner()
        self.counted_rounds: dict[str, int] = {}
        self.plan = pb.Plan()
        self._last_sample: Tensor | None = None

    def begin(self, examples: Mapping[str, int], plain_rates: Sequence[float]) -> None:
        """Plan round 1 for the clients that have joined."""
        self.ledger.entries = {name: (self._weight(count), 0) for name, count in examples.items()}
        names = (slot.name for slot in self.model.layout.slots)
        if self.algorithm.tuned and any(name.endswith("running_var") for name in names):
            self.tuner.forgo_correction()
        self._plan_next(list(examples), plain_rates, lean_scale=0.0)

    def start_for(self, name: str) -> pb.Start:
        """Return the algorithm's part of the next round's Start for one client."""
        return pb.Start(
            plan=self.plan,
            counted_round=self.counted_rounds.get(name, 0),
            control_round=self.ledger.control_round(name),
        )

    def retreat(self) -> None:
        """Make the open round as safe as can be, for clients that are asked again after diverging.

        What travels stays the same, so answers to the earlier plan still count.
        """
        if self.algorithm.tuned:
            self.tuner.retreat()
            self.plan.control_strength = self.outer_momentum = 0.0

    def learn(
        self, updates: Sequence[Update], close: Close, roster: Sequence[str], seconds: float
    ) -> RoundRecord:
        """Fold a round's updates, which are in name order, and plan the next for `roster`."""
        plan, model = self.plan, self.model
        payloads = [update.payload for update in updates]
        framing = model.framings.change(plan.sections)
        weights = [self._weight(update.examples) for update in updates]
        total = sum(weights)
        shares = [weight / total for weight in weights]
        dtype = model.layout.working_dtype
        if model.outer and not self.parts.outer:
            model.outer.param_groups[0].update(lr=self.outer_lr, momentum=self.outer_momentum)
        paces = self._paces(updates, shares)
        geometry = model.fold(
            payloads,
            framing,
            torch.tensor(shares, dtype=dtype),
            self._scales(updates, paces),
            choose_aggregates(self.settings, self.parts.aggregate),
            self.outer_lr,
            sample=self.algorithm.tuned or self.settings.local_steps == "auto",
        )
        if plan.correction == "control":
            self._track_controls(updates, weights)
            self.ledger.audit(roster, [*close.missing, *close.rejected])
        else:
            self.ledger = Ledger(broken=True)
        model.publish(framing)
        self.counted_rounds.update({update.name: plan.round for update in updates})

        record = describe_round(plan, updates, shares, paces, geometry, close, seconds)
        if geometry.sample is not None and self._last_sample is not None:
            record.agreement = cosine(geometry.sample, self._last_sample)
        self._last_sample = geometry.sample
        record.outer_lr, record.outer_momentum = self.outer_lr, self.outer_momentum
        record.advice = advise(record, self.settings)
        record.decision = self.tuner.observe(record, self.settings, self.algorithm)
        longest = max(update.report.step_sum for update in updates)
        step_sums = [update.report.step_sum * update.report.plain_sgd for update in updates]
        self._plan_next(roster, step_sums, lean_scale=1 / longest if longest else 0.0)
        return record

    def state(self) -> dict[str, Any]:
        """Return tensors and JSON values from which `restore` carries on bit for bit."""
        return self.model.state() | {
            "plan": self.plan.SerializeToString().hex(),
            "ledger": self.ledger.model_dump(),
            "tuner": self.tuner.model_dump(),
            "counted_rounds": self.counted_rounds,
            "last_sample": self._last_sample,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.model.restore(state)
        self.plan = pb.Plan.FromString(bytes.fromhex(state["plan"]))
        self.ledger = Ledger.model_validate(state["ledger"])
        self.tuner = Tuner.model_validate(state["tuner"])
        self.counted_rounds = state["counted_rounds"]
        self._last_sample = state["last_sample"]
        self._apply_schedule()

    def _weight(self, examples: int) -> float:
        return float(examples) if self.settings.weighting == "examples" else 1.0

    def _paces(self, updates: Sequence[Update], shares: Sequence[float]) -> list[float]:
        """Return what brings each client's change to the typical amount of work."""
        if not self.algorithm.normalise:
            return [1.0] * len(updates)
        work = [update.report.step_sum for update in updates]
        if not all(work):
            work = [update.report.steps for update in updates]
        typical = sum(share * amount for share, amount in zip(shares, work, strict=True))
        if self.settings.aggregate != "mean":
            typical = statistics.median(work)  # Or one wild claim would scale everyone's change.
        return [typical / amount for amount in work]

    def _scales(self, updates: Sequence[Update], paces: Sequence[float]) -> Tensor | None:
        """Return what multiplies each client's change before they are combined."""
        scales = torch.tensor(paces, dtype=torch.float64) if self.algorithm.normalise else None
        if self.settings.aggregate == "clipped-mean":
            framing = self.model.framings.change()
            norms = self.model.norms([update.payload for update in updates], framing)
            scales = torch.ones_like(norms) if scales is None else scales
            scales = scales * clipping_factors(norms * scales, self.settings.clip)
        return None if scales is None else scales.to(self.model.layout.working_dtype)

    def _track_controls(self, updates: Sequence[Update], weights: Sequence[float]) -> None:
        plan = self.plan
        if plan.rebuild_controls:
            self.ledger = Ledger()
        elif any(update.report.control_lost for update in updates):
            self.ledger.broken = True
        by_name = {update.name: weight for update, weight in zip(updates, weights, strict=True)}
        before, added = self.ledger.record(plan.round, by_name)
        if plan.sections:
            vector = torch.tensor(weights, dtype=self.model.layout.working_dtype)
            self.model.fold_controls([u.payload for u in updates], vector, before, added)
        elif added:
            self.ledger.broken = True

    def _plan_next(
        self, roster: Sequence[str], step_sums: Sequence[float], lean_scale: float
    ) -> None:
        algorithm, tuner = self.algorithm, self.tuner
        plan = self.plan = pb.Plan(
            round=self.plan.round + 1,
            lean_scale=lean_scale,
            correction="none",
        )
        self._apply_schedule()
        if algorithm.correction == "proximal":
            plan.correction, plan.proximal = "proximal", self.settings.proximal
        elif algorithm.correction == "control" and not tuner.correction.rest:
            plan.correction = "control"
            plan.control_strength = tuner.correction.strength if algorithm.tuned else 1.0
            plan.control_gain = tuner.correction.gain if algorithm.tuned else 1.0
            due = plan.round % REBUILD_EVERY_ROUNDS == 0 and not self.settings.clients_per_round
            plan.rebuild_controls = self.ledger.broken or due
            if plan.rebuild_controls or not self._lean(roster, step_sums):
                plan.sections.append(CONTROLS)

    def _apply_schedule(self) -> None:
        """Fill in the parts of the plan that an operator may change between rounds."""
        plan, settings = self.plan, self.settings
        steps, every = settings.local_steps, settings.evaluate_every
        algorithm, tuner = self.algorithm, self.tuner
        self.outer_lr = algorithm.outer_lr * (tuner.outer.rate if algorithm.tuned else 1.0)
        self.outer_momentum = tuner.outer.momentum if algorithm.tuned else algorithm.outer_momentum
        plan.rounds = settings.rounds
        plan.local_epochs = settings.local_epochs or 0
        plan.config = json.dumps(settings.config) if settings.config else ""
        plan.steps_before = (
            0 if plan.local_epochs else (plan.round - 1) * (0 if steps == "auto" else steps)
        )
        plan.epochs_before = (plan.round - 1) * plan.local_epochs
        plan.sound_round = max(0, plan.round - 2)
        plan.local_steps = self.tuner.period.steps if steps == "auto" else steps
        plan.seconds = settings.round_seconds or 0.0
        plan.evaluate = every > 0 and plan.round > 1 and (plan.round - 1) % every == 0

    def _lean(self, roster: Sequence[str], step_sums: Sequence[float]) -> bool:
        """Whether each client can work out Δ − Δ_m from the next model, and divide it by one γH."""
        model_moves_by_mean = (
            self.outer_lr == 1
            and self.outer_momentum == 0
            and self.algorithm.outer not in ("adam", "yogi")
            and not self.algorithm.normalise
            and self.parts == CustomParts()
            and self.model.framings.codec is None
            and self.model.layout.uniform
        )
        return (
            self.algorithm.lean
            and model_moves_by_mean
            and not self.settings.clients_per_round
            and not self.settings.local_epochs
            and self.ledger.entries.keys() == set(roster)
            and min(step_sums, default=0) > 0
            and math.isclose(min(step_sums), max(step_sums))
        )
