"""A client's control variate c_m, which `scaffold` and `scaffnew` share.

The client adds c − c_m to each gradient. That is right only while c is the weighted mean of the
c_m, so c_m changes only once the coordinator confirms that the change counted, and a client that
cannot follow says so, whereupon the coordinator rebuilds c.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from localsgd_common.model.layout import allocate
from localsgd_protos import training_pb2 as pb

CONTROLS = "controls"
"""The section that holds c on the way down, and the change to c_m on the way up."""


def _like(vector: Tensor) -> Tensor:
    """Return room for a copy. For a large one, this takes a quarter of the time of torch's own."""
    return allocate(vector.nbytes).view(vector.dtype)


@dataclass
class ControlVariate:
    own: Tensor | None = None
    """c_m, which follows the mean raw gradient of the rounds that counted."""
    round: int = 0
    """The round that `own` comes from."""
    pending: Tensor | None = None
    """What `own` becomes if `pending_round` counts. None in a lean round."""
    pending_round: int = 0
    lost: bool = False
    """The coordinator's c includes a c_m that this client does not have."""
    gain: float = 1.0
    """How far c_m moves towards this round's mean gradient."""

    def begin(self, start: pb.Start, mean: Tensor, pull: Callable[[], Tensor]) -> Tensor:
        """Settle the last round, and return this round's correction: its share of c − c_m.

        `mean` is c. `pull` gives the new global parameters minus the client's own, Δ − Δ_m.
        """
        included = start.HasField("control_round")
        if included and self.pending_round and start.control_round == self.pending_round:
            if self.pending is not None:
                self.own, self.round = self.pending, self.pending_round
            elif self.own is not None and start.plan.round == self.pending_round + 1:
                self.own.add_(pull(), alpha=start.plan.lean_scale)
                self.round = self.pending_round
        if included and start.control_round == 0:
            self.own, self.round = torch.zeros_like(mean), 0
        elif self.own is None:
            self.own = mean.clone()
        self.lost = included and start.control_round != self.round
        self.pending_round = start.plan.round if start.plan.task == pb.Plan.TRAIN else 0
        self.pending = None
        if CONTROLS in start.plan.sections and start.plan.task == pb.Plan.TRAIN:
            # The change is sent against whatever the coordinator can account for.
            known = included and not self.lost and not start.plan.rebuild_controls
            self.pending = _like(mean).copy_(self.own if known else mean)
        self.gain = start.plan.control_gain
        return torch.sub(mean, self.own, out=_like(mean)).mul_(start.plan.control_strength)

    def change(self, mean_gradient: Tensor) -> Tensor:
        """Return the change to send in a round that exchanges control variates."""
        assert self.pending is not None and self.own is not None
        moved = torch.lerp(self.own, mean_gradient, self.gain, out=_like(self.own))
        return moved.sub_(self.pending)

    def sent(self, change: Tensor) -> None:
        """Note the change as the coordinator will decode it, so that both ends agree."""
        assert self.pending is not None
        self.pending.add_(change)
