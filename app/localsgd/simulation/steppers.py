"""Local steps for a group of simulated clients, with any model and optimizer."""

import copy
import logging
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from localsgd.simulation.problem import Batch, Problem
from localsgd_common.errors import ModelError
from localsgd_common.model.layout import FROZEN, PARAMETER, Layout

_GROUP_BYTES = 16 << 20
_log = logging.getLogger("localsgd")


@dataclass(frozen=True)
class Work:
    """One round of several clients. Tensors have a row for each."""

    clients: Sequence[int]
    data: Tensor
    """Their models as the layout's bytes, to be trained in place."""
    weights: Tensor
    """The parameters within `data`."""
    steps: int
    batches: Iterable[Batch]
    shift: Tensor | None
    """Each gradient becomes gradient + shift + proximal · weights."""
    proximal: float
    mean_gradient: Tensor | None
    """Where to leave the mean raw gradient, if it is wanted."""


class Stepper(Protocol):
    group_size: int
    optimizer: torch.optim.Optimizer
    """One like those of the clients."""

    def train(self, work: Work) -> Tensor:
        """Take the steps, and return each client's mean loss."""

    def forget(self, client: int) -> None:
        """Drop a client's optimizer state."""


def stacked_views(layout: Layout, vectors: Tensor) -> dict[str, Tensor]:
    """Return each parameter's view, with a leading axis of clients, in rows of vectors."""
    sizes = [slot.size // slot.dtype.itemsize for slot in layout.parameters]
    parts = zip(layout.parameters, vectors.split(sizes, 1), strict=True)
    return {slot.name: part.view(len(part), *slot.shape) for slot, part in parts}


def bind(model: nn.Module, layout: Layout, data: Tensor) -> None:
    """Make the model's shared tensors views of `data`."""
    tensors = model.state_dict(keep_vars=True)
    for slot in layout.slots:
        if slot.kind != FROZEN:
            tensors[slot.name].data = slot.view(data)


def is_stateless(optimizer: torch.optim.Optimizer) -> bool:
    groups = optimizer.param_groups
    return type(optimizer) is torch.optim.SGD and not any(
        group["momentum"] or group["maximize"] or group["fused"] for group in groups
    )


class AutogradStepper:
    """Each client has its own optimizer. Gradients come from one `vmap` where the model allows."""

    def __init__(self, problem: Problem, model: nn.Module, layout: Layout, batched: bool) -> None:
        self._problem, self._model, self._layout = problem, model, layout
        self._replicas: dict[int, tuple[nn.Module, torch.optim.Optimizer]] = {}
        self._batched = batched and len(problem.clients) > 1 and self._can_vmap()
        self.group_size = max(1, _GROUP_BYTES // layout.nbytes) if self._batched else 1
        self._stack = self._new_replica()
        self.optimizer = self._stack[1]
        if isinstance(self.optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise ModelError(f"the simulator cannot step {type(self.optimizer).__name__}")

    def forget(self, client: int) -> None:
        self._replicas.pop(client, None)

    def train(self, work: Work) -> Tensor:
        gradients = torch.zeros_like(work.weights)
        weights = stacked_views(self._layout, work.weights)
        slopes = stacked_views(self._layout, gradients)
        together = len(work.clients) > 1
        if together:
            weights = {name: view.detach().requires_grad_() for name, view in weights.items()}
        if together and is_stateless(self.optimizer):
            replicas = [self._stack]
            for name, parameter in self._trained(self._stack[0]):
                parameter.data, parameter.grad = weights[name].data, slopes[name]
        else:
            replicas = [self._replica(work, row, slopes) for row in range(len(work.clients))]

        total = torch.zeros(len(work.clients), dtype=torch.float64)
        if work.mean_gradient is not None:
            work.mean_gradient.zero_()
        for inputs, targets in work.batches:
            gradients.zero_()
            if together:
                losses = self._stacked_losses(weights, inputs, targets)
                found = torch.autograd.grad(losses.sum(), [*weights.values()], allow_unused=True)
                for view, slope in zip(slopes.values(), found, strict=True):
                    if slope is not None:
                        view.add_(slope)
            else:
                losses = self._problem.loss(replicas[0][0](inputs[0]), targets[0])
                losses.backward()
            total += losses.detach()
            if work.mean_gradient is not None:
                work.mean_gradient.add_(gradients, alpha=1 / work.steps)
            if work.shift is not None:
                gradients += work.shift
            if work.proximal:
                gradients.add_(work.weights, alpha=work.proximal)
            for _, optimizer in replicas:
                optimizer.step()
        for model, _ in replicas:
            model.zero_grad()
        return total / work.steps

    def _trained(self, model: nn.Module) -> list[tuple[str, nn.Parameter]]:
        return [(slot.name, model.get_parameter(slot.name)) for slot in self._layout.parameters]

    def _new_replica(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        frozen = {id(each): each for each in self._model.parameters() if not each.requires_grad}
        model = copy.deepcopy(self._model, memo=frozen).train()
        return model, self._problem.optimizer(model)

    def _replica(
        self, work: Work, row: int, slopes: dict[str, Tensor]
    ) -> tuple[nn.Module, torch.optim.Optimizer]:
        if (client := work.clients[row]) not in self._replicas:
            self._replicas[client] = self._new_replica()
        model = self._replicas[client][0]
        bind(model, self._layout, work.data[row])
        for name, parameter in self._trained(model):
            parameter.grad = slopes[name][row]
        return self._replicas[client]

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
        inputs, targets = self._problem.clients[0]
        try:
            with warnings.catch_warnings(action="error"):  # vmap warns where it would only loop.
                self._stacked_losses(
                    weights, twice(inputs[:2]), twice(targets[:2])
                ).sum().backward()
        except (RuntimeError, UserWarning) as error:
            _log.debug("simulating clients one at a time, since vmap says: %s", error)
            return False
        return True
