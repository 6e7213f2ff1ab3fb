"""What training changes on a client and never sends: optimizer state and private tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from localsgd_client.model.tensors import Entry
from localsgd_client.training.master_weights import master_keys, masters_following, refresh_masters
from localsgd_client.training.optimizers import drop_momentum, held_parameters
from localsgd_common.errors import ModelError, StorageError

Values = dict[str, Tensor]

# Scripts and schedulers set these. Whatever else changes in a group is the optimizer's own doing.
_SET_BY_SCRIPTS = {"params", "lr", "initial_lr", "momentum", "betas", "weight_decay", "eps"}


class LocalState:
    """No global model can mend private tensors, so a few rounds of them are kept to go back to."""

    def __init__(self, optimizers: Sequence[Optimizer], private: Sequence[Entry]) -> None:
        self.optimizers = optimizers
        self._private = {entry.name: entry for entry in private}
        self._trained = {entry.name for entry in private if not entry.frozen}
        self._marks: dict[int, Values] = {}
        """The private tensors that went with the global model of each round, oldest first."""
        self._counted: dict[int, int] = {}
        """For each mark, how many of the site's steps had counted by then."""
        self._first_groups = [[_plain(group) for group in each.param_groups] for each in optimizers]

    @property
    def private(self) -> Values:
        """The private tensors that training has changed, as the last mark found them."""
        return next(reversed(self._marks.values()), {})

    def mark(self, round: int = 0, sound_round: int = 0, counted_steps: int = 0) -> None:
        """Remember the private tensors as those of `round`, and forget those no longer needed."""
        earlier = [each for each in self._marks if each < round]
        kept = {*earlier[-1:], *_nearest(earlier, sound_round)}
        self._marks = {each: self._marks[each] for each in sorted(kept)}
        self._marks[round] = self.copy_private()
        self._counted = {each: steps for each, steps in self._counted.items() if each in kept}
        self._counted[round] = counted_steps

    def follow_rollback(self, round: int, counted_steps: int) -> int | None:
        """Go to the mark with the steps that still count. Return its round if it has others.

        Rounds alone cannot tell, since the run may have used them again while the site was away.
        """
        counted = {each: self._counted.get(each, 0) for each in self._marks}
        most = max((steps for steps in counted.values() if steps <= counted_steps), default=None)
        fitting = [each for each in counted if counted[each] == most]
        [last] = _nearest(fitting or list(counted)[:1] or [round], round)
        self._marks = {each: values for each, values in self._marks.items() if each <= last}
        self.roll_back(last)
        is_off = self.private and self._counted.get(last, counted_steps) != counted_steps
        return last if is_off else None

    def copy_private(self) -> Values:
        """Return the private tensors that training has changed, as they are now."""
        self._trained.update(name for name, entry in self._private.items() if not entry.frozen)
        return {
            name: self._private[name].tensor.detach().to("cpu", copy=True) for name in self._trained
        }

    def return_to(self, round: int) -> None:
        """If the model of `round` has come before, undo the steps since, which did not count."""
        if values := self._marks.get(round):
            self.load_private(values)

    def roll_back(self, round: int = 0) -> None:
        """Forget training that diverged: reset the optimizers, and go to the mark of `round`."""
        for optimizer, groups in zip(self.optimizers, self._first_groups, strict=True):
            _reset(getattr(optimizer, "optim", optimizer))  # ZeRO keeps its shard in `optim`.
            for group, first in zip(optimizer.param_groups, groups, strict=False):
                group.update(first)
        for each in _nearest(list(self._marks), round):
            self.load_private(self._marks[each])

    def drop_momentum(self) -> None:
        drop_momentum(self.optimizers, (entry.tensor for entry in self._private.values()))

    def load_private(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            if name not in self._private or self._private[name].tensor.shape != value.shape:
                raise ModelError(
                    f"the saved private tensor `{name}`, of shape {tuple(value.shape)}, is not "
                    "among this model's private tensors"
                )
        with torch.inference_mode():  # A tensor made in this mode can be written only in it.
            for name, value in values.items():
                self._private[name].tensor.copy_(value)
        self._trained.update(values)

    def require_saveable(self) -> None:
        if any(hasattr(optimizer, "consolidate_state_dict") for optimizer in self.optimizers):
            raise ModelError("`state_dir` cannot keep an optimizer whose state is sharded")

    def state(self, with_optimizers: bool) -> dict[str, Any]:
        state: dict[str, Any] = {"private": self.private, "marks": self._marks}
        state["counted"] = self._counted
        if with_optimizers:
            pairs = zip(self.optimizers, self._first_groups, strict=True)
            state["optimizers"] = [_optimizer_state(*pair) for pair in pairs]
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        with masters_following(self.optimizers, has_stepped=False):
            self.load_private(state["private"])
        if "optimizers" in state:
            self._restore_optimizers(state["optimizers"])
        self._marks = state.get("marks", self._marks)
        self._counted = state.get("counted", self._counted)

    def _restore_optimizers(self, states: list[dict[str, Any]]) -> None:
        theirs = [(saved["kind"], saved["shapes"]) for saved in states]
        if theirs != [_identity(optimizer) for optimizer in self.optimizers]:
            raise StorageError(
                "the state in `state_dir` belongs to another optimizer; use that one again, or "
                "another folder with `private_from` set to this one"
            )
        for optimizer, saved in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})
            refresh_masters(optimizer, saved.get("masters", ()))
            for group, changed in zip(
                optimizer.param_groups, saved.get("groups", ()), strict=False
            ):
                group.update(changed)


def _nearest(rounds: list[int], wanted: int) -> list[int]:
    """Return the last of `rounds` up to `wanted`, or else the first; nothing if there are none."""
    return [each for each in rounds if each <= wanted][-1:] or rounds[:1]


def _identity(optimizer: Optimizer) -> tuple[str, list[list[int]]]:
    return type(optimizer).__name__, [list(each.shape) for each in held_parameters(optimizer)]


def _plain(group: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in group.items()
        if key not in _SET_BY_SCRIPTS and isinstance(value, int | float)
    }


def _optimizer_state(optimizer: Optimizer, first_groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Return all but the settings, which the script may have changed on purpose by its restart.

    Prodigy and D-Adaptation keep running estimates in their groups, beside the settings.
    """
    groups = [
        {key: value for key, value in _plain(group).items() if first.get(key) != value}
        for group, first in zip(optimizer.param_groups, first_groups, strict=False)
    ]
    kind, shapes = _identity(optimizer)
    state, masters = optimizer.state_dict()["state"], master_keys(optimizer)
    return {"kind": kind, "shapes": shapes, "state": state, "groups": groups, "masters": masters}


def _reset(optimizer: Optimizer) -> None:
    if isinstance(optimizer, torch.optim.Adagrad):
        # Some versions make its state in `__init__` alone.
        for state in optimizer.state.values():
            state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])
    else:
        optimizer.state.clear()
