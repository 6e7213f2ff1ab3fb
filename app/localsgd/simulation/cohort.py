"""The simulated clients: they answer Starts with the Updates that real ones would send."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from localsgd.simulation.dense import DenseStepper
from localsgd.simulation.problem import Batches, Problem
from localsgd.simulation.steppers import AutogradStepper, Stepper, Work
from localsgd_client.training.optimizers import plain_rate, step_reach
from localsgd_common.model.framing import Framings
from localsgd_common.model.layout import allocate, bytes_of
from localsgd_common.update.chain import Chain
from localsgd_common.update.stage import Term
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.diagnostics import Update


@dataclass(frozen=True, slots=True)
class _Row:
    """The payload of one update."""

    data: Tensor

    def read(self, span: slice, dtype: torch.dtype) -> Tensor:
        return self.data[span].view(dtype)

    def parts(self, start: int, stop: int) -> list[memoryview]:
        return [bytes_of(self.data)[start:stop]]


class Cohort:
    """Times are in units of one step at speed 1."""

    def __init__(
        self, problem: Problem, model: nn.Module, framings: Framings, seed: int, batched: bool
    ) -> None:
        layout = self._layout = framings.layout
        count = len(problem.clients)
        self.names = [f"client-{index:0{len(str(count - 1))}}" for index in range(count)]
        self.examples = [len(targets) for _, targets in problem.clients]
        self._speeds = problem.speeds or [1.0] * count
        self._batches = Batches(problem, seed)
        dense = DenseStepper.for_problem(problem, model, layout) if batched else None
        self._stepper: Stepper = dense or AutogradStepper(problem, model, layout, batched)
        self._chains = [Chain(framings) for _ in range(count)]
        self._framings = framings
        # A row for each client. One that is never asked is never written, and costs no memory.
        width = framings.snapshot.nbytes
        self._data = allocate(count * width).view(count, width)
        self._payloads = [_Row(row) for row in self._data]
        self._weights = self._data[:, : layout.vector_bytes].view(layout.working_dtype)
        tails = self._data[:, layout.nbytes : layout.nbytes + layout.vector_bytes]
        self._changes = tails.view(layout.working_dtype)
        self.plain_rate = plain_rate(self._stepper.optimizer)
        self._reach = step_reach(self._stepper.optimizer)

    def restart(self, client: int) -> None:
        """Lose all that the client knew, as a process without a state folder would."""
        self._chains[client] = Chain(self._framings)
        self.reset_optimizer(client)

    def reset_optimizer(self, client: int) -> None:
        self._stepper.forget(client)

    def train(
        self, starts: Mapping[int, pb.Start], published: Tensor, round_cost: float
    ) -> Iterator[tuple[int, Update | None]]:
        """Yield each client with its update, or with None if the update is not finite."""
        plan = next(iter(starts.values())).plan
        nbytes = self._framings.change(plan.sections).nbytes
        for steps, clients in self._groups(sorted(starts), plan):
            rows = slice(clients[0], clients[-1] + 1)
            reports = [pb.Report() for _ in clients]
            origin = self._layout.parameter_vector(published)
            terms = [
                self._chains[client].begin(
                    starts[client],
                    published,
                    report,
                    partial(torch.sub, origin, self._weights[client]),
                )
                for client, report in zip(clients, reports, strict=True)
            ]
            work = self._prepare(terms, clients, steps, published)
            corrections = [0.0] * len(clients)
            if terms[0].shift is not None and work.shift is not None:
                corrections = work.shift.square().sum(1).tolist()
            losses = self._stepper.train(work).tolist()
            finite = torch.linalg.vector_norm(self._weights[rows], dim=1).isfinite().tolist()
            for client, report, loss, correction, good in zip(
                clients, reports, losses, corrections, finite, strict=True
            ):
                mean_gradient = None if work.mean_gradient is None else self._changes[client]
                self._chains[client].send(self._payloads[client].parts, mean_gradient)
                report.total_bytes, report.steps = nbytes, steps
                report.step_sum, report.plain_sgd = steps * self._reach, self.plain_rate > 0
                report.correction_norm_squared = correction
                report.compute_seconds = steps / self._speeds[client]
                report.metrics.add(name="loss", value=loss)
                name, payload = self.names[client], self._payloads[client]
                update = Update(name, self.examples[client], report, payload, round_cost, nbytes)
                yield client, update if good else None

    def _groups(self, asked: Sequence[int], plan: pb.Plan) -> Iterator[tuple[int, list[int]]]:
        """Yield runs of neighbours who take the same number of steps on batches of one size."""

        def likeness(placed: tuple[int, int]) -> tuple[int, int, int]:
            place, client = placed
            timed = max(1, round(plan.seconds * self._speeds[client]))
            return (
                timed if plan.seconds else plan.local_steps,
                self._batches.size(client),
                client - place,
            )

        for (steps, _, _), run in itertools.groupby(enumerate(asked), likeness):
            clients, size = [client for _, client in run], self._stepper.group_size
            for first in range(0, len(clients), size):
                yield steps, clients[first : first + size]

    def _prepare(
        self, terms: list[Term], clients: list[int], steps: int, published: Tensor
    ) -> Work:
        layout, term = self._layout, terms[0]
        rows, origin = slice(clients[0], clients[-1] + 1), layout.parameter_vector(published)
        shift = None
        if term.proximal:
            shift = (origin * -term.proximal).expand(len(clients), -1)
        elif term.shift is not None:
            shift = torch.stack([each.shift for each in terms if each.shift is not None])
        self._data[rows, : layout.nbytes] = published[: layout.nbytes]
        return Work(
            clients,
            self._data[rows],
            self._weights[rows],
            steps,
            self._batches.draw(clients, steps),
            shift,
            term.proximal,
            self._changes[rows] if term.wants_mean_gradient else None,
        )
