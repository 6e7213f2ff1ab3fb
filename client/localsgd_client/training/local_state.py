"""What training changes on a client and never sends: optimizer state and private tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from localsgd_client.model.tensors import Entry
from localsgd_common.errors import ModelError, StorageError


class LocalState:
    def __init__(self, optimizers: Sequence[Optimizer], private: Sequence[Entry]) -> None:
        self.optimizers = optimizers
        self._private = [entry for entry in private if not entry.frozen]
        self._marked: list[Tensor] = []

    def mark(self) -> None:
        """Remember the private tensors, because no global model can mend them."""
        self._marked.clear()
        self._marked += [entry.tensor.detach().clone() for entry in self._private]

    @torch.no_grad()
    def roll_back(self) -> None:
        """Forget a round that diverged."""
        for optimizer in self.optimizers:
            _reset(getattr(optimizer, "optim", optimizer))  # ZeRO keeps its shard in `optim`.
        for entry, value in zip(self._private, self._marked, strict=False):
            entry.tensor.copy_(value)

    def require_saveable(self) -> None:
        if any(hasattr(optimizer, "consolidate_state_dict") for optimizer in self.optimizers):
            raise ModelError("`state_dir` cannot keep an optimizer whose state is sharded")

    def state(self) -> dict[str, Any]:
        return {
            "optimizers": [_without_settings(optimizer) for optimizer in self.optimizers],
            "private": {entry.name: entry.tensor.detach() for entry in self._private},
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        try:
            for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
                fresh = _without_settings(optimizer)
                if any(saved[key] != fresh[key] for key in ("kind", "shapes")):
                    raise ValueError
                optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})
            for entry in self._private:
                if state["private"][entry.name].shape != entry.tensor.shape:
                    raise ValueError
                entry.tensor.copy_(state["private"][entry.name])
        except (KeyError, ValueError):
            raise StorageError(
                "the state in `state_dir` belongs to another optimizer or other private tensors; "
                "use those again, or another folder"
            ) from None


def _without_settings(optimizer: Optimizer) -> dict[str, Any]:
    """Rates are left to the user's code, which may have lowered one or restarted a scheduler."""
    shapes = [list(p.shape) for group in optimizer.param_groups for p in group["params"]]
    state = optimizer.state_dict()["state"]
    return {"kind": type(optimizer).__name__, "shapes": shapes, "state": state}


def _reset(optimizer: Optimizer) -> None:
    if isinstance(optimizer, torch.optim.Adagrad):
        # Some versions make its state in `__init__` alone.
        for state in optimizer.state.values():
            state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])
    else:
        optimizer.state.clear()
