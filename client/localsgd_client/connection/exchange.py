"""A site's dealings with the coordinator: it drives the chain of stages from the link."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from localsgd_client.connection.link import Link
from localsgd_client.connection.outgoing import Outgoing
from localsgd_client.connection.replica import Replica
from localsgd_client.model.weights import Weights
from localsgd_common.model.framing import Framings
from localsgd_common.update.chain import Chain
from localsgd_common.update.codecs import make_codec
from localsgd_protos import training_pb2 as pb

logger = logging.getLogger("localsgd.client")


@dataclass(frozen=True)
class Order:
    """Take the global model and follow `plan`; or stop, if there is none.

    During the round, gradient += shift + proximal · (weights − global weights). An order holds no
    tensor, because it is pickled for the other ranks of a site.
    """

    plan: pb.Plan | None
    diverged: bool = False
    """The last update was rejected as wild or not finite."""
    proximal: float = 0.0
    shifted: bool = False
    """There is a shift, which `Exchange.take_shift` gives."""
    wants_mean_gradient: bool = False
    """`Exchange.send_update` needs the mean of the round's gradients, without the added term."""


class Exchange:
    """Turns each Start into an order, and answers it. A site has one, however many ranks it has."""

    def __init__(self, link: Link, welcome: pb.Welcome, weights: Weights) -> None:
        self.link = link
        codec = make_codec(welcome.compression, welcome.top_k)
        self.replica = Replica(Framings(weights.layout, codec, welcome.sections))
        self.report = pb.Report()
        """The answer to the last order, for the caller to fill in."""
        self._weights = weights
        self._chain = Chain(self.replica.framings)
        self._shift: Tensor | None = None
        self._round = 0

    def next_order(self) -> Order:
        """Wait until there is a model to take, or the run has finished."""
        diverged = False
        while True:
            match self.link.receive():
                case pb.Rejected() as rejected:
                    logger.warning("round %d left out our update: %s", self._round, rejected.reason)
                    self._chain.reject()
                    diverged |= rejected.diverged
                case pb.Start() as start if start.plan.task == pb.Plan.SEND_WEIGHTS:
                    self._send_weights(start)
                case pb.Start() as start:
                    return self._begin(start, diverged)
                case pb.End():
                    return Order(None)

    def take_shift(self) -> Tensor:
        """Hand over the last order's shift, so that its memory is freed once it has been used."""
        shift, self._shift = self._shift, None
        assert shift is not None
        return shift

    def send_update(self, mean_gradient: Tensor | None) -> None:
        """Send `report` with the weights, which must have been captured.

        `mean_gradient` is overwritten, and must then be left alone until the next order.
        """
        draft = self._chain.send(self._weights.parts, mean_gradient)
        self.link.answer(self.report, Outgoing.of(draft))

    def state(self) -> dict[str, Any]:
        return self._chain.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self._chain.restore(state)

    def _send_weights(self, start: pb.Start) -> None:
        weights, framing = self._weights, self.replica.framings.initial
        weights.capture()
        outgoing = Outgoing(framing, lambda chunk: weights.parts(chunk.start, chunk.stop))
        self.link.answer(pb.Report(ticket=start.ticket), outgoing)

    def _begin(self, start: pb.Start, diverged: bool) -> Order:
        self._round = start.plan.round
        self.report = pb.Report(ticket=start.ticket, download_seconds=self.replica.seconds)
        term = self._chain.begin(start, self.replica.data, self.report, self._pull)
        shift = self._shift = term.shift
        if shift is not None:
            self.report.correction_norm_squared = shift.dot(shift).item()
        return Order(
            start.plan, diverged, term.proximal, shift is not None, term.wants_mean_gradient
        )

    def _pull(self) -> Tensor:
        target = self._weights.layout.parameter_vector(self.replica.data)
        return self._weights.parameter_vector().neg_().add_(target)
