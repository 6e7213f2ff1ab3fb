"""A site's dealings with the coordinator: it drives the chain of stages from the link."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.connection.link import Link, Patience
from localsgd_client.connection.outgoing import Outgoing, copy_of
from localsgd_client.connection.overseer import Overseer
from localsgd_client.connection.replica import Replica
from localsgd_client.model.weights import Source
from localsgd_client.policy import Policy
from localsgd_client.secure.keyring import Keyring, Store
from localsgd_client.secure.masker import Masker
from localsgd_common.errors import ProtocolError
from localsgd_common.model.layout import allocate, bytes_of
from localsgd_common.text import printable
from localsgd_common.update.chain import Chain
from localsgd_common.update.codecs import make_framings
from localsgd_common.update.overlap import follow, plan_ahead
from localsgd_common.update.stage import Draft
from localsgd_protos import training_pb2 as pb
from localsgd_protos.secure_pb2 import SumRequest

logger = logging.getLogger("localsgd.client")

Save = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Order:
    """Take the global model and follow `plan`; or stop, if there is none.

    During the round, gradient += shift + proximal · (weights − global weights). An order holds no
    tensor, because it is pickled for the other ranks of a site.
    """

    plan: pb.Plan | None
    best_round: int | None = None
    counted_steps: int = 0
    """The steps in this site's updates that have counted."""
    diverged: bool = False
    """The last update was rejected as wild or not finite."""
    proximal: float = 0.0
    shifted: bool = False
    """There is a shift, which `take_shift` gives."""
    wants_mean_gradient: bool = False
    """`send_update` needs the mean of the round's gradients, without the added term."""
    is_done: bool = False
    """The round's steps were taken ahead, and count."""
    ahead: pb.Plan | None = None
    """Under `overlap`, the plan of the steps to take as soon as the update has been sent."""
    catches_up: bool = False
    """An earlier process's last update has counted, so the state that it saved with it holds."""


class Bystander:
    """What a rank that does not lead has in place of an `Exchange`: it sends nothing.

    Its buffers are filled from the first rank's, and what it puts in `report` goes nowhere.
    """

    def __init__(self) -> None:
        self.report = pb.Report()
        """The answer to the last order, for the caller to fill in."""

    @property
    def transfer(self) -> tuple[str, int, int] | None:
        return None

    @property
    def displaced_model(self) -> Tensor | None:
        """The last order's global model, if a download has since begun to overwrite it."""
        return None

    def is_interrupted(self) -> bool:
        """Whether the round under way no longer matters."""
        return False

    def prepare(self, welcome: pb.Welcome, weights: Source, decays: bool = False) -> Tensor:
        """Return the memory that will hold each global model. `decays` is a `Briefing`'s."""
        self._weights = weights
        return allocate(weights.layout.nbytes)

    def take_shift(self) -> Tensor:
        """Hand over the last order's shift, so that its memory is freed once it has been used."""
        layout = self._weights.layout
        return torch.empty(layout.parameter_count, dtype=layout.working_dtype, device="cpu")

    def join(self, join: pb.Join, private: int | None = None) -> None:
        """Enter the run. The site's log notes how many tensors are `private`."""

    def capture(self) -> None:
        """Make the weights ready to send."""

    def send_update(self, mean_gradient: Tensor | None, save: Save | None = None) -> None:
        """Send `report` with the captured weights, once `save` has had what `offer` takes.

        `mean_gradient` is overwritten, and must then be left alone until the next order. So must
        the weights, unless the order has a plan `ahead`, under which both are copied.
        """

    def send_report(self) -> None:
        """Answer an order that asked for no training."""

    def close(self) -> None:
        """Leave the run."""


