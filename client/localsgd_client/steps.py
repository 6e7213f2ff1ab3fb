"""Hooks on the user's optimizer, which count its steps and correct its gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from localsgd_client.weights import Weights


def plain_rate(optimizer: Optimizer) -> float:
    """Return the learning rate if a step is exactly x −= rate · gradient, and otherwise 0."""
    if type(optimizer) is not SGD:
        return 0.0
    groups = optimizer.param_groups
    rate = groups[0]["lr"]
    plain = all(g["lr"] == rate and not g["momentum"] and not g["maximize"] for g in groups)
    return float(rate) if plain else 0.0


class Steps:
    """One round's steps. `after_step` is called after each."""

    def __init__(
        self, optimizer: Optimizer, weights: Weights, after_step: Callable[[], None]
    ) -> None:
        self._optimizer = optimizer
        self._weights = weights
        self._after_step = after_step
        self._handles = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]
        self.begin()

    def begin(
        self,
        shift: Tensor | None = None,
        proximal: tuple[float, Tensor] | None = None,
        *,
        sum_gradients: bool = False,
    ) -> None:
        """Start a round in which gradient += `shift`, or += μ(y − x) for a `proximal` (μ, x)."""
        self.count = 0
        self.step_sum = 0.0
        self.plain = True
        self._parameters: list[Tensor] = []
        self._terms: list[Tensor] = []
        self._sums: list[Tensor] = []
        self._proximal, vector = proximal or (0.0, shift)
        if vector is None:
            return
        stepped = {id(p) for group in self._optimizer.param_groups for p in group["params"]}
        terms = self._weights.layout.split(vector)
        for parameter, term in zip(self._weights.parameters(), terms, strict=True):
            if id(parameter) in stepped:
                self._parameters.append(parameter)
                self._terms.append(term.to(parameter))
                if sum_gradients:
                    self._sums.append(torch.zeros_like(parameter, dtype=vector.dtype))

    def mean_gradient(self) -> Tensor:
        """Return the mean of the round's gradients before correction, as one vector."""
        layout = self._weights.layout
        vector = torch.zeros(layout.parameter_count, dtype=layout.working_dtype)
        sums = {id(p): total for p, total in zip(self._parameters, self._sums, strict=True)}
        for parameter, part in zip(self._weights.parameters(), layout.split(vector), strict=True):
            if id(parameter) in sums:
                part.copy_(sums[id(parameter)])
        return vector.div_(self.count)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._parameters:
            return
        with torch.no_grad():
            for parameter in self._parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            gradients = [p.grad for p in self._parameters if p.grad is not None]
            if self._sums:
                torch._foreach_add_(self._sums, gradients)
            if self._proximal:
                pull = torch._foreach_sub(self._parameters, self._terms)
                torch._foreach_add_(gradients, pull, alpha=self._proximal)
            else:
                torch._foreach_add_(gradients, self._terms)

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.count += 1
        if type(optimizer) is SGD:
            group = optimizer.param_groups[0]
            carried = (1 - group["dampening"]) / (1 - group["momentum"]) if group["momentum"] else 1
            self.step_sum += float(group["lr"]) * carried
        self.plain = self.plain and plain_rate(optimizer) > 0
        self._after_step()
