"""The simulated clients: they drive the same chain of stages as real ones, a group at a time."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from localsgd.simulation.autograd import AutogradStepper
from localsgd.simulation.batches import batches_for
from localsgd.simulation.dense import DenseStepper
from localsgd.simulation.measuring import Measurer
from localsgd.simulation.problem import Problem
from localsgd.simulation.stepper import GroupRound, Stepper
from localsgd_client.privacy.terms import Privacy
from localsgd_client.training.optimizers import decays_through_gradients, plain_rate
from localsgd_common.model.framing import Framings
from localsgd_common.model.layout import allocate, bytes_of
from localsgd_common.settings import Settings
from localsgd_common.update import overlap
from localsgd_common.update.chain import Chain
from localsgd_common.update.stage import Draft, Term
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.updates import Update
from localsgd_server.transport.upload import BadUpdateError, check_report

if TYPE_CHECKING:
    from localsgd_client.privacy.protection import Protection

Answer = tuple[str, float, Update | BadUpdateError]
"""A client's name, how soon it answered, and its update or why that would be refused."""


@dataclass(frozen=True, slots=True)
class _Payload:
    data: Tensor
    encoded: Tensor | None = None
    """Holds the transfer from `plain_bytes` on."""
    plain_bytes: int = 0

    def read(self, span: slice, dtype: torch.dtype) -> Tensor:
        if self.encoded is None or span.start < self.plain_bytes:
            return self.data[span].view(dtype)
        return self.encoded[span].view(dtype)


@dataclass(frozen=True)
class _Ahead:
    """What a client goes on from under `overlap`. The steps are simulated once they are wanted."""

    lead: overlap.Lead
    term: Term
    since: float


class _Client:
    """One client's stages, and its row of bytes, which is laid out like a snapshot."""

    def __init__(
        self,
        index: int,
        row: Tensor,
        framings: Framings,
        published: Tensor,
        secure: bool,
        decays: bool,
    ) -> None:
        self.index = index
        self.chain = Chain(framings, secure, decays)
        self.start, self.report = pb.Start(), pb.Report()
        self.term = Term()
        self.ahead: _Ahead | None = None
        self.secure = secure
        self.draft: Draft | None = None
        """Its last update, from which a secure sum reads."""
        self.sent_its_row = True
        """Its last update is of the weights that the row holds."""
        self._row, self._framings, self._published = _Payload(row), framings, published

    def begin(self, start: pb.Start) -> None:
        self.start, self.report = start, pb.Report()
        if self.ahead and not overlap.follow(self.ahead.lead.plan, start):
            self.ahead = None
        ahead = self.ahead is not None
        self.term = self.chain.begin(start, self._published, self.report, self._pull, ahead)

    def go_ahead(self, term: Term, now: float) -> None:
        """It has answered a round that opened `now`. Go on, if the plan says so."""
        last, self.ahead, layout = self.ahead, None, self._framings.layout
        if plan := overlap.plan_ahead(self.start.plan):
            sent = self._row.data[: layout.nbytes].clone()
            lead = overlap.Lead(layout, plan, sent, self._published, last.lead if last else None)
            seconds = self.report.compute_seconds - self.report.overlapped_seconds
            self.ahead = _Ahead(lead, term, now + seconds)

    @property
    def applied(self) -> Term:
        """The term that the round's steps have."""
        return self.ahead.term if self.ahead else self.term

    def send(self, mean_gradient: Tensor | None) -> _Payload:
        draft = self.chain.send(self._read, mean_gradient)
        self.term, self.draft = _SPENT, draft if self.secure else None
        self.report.total_bytes = draft.framing.nbytes
        self.sent_its_row = draft.read == self._read
        payload = self._row
        if not self.sent_its_row:  # A stage sends other weights, and the client keeps its own.
            payload, size = (
                _Payload(torch.empty_like(payload.data)),
                self._framings.layout.nbytes,
            )
            bytes_of(payload.data)[:size] = b"".join(draft.read(0, size))
        if draft.encoded is not None:
            return _Payload(payload.data, draft.encoded, draft.framing.plain_bytes)
        for name, vector in draft.sections.items():
            self._framings.section(name, payload.data).copy_(vector)
        return payload

    def _read(self, start: int, stop: int) -> list[memoryview]:
        return [bytes_of(self._row.data)[start:stop]]

    def _pull(self) -> Tensor:
        vector_of = self._framings.layout.parameter_vector
        return vector_of(self._published) - vector_of(self._row.data)


