"""Local steps for a group of simulated clients, with any model, optimizer and schedule."""

import copy
import logging
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from localsgd.simulation.batches import Batches
from localsgd.simulation.pacing import PacedScheduler
from localsgd.simulation.problem import Problem
from localsgd.simulation.stepper import (
    GroupRound,
    Stepper,
    bind,
    is_stateless,
    stacked_views,
)
from localsgd_client.model.tensors import find_tensors
from localsgd_client.training.batch_norm import BatchNorms
from localsgd_client.training.local_state import LocalState
from localsgd_client.training.optimizers import idle_places
from localsgd_client.training.tally import Tally
from localsgd_common.errors import ModelError
from localsgd_common.model.layout import FROZEN, PARAMETER, Layout
from localsgd_protos import training_pb2 as pb

_GROUP_BYTES = 16 << 20
_log = logging.getLogger("localsgd")


class _Trainee:
    """One client's copy of the model, with its optimizer and its schedule."""

    def __init__(
        self, problem: Problem, model: nn.Module, private: Sequence[str], epoch_steps: int
    ) -> None:
        frozen = {id(each): each for each in model.parameters() if not each.requires_grad}
        self.model = copy.deepcopy(model, memo=frozen).train()
        self.optimizer = problem.optimizer(self.model)
        entries = find_tensors(self.model, private)[1] if private else []
        self._parameters = [each for each in self.model.parameters() if each.requires_grad]
        self.shared: list[tuple[nn.Parameter, Tensor]] = []
        """During a round, each shared parameter, and where the stepper puts its gradient."""
        self.local = LocalState([self.optimizer], entries)
        self.batch_norms = BatchNorms(self.model, entries)
        self.tally = Tally([self.optimizer])
        self._paced: PacedScheduler | None = None
        if problem.scheduler:
            self._paced = PacedScheduler(problem, self.optimizer, epoch_steps, self.tally)

    def begin(self, start: pb.Start, steps: int) -> None:
        if start.plan.drop_momentum:
            self.local.drop_momentum()
        self.batch_norms.take_model(start.plan, diverged=False)
        self.batch_norms.begin()
        if self._paced:
            self._paced.begin(start)
        self.tally.reset()
        if not self._paced:
            self.tally.add(steps)  # Their rates are all the same, so once is enough.

    def step(self, reached: Sequence[bool]) -> None:
        """A parameter that was not `reached` has no gradient, so no decay or momentum moves it."""
        for (parameter, gradient), has_gradient in zip(self.shared, reached, strict=True):
            parameter.grad = gradient if has_gradient else None
        (self._paced or self.optimizer).step()
        for parameter in self._parameters:
            parameter.grad = None

    def describe(self, report: pb.Report, layout: Layout, snapshot: Tensor) -> None:
        self.tally.describe(report)
        if self._paced:  # Otherwise what is idle always was, and has no outer momentum to stop.
            shared = [parameter for parameter, _ in self.shared]
            report.idle.extend(idle_places(self._paced.trained, shared, layout, snapshot))


