"""The chain of stages that makes a site's updates. Real and simulated sites both drive it.

    term = chain.begin(start, snapshot, report, pull)      # for every Start that brings a model
    ...                                                    # train, adding `term` to gradients
    draft = chain.send(read, mean_gradient)                # if the task was to train

The correction comes first, then compression. A stage that changes what is sent, such as noise or a
mask, takes its place in `_make_stages`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from localsgd_common.model.framing import Framings
from localsgd_common.update.compression import Compression
from localsgd_common.update.lookup import find
from localsgd_common.update.stage import Briefing, Correction, Draft, Stage, Term
from localsgd_protos import training_pb2 as pb

_NO_TERM = Term()
_REJECTED = -1


class Chain:
    """One site's stages, and what they all need to know of its last update."""

    def __init__(self, framings: Framings, secure: bool = False, decays: bool = False) -> None:
        self._framings, self._secure, self._decays = framings, secure, decays
        self._rollbacks = 0
        self._answered_round = 0
        """The round of the last update sent, unless that is known not to have counted."""
        self._holds_update = False
        """The site's model is still the one that it last sent."""
        self._briefing: Briefing | None = None
        self._shift: Tensor | None = None
        """Under `overlap`, the last round's, with which the site has stepped ahead."""
        self._excess: Tensor | None = None
        """How far that exceeds the shift that is due."""
        self._make_stages()

    def begin(
        self,
        start: pb.Start,
        snapshot: Tensor,
        report: pb.Report,
        pull: Callable[[], Tensor],
        ahead: bool = False,
    ) -> Term:
        """Settle the last update, before `snapshot` is loaded. The arguments are a `Briefing`'s.

        A site that is `ahead` has already taken the round's steps, with the last round's term.
        """
        plan = start.plan
        if plan.rollbacks != self._rollbacks:
            # All that the stages have learnt may come from the rounds that were undone.
            self._rollbacks, self._answered_round = plan.rollbacks, _REJECTED
            self._make_stages()
        if plan.correction != self._correction:
            self._choose_correction(plan.correction)
        counted = start.counted_round == self._answered_round
        just_counted = counted and self._holds_update and plan.round == self._answered_round + 1
        self._answered_round, self._holds_update = start.counted_round, False
        fresh = pull if just_counted else None
        briefing = Briefing(start, snapshot, report, counted, fresh, self._secure, self._decays)
        self._briefing, term = briefing, _NO_TERM
        for stage in self._stages:
            term = stage.begin(briefing, term)
        if plan.task != pb.Plan.TRAIN:
            return _NO_TERM
        applied, self._shift = self._shift, term.shift if plan.HasField("next") else None
        self._excess = _difference(applied, term.shift) if ahead else None
        return term

    def send(
        self, read: Callable[[int, int], list[memoryview]], mean_gradient: Tensor | None
    ) -> Draft:
        """Return the update of the round that has begun. The arguments are a `Draft`'s."""
        assert self._briefing is not None
        plan, snapshot = self._briefing.start.plan, self._briefing.snapshot
        if mean_gradient is not None and self._excess is not None:
            # This gradient would have taken the same steps under the shift that is due. So a
            # control variate still tells no more than the update, which secure sums rely on.
            mean_gradient += self._excess
        self._excess = None
        draft = Draft(self._framings.change(plan.sections), snapshot, read, mean_gradient, {})
        for stage in self._stages:
            stage.send(draft)
        for stage in self._stages:
            stage.sent(draft)
        self._answered_round, self._holds_update = plan.round, True
        return draft

    def reject(self) -> None:
        """Note that the last update was turned down, so that the stages keep nothing of it."""
        self._answered_round = _REJECTED

    def state(self) -> dict[str, Any]:
        state = {
            "correction": self._correction,
            "rollbacks": self._rollbacks,
            "answered_round": self._answered_round,
        }
        return state | {key: value for each in self._stages for key, value in each.state().items()}

    def catch_up(self, start: pb.Start, state: Mapping[str, Any]) -> bool:
        """Take up the `state` from just after an update was made, if that update has counted."""
        has_counted = state["answered_round"] == start.counted_round > self._answered_round
        if not has_counted or state["rollbacks"] != start.plan.rollbacks:
            return False
        if "correction" in state:  # Without `state_dir`, a site keeps only the two keys above.
            self.restore(state)
            self._holds_update = True
        return True

    def restore(self, state: Mapping[str, Any]) -> None:
        # Format 1 lacks these two keys, and always holds a control variate's.
        self._choose_correction(state.get("correction", "control"))
        self._rollbacks = state.get("rollbacks", 0)
        self._answered_round = state["answered_round"]
        for stage in self._stages:
            stage.restore(state)

    def _make_stages(self) -> None:
        self._correction = Correction.name
        self._stages: list[Stage] = [Correction(self._framings)]
        if self._framings.section_codec:
            self._stages.append(Compression(self._framings))

    def _choose_correction(self, name: str) -> None:
        """A correction's state lasts only as long as every plan names it."""
        self._correction = name
        self._stages[0] = find(Correction, name or Correction.name)(self._framings)


def _difference(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Subtract vectors, of which None is zero."""
    if second is None:
        return first
    return -second if first is None else first - second
