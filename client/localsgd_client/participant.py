"""One round from a client's side: take the global model, let the user's loop step, and answer."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from torch import Tensor, nn
from torch.optim import Optimizer

from localsgd_client.link import Link
from localsgd_client.metrics import Evaluate, MetricLog, evaluate_model
from localsgd_client.outgoing import Encoder
from localsgd_client.replica import Replica
from localsgd_client.saved_state import SavedState
from localsgd_client.steps import Steps, plain_rate
from localsgd_client.weights import Weights
from localsgd_common.codecs import make_codec
from localsgd_common.controls import ControlVariate
from localsgd_common.framing import Framings
from localsgd_common.settings import CompressionName
from localsgd_protos import training_pb2 as pb

logger = logging.getLogger("localsgd.client")


@dataclass(frozen=True)
class Site:
    """What the user brings."""

    model: nn.Module
    optimizer: Optimizer
    examples: int
    evaluate: Evaluate | None
    evaluation_examples: int
    private: tuple[str, ...]
    state_dir: Path | None


class Participant:
    def __init__(self, site: Site, link: Link, welcome: pb.Welcome) -> None:
        self.site = site
        self.link = link
        self.weights = Weights(site.model, [*welcome.private, *site.private])
        codec = make_codec(cast(CompressionName, welcome.compression), welcome.top_k)
        self.replica = Replica(Framings(self.weights.layout, codec, welcome.controls))
        self.log = MetricLog()
        self.plan = pb.Plan()
        self.finished = False
        self._encoder = Encoder(self.weights, self.replica)
        self._control = ControlVariate()
        self._report = pb.Report()
        self._answered_round = 0
        self._began = 0.0
        self._saved = None
        if site.state_dir:
            self._saved = SavedState(site.state_dir, welcome.run_id, link.endpoint.name)
            self._restore(self._saved)
        self.steps = Steps(site.optimizer, self.weights, self._after_step)

    def join(self) -> None:
        """Return once the model holds the global weights."""
        join = pb.Join(
            layout=self.weights.layout.message,
            examples=self.site.examples,
            device=str(self.weights.parameters()[0].device),
            plain_rate=plain_rate(self.site.optimizer),
        )
        self.link.join(join, self.replica)
        self._await_round()

    def _after_step(self) -> None:
        if self.finished:
            return
        if self.link.interrupted:
            self._await_round()
        elif self._round_is_done():
            self._answer()
            self._await_round()

    def _round_is_done(self) -> bool:
        if self.plan.seconds:
            return time.monotonic() - self._began >= self.plan.seconds
        return self.steps.count >= self.plan.local_steps

    def _answer(self) -> None:
        report, steps = self._report, self.steps
        report.steps, report.step_sum, report.plain_sgd = steps.count, steps.step_sum, steps.plain
        report.metrics.extend(self.log.take())
        report.compute_seconds = time.monotonic() - self._began
        change = (
            self._control.change(steps.mean_gradient()) if self.plan.exchange_controls else None
        )
        outgoing = self._encoder.update(change)
        if change is not None:
            self._control.sent(change)
        self._answered_round = self.plan.round
        self.link.answer(report, outgoing)

    def _await_round(self) -> None:
        """Block until there are steps to take, or the run has finished."""
        while True:
            match self.link.receive():
                case pb.Rejected() as rejected:
                    logger.warning(
                        "round %d left out our update: %s", self.plan.round, rejected.reason
                    )
                    if rejected.diverged:
                        self.site.optimizer.state.clear()
                case pb.Start() as start if start.plan.round == 0:
                    self.link.answer(pb.Report(ticket=start.ticket), self._encoder.initial())
                case pb.Start() as start:
                    self._begin(start)
                    if not start.plan.final:
                        return
                    self.link.answer(self._report, None)
                case pb.End():
                    self.finished = True
                    return

    def _begin(self, start: pb.Start) -> None:
        plan = self.plan = start.plan
        layout, data = self.weights.layout, self.replica.data
        self._report = pb.Report(ticket=start.ticket, download_seconds=self.replica.seconds)
        if start.counted_round != self._answered_round:
            self._encoder.residual.zero_()  # It belongs to an update that did not count.
            self._answered_round = start.counted_round

        shift = self._settle_controls(
            start, lambda: layout.parameter_vector(data) - self.weights.parameter_vector()
        )
        self.weights.load(data)
        if self._saved:
            self._save(self._saved)
        if plan.evaluate and self.site.evaluate:
            self._report.evaluation.extend(evaluate_model(self.site.model, self.site.evaluate))
            self._report.evaluation_examples = self.site.evaluation_examples
        if plan.final:
            self.steps.begin()
        elif plan.correction == pb.Plan.PROXIMAL:
            self.steps.begin(proximal=(plan.proximal, layout.parameter_vector(data)))
        else:
            self.steps.begin(shift, sum_gradients=plan.exchange_controls)
        self._began = time.monotonic()

    def _settle_controls(self, start: pb.Start, pull: Callable[[], Tensor]) -> Tensor | None:
        if start.plan.correction != pb.Plan.CONTROL:
            self._control = ControlVariate()
            return None
        mean = self.weights.layout.control_vector(self.replica.data)
        shift = self._control.begin(start, mean, pull)
        self._report.control_lost = self._control.lost
        self._report.correction_norm_squared = shift.dot(shift).item()
        return shift

    def _save(self, saved: SavedState) -> None:
        state = {
            "optimizer": self.site.optimizer.state_dict(),
            "private": {name: tensor.detach() for name, tensor in self.weights.private.items()},
            "control": self._control.own,
            "control_round": self._control.round,
            "residual": self._encoder.residual,
            "answered_round": self._answered_round,
        }
        saved.save(state)

    def _restore(self, saved: SavedState) -> None:
        if (state := saved.load()) is None:
            return
        self.site.optimizer.load_state_dict(state["optimizer"])
        for name, tensor in self.weights.private.items():
            tensor.detach().copy_(state["private"][name])
        self._control = ControlVariate(state["control"], state["control_round"])
        self._encoder.residual.copy_(state["residual"])
        self._answered_round = state["answered_round"]
