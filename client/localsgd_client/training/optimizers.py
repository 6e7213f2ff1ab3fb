"""What localsgd needs to know of a user's optimizer, and which optimizers it refuses."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import LBFGS, SGD, Optimizer

from localsgd_client.model.sharded import local
from localsgd_client.model.weights import Weights
from localsgd_common.errors import ModelError
from localsgd_common.model.layout import Layout, mismatch

Rate = float | Tensor


def innermost(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer that takes the steps. Accelerate and Lightning wrap it in theirs."""
    attributes = getattr(optimizer, "__dict__", {})
    if "_optimizer_step_pre_hooks" in attributes and hasattr(type(optimizer).step, "hooked"):
        return optimizer
    inner = {id(value): value for value in attributes.values() if isinstance(value, Optimizer)}
    if len(inner) != 1:
        raise ModelError(
            f"the steps of a {type(optimizer).__name__} cannot be followed; give a "
            "torch.optim.Optimizer whose `__init__` has run, a wrapper of one, or a list of them"
        )
    return innermost(*inner.values())


def held_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def check_optimizers(optimizers: Sequence[Optimizer], weights: Weights, corrected: bool) -> None:
    """Raise unless these optimizers train this model, with `corrected` gradients if need be."""
    for optimizer in optimizers:
        # The first is the mark of the schedule-free optimizers, and the second of Apex's.
        if "train_mode" in optimizer.param_groups[0] or getattr(optimizer, "master_weights", False):
            raise ModelError(
                f"{type(optimizer).__name__} keeps its own copy of the weights, which would undo "
                "each average"
            )
        if weights.is_sharded and isinstance(optimizer, LBFGS):
            raise ModelError("LBFGS needs whole parameters, so it cannot train a sharded model")
    listed = [parameter for optimizer in optimizers for parameter in held_parameters(optimizer)]
    held, shared = {id(parameter) for parameter in listed}, weights.parameters()
    if held.isdisjoint(map(id, shared)):
        raise ModelError(
            "the optimizer holds none of the parameters that this model shares; build it from "
            "`model.parameters()` after any copying or wrapping of the model"
        )
    known = {id(t) for t in (*shared, *weights.frozen(), *(e.tensor for e in weights.private))}
    if strangers := [tuple(p.shape) for p in listed if id(p) not in known and p.requires_grad]:
        raise ModelError(
            f"the optimizer trains tensors that are not the model's parameters (shapes "
            f"{strangers[:3]}), which would never be averaged; join with a module that holds "
            "them all, such as an nn.ModuleDict, and name in `private` any that should stay here"
        )
    if not corrected:
        return
    if len(held) < len(listed):
        raise ModelError(
            "a parameter is given to an optimizer twice, so it would be corrected twice"
        )
    slots = weights.layout.parameters
    if left_out := [f"`{s.name}`" for s, p in zip(slots, shared, strict=True) if id(p) not in held]:
        raise mismatch(
            "this run corrects gradients, so give `join` a list of all the optimizers, or freeze "
            "the parameters that none of them holds",
            left_out,
        )


def rates(optimizer: Optimizer) -> list[Rate]:
    """Return the learning rates as they are now, without reading any from a device."""
    found = [group.get("lr") for group in optimizer.param_groups]
    return [rate.clone() if isinstance(rate, Tensor) else rate or 0.0 for rate in found]


def full_rate(optimizer: Optimizer) -> float:
    """Return the largest rate that the groups name, before any scheduler has scaled it."""
    groups = optimizer.param_groups
    return max(float(g.get("max_lr") or g.get("initial_lr") or g.get("lr") or 0) for g in groups)


def decays_through_gradients(optimizers: Sequence[Optimizer]) -> bool:
    """Whether weight decay joins the gradients, as in Adam, and not the weights, as in AdamW."""
    adams = optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam
    kinds = (*adams, optim.RMSprop, optim.Adagrad, optim.Adadelta)
    return any(
        group.get("weight_decay") and not group.get("decoupled_weight_decay")
        for each in optimizers
        if isinstance(each, kinds) and not isinstance(each, optim.AdamW)
        for group in each.param_groups
    )


