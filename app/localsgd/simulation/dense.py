"""A quicker stepper for linear models and MLPs under plain SGD.

One matrix product both forms a layer's gradient and applies it, so no gradient is ever stored.
"""

import itertools
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from localsgd.simulation.batches import Batches
from localsgd.simulation.problem import Problem
from localsgd.simulation.stepper import (
    GroupRound,
    Stepper,
    is_stateless,
    stacked_views,
)
from localsgd_client.training.tally import Tally
from localsgd_common.model.layout import Layout

# A group's weights and batches should stay in the processor's cache from step to step.
_GROUP_BYTES = 4 << 20
_RELUS = (nn.ReLU, torch.relu, functional.relu, "relu")


@dataclass
class _Layer:
    weight: str
    bias: str | None
    relu: bool = False


class DenseStepper(Stepper):
    def __init__(
        self,
        problem: Problem,
        layout: Layout,
        layers: list[_Layer],
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        row_bytes: int,
    ) -> None:
        self._loss, self._layout, self._layers = problem.loss, layout, layers
        self.optimizer = optimizer
        groups = {id(each): group for group in optimizer.param_groups for each in group["params"]}
        named = {name: groups[id(each)] for name, each in model.named_parameters()}
        self._rates = {name: float(group["lr"]) for name, group in named.items()}
        self._decays = {name: float(group["weight_decay"]) for name, group in named.items()}
        batch_bytes = (problem.batch_size or 0) * row_bytes
        self.group_size = max(1, _GROUP_BYTES // (layout.nbytes + batch_bytes))

    @classmethod
    def for_problem(
        cls, problem: Problem, model: nn.Module, layout: Layout, batches: Batches
    ) -> Self | None:
        """Return None unless the model is a chain of Linear and ReLU under SGD at steady rates."""
        if problem.scheduler:
            return None
        inputs, targets = batches.sample
        optimizer = problem.optimizer(model)
        stepped = [group["lr"] > 0 for group in optimizer.param_groups for _ in group["params"]]
        layers = _find_layers(model, flat=inputs.dim() == 2)
        names = sorted(name for each in layers for name in (each.weight, each.bias) if name)
        plain = is_stateless(optimizer) and sum(stepped) == len(layout.slots)
        if not plain or names != [slot.name for slot in layout.parameters]:
            return None
        try:
            torch.func.vmap(problem.loss)(model(inputs).detach()[None], targets[None])
        except RuntimeError:  # The loss branches on its values.
            return None
        return cls(problem, layout, layers, model, optimizer, inputs[0].nbytes)

    def train(self, work: GroupRound) -> Tensor:
        starts = stacked_views(self._layout, work.weights)
        weights = {n: v.clone(memory_format=torch.contiguous_format) for n, v in starts.items()}
        shifts = {} if work.shift is None else stacked_views(self._layout, work.shift)
        wanted = work.mean_gradients is not None
        decays = {name: decay + work.proximal for name, decay in self._decays.items()}
        visited = {n: torch.zeros_like(w) for n, w in weights.items() if wanted and decays[n]}
        losses = []
        for step, (inputs, targets) in enumerate(work.batches):
            for name, total in visited.items():
                total += weights[name]
            spike = work.spikes.get(step)
            losses.append(self._step(weights, inputs.flatten(2), targets, work.proximal, spike))
            for name, shift in shifts.items():
                weights[name].sub_(shift, alpha=self._rates[name])
        if work.mean_gradients is not None:
            # The steps add up to the distance moved, which gives the gradients' sum.
            for name, mean in stacked_views(self._layout, work.mean_gradients).items():
                torch.sub(starts[name], weights[name], out=mean)
                mean /= self._rates[name] * work.steps
                if name in shifts:
                    mean -= shifts[name]
                if name in visited:
                    mean.sub_(visited[name], alpha=decays[name] / work.steps)
        for name, trained in weights.items():
            starts[name].copy_(trained)
        tally = Tally([self.optimizer])
        tally.add(work.steps)
        work.describe_all(tally)
        return torch.stack(losses).mean(0)

    def _step(
        self,
        weights: dict[str, Tensor],
        inputs: Tensor,
        targets: Tensor,
        proximal: float,
        spike: Tensor | None,
    ) -> Tensor:
        # Rows lie along the last axis, where there are enough of them to fill vector registers.
        values = [inputs.mT]
        for layer in self._layers:
            weight = weights[layer.weight]
            if weight.shape[1] == 1:  # BLAS is twice as quick with a lone vector on the right.
                output = torch.bmm(values[-1].mT, weight.mT).mT
            else:
                output = torch.bmm(weight, values[-1])
            if layer.bias:
                output += weights[layer.bias][:, :, None]
            values.append(output.relu_() if layer.relu else output)
        losses, slope = self._loss_and_slope(values[-1], targets)
        if spike is not None:
            slope = slope * spike[:, None, None]
        for index, layer in reversed(list(enumerate(self._layers))):
            if layer.relu:
                slope = torch.ops.aten.threshold_backward(slope, values[index + 1], 0)
            weight, rate = weights[layer.weight], self._rates[layer.weight]
            below = torch.bmm(weight.mT, slope) if index else slope
            kept = 1 - rate * (self._decays[layer.weight] + proximal)
            weight.baddbmm_(slope, values[index].mT, beta=kept, alpha=-rate)
            if layer.bias:
                rate = self._rates[layer.bias]
                kept = 1 - rate * (self._decays[layer.bias] + proximal)
                weights[layer.bias].mul_(kept).sub_(slope.sum(2), alpha=rate)
            slope = below
        return losses

    def _loss_and_slope(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Take outputs as clients × outputs × rows. Return the losses and their gradient."""
        if self._loss is functional.cross_entropy and targets.dim() == 2 and targets.min() >= 0:
            logs, labels = outputs.log_softmax(1), targets[:, None]
            losses = -logs.gather(1, labels).mean((1, 2))
            slope = logs.exp_().scatter_(1, labels, -1.0, reduce="add")
            return losses, slope.div_(targets.shape[1])
        if self._loss is functional.binary_cross_entropy_with_logits and targets.dim() == 3:
            losses = (functional.softplus(outputs) - outputs * targets.mT).mean((1, 2))
            return losses, outputs.sigmoid().sub_(targets.mT).div_(outputs[0].numel())
        outputs = outputs.detach().requires_grad_()
        losses = torch.func.vmap(self._loss)(outputs.mT, targets)
        return losses.detach(), torch.autograd.grad(losses.sum(), outputs)[0]


def _find_layers(model: nn.Module, flat: bool) -> list[_Layer]:
    """Return the chain of layers that the model runs, or none if it does anything else."""
    if any(module._forward_hooks or module._forward_pre_hooks for module in model.modules()):
        return []
    if type(model) is nn.Linear:
        return [_Layer("weight", None if model.bias is None else "bias")] if flat else []
    try:
        nodes = list(fx.Tracer().trace(model.train()).nodes)
    except Exception:  # Tracing runs the user's `forward` on stand-ins, so anything can go wrong.
        return []
    layers: list[_Layer] = []
    for previous, node in itertools.pairwise(nodes):
        module = model.get_submodule(node.target) if node.op == "call_module" else None
        operation = node.target if module is None else type(module)
        if node.args != (previous,):
            return []
        if type(module) is nn.Linear and flat:
            bias = None if module.bias is None else f"{node.target}.bias"
            layers.append(_Layer(f"{node.target}.weight", bias))
        elif type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
            flat = True
        elif operation in _RELUS and layers:
            layers[-1].relu = True
        elif node.op != "output":
            return []
    return layers
