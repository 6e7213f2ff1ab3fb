"""The coordinator's half of control variates: their mean c, and whose c_m it includes.

Sites add c − c_m to each gradient, which is right only while c is the weighted mean of the c_m.
The coordinator keeps no c_m, so it cannot take one out of c. When a site drops out or loses its
state, the next round rebuilds c from those who take part.

In a lean round nothing extra travels: each site works its new c_m out from the next model, and
their mean stays as it is.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from pydantic import BaseModel

from localsgd_common.update.controls import CONTROLS
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.combine import Combined
from localsgd_server.learning.global_model import GlobalModel
from localsgd_server.learning.updates import Turnout, Update

# Rounding slowly parts c from the mean of the c_m, so it is rebuilt now and then.
REBUILD_EVERY_ROUNDS = 1000
# Under `overlap` a change to c_m shows in the steps a round late, so a whole one would overshoot.
DELAYED_GAIN = 0.4


def sections_for(correction: str) -> list[str]:
    """Return the sections that a run with this correction keeps beside its model."""
    return [CONTROLS] if correction == "control" else []


class ControlMean(BaseModel):
    """The account of c, whose values are a section of the global model."""

    members: dict[str, tuple[float, int]] = {}
    """The sites that c includes: each one's weight, and the round that its c_m comes from."""
    broken: bool = False
    """c is not the mean of the members' c_m, or includes a site that no longer contributes."""
    even: bool = False
    """Every site is a member, and all take plain SGD steps that add up to the same γH."""
    lean_scale: float = 0.0
    """1/γH of the last round."""

    def begin(self, weights: Mapping[str, float], plain_rates: Sequence[float]) -> None:
        """Start with c_m = 0 at these sites."""
        self.members = {name: (weight, 0) for name, weight in weights.items()}
        self.even = _all_equal(plain_rates)

    def fill_plan(self, plan: pb.Plan, *, may_be_lean: bool, sampled: bool) -> None:
        """Say what a corrected round does with control variates."""
        due = plan.round % REBUILD_EVERY_ROUNDS == 0 and not sampled
        plan.rebuild_controls = self.broken or due
        if plan.rebuild_controls or sampled or not (may_be_lean and self.even):
            plan.sections.append(CONTROLS)

    def round_of(self, name: str) -> int | None:
        """Return the round of the c_m that c includes for this site, if it includes one."""
        return self.members[name][1] if name in self.members else None

    def observe(
        self,
        plan: pb.Plan,
        updates: Sequence[Update],
        weights: Sequence[float],
        combined: Combined,
        model: GlobalModel,
    ) -> None:
        """Bring c up to date with a corrected round."""
        if plan.rebuild_controls:
            self.members, self.broken = {}, False
        elif any(update.report.control_lost for update in updates):
            self.broken = True
        before, added = sum(weight for weight, _ in self.members.values()), 0.0
        for update, weight in zip(updates, weights, strict=True):
            if update.name not in self.members:
                added += weight
            elif self.members[update.name][0] != weight:
                self.broken = True
            self.members[update.name] = (weight, plan.round)
        if CONTROLS in plan.sections:
            _add_changes(model, combined, before + added, added)
        elif added:
            self.broken = True
        longest = max(update.report.step_sum for update in updates)
        self.lean_scale = 1 / longest if longest else 0.0
        self.even = _all_equal([u.report.step_sum * u.report.plain_sgd for u in updates])

    def audit(self, roster: Collection[str], turnout: Turnout) -> None:
        """Compare the members with the sites that the next round will expect."""
        expected = set(roster)
        self.even &= self.members.keys() == expected
        if self.members.keys() - expected.difference(turnout.missing, turnout.rejected):
            self.broken = True


def _all_equal(amounts: Sequence[float]) -> bool:
    return min(amounts, default=0) > 0 and math.isclose(min(amounts), max(amounts))


def _add_changes(model: GlobalModel, combined: Combined, total: float, added: float) -> None:
    """Keep c the mean of the c_m. Newcomers, of weight `added`, began at the published c."""
    for piece in model.framings.change([CONTROLS]).pieces:
        if piece.section == CONTROLS:
            mean = model.sections[CONTROLS][piece.span]
            if added:
                mean.lerp_(piece.view(model.published), added / total)
            combined.add_section(piece, mean, 1 / total)
