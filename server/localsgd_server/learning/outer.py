"""The coordinator's optimizers, whose gradient is minus the mean update."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from localsgd_common.model.framing import PIECE_VALUES
from localsgd_common.model.layout import Layout
from localsgd_common.settings.algorithms import Algorithm
from localsgd_server.learning.whitened import Whitened

OuterFactory = Callable[[list[Tensor]], torch.optim.Optimizer | Whitened]


class Adaptive(torch.optim.Optimizer):
    """FedAdam and FedYogi: Algorithm 2 of Reddi et al., arXiv 2003.00295.

    m = β₁m + (1 − β₁)g, then x −= η·m/(√v + τ). v starts at τ², and moves by (1 − β₂)(g² − v) for
    Adam or by (1 − β₂)g²·sign(g² − v) for Yogi. Unlike `torch.optim.Adam`, it corrects no bias.
    """

    BETA2 = 0.99
    TAU = 1e-3

    def __init__(self, parameters: list[Tensor], lr: float, momentum: float, yogi: bool) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum})
        self.yogi = yogi

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["m"] = torch.zeros_like(parameter)
                    state["v"] = torch.full_like(parameter, self.TAU**2)
                vectors = parameter, parameter.grad, state["m"], state["v"]
                # Piece by piece, every pass after the first finds its values in the cache.
                for pieces in zip(*(each.split(PIECE_VALUES) for each in vectors), strict=True):
                    self._update(group, *pieces)

    def _update(self, group: dict[str, Any], x: Tensor, g: Tensor, m: Tensor, v: Tensor) -> None:
        m.lerp_(g, 1 - group["momentum"])
        square = g.square_()
        if self.yogi:
            v.addcmul_(square, (square - v).sign_(), value=1 - self.BETA2)
        else:
            v.lerp_(square, 1 - self.BETA2)
        x.addcdiv_(m, torch.sqrt(v, out=square).add_(self.TAU), value=-group["lr"])


def choose_outer(algorithm: Algorithm, layout: Layout) -> OuterFactory | None:
    if algorithm.tuned:
        return lambda parameters: Whitened(parameters, layout)
    lr, momentum = algorithm.outer_lr, algorithm.outer_momentum
    if algorithm.outer in ("adam", "yogi"):
        return lambda parameters: Adaptive(parameters, lr, momentum, algorithm.outer == "yogi")
    if algorithm.outer in ("momentum", "nesterov"):
        nesterov = algorithm.outer == "nesterov" and momentum > 0
        # `foreach` lets Nesterov work in place, without another copy of the model.
        return lambda parameters: torch.optim.SGD(
            parameters, lr, momentum, nesterov=nesterov, foreach=True
        )
    return None