def gradient_scale(optimizers: Sequence[Optimizer]) -> float:
    """Return the root of the sum of the second moments that Adam or RMSprop keeps; otherwise 0."""
    return math.sqrt(abs(sum(total for _, total in second_moments(optimizers))))


def second_moments(optimizers: Sequence[Optimizer]) -> list[tuple[Tensor, float]]:
    """Return each tensor of such moments, with the sum of its values on this rank."""
    states = (s for each in optimizers for s in each.state.values() if isinstance(s, dict))
    found: list[Any] = [state.get("exp_avg_sq", state.get("square_avg")) for state in states]
    totals = [
        (moment, own.sum(dtype=torch.promote_types(own.dtype, torch.float32)))
        for moment in found
        if type(own := local(moment)) is Tensor and own.is_floating_point()
    ]
    return [(moment, float(total)) for moment, total in totals]


def drop_momentum(optimizers: Sequence[Optimizer], private: Iterable[Tensor]) -> None:
    """Zero the momentum of all but the `private` parameters, in the optimizers that name it so.

    It points where the site was going from its own weights, which the average has replaced. It
    would also reach the coordinator's momentum a round late, and two in a row oscillate.
    """
    kept = set(map(id, private))
    for optimizer in optimizers:
        for parameter, state in getattr(optimizer, "optim", optimizer).state.items():  # As ZeRO.
            if id(parameter) not in kept and isinstance(state, dict):
                for name in ("momentum_buffer", "exp_avg"):
                    if isinstance(momentum := state.get(name), Tensor):
                        _zero(local(momentum))


def _zero(tensor: Tensor) -> None:
    if type(tensor) is Tensor:
        tensor.zero_()
    else:  # The quantised state of torchao's optimizers can be written only by a copy.
        tensor.copy_(torch.zeros(tensor.shape, device=tensor.device))


def trained_parameters(optimizers: Sequence[Optimizer]) -> set[int]:
    """Return the ids of the parameters that a step would now move."""
    groups = (g["params"] for each in optimizers for g in each.param_groups if g.get("lr") != 0)
    return set(map(id, filter(attrgetter("requires_grad"), chain.from_iterable(groups))))


def idle_places(
    trained: set[int], parameters: Sequence[Tensor], layout: Layout, snapshot: Tensor
) -> Iterator[int]:
    """Yield the places of the parameters that are not `trained`, and are as in `snapshot`."""
    if trained.issuperset(map(id, parameters)):
        return
    for place, parameter in enumerate(parameters):
        # A GAN freezes each half while the other steps, so being frozen now is not enough.
        if id(parameter) not in trained and torch.equal(
            local(parameter).detach().cpu(), layout.parameters[place].view(snapshot)
        ):
            yield place


def plain_rate(optimizer: Optimizer, at: Sequence[Rate] | None = None) -> float:
    """Return the learning rate if a step is exactly x −= rate · gradient, and otherwise 0."""
    if type(optimizer) is not SGD:
        return 0.0
    found = set(map(float, rates(optimizer) if at is None else at))
    if len(found) != 1 or any(g["momentum"] or g["maximize"] for g in optimizer.param_groups):
        return 0.0
    return found.pop()


def step_reach(optimizer: Optimizer, at: Sequence[Rate] | None = None) -> float:
    """Return how far a step takes a steady unit gradient in the end; 0 unless this is SGD."""
    if type(optimizer) is not SGD:
        return 0.0
    at = at or rates(optimizer)
    group = optimizer.param_groups[0]
    momentum = group["momentum"]
    carried = (1 - group["dampening"]) / (1 - momentum) if 0 < momentum < 1 else 1.0
    return float(at[0]) * float(carried)
