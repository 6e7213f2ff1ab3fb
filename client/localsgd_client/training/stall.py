"""Notices a loop whose steps never reach the optimizer that joined."""

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from localsgd_client.model.sharded import local
from localsgd_client.training import forms
from localsgd_client.training.optimizers import held_parameters

# A loop may accumulate gradients over many batches, so a count alone proves little until it is
# huge. Weights that move while their optimizer stands still are proof at once.
MOST_TURNS = 10_000
FIRST_LOOK = {"batches": 32, "turns of the loop": 32, "epochs": 1}


class StallWatch:
    """Counts a loop's turns since the last step. Only a stalled loop pays for more than that."""

    def __init__(self, optimizers: Sequence[Optimizer], unit: str) -> None:
        self._optimizers = optimizers
        self._unit = unit
        self._first_look = FIRST_LOOK[unit]
        self._steps = -1
        self._turns = 0
        self._sums: list[float] = []

    def turn(self, steps: int) -> None:
        """The loop has gone round, and the site has taken `steps` in all."""
        if steps != self._steps:
            self._steps, self._turns = steps, 0
            return
        turns = self._turns = self._turns + 1
        if turns >= MOST_TURNS:
            raise forms.steps_unseen(turns, self._unit)
        if turns >= self._first_look and turns.bit_count() == 1:
            before, self._sums = self._sums, self._sum_weights()
            if turns > self._first_look and before != self._sums:
                raise forms.steps_unseen(turns, self._unit)

    @torch.no_grad()
    def _sum_weights(self) -> list[float]:
        *earlier, last = self._optimizers
        others = {id(each) for optimizer in earlier for each in held_parameters(optimizer)}
        own = [local(p) for p in held_parameters(last) if p.requires_grad and id(p) not in others]
        return [each.norm(1, dtype=_wide(each.dtype)).nan_to_num().item() for each in own]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
