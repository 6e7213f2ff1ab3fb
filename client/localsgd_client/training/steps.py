"""Hooks on the user's optimizers, which count their steps and correct their gradients."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from localsgd_client.model.weights import Weights
from localsgd_client.training.correction import GradientTerm
from localsgd_client.training.optimizers import held_parameters
from localsgd_client.training.tally import Tally
from localsgd_common.errors import ModelError

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Steps(Tally):
    """One round's steps. Those of the last optimizer count, and `after_step` follows each."""

    def __init__(
        self, optimizers: Sequence[Optimizer], weights: Weights, after_step: Callable[[], None]
    ) -> None:
        super().__init__(optimizers)
        self._weights = weights
        self._after_step = after_step
        self.before_step: Callable[[], None] = lambda: None
        """Called before each round's first step; and before all, once `announces_all` is set."""
        self.announces_all = False
        self._correction: GradientTerm | None = None
        self._depth = 0
        self.taken = 0
        """The calls in all rounds, whether or not they came to count."""
        self._scale: Tensor | None = None
        self.begin()
        for optimizer in optimizers:
            for hook in optimizer._optimizer_step_post_hooks.values():
                if isinstance(getattr(inspect.unwrap(hook), "__self__", None), Steps):
                    raise ModelError("this optimizer is already in a run; close that one first")
        # A compiled step must call these, not trace them.
        before, after = map(torch.compiler.disable, (self._before, self._after))
        self._handles = [each.register_step_pre_hook(before) for each in optimizers]
        self._handles += [each.register_step_post_hook(after) for each in optimizers]

    def begin(
        self, vector: Tensor | None = None, proximal: float = 0.0, sum_gradients: bool = False
    ) -> None:
        """Start a round in which gradient += `vector`, or += `proximal` · (weights − `vector`)."""
        self.reset()
        self._correcting = vector is not None or sum_gradients
        if self._correcting:
            self._correction = self._correction or GradientTerm(self._optimizers, self._weights)
            self._correction.begin(vector, proximal, sum_gradients)
        for optimizer in self._optimizers:
            if isinstance(optimizer, LBFGS):
                # It would take the jump to the average for curvature of the loss.
                optimizer.state.clear()

    def start_over(self) -> None:
        """Forget the round's steps, and keep its term."""
        self.reset()
        if self._correction:
            self._correction.forget_gradients()

    def mean_gradient(self) -> Tensor:
        assert self._correction is not None
        return self._correction.mean_gradient()

    def remove(self) -> None:
        is_stepping = any(map(_steps_under_way, self._optimizers))
        for handle in self._handles:
            # Torch is going through the hooks then, and raises if one goes missing.
            if is_stepping and (hooks := handle.hooks_dict_ref()) is not None:
                hooks[handle.id] = lambda *_: None
            else:
                handle.remove()
        self._correction = None

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Call | None:
        # Hooks fire again when a subclass calls its parent's `step`. The stack tells that from a
        # step that raised.
        self._depth = self._depth + 1 if self._depth and _steps_under_way(optimizer) > 1 else 1
        if self.announces_all or not self.calls:
            self.before_step()
        if self._depth > 1 or not self._correcting:
            return None
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._corrected(args[1], optimizer), *args[2:]), kwargs
        if kwargs.get("closure") is not None:
            return args, kwargs | {"closure": self._corrected(kwargs["closure"], optimizer)}
        self._correct(optimizer, first=True)
        return None

    def _corrected(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        """Backward runs inside a closure, so the correction must follow it there."""
        first_term: float | None = None

        def corrected() -> Any:
            nonlocal first_term
            loss = closure()
            self._correct(optimizer, first=first_term is None)
            searches = isinstance(optimizer, LBFGS) and loss is not None
            term = self._correction.loss(optimizer) if searches and self._correction else 0.0
            if first_term is None:
                # Only differences matter, so `step` can still return the user's own loss.
                first_term = term
            return loss + (term - first_term) if searches else loss

        return corrected

    def _correct(self, optimizer: Optimizer, *, first: bool) -> None:
        assert self._correction is not None
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            # A fused optimizer unscales by itself. Doing it here first keeps one correction for
            # all, and keeps it from overflowing in float16.
            for parameter in held_parameters(optimizer):
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device).reshape(()))
            self._scale, optimizer.grad_scale = scale, None  # type: ignore[attr-defined]
        self._correction.apply(optimizer, first=first, overflow=_overflow(optimizer))

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth and _steps_under_way(optimizer) > 1:
            return
        if self._scale is not None:
            optimizer.grad_scale, self._scale = self._scale, None  # type: ignore[attr-defined]
        if optimizer is not self._optimizers[-1]:
            return
        self.taken += 1
        self.add(overflow=_overflow(optimizer))
        self._after_step()


def _overflow(optimizer: Optimizer) -> Tensor | None:
    """A gradient scaler sets this on a fused optimizer, which skips the step if it is not 0."""
    found = getattr(optimizer, "found_inf", None)
    return found if isinstance(found, Tensor) else None


def _steps_under_way(optimizer: Optimizer) -> int:
    hooked = type(optimizer).step.__code__
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return sum(f.f_code is hooked and f.f_locals.get("self") is optimizer for f in frames)
