"""The outer optimizer of `auto`: Nesterov momentum, with each matrix's step spread more evenly.

A layer's mean update is mostly a few directions in which the clients pull against each other. The
rest, where the learning is, hardly moves. Evening out the singular values, as Shampoo (arXiv
1802.09568) and Muon do for gradients, moves length from the first to the second. The step keeps
its length, so there is no rate to tune, and it is zero exactly when the mean update is.
"""

import math
from typing import Any

import torch
from torch import Tensor

from localsgd_common.model.layout import Layout

# Directions whose squared singular value is below this share of the largest are mostly noise, and
# are not raised to the level of the others.
NOISE_FLOOR = 1e-3
# Wider matrices are treated in blocks, which keeps the cost linear in the size of the model.
BLOCK_ROWS = 128
# One round that blows up may not move the model further than this many times the last round did.
MAX_GROWTH = 4.0


def whiten_(matrix: Tensor) -> None:
    """Even out the singular values of each block in place, keeping the block's norm."""
    wide = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
    if len(wide) < 2:
        return
    for block in wide.tensor_split(math.ceil(len(wide) / BLOCK_ROWS)):
        length = float(torch.linalg.vector_norm(block))
        if not 0 < length < math.inf:
            continue
        unit = block / length
        squares, directions = torch.linalg.eigh((unit @ unit.T).double())
        gains = (squares + NOISE_FLOOR * squares[-1]).rsqrt()
        gains *= length / (gains.square() @ squares).sqrt()
        block.copy_(((directions * gains) @ directions.T).to(unit.dtype) @ unit)


class Whitened(torch.optim.Optimizer):
    """v = βv + Δ, then x += η·whiten(Δ + βv). With β = 0 it is plain averaging, x += ηΔ."""

    def __init__(self, parameters: list[Tensor], layout: Layout) -> None:
        super().__init__(parameters, {"lr": 1.0, "momentum": 0.0})
        self._layout = layout

    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        (parameters,) = group["params"]
        state, step, momentum = self.state[parameters], parameters.grad, group["momentum"]
        if not state:
            state.update(velocity=torch.zeros_like(parameters), length=0.0)
        length, limit = float(torch.linalg.vector_norm(step)), MAX_GROWTH * state["length"]
        if 0 < limit < length:
            step *= limit / length
            length = limit
        state["length"] = length
        state["velocity"].mul_(momentum).add_(step)
        if momentum:
            step.add_(state["velocity"], alpha=momentum)
            for tensor in self._layout.split(step):
                if tensor.dim() > 1 and tensor.numel():
                    whiten_(tensor.flatten(1))
        parameters.sub_(step, alpha=group["lr"])
