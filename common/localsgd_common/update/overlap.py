"""The rules of `overlap`, which real and simulated sites share.

A site that has sent its update goes straight on with the next round's steps, from weights s to y.
There it waits for the model x that its update went into, and sets y ← y + (x − s). That is its
update for the next round, so it sends it and goes on again. The merge is always at that step, and
so the result does not depend on timing.

In Delayed Gradient Averaging (Zhu et al., 2021), s is the weights that were sent. With unlike data
those are mostly drift, and a round from there gains half as much. So s is a forecast of x.

To the coordinator this is an ordinary site that answers quickly. Any steps ahead that do not
`follow` from the model that comes are dropped, and the site begins that round in the ordinary way.
"""

import copy

import torch
from torch import Tensor

from localsgd_common.model.layout import BUFFER, FROZEN, Layout, Slot
from localsgd_protos import training_pb2 as pb

NEXT_FIELDS = ("local_steps", "local_epochs", "seconds", "config")
"""What a plan says in advance of the next round."""


def plan_ahead(plan: pb.Plan) -> pb.Plan | None:
    """Return the plan of the steps to take while the update for `plan` travels, if any are."""
    if not plan.HasField("next") or plan.round >= plan.rounds:
        return None
    ahead = copy.copy(plan)
    ahead.round += 1
    ahead.epochs_before += plan.local_epochs
    ahead.steps_before += 0 if plan.local_epochs or plan.seconds else plan.local_steps
    for name in NEXT_FIELDS:
        setattr(ahead, name, getattr(plan.next, name))
    return ahead


def follow(ahead: pb.Plan, start: pb.Start) -> bool:
    """Whether steps that were taken under the plan `ahead` are still of use after `start`."""
    plan = start.plan
    return (
        plan.task in (pb.Plan.TRAIN, pb.Plan.EVALUATE)
        and (plan.round, plan.rollbacks) == (ahead.round, ahead.rollbacks)
        and start.counted_round == ahead.round - 1
        and all(getattr(plan, name) == getattr(ahead, name) for name in NEXT_FIELDS)
    )


class Lead:
    """The point from which a site steps ahead. Each argument of type Tensor is a layout's bytes."""

    def __init__(
        self, layout: Layout, plan: pb.Plan, sent: Tensor, model: Tensor, last: "Lead | None"
    ) -> None:
        """`sent` is the update from `model`, and becomes `start`. `last` is the lead before."""
        self.plan, self.start, self._layout = plan, sent, layout
        forecast, guess = plan.forecast, layout.parameter_vector(sent)
        self._model: Tensor = layout.parameter_vector(model).clone()
        self._change: Tensor = guess - self._model
        torch.add(self._model, self._change, alpha=forecast.change, out=guess)
        if last:  # It is used up, so its memory can be worked in.
            guess.add_(last._change, alpha=forecast.last_change)
            guess.sub_(last._model.sub_(self._model), alpha=forecast.last_step)
        if not layout.uniform:
            for slot, values in zip(layout.parameters, layout.split(guess), strict=True):
                slot.view(sent).copy_(values)
        for slot in filter(_is_statistic, layout.slots):
            slot.view(sent).copy_(slot.view(model))

    def merge(self, own: Tensor, model: Tensor) -> None:
        """Make `own` into `model` + (`own` − `start`).

        BatchNorm's statistics soon forget where they began, so they stay as they are.
        """
        for slot in self._layout.slots:
            if slot.kind == FROZEN or _is_statistic(slot):
                continue
            mine, before, new = slot.view(own), slot.view(self.start), slot.view(model)
            if slot.kind == BUFFER:
                mine.copy_(_merged_buffer(mine, before, new))
            elif slot.dtype.itemsize > 2:
                mine.sub_(before).add_(new)
            else:
                mine.copy_(mine.float().sub_(before).add_(new))


def _is_statistic(slot: Slot) -> bool:
    return slot.kind == BUFFER and slot.name.endswith(("running_mean", "running_var"))


def _merged_buffer(mine: Tensor, before: Tensor, new: Tensor) -> Tensor:
    """A buffer may be a flag, a mask that holds infinities, or a size that must stay positive."""
    moved = mine
    if mine.dtype is not torch.bool:
        moved = new + (mine - before)
        is_sound = moved.isfinite() & ((moved > 0) | (mine <= 0) | (new <= 0))
        moved = torch.where(is_sound, moved, mine)
    return torch.where(mine == before, new, moved)