class Exchange(Bystander):
    """Turns each Start into an order, and answers it. A site has one, however many ranks it has."""

    def __init__(
        self, endpoint: Endpoint, patience: Patience, policy: Policy, store: Store
    ) -> None:
        """`store` is where the keys of secure sums last."""
        super().__init__()
        self._policy, self._store = policy, store
        self._masker: Masker | None = None
        self._overseer = Overseer(endpoint, policy)
        self._link = Link(endpoint, patience, self._overseer)
        self._shift: Tensor | None = None
        self._plan = pb.Plan()
        self._offered: Mapping[str, Any] | None = None
        self._diverged = self._wants_mean_gradient = self._goes_on = False
        self._ahead: pb.Plan | None = None
        """The plan of the steps that follow the last update, while they may be of use."""
        self._sent: Tensor | None = None
        """That update's weights."""
        self._kept_waiting: float | None = None
        """If the last order's steps were taken ahead, how long they went on after it came."""

    @property
    def transfer(self) -> tuple[str, int, int] | None:
        return self._link.transfer

    @property
    def displaced_model(self) -> Tensor | None:
        return self._replica.displaced

    def is_interrupted(self) -> bool:
        if self._ahead is None:
            return self._link.interrupted
        start = self._link.offered
        return (
            self._link.has_ended
            or self._diverged
            or not (start is None or follow(self._ahead, start))
        )

    def welcome(self) -> pb.Welcome:
        welcome = self._link.receive()
        assert isinstance(welcome, pb.Welcome)
        self._overseer.check_run(welcome)
        if welcome.secure_sites:
            if welcome.compression != "none" or welcome.narrow_sections:
                raise ProtocolError("the coordinator asks for compression inside a secure sum")
            endpoint = self._link.endpoint
            keyring = Keyring(self._store, endpoint.name, endpoint.federation or welcome.run_id)
            self._masker = Masker(keyring, welcome.run_id, self._policy)
        return welcome

    def prepare(self, welcome: pb.Welcome, weights: Source, decays: bool = False) -> Tensor:
        coding = welcome.compression, welcome.top_k, welcome.sections, welcome.narrow_sections
        self._weights = weights
        self._replica = Replica(make_framings(weights.layout, *coding))
        self._chain = Chain(self._replica.framings, self._masker is not None, decays)
        return self._replica.data

    def join(self, join: pb.Join, private: int | None = None) -> None:
        if self._masker:
            self._masker.examples, join.min_sites = join.examples, self._policy.min_sites or 0
        self._overseer.note_join(join, private)
        self._link.join(join, self._replica)

    def next_order(self, is_ahead: bool = False) -> Order:
        """Wait until there is a model to take, or the run has finished.

        A site that `is_ahead` has taken all the steps of the last order's plan `ahead`.
        """
        while True:
            match self._link.receive():
                case pb.Start() as start if start.plan.task == pb.Plan.SEND_WEIGHTS:
                    self._send_weights(start)
                case pb.Start() as start:
                    return self._begin(start, is_ahead)
                case pb.End() as end:
                    if end.incomplete:
                        logger.warning("the run is incomplete: %s", end.reason)
                    return Order(None, _best_round(end))
                case pb.Rejected() | SumRequest() as aside:
                    self._attend_to(aside)

    def take_shift(self) -> Tensor:
        shift, self._shift = self._shift, None
        assert shift is not None
        return shift

    def capture(self) -> None:
        self._weights.capture()

    def send_update(self, mean_gradient: Tensor | None, save: Save | None = None) -> None:
        gradient = mean_gradient if self._wants_mean_gradient else None
        if self._kept_waiting is not None:
            self.report.overlapped_seconds = max(
                0, self.report.compute_seconds - self._kept_waiting
            )
        self._ahead = plan_ahead(self._plan) if self._goes_on else None
        if self._ahead is None:
            draft = self._chain.send(self._weights.parts, gradient)
        else:
            self._sent = copy_of(self._weights)
            sent, gradient = bytes_of(self._sent), None if gradient is None else gradient.clone()
            self._link.keep_model()
            draft = self._chain.send(lambda start, stop: [sent[start:stop]], gradient)
        if save:
            # A lean round's correction is worked out from the weights that were sent.
            is_lean = self._plan.correction == "control" and not self._plan.sections
            save(self.state() | {"sent": copy_of(self._weights) if is_lean else None})
        self._answer(draft)
        if self._ahead is not None:
            self._link.attend_meanwhile(self._attend_to)

    def send_report(self) -> None:
        self._answer(None)

    def state(self) -> dict[str, Any]:
        return self._chain.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self._chain.restore(state)

    def offer(self, state: Mapping[str, Any]) -> None:
        """Note the state in which an earlier process sent an update, which may have counted."""
        self._offered = state

    def close(self) -> None:
        self._link.close()

    def _answer(self, draft: Draft | None) -> None:
        if self._masker:
            replica = self._replica
            told = self._masker.hold(self._plan, self.report, replica.framings, replica.data, draft)
            self._overseer.clear(self.report, draft.framing.nbytes if draft else 0, is_masked=True)
            self._link.answer(told, None)
        else:
            self._overseer.clear(self.report, draft.framing.nbytes if draft else 0)
            self._link.answer(self.report, Outgoing.of(draft) if draft else None)

    def _attend_to(self, news: pb.Rejected | SumRequest) -> None:
        if isinstance(news, SumRequest):
            self._take_step(news)
            return
        logger.warning("round %d left out our update: %s", self._plan.round, printable(news.reason))
        self._chain.reject()
        self._diverged |= news.diverged

    def _take_step(self, step: SumRequest) -> None:
        if self._masker is None:
            raise ProtocolError("the coordinator began a secure sum in a run without them")
        if not self._link.holds_update:
            self._masker.let_go()
        reply, chunks = self._masker.answer(step)
        if reply.signature:
            self._overseer.note("summed", sites=list(step.confirm.names))
        report = pb.Report(ticket=step.ticket, upload_id=step.ticket, sum=reply)
        self._link.reply(step, report, Outgoing(chunks.framing, chunks) if chunks else None)

    def _send_weights(self, start: pb.Start) -> None:
        if self._masker and self._masker.has_trained:
            raise ProtocolError("the coordinator asked for this site's trained weights, unmasked")
        weights, framing = self._weights, self._replica.framings.initial
        self._overseer.check_plan(start.plan)
        self._overseer.clear(pb.Report(), framing.nbytes)
        weights.capture()
        outgoing = Outgoing(framing, lambda chunk: weights.parts(chunk.start, chunk.stop))
        self._link.answer(pb.Report(ticket=start.ticket), outgoing)

    def _begin(self, start: pb.Start, is_ahead: bool) -> Order:
        trains, diverged, self._diverged = start.plan.task == pb.Plan.TRAIN, self._diverged, False
        is_done = is_ahead and self._ahead is not None and follow(self._ahead, start)
        self._ahead = self._ahead if is_done and not trains else None
        self._kept_waiting = time.monotonic() - self._replica.completed_at if is_done else None
        self._plan, followed = start.plan, self._overseer.check_plan(start.plan)
        ahead = plan_ahead(start.plan) if trains else None
        ahead = ahead and self._overseer.allow_ahead(ahead)
        self._goes_on = ahead is not None
        if self._masker:
            self._masker.let_go()
        self.report = pb.Report(ticket=start.ticket, download_seconds=self._replica.seconds)
        offered, self._offered = self._offered, None
        catches_up = offered is not None and self._chain.catch_up(start, offered)
        if offered and catches_up:
            self._sent = offered.get("sent")
        term = self._chain.begin(start, self._replica.data, self.report, self._pull, is_done)
        self._sent, self._wants_mean_gradient = None, term.wants_mean_gradient
        shift = self._shift = term.shift
        if shift is not None:
            self.report.correction_norm_squared = shift.dot(shift).item()
        return Order(
            followed,
            _best_round(start),
            start.counted_steps,
            diverged,
            term.proximal,
            shift is not None,
            # Whether the next round wants it is known only after its steps.
            term.wants_mean_gradient or bool(ahead and self._replica.framings.sections),
            is_done,
            ahead,
            catches_up,
        )

    def _pull(self) -> Tensor:
        target = self._weights.layout.parameter_vector(self._replica.data)
        if self._sent is not None:
            return target - self._weights.layout.parameter_vector(self._sent)
        return self._weights.parameter_vector().neg_().add_(target)


def _best_round(message: pb.Start | pb.End) -> int | None:
    return message.best_round if message.HasField("best_round") else None
