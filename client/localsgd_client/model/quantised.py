"""Quantised frozen layers, which cannot travel and are compared between sites by a hash.

Their libraries keep scales outside the parameters, and repack weights and cast biases during a
forward pass. So they are hashed once, at `join`, and a stand-in takes their place in the layout.
"""

import torch
from torch import Tensor, nn

from localsgd_client.model.sharded import is_sharded
from localsgd_common.model.layout import DTYPES, digest

KEEP_BASE_LOCAL = 'a quantised base needs a run with the setting `frozen = "local"`'


def is_dense(tensor: Tensor) -> bool:
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (wraps_others or tensor.is_nested)


def quantised_keys(module: nn.Module) -> set[str]:
    """Return the keys of the module's own fixed tensors if it is a quantised layer, else none."""
    frozen = {k: p for k, p in module._parameters.items() if p is not None and not p.requires_grad}
    if "qweight" in module._buffers:  # GPTQ and AWQ keep the whole layer in buffers.
        return {*module._buffers, *frozen}
    packed = {
        key
        for key, parameter in frozen.items()
        if not is_sharded(parameter) and _is_packed(parameter)
    }
    return packed | ({"bias"} & frozen.keys()) if packed else set()


def stand_in(tensor: Tensor) -> nn.Parameter:
    """Return a small frozen tensor that is equal at two sites only if `tensor` is."""
    hashes = "".join(f"{each:016x}" for each in _digests(tensor))
    values = torch.frombuffer(bytearray.fromhex(hashes), dtype=torch.uint8)
    return nn.Parameter(values, requires_grad=False)


def _is_packed(parameter: Tensor) -> bool:
    if not is_dense(parameter):  # As in torchao and Quanto, which wrap the values and the scales.
        return hasattr(parameter, "__tensor_flatten__")
    if parameter.is_floating_point():  # bitsandbytes can store its 4-bit values in any dtype.
        return parameter.dtype not in DTYPES.values() or hasattr(parameter, "quant_state")
    return type(parameter) is not nn.Parameter


def _digests(tensor: Tensor) -> list[int]:
    if is_dense(tensor):
        return [digest(tensor)]
    inner, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
    return [each for name in inner for each in _digests(getattr(tensor, name))]
