"""The correction of `scaffold`, `scaffnew` and `auto`: a site's control variate c_m.

The site adds c − c_m to each gradient. That is right only while c is the weighted mean of the c_m,
so c_m changes only once the coordinator confirms that the change counted, and a site that cannot
follow says so, whereupon the coordinator rebuilds c.

Under secure aggregation no sum may give away Σ c_m over some of the sites, since c is that over all
of them, and the difference would be a missing site's mean gradient. So what a site sends holds c_m
only as its steps did, in gradient + strength · (c − c_m), and a rebuild begins again from c_m = c.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from localsgd_common.model.framing import Framings
from localsgd_common.model.layout import allocate
from localsgd_common.update.stage import Briefing, Correction, Draft, Term
from localsgd_protos import training_pb2 as pb

CONTROLS = "controls"
"""The section that holds c on the way down, and the change to c_m on the way up."""

_LARGE_BYTES = 1 << 20
# Adam and its kin would take full steps on the correction alone, in weights that a site's data does
# not reach, such as other sites' rows of an embedding. There c_m has faded below this share of c.
# A higher share would take in small but real gradients, which Adam scales up against the others.
UNREACHED_BELOW = 1e-6


def _like(vector: Tensor) -> Tensor:
    """Return room for a copy. For a large one, `allocate` takes a quarter of torch's time."""
    if vector.nbytes < _LARGE_BYTES:
        return torch.empty_like(vector)
    return allocate(vector.nbytes).view(vector.dtype)


class ControlVariate(Correction):
    """gradient += strength · (c − c_m), and then c_m moves towards the round's mean gradient."""

    name = "control"

    def __init__(self, framings: Framings) -> None:
        super().__init__(framings)
        self._own: Tensor | None = None
        """c_m."""
        self._own_round = 0
        """The round that c_m comes from."""
        self._pending: Tensor | None = None
        """What c_m becomes if the last update counts. None after a lean round."""
        self._pending_round = 0
        self._plan = pb.Plan()
        self._base = torch.empty(0)
        """What the coordinator takes c_m to be, so that the change is sent against it."""
        self._unapplied = 0.0
        """The share of c − c_m that the steps left out, and that a secure sum must leave out."""

    def begin(self, briefing: Briefing, term: Term) -> Term:
        start, mean = briefing.start, self.framings.section(CONTROLS, briefing.snapshot)
        plan = self._plan = start.plan
        self._settle(briefing)
        included = start.HasField("control_round")
        if included and start.control_round == 0:
            self._own, self._own_round = torch.zeros_like(mean), 0
        elif self._own is None:
            self._own = mean.clone()
        lost = briefing.report.control_lost = included and start.control_round != self._own_round
        self._base = self._own if included and not lost and not plan.rebuild_controls else mean
        if briefing.secure and self._base is mean:
            self._own = mean.clone()
        if plan.task != pb.Plan.TRAIN:
            return term
        # Sites do not compare their strengths, and a huge one would drown the others' updates.
        strength = min(max(plan.control_strength, 0.0), 1.0)
        self._unapplied = 1 - strength if briefing.secure else 0.0
        shift, unreached = _like(mean), None
        # Uncorrected, Adam would take full steps on its decay alone, and undo other sites' work.
        # In a secure sum, steps that differ from the control variate would tell what a site lacks.
        if plan.spare_unreached and not (briefing.decays or briefing.secure):
            unreached = torch.div(self._own, mean, out=shift).abs_() < UNREACHED_BELOW
        torch.sub(mean, self._own, out=shift).mul_(strength)
        if unreached is not None:
            shift.masked_fill_(unreached, 0)
        return Term(shift, wants_mean_gradient=CONTROLS in plan.sections)

    def send(self, draft: Draft) -> None:
        if (gradient := draft.mean_gradient) is not None:
            assert self._own is not None
            moved = torch.lerp(self._own, gradient, self._plan.control_gain, out=gradient)
            draft.sections[CONTROLS] = moved.sub_(self._base)

    def sent(self, draft: Draft) -> None:
        """c_m will move by exactly what the coordinator decodes, so that both ends agree."""
        self._pending_round = self._plan.round
        if (change := draft.sections.get(CONTROLS)) is not None:
            self._pending = torch.add(self._base, change, out=_like(change))
            if share := self._unapplied * self._plan.control_gain:  # Over all sites this adds 0.
                mean = self.framings.section(CONTROLS, draft.snapshot)
                change.add_(self._base, alpha=share).sub_(mean, alpha=share)

    def state(self) -> dict[str, Any]:
        pending = {"pending_control": self._pending, "pending_round": self._pending_round}
        return {"control": self._own, "control_round": self._own_round} | pending

    def restore(self, state: Mapping[str, Any]) -> None:
        self._own, self._own_round = state["control"], state["control_round"]
        self._pending = state.get("pending_control")
        self._pending_round = state.get("pending_round", 0)

    def _settle(self, briefing: Briefing) -> None:
        """Move c_m if c has moved by the last update, and otherwise forget that update."""
        if briefing.counted and 0 < self._pending_round == briefing.start.control_round:
            if self._pending is not None:
                self._own, self._own_round = self._pending, self._pending_round
            elif self._own is not None and briefing.pull:
                self._own.add_(briefing.pull(), alpha=self._plan.lean_scale)
                self._own_round = self._pending_round
        self._pending, self._pending_round = None, 0