_SPENT = Term()


class Cohort:
    """All the clients of a simulation. Times are in units of one step at speed 1."""

    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        model: nn.Module,
        framings: Framings,
        published: Tensor,
        batched: bool,
        budgets: Sequence[Privacy | None],
    ) -> None:
        layout, count = framings.layout, len(problem.clients)
        self._framings, self._published = framings, published
        self._speeds = problem.speeds or [1.0] * count
        batches = self._batches = batches_for(problem, settings.seed, bool(settings.local_epochs))
        special: Stepper | None = None
        self.protections: dict[int, Protection] = {}
        """Those of the clients that have differential privacy."""
        if any(budgets):
            from localsgd.simulation.private import PrivateStepper

            special = private = PrivateStepper(problem, model, layout, batches, settings, budgets)
            self.protections = {index: each.protection for index, each in private.clients.items()}
        elif batched:
            special = DenseStepper.for_problem(problem, model, layout, batches)
        self._stepper: Stepper = special or AutogradStepper(
            problem, model, layout, batches, settings.private, batched
        )
        # A row for each client. One that is never asked is never written, and costs no memory.
        self._data = allocate(count * len(published)).view(count, -1)
        self._weights = self._data[:, : layout.vector_bytes].view(layout.working_dtype)
        secure = settings.secure_aggregation
        self._decays = decays_through_gradients([self._stepper.optimizer])
        self._clients = [
            _Client(*row, framings, published, secure, self._decays)
            for row in enumerate(self._data)
        ]
        self.names = [f"client-{index:0{len(str(count - 1))}}" for index in range(count)]
        self.examples = list(batches.examples)
        for index, protection in self.protections.items():
            self.examples[index] = protection.count
        self.plain_rate = plain_rate(self._stepper.optimizer)
        self.models = self._stepper.personal_models(published)
        """Under `private`, each client's model: its own private tensors, and the global rest."""

    def restart(self, client: int) -> None:
        """Lose the optimizer's and the stages' state, as a process without a state folder would."""
        secure = self._clients[client].secure
        self._clients[client].chain = Chain(self._framings, secure, self._decays)
        self._clients[client].ahead = None
        self._stepper.restart(client)

    def draft_of(self, name: str) -> Draft:
        draft = self._clients[self.names.index(name)].draft
        assert draft is not None
        return draft

    def reject(self, client: int) -> None:
        """Tell a client that its update was rejected as wild or not finite."""
        self._clients[client].chain.reject()
        self._stepper.roll_back(client)

    def train(
        self,
        starts: Mapping[int, pb.Start],
        wild: Mapping[int, float],
        now: float,
        round_cost: float,
    ) -> Iterator[Answer]:
        """Run a round at these clients. See `Simulation.step` for `wild`."""
        plan = next(iter(starts.values()), pb.Start()).plan
        framings = self._framings
        measurer = Measurer(framings.layout, framings.change(plan.sections), self._published)
        for steps, group in self._groups(sorted(starts), plan):
            for client in group:
                client.begin(starts[client.index])
            terms = [client.term for client in group]
            for _, alike in itertools.groupby(group, _form_of_term):
                yield from self._train(list(alike), steps, wild, measurer, now, round_cost)
            for client, term in zip(group, terms, strict=True):
                client.go_ahead(term, now)

    def _groups(self, asked: Sequence[int], plan: pb.Plan) -> Iterator[tuple[int, list[_Client]]]:
        """Yield runs of neighbours who take the same number of steps on batches of one shape."""
        if seconds := plan.seconds:
            steps = [max(1, round(seconds * speed)) for speed in self._speeds]
        elif epochs := plan.local_epochs:
            steps = [epochs * each for each in self._batches.epoch_steps]
        else:
            steps = [plan.local_steps] * len(self._clients)
        shapes, size = self._batches.shapes, self._stepper.group_size
        runs = itertools.groupby(
            enumerate(asked), lambda at: (steps[at[1]], shapes[at[1]], at[1] - at[0])
        )
        for (count, _, _), run in runs:
            clients = [self._clients[index] for _, index in run]
            for first in range(0, len(clients), size):
                yield count, clients[first : first + size]

    def _train(
        self,
        group: list[_Client],
        steps: int,
        wild: Mapping[int, float],
        measurer: Measurer,
        now: float,
        round_cost: float,
    ) -> Iterator[Answer]:
        work, shifts = self._prepare(group, steps, wild)
        losses = self._stepper.train(work).tolist()
        means = [None] * len(group) if work.mean_gradients is None else work.mean_gradients.unbind()
        for row, client in enumerate(group):
            if client.ahead:
                client.ahead.lead.merge(work.data[row], self._published)
        payloads = [client.send(mean) for client, mean in zip(group, means, strict=True)]
        if all(client.sent_its_row for client in group):
            measured = measurer.begin(work.data)
        else:
            measured = [measurer.begin(payload.data[None])[0] for payload in payloads]
        size = measurer.framing.nbytes
        for client, loss, shift, payload, vectors in zip(
            group, losses, shifts, payloads, measured, strict=True
        ):
            index, report = client.index, client.report
            name, examples = self.names[index], self.examples[index]
            report.correction_norm_squared = shift
            report.compute_seconds = seconds = steps / self._speeds[index]
            if client.ahead:
                report.overlapped_seconds = min(seconds, now - client.ahead.since)
                seconds -= report.overlapped_seconds
            report.metrics.add(name="loss", value=loss)
            try:
                check_report(report, size, trained=True)
                lengths = measurer.finish(vectors, payload)
            except BadUpdateError as error:
                yield name, seconds, error
                continue
            yield name, seconds, Update(name, examples, report, payload, lengths, round_cost, size)

    def _prepare(
        self, group: list[_Client], steps: int, wild: Mapping[int, float]
    ) -> tuple[GroupRound, list[float]]:
        """Load the global model. Return the work, and the squared length of each term's shift."""
        layout, term = self._framings.layout, group[0].applied
        indices = [client.index for client in group]
        rows = slice(indices[0], indices[-1] + 1)
        starts = [client.ahead.lead.start for client in group if client.ahead]
        shift = due = _stacked([client.term.shift for client in group])
        squares = [0.0] * len(group) if due is None else due.square().sum(1).tolist()
        if starts:
            shift = _stacked([client.applied.shift for client in group])
        origin = torch.stack(starts) if starts else self._published[None, : layout.nbytes]
        self._data[rows, : layout.nbytes] = origin
        if term.proximal:
            anchoring = torch.stack([*map(layout.parameter_vector, origin)]) * -term.proximal
            shift = anchoring.expand(len(group), -1) if shift is None else shift.add_(anchoring)
        weights = self._weights[rows]
        factors = [wild.get(index, 1.0) for index in indices] if wild else None
        work = GroupRound(
            indices,
            [client.start for client in group],
            [client.report for client in group],
            self._published,
            self._data[rows],
            weights,
            steps,
            self._batches.draw(indices, steps),
            shift,
            term.proximal,
            torch.empty_like(weights) if group[0].term.wants_mean_gradient else None,
            {steps // 2: weights.new_tensor(factors)} if factors else {},
        )
        return work, squares


def _stacked(shifts: Sequence[Tensor | None]) -> Tensor | None:
    found = [each for each in shifts if each is not None]
    return torch.stack(found) if found else None


def _form_of_term(client: _Client) -> list[object]:
    terms = client.term, client.applied
    return [
        not client.ahead,
        *((t.shift is None, t.proximal, t.wants_mean_gradient) for t in terms),
    ]
