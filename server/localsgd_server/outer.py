"""The coordinator's optimizers, whose gradient is minus the mean update."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from localsgd_common.algorithms import Algorithm
from localsgd_common.layout import Layout
from localsgd_server.whitening import Whitened

OuterFactory = Callable[[list[Tensor]], torch.optim.Optimizer]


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
                state["m"].lerp_(parameter.grad, 1 - group["momentum"])
                square = parameter.grad.square_()
                if self.yogi:
                    state["v"].addcmul_(square, (square - state["v"]).sign_(), value=1 - self.BETA2)
                else:
                    state["v"].lerp_(square, 1 - self.BETA2)
                scale = torch.sqrt(state["v"], out=square).add_(self.TAU)
                parameter.addcdiv_(state["m"], scale, value=-group["lr"])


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
