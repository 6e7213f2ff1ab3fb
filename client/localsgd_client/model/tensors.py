"""Finds a model's tensors under the names of its `state_dict`, and refuses what cannot travel."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from localsgd_common.errors import ModelError, SettingsError

KEEP_PRIVATE = "list it in `private` to keep it on this client"


@dataclass
class Entry:
    """One tensor. It is looked up in its module on each use, because modules replace buffers."""

    store: dict[str, Any]
    key: str
    names: list[str] = field(default_factory=list)
    """Sorted. A tied tensor has several."""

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


def find_tensors(model: nn.Module, patterns: Sequence[str]) -> tuple[list[Entry], list[Entry]]:
    """Return the tensors to share, and those that match a private pattern under any name."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"`model` must be a torch.nn.Module, not {type(model).__name__}")
    found = list(_walk(model, "", ""))
    for _, name, store, key in found:
        _require_whole(name, store[key])
    entries = {id(store[key]): Entry(store, key) for _, _, store, key in found}
    names = {path: name for path, name, _, _ in found}
    strays = []
    for path, value in model.state_dict(keep_vars=True).items():
        if path not in names and id(value) in entries:  # A hook has renamed it.
            entries[id(value)].names.append(_unwrapped(path, model))
        elif path not in names:
            strays.append(_unwrapped(path, model))
        names.pop(path, None)
    renamed = {identity for identity, entry in entries.items() if entry.names}
    for path, name, store, key in found:
        if path not in names or id(store[key]) not in renamed:
            entries[id(store[key])].names.append(name)

    hidden = _match(patterns, [*(n for entry in entries.values() for n in entry.names), *strays])
    for name in sorted(set(strays) - hidden):
        raise ModelError(
            f"`{name}` is no parameter or buffer, so it has no average; {KEEP_PRIVATE}"
        )
    shared: list[Entry] = []
    private: list[Entry] = []
    for entry in entries.values():
        entry.names.sort()
        (shared if hidden.isdisjoint(entry.names) else private).append(entry)
    for entry in shared:
        _require_dense(entry.name, entry.tensor)
    _require_apart(shared, private)
    return shared, private


def _walk(module: nn.Module, path: str, name: str) -> Iterator[tuple[str, str, Any, str]]:
    """Yield each tensor's path, its name without what wrappers add, and where it is kept."""
    for store in (module._parameters, module._buffers):
        for key, tensor in store.items():
            if tensor is not None and key not in module._non_persistent_buffers_set:
                yield path + key, name + key, store, key
    for key, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{path}{key}.", name + _step(module, key))


def _step(module: nn.Module, key: str) -> str:
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return "" if key == "_orig_mod" or (parallel and key == "module") else f"{key}."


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
    # These are the marks of DTensor, of the first FSDP, and of DeepSpeed's ZeRO-3.
    if any(
        hasattr(tensor, m) for m in ("device_mesh", "_fsdp_flattened", "_is_flat_param", "ds_id")
    ):
        raise ModelError(f"`{name}` is sharded; each rank must hold the whole model, as under DDP")
    if tensor.is_meta:
        raise ModelError(f"`{name}` is on the meta device and has no values; load them first")


def _is_dense(tensor: Tensor) -> bool:
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (wraps_others or tensor.is_nested)


def _require_dense(name: str, tensor: Tensor) -> None:
    if not _is_dense(tensor):
        kind = type(tensor).__name__ if tensor.layout == torch.strided else tensor.layout
        raise ModelError(f"`{name}` is {kind}, and only dense tensors travel; {KEEP_PRIVATE}")


def _require_apart(shared: list[Entry], private: list[Entry]) -> None:
    """Two tensors on one memory would be corrected twice, or carry private values out."""
    spans = []
    for entries, is_private in ((shared, False), (private, True)):
        for entry in entries:
            tensor = entry.tensor
            if _is_dense(tensor) and tensor.numel():
                last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
                start, device = tensor.data_ptr(), str(tensor.device)
                stop = start + (last + 1) * tensor.element_size()
                spans.append((device, start, stop, entry.name, is_private, tensor.requires_grad))
    reach = ("", 0, "", False, False)  # Of the tensor that ends furthest so far.
    for device, start, stop, name, is_private, trains in sorted(spans):
        overlaps = device == reach[0] and start < reach[1]
        if overlaps and (is_private != reach[3] or (not is_private and (trains or reach[4]))):
            raise ModelError(
                f"`{reach[2]}` and `{name}` are different tensors on the same memory; tie them by "
                "assigning one Parameter to both, or clone one"
            )
        if not overlaps or stop > reach[1]:
            reach = (device, stop, name, is_private, trains)