class AutogradStepper(Stepper):
    """Each client has its own optimizer. Gradients come from one `vmap` where the model allows."""

    def __init__(
        self,
        problem: Problem,
        model: nn.Module,
        layout: Layout,
        batches: Batches,
        private: Sequence[str],
        batched: bool,
    ) -> None:
        self._problem, self._model, self._layout = problem, model, layout
        self._batches, self._private = batches, private
        self._trainees: dict[int, _Trainee] = {}
        self._published: Tensor | None = None
        grouped = batched and not private and len(problem.clients) > 1 and self._can_vmap()
        self.group_size = max(1, _GROUP_BYTES // layout.nbytes) if grouped else 1
        self._stack = _Trainee(problem, model, private, 1)
        """Stands for a whole group, where no client needs an optimizer of its own."""
        self.optimizer = self._stack.optimizer
        if isinstance(self.optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise ModelError(f"the simulator cannot step {type(self.optimizer).__name__}")

    def restart(self, client: int) -> None:
        if trainee := self._trainees.get(client):
            trainee.local.mark()
            self.roll_back(client)

    def roll_back(self, client: int) -> None:
        if trainee := self._trainees.get(client):
            trainee.local.roll_back()
            trainee.batch_norms.forget()

    def personal_models(self, published: Tensor) -> list[nn.Module]:
        if not self._private:
            return []
        self._published = published
        models = [self._trainee(client).model for client in range(len(self._problem.clients))]
        for model in models:
            bind(model.eval(), self._layout, published)
        return models

    def train(self, work: GroupRound) -> Tensor:
        gradients = torch.zeros_like(work.weights)
        weights = stacked_views(self._layout, work.weights)
        slopes = stacked_views(self._layout, gradients)
        together = len(work.clients) > 1
        if together:
            weights = {name: view.detach().requires_grad_() for name, view in weights.items()}
        if together and is_stateless(self.optimizer) and not self._problem.scheduler:
            trainees = [self._stack]
            for name, parameter in self._trained(self._stack.model):
                parameter.data = weights[name].data
                self._stack.shared.append((parameter, slopes[name]))
        else:
            trainees = [self._attach(work, row, slopes) for row in range(len(work.clients))]
        for trainee, start in zip(trainees, work.starts, strict=False):
            trainee.begin(start, work.steps)
        views = [view if together else view[0] for view in slopes.values()]

        found: Sequence[Tensor | None]
        total = torch.zeros(len(work.clients), dtype=torch.float64)
        if work.mean_gradients is not None:
            work.mean_gradients.zero_()
        for step, (inputs, targets) in enumerate(work.batches):
            gradients.zero_()
            spike = work.spikes.get(step)
            if together:
                losses = self._stacked_losses(weights, inputs, targets)
                goal = (losses if spike is None else losses * spike).sum()
                found = torch.autograd.grad(goal, [*weights.values()], allow_unused=True)
            else:
                losses = self._problem.loss(trainees[0].model(inputs[0]), targets[0])
                (losses if spike is None else losses * spike[0]).backward()
                found = tuple(parameter.grad for parameter, _ in trainees[0].shared)
            for view, slope in zip(views, found, strict=True):
                if slope is not None:
                    view.add_(slope)
            total += losses.detach()
            if work.mean_gradients is not None:
                work.mean_gradients.add_(gradients, alpha=1 / work.steps)
            if work.shift is not None:
                gradients += work.shift
            if work.proximal:
                gradients.add_(work.weights, alpha=work.proximal)
            reached = [slope is not None or work.shift is not None for slope in found]
            for trainee in trainees:
                trainee.step(reached)
        for trainee, report in zip(trainees, work.reports, strict=False):
            if trainee is self._stack:
                work.describe_all(trainee.tally)
            else:
                trainee.describe(report, self._layout, work.snapshot)
            trainee.shared = []
            trainee.batch_norms.end()
            if self._published is not None:
                bind(trainee.model.eval(), self._layout, self._published)
        return total / work.steps

    def _trained(self, model: nn.Module) -> list[tuple[str, nn.Parameter]]:
        return [(slot.name, model.get_parameter(slot.name)) for slot in self._layout.parameters]

    def _trainee(self, client: int) -> _Trainee:
        if client not in self._trainees:
            epoch_steps = self._batches.epoch_steps[client]
            self._trainees[client] = _Trainee(
                self._problem, self._model, self._private, epoch_steps
            )
        return self._trainees[client]

    def _attach(self, work: GroupRound, row: int, slopes: dict[str, Tensor]) -> _Trainee:
        """Return a client's trainee, whose shared tensors and their gradients are now this row."""
        trainee = self._trainee(work.clients[row])
        bind(trainee.model, self._layout, work.data[row])
        trainee.shared = [(each, slopes[name][row]) for name, each in self._trained(trainee.model)]
        if self._private:
            trainee.model.train()
            trainee.local.mark()
        return trainee

    def _stacked_losses(
        self, weights: dict[str, Tensor], inputs: Tensor, targets: Tensor
    ) -> Tensor:
        def loss(own: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
            return self._problem.loss(torch.func.functional_call(self._model, own, (x,)), y)

        self._model.train()
        losses: Tensor = torch.func.vmap(loss, randomness="different")(weights, inputs, targets)
        return losses

    def _can_vmap(self) -> bool:
        if any(slot.kind not in (PARAMETER, FROZEN) for slot in self._layout.slots):
            return False

        def twice(tensor: Tensor) -> Tensor:
            return torch.stack([tensor.detach()] * 2)

        weights = {name: twice(each).requires_grad_() for name, each in self._trained(self._model)}
        inputs, targets = self._batches.sample
        try:
            with warnings.catch_warnings(action="error"):  # vmap warns where it would only loop.
                self._stacked_losses(weights, twice(inputs), twice(targets)).sum().backward()
        except (RuntimeError, UserWarning) as error:
            _log.debug("simulating clients one at a time, since vmap says: %s", error)
            return False
        return True
