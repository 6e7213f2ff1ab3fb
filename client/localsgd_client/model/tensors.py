"""Finds a model's tensors under the names of its `state_dict`, and refuses what cannot travel."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from localsgd_client.model.quantised import KEEP_BASE_LOCAL, is_dense, quantised_keys, stand_in
from localsgd_client.model.sharded import is_sharded, local
from localsgd_common.errors import ModelError, SettingsError

KEEP_PRIVATE = "list it in `private` to keep it on this client"
_OTHER_SHARDS = {"_fsdp_flattened": "FSDP1", "_is_flat_param": "FSDP1", "ds_id": "DeepSpeed"}


@dataclass
class Entry:
    """One tensor. It is looked up in its module on each use, because modules replace buffers."""

    store: dict[str, Any]
    key: str
    names: list[str] = field(default_factory=list)
    """Sorted. A tied tensor has several."""
    quantised: bool = False
    """It is a fixed part of a quantised layer."""
    replaced: bool = False
    """PEFT trains a copy in its place. A new head's random values then play no part."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = self.store[self.key]
        return tensor

    @property
    def frozen(self) -> bool:
        return isinstance(self.tensor, nn.Parameter) and not self.tensor.requires_grad

    def refusal(self, fault: str) -> ModelError:
        """Return the error for a tensor that cannot travel, with the remedy."""
        remedy = KEEP_BASE_LOCAL if self.quantised else KEEP_PRIVATE
        return ModelError(f"`{self.name}` {fault}; {remedy}")


