"""A sharded site's saved state holds whole tensors, as any other site's does.

So one rank writes it all, a crash cannot leave it half new, and the site may come back with
another number of ranks, or unsharded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from localsgd_client.model.quantised import is_dense
from localsgd_client.model.sharded import cut_of, is_sharded, local
from localsgd_client.training.optimizers import held_parameters
from localsgd_client.training.spread import Cuts, Shards, Spread
from localsgd_common.errors import ModelError
from localsgd_common.model.layout import allocate

State = dict[str, Any]
Convert = Callable[[Tensor, Any], Tensor]
"""Takes a value, and the sharded parameter that it belongs to."""


def collect_state(state: State, spread: Spread, optimizers: Sequence[Optimizer]) -> State:
    """Return the site's state on the first rank, given each rank's own."""
    if not isinstance(shards := spread, Shards):
        return state

    def collect(value: Any, parameter: Any) -> Tensor:
        is_alike = is_sharded(value) and value.placements == parameter.placements
        if not (is_alike and value.shape == parameter.shape and is_dense(local(value))):
            raise ModelError(
                "this optimizer's state is not sharded as its parameters are, so `state_dir` "
                "cannot keep it; use an optimizer such as AdamW, or no `state_dir`"
            )
        whole = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        shards.gather(local(value), cuts[id(parameter)], whole)
        return whole

    cuts = _cuts(shards, optimizers)
    return _converted(state, shards, optimizers, collect, shards.collect_model)


def share_state(
    read: Callable[[], State | None], spread: Spread, optimizers: Sequence[Optimizer]
) -> State | None:
    """Call `read` on the first rank, and return each rank's part of the state that it finds."""
    if not isinstance(shards := spread, Shards):
        return spread.ranks.first(read)
    found: list[State] = []

    def outline() -> State | None:
        if (state := read()) is None:
            return None
        found.append(state)
        return _converted(state, shards, optimizers, lambda v, _: v.to("meta"), lambda _: None)

    def share(whole: Tensor, parameter: Any) -> Tensor:
        if whole.shape != parameter.shape:  # It is another model's, which `restore` will say.
            return whole
        own = torch.empty_like(parameter, dtype=whole.dtype, device="cpu")
        shards.scatter(whole, cuts[id(parameter)], local(own))
        return own

    def share_model(model: Tensor | None) -> Tensor:
        model = allocate(shards.whole.layout.nbytes) if model is None else model
        shards.share_model(model, room := shards.room_for(model))
        return room

    if (state := shards.ranks.first(outline)) is None:
        return None
    cuts = _cuts(shards, optimizers)
    return _converted(found[0] if found else state, shards, optimizers, share, share_model)


def _cuts(shards: Shards, optimizers: Sequence[Optimizer]) -> dict[int, Cuts]:
    """Return how each tensor that has saved state is cut, by its id."""
    tensors = [entry.tensor for entry in shards.weights.private]
    tensors += [parameter for each in optimizers for parameter in held_parameters(each)]
    found = shards.ranks.each(lambda: list(map(cut_of, tensors)))
    return dict(zip(map(id, tensors), zip(*found, strict=True), strict=True))


def _converted(
    state: State,
    shards: Shards,
    optimizers: Sequence[Optimizer],
    convert: Convert,
    convert_model: Callable[[Any], Tensor | None],
) -> State:
    """Return `state` with all that is sharded converted, in an order that all ranks share."""
    private = {entry.name: entry.tensor for entry in shards.weights.private}

    def each_of(values: dict[Any, Any], owner: Callable[[Any], object]) -> dict[Any, Any]:
        return {
            key: convert(value, owner(key))
            if is_sharded(owner(key)) and isinstance(value, Tensor) and value.dim()
            else value
            for key, value in sorted(values.items(), key=lambda item: str(item[0]))
        }

    def of_optimizer(saved: State, optimizer: Optimizer) -> State:
        held = dict(enumerate(held_parameters(optimizer)))
        by_place = {
            place: each_of(values, lambda _, place=place: held.get(place))  # type: ignore[misc]
            for place, values in sorted(saved["state"].items())
        }
        return saved | {"state": by_place}

    state = state | {"private": each_of(state["private"], private.get)}
    if "marks" in state:
        state["marks"] = {at: each_of(each, private.get) for at, each in state["marks"].items()}
    if "best" in state:
        state["best"] = [
            copy
            | {
                "data": convert_model(copy["data"]),
                "private": each_of(copy["private"], private.get),
            }
            for copy in state["best"]
        ]
    if len(state.get("optimizers", ())) == len(optimizers):  # `restore` refuses any other number.
        state["optimizers"] = list(map(of_optimizer, state["optimizers"], optimizers))
    return state
