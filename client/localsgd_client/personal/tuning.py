"""Fine-tuning in place, with a way back to the global weights."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from localsgd_client.model.modes import in_mode
from localsgd_client.personal.batches import endless
from localsgd_client.personal.held_out import Loss, call_loss, same_randomness
from localsgd_common.errors import ModelError, SettingsError


class Snapshot:
    """A copy of some tensors in host memory."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._pairs = [(each.detach(), each.detach().to("cpu", copy=True)) for each in tensors]

    def retake(self) -> None:
        for tensor, saved in self._pairs:
            saved.copy_(tensor)

    def restore(self) -> None:
        for tensor, saved in self._pairs:
            tensor.copy_(saved)

    def restore_halfway(self) -> None:
        for tensor, saved in self._pairs:
            tensor.lerp_(saved.to(tensor.device), 0.5)


class Tuner:
    """Only trainable parameters change. Buffers, such as BatchNorm's statistics, stay global."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.parameters = [each for each in model.parameters() if each.requires_grad]
        if not self.parameters:
            raise ModelError("the model has no trainable parameters to personalize")
        self.biases = [each for each in self.parameters if each.dim() < 2]
        """With the scales of normalisation layers."""
        self.device = self.parameters[0].device
        self.global_weights = Snapshot(self.parameters)
        # Large integer buffers are quantised weights, which no forward pass changes.
        buffers = (each for each in model.buffers() if each.is_floating_point() or not each.dim())
        self.global_buffers = Snapshot(each for each in buffers if not each.is_inference())

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        """Put back modes, gradients and buffers; and after an error, the weights too."""
        gradients = [each.grad for each in self.parameters]
        with in_mode(self._model, training=True):
            try:
                yield
            except BaseException:
                self.global_weights.restore()
                raise
            finally:
                self.global_buffers.restore()
                for parameter, gradient in zip(self.parameters, gradients, strict=True):
                    parameter.grad = gradient

    @torch.enable_grad()
    def tune(
        self, loss: Loss, batches: Iterable[Any], steps: int, rate: float, only_biases: bool
    ) -> bool:
        """Fine-tune from the global weights, and return whether the gradients stayed finite.

        This is SGD whose first step moves the weights by the share `rate` of their length,
        whatever the scale of the loss. The rate falls to zero, which ends the batches' noise.
        """
        self.global_weights.restore()
        for module in self._model.modules():
            if getattr(module, "track_running_stats", False):
                module.eval()
        tuned = self.biases if only_biases else self.parameters
        length, squares = _norm(self.parameters) or 1.0, 0.0
        with same_randomness(self.device):
            for step, batch in enumerate(itertools.islice(endless(batches), steps)):
                self._backward(loss, batch)
                gradients = [(each, each.grad) for each in tuned if each.grad is not None]
                norm = _norm(gradient for _, gradient in gradients)
                if not math.isfinite(norm):
                    return False
                squares += norm**2
                if norm:
                    size = rate * (1 - step / steps) * length / math.sqrt(squares / (step + 1))
                    for parameter, gradient in gradients:
                        parameter.detach().add_(gradient, alpha=-size)
        self.global_buffers.restore()
        return True

    def _backward(self, loss: Loss, batch: Any) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        value = call_loss(loss, self._model, batch, self.device)
        if not value.requires_grad:
            raise SettingsError("`loss` must be differentiable in the model's trainable parameters")
        value.mean().backward()


def _norm(tensors: Iterable[Tensor]) -> float:
    """Return the length of all together. Squares of 16-bit values are summed in 32 bits."""
    dense = (each.coalesce().values() if each.is_sparse else each.detach() for each in tensors)
    norms = [each.norm(dtype=torch.promote_types(each.dtype, torch.float32)) for each in dense]
    return math.hypot(*map(float, norms))
