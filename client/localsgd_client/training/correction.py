"""The term that an algorithm adds to each gradient, exactly as if it stood in the loss."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer, SparseAdam

from localsgd_client.model.sharded import local
from localsgd_client.model.weights import Weights


@dataclass
class _Batch:
    """Parameters that one fused call can serve."""

    sign: float
    """−1 where the optimizer maximises."""
    places: list[int] = field(default_factory=list)
    parameters: list[Tensor] = field(default_factory=list)
    terms: list[Tensor] = field(default_factory=list)
    sums: list[Tensor] = field(default_factory=list)

    def training(self) -> "_Batch":
        """Leave out parameters that have been frozen since the join."""
        keep = [index for index, each in enumerate(self.parameters) if each.requires_grad]
        if len(keep) == len(self.parameters):
            return self
        columns = (self.parameters, self.terms, self.sums)
        return _Batch(self.sign, [], *([c[i] for i in keep] if c else [] for c in columns))


class GradientTerm:
    """Adds a fixed shift to each gradient, or the pull μ(y − x) towards the global weights x."""

    def __init__(self, optimizers: Sequence[Optimizer], weights: Weights) -> None:
        self._layout = layout = weights.layout
        self._is_sharded = weights.is_sharded
        self._term = torch.empty(layout.parameter_count, dtype=layout.working_dtype, device="cpu")
        self._term_parts = layout.split(self._term)
        self._sum = self._term[:0]
        self._sum_parts: list[Tensor] = []
        self._proximal = 0.0
        self._adding = self._summing = False
        self._summed: dict[int, Tensor | int] = {}
        """How many gradients each optimizer has added. A GAN's two may step at different paces."""
        self._sparse: dict[int, int] = {}
        """How many dimensions are sparse, for each parameter that has had a sparse gradient."""
        places = {id(parameter): place for place, parameter in enumerate(weights.parameters())}
        self._by_optimizer = {id(each): self._arrange(each, places) for each in optimizers}
        self._batches = [batch for batches in self._by_optimizer.values() for batch in batches]

    def begin(self, vector: Tensor | None, proximal: float, sum_gradients: bool) -> None:
        """Start a round. `vector` is x if `proximal` is set, and otherwise the shift, if any."""
        if vector is not None:
            self._term.copy_(vector)
        self._adding, self._proximal, self._summing = vector is not None, proximal, sum_gradients
        if sum_gradients and not self._sum_parts:
            self._make_sums()
        self.forget_gradients()
        for batch in self._batches:
            if batch.terms[0] is not self._term_parts[batch.places[0]]:
                for term, place in zip(batch.terms, batch.places, strict=True):
                    term.copy_(self._term_parts[place])

    def forget_gradients(self) -> None:
        self._sum.zero_()
        self._summed = dict.fromkeys(self._by_optimizer, 0)
        for batch in self._batches:
            if batch.sums and not batch.sums[0].is_cpu:
                torch._foreach_zero_(batch.sums)

    @torch.no_grad()
    def apply(self, optimizer: Optimizer, *, first: bool, overflow: Tensor | None) -> None:
        """Correct the gradients. Only a step's `first` ones count in the mean, and no overflow."""
        if self._summing and first:
            self._summed[id(optimizer)] += 1 if overflow is None else (overflow == 0).sum()
        for whole in self._by_optimizer[id(optimizer)]:
            if not (batch := whole.training()).parameters:
                continue
            gradients = [
                self._dense_gradient(each, optimizer)
                if (gradient := each.grad) is None or gradient.is_sparse
                else gradient
                for each in batch.parameters
            ]
            values = batch.parameters
            if self._is_sharded:
                gradients, values = list(map(local, gradients)), list(map(local, values))
            if self._summing and first:
                sound = gradients
                if overflow is not None:
                    skipped = overflow.to(gradients[0].device).reshape(()) != 0
                    sound = [gradient.masked_fill(skipped, 0) for gradient in gradients]
                torch._foreach_add_(batch.sums, sound, alpha=batch.sign)
            if not self._adding:
                continue
            if self._proximal and gradients[0].element_size() > 2:
                torch._foreach_add_(gradients, values, alpha=batch.sign * self._proximal)
                torch._foreach_add_(gradients, batch.terms, alpha=-batch.sign * self._proximal)
            elif self._proximal:  # In 16 bits, μy would round the gradient away before μx left.
                pull = torch._foreach_sub(values, batch.terms)
                torch._foreach_add_(gradients, pull, alpha=batch.sign * self._proximal)
            else:
                torch._foreach_add_(gradients, batch.terms, alpha=batch.sign)
            for parameter, gradient in zip(batch.parameters, gradients, strict=True):
                if self._sparse and id(parameter) in self._sparse:  # Its optimizer expects that.
                    parameter.grad = gradient.to_sparse(self._sparse[id(parameter)])

    @torch.no_grad()
    def loss(self, optimizer: Optimizer) -> float:
        """Return the term in the loss whose gradient `apply` adds. A line search needs it."""
        total = 0.0
        if not self._adding:
            return total
        for batch in map(_Batch.training, self._by_optimizer[id(optimizer)]):
            for parameter, term in zip(batch.parameters, batch.terms, strict=True):
                if self._proximal:
                    total += (
                        batch.sign * self._proximal / 2 * float((parameter - term).square().sum())
                    )
                else:
                    total += batch.sign * float((parameter * term).sum())
        return total

    def mean_gradient(self) -> Tensor:
        """Return the mean of the round's gradients before correction, as one vector."""
        for optimizer, batches in self._by_optimizer.items():
            steps = max(int(self._summed[optimizer]), 1)
            for batch in batches:
                for total, place in zip(batch.sums, batch.places, strict=True):
                    if not total.is_cpu:
                        self._sum_parts[place].copy_(total)
                    self._sum_parts[place].div_(steps)
        return self._sum

    def _arrange(self, optimizer: Optimizer, places: dict[int, int]) -> list[_Batch]:
        members = defaultdict(list)
        for group in optimizer.param_groups:
            for each in group["params"]:
                if id(each) in places:
                    members[each.device, each.dtype, bool(group.get("maximize"))].append(each)
        batches = []
        for (device, dtype, maximize), parameters in members.items():
            batch = _Batch(
                -1.0 if maximize else 1.0, [places[id(p)] for p in parameters], parameters
            )
            if device.type == "cpu" and dtype == self._term.dtype:
                batch.terms = [self._term_parts[place] for place in batch.places]
            else:
                batch.terms = [torch.empty_like(local(parameter)) for parameter in parameters]
            batches.append(batch)
        return batches

    def _make_sums(self) -> None:
        self._sum = torch.empty_like(self._term)
        self._sum_parts = self._layout.split(self._sum)
        for batch in self._batches:
            wide = torch.promote_types(batch.parameters[0].dtype, torch.float32)
            batch.sums = [
                self._sum_parts[place] if each.is_cpu else torch.empty_like(each, dtype=wide)
                for place, each in zip(batch.places, map(local, batch.parameters), strict=True)
            ]

    def _dense_gradient(self, parameter: Tensor, optimizer: Optimizer) -> Tensor:
        """Return a dense gradient for a parameter whose own is missing or sparse."""
        gradient = parameter.grad
        if gradient is None:
            gradient = torch.zeros_like(parameter)
            if self._adding:  # Otherwise the optimizer skips it, as it would outside a run.
                parameter.grad = gradient
            if isinstance(optimizer, SparseAdam):
                self._sparse.setdefault(id(parameter), 1)
        else:
            self._sparse[id(parameter)] = gradient.sparse_dim()
            gradient = gradient.to_dense()
        return gradient