def find_tensors(
    model: nn.Module, patterns: Sequence[str], frozen_stay: bool = False
) -> tuple[list[Entry], list[Entry]]:
    """Return the tensors to share, and those that match a private pattern under any name."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"`model` must be a torch.nn.Module, not {type(model).__name__}")
    entries, strays = _collect(model)
    hidden = _match(patterns, [*(n for entry in entries for n in entry.names), *strays])
    shared = [entry for entry in entries if hidden.isdisjoint(entry.names)]
    private = [entry for entry in entries if not hidden.isdisjoint(entry.names)]
    for name in sorted(strays.keys() - hidden):
        stray = strays[name]
        if not (stray.quantised and frozen_stay):
            raise stray.refusal("is no parameter or buffer, so it has no average")
        shared.append(stray)
    for entry in shared:
        if entry.quantised and frozen_stay:
            entry.store = {entry.key: stand_in(entry.tensor)}
        _require_dense(entry)
    _require_apart(shared, private)
    return shared, private


def _collect(model: nn.Module) -> tuple[list[Entry], dict[str, Entry]]:
    """Return the parameters and buffers, and by name whatever else the `state_dict` holds."""
    modules = list(_walk(model, "", "", replaced=False))
    entries: dict[int, Entry] = {}
    found = []
    for path, name, module, replaced in modules:
        fixed = quantised_keys(module)
        for store in (module._parameters, module._buffers):
            for key, tensor in store.items():
                if tensor is not None and key not in module._non_persistent_buffers_set:
                    _require_whole(name + key, tensor)
                    new = Entry(store, key, quantised=key in fixed, replaced=replaced)
                    entry = entries.setdefault(id(tensor), new)
                    entry.replaced &= replaced
                    found.append((path + key, name + key, entry))
    state, paths = model.state_dict(keep_vars=True), {path for path, _, _ in found}
    layers = tuple(path for path, _, module, _ in modules if quantised_keys(module))
    strays = {}
    for path, value in state.items():
        if path not in paths and id(value) in entries:  # A hook has renamed it.
            entries[id(value)].names.append(_unwrapped(path, model))
        elif path not in paths:
            name = _unwrapped(path, model)
            is_scale = isinstance(value, Tensor) and path.startswith(layers)
            strays[name] = Entry({name: value}, name, [name], quantised=is_scale)
    renamed = {id(entry) for entry in entries.values() if entry.names}
    for path, name, entry in found:
        if path in state or id(entry) not in renamed:
            entry.names.append(name)
    for entry in entries.values():
        entry.names.sort()
    return list(entries.values()), strays


def _walk(
    module: nn.Module, path: str, name: str, replaced: bool
) -> Iterator[tuple[str, str, nn.Module, bool]]:
    """Yield each module with its path, its name without what wrappers add, and `Entry.replaced`."""
    yield path, name, module, replaced
    for key, child in module._modules.items():
        if child is not None:
            copied = key == "original_module" and bool(module._modules.get("modules_to_save"))
            yield from _walk(child, f"{path}{key}.", name + _step(module, key), replaced or copied)


def _step(module: nn.Module, key: str) -> str:
    """Return what a child adds to a name: nothing, if `module` is only a wrapper around it."""
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    opacus = any(kind.__module__.startswith("opacus.") for kind in type(module).__mro__)
    wrapped = (key == "module" and (parallel or opacus)) or (key == "_module" and opacus)
    return "" if wrapped or key == "_orig_mod" else f"{key}."


def _unwrapped(path: str, module: nn.Module) -> str:
    key, _, rest = path.partition(".")
    child = module._modules.get(key)
    return path if child is None or not rest else _step(module, key) + _unwrapped(rest, child)


def _match(patterns: Sequence[str], names: list[str]) -> set[str]:
    """A pattern that matches nothing is a mistake, and what it was meant to hide would leak."""
    matched: set[str] = set()
    for pattern in patterns:
        if not (matches := {name for name in names if fnmatchcase(name, pattern)}):
            modules = {name.rpartition(".")[0] + ".*" for name in names}
            nearest = difflib.get_close_matches(pattern, [*modules, *names], 1, 0.4)
            hint = f"did you mean `{nearest[0]}`?" if nearest else f"its names are like {names[:3]}"
            raise SettingsError(f"the private pattern `{pattern}` matches no tensor; {hint}")
        matched |= matches
    return matched


def _require_whole(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ModelError(f"`{name}` is lazy and has no shape yet; run one batch before joining")
    for mark, library in _OTHER_SHARDS.items():
        if hasattr(tensor, mark):
            raise ModelError(f"`{name}` is sharded by {library}; use FSDP2's `fully_shard`, or DDP")
    if tensor.is_meta:
        raise ModelError(f"`{name}` is on the meta device and has no values; load them first")


def _require_dense(entry: Entry) -> None:
    if not is_dense(tensor := local(entry.tensor)):
        if is_sharded(entry.tensor):
            raise ModelError(f"`{entry.name}` is a {type(tensor).__name__}, and cannot be sharded")
        kind = type(tensor).__name__ if tensor.layout == torch.strided else tensor.layout
        raise entry.refusal(f"is {kind}, and only dense tensors travel")


def _require_apart(shared: list[Entry], private: list[Entry]) -> None:
    """Two tensors on one memory would be corrected twice, or carry private values out."""
    spans = []
    for entries, is_private in ((shared, False), (private, True)):
        for entry in entries:
            tensor, trains = local(entry.tensor), entry.tensor.requires_grad
            if is_dense(tensor) and tensor.numel():
                last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
                # On MPS a storage's address is only a handle, so two storages cannot be compared.
                storage = 0 if tensor.is_cpu else tensor.untyped_storage().data_ptr()
                start, space = tensor.data_ptr(), f"{tensor.device} {storage}"
                stop = start + (last + 1) * tensor.element_size()
                spans.append((space, start, stop, entry.name, is_private, trains))
    reach = ("", 0, "", False, False)  # Of the tensor that ends furthest so far.
    for space, start, stop, name, is_private, trains in sorted(spans):
        overlaps = space == reach[0] and start < reach[1]
        if overlaps and (is_private != reach[3] or (not is_private and (trains or reach[4]))):
            raise ModelError(
                f"`{reach[2]}` and `{name}` are different tensors on the same memory; tie them by "
                "assigning one Parameter to both, or clone one"
            )
        if not overlaps or stop > reach[1]:
            reach = (space, stop, name, is_private, trains)
