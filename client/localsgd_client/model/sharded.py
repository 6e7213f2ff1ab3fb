"""Recognises a model under FSDP2, of whose parameters each rank holds one shard.

Such a parameter is a DTensor: it has the whole tensor's shape, and wraps this rank's values. Torch
takes long to import these classes, so they are known here by their attributes.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from localsgd_common.errors import ModelError


class Cut(NamedTuple):
    """The part of a tensor that one rank holds. It may be empty."""

    dim: int
    start: int
    length: int

    def of(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.dim, self.start, self.length) if whole.dim() else whole


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """Return the values that this rank holds, as a plain tensor on the same memory."""
    return getattr(tensor, "_local_tensor", tensor)


def cut_of(tensor: Any) -> Cut:
    """Return where `local(tensor)` lies in the whole. Torch cuts as `Tensor.chunk` does."""
    if parts_of(tensor) == 1:
        return Cut(0, 0, len(tensor) if tensor.dim() else 1)
    mesh, dim = tensor.device_mesh, tensor.placements[-1].dim
    size = tensor.shape[dim]
    start = min(mesh.get_coordinate()[-1] * -(-size // mesh.shape[-1]), size)
    return Cut(dim, start, local(tensor).shape[dim])


def parts_of(tensor: Any) -> int:
    """Return into how many parts a tensor is cut."""
    is_cut = is_sharded(tensor) and tensor.placements[-1].is_shard()
    return int(tensor.device_mesh.shape[-1]) if is_cut else 1


def _has_one_cut(tensor: Any) -> bool:
    """Whether a DTensor is cut along the last dimension of its mesh at most, as by FSDP or HSDP."""
    *outer, last = (type(placement).__name__ for placement in tensor.placements)
    return last in ("Shard", "Replicate") and set(outer) <= {"Replicate"}


def fsdp_modules(model: nn.Module) -> list[Any]:
    """Return the modules that `fully_shard` was called on."""
    return [each for each in model.modules() if hasattr(each, "set_reshard_after_backward")]


def mesh_members(model: nn.Module) -> list[int]:
    """Return the ranks over which the model is sharded, if it is. Raise unless FSDP2 alone did it.

    A forward pass may have left whole parameters in the model, and this puts the shards back.
    """
    modules = fsdp_modules(model)
    for module in modules:
        module.reshard()
    managed = {id(parameter) for module in modules for parameter in module.parameters()}
    members: list[int] = []
    tensor: Any
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not is_sharded(tensor):
            continue
        if id(tensor) not in managed:
            raise ModelError(
                f"`{name}` is a DTensor outside any `fully_shard` module of this model; join with "
                "the outermost such module. Tensor parallelism is not supported"
            )
        own = sorted(tensor.device_mesh.mesh.flatten().tolist())
        members = members or own
        if own != members or not _has_one_cut(tensor):
            raise ModelError(
                f"`{name}` is placed as {tensor.placements} on the ranks {own}; of sharded models "
                "only FSDP2 and HSDP on one mesh can join, without tensor or expert parallelism"
            )
    return members
