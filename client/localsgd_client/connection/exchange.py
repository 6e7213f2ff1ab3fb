"""A site's dealings with the coordinator: it turns each Start into an order, and answers it."""

import logging
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor

from localsgd_client.connection.link import Link
from localsgd_client.connection.outgoing import Encoder
from localsgd_client.connection.replica import Replica
from localsgd_client.model.weights import Weights
from localsgd_common.model.framing import Framings
from localsgd_common.settings.fields import CompressionName
from localsgd_common.update.codecs import make_codec
from localsgd_common.update.controls import CONTROLS, ControlVariate
from localsgd_protos import training_pb2 as pb

logger = logging.getLogger("localsgd.client")


@dataclass(frozen=True)
class Order:
    """Take the global model and follow `plan`; or stop, if there is none."""

    plan: pb.Plan | None
    diverged: bool = False
    """The last update was not finite."""


class Exchange:
    """A site has one, however many ranks it has."""

    def __init__(self, link: Link, welcome: pb.Welcome, weights: Weights) -> None:
        self.link = link
        codec = make_codec(cast(CompressionName, welcome.compression), welcome.top_k)
        self.replica = Replica(Framings(weights.layout, codec, welcome.sections))
        self.report = pb.Report()
        """The answer to the last order, for the caller to fill in."""
        self.shift: Tensor | None = None
        """What the last order adds to each gradient, if it uses control variates."""
        self._weights = weights
        self._encoder = Encoder(weights, self.replica)
        self._control = ControlVariate()
        self._round = 0
        self._answered_round = 0

    def next_order(self) -> Order:
        """Wait until there is a model to take, or the run has finished."""
        diverged = False
        while True:
            match self.link.receive():
                case pb.Rejected() as rejected:
                    logger.warning("round %d left out our update: %s", self._round, rejected.reason)
                    diverged |= rejected.diverged
                case pb.Start() as start if start.plan.task == pb.Plan.SEND_WEIGHTS:
                    self._weights.capture()
                    self.link.answer(pb.Report(ticket=start.ticket), self._encoder.initial())
                case pb.Start() as start:
                    self._begin(start)
                    return Order(start.plan, diverged)
                case pb.End():
                    return Order(None)

    def send_update(self, mean_gradient: Tensor | None) -> None:
        """Send `report` with the weights, which must have been captured."""
        change = None if mean_gradient is None else self._control.change(mean_gradient)
        outgoing = self._encoder.update(change)
        if change is not None:
            self._control.sent(change)
        self._answered_round = self._round
        self.link.answer(self.report, outgoing)

    def state(self) -> dict[str, Any]:
        return {
            "control": self._control.own,
            "control_round": self._control.round,
            "residual": self._encoder.residual,
            "answered_round": self._answered_round,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._control = ControlVariate(state["control"], state["control_round"])
        self._encoder.residual.copy_(state["residual"])
        self._answered_round = state["answered_round"]

    def _begin(self, start: pb.Start) -> None:
        self._round = start.plan.round
        self.report = pb.Report(ticket=start.ticket, download_seconds=self.replica.seconds)
        if start.counted_round != self._answered_round:
            self._encoder.residual.zero_()  # It belongs to an update that did not count.
            self._answered_round = start.counted_round
        if start.plan.correction != "control":
            self._control, self.shift = ControlVariate(), None
            return
        layout, data = self._weights.layout, self.replica.data

        def pull() -> Tensor:
            return self._weights.parameter_vector().neg_().add_(layout.parameter_vector(data))

        self.shift = self._control.begin(start, self.replica.framings.section(CONTROLS, data), pull)
        self.report.control_lost = self._control.lost
        self.report.correction_norm_squared = self.shift.dot(self.shift).item()
