"""What a stage of an update is, and what it is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from localsgd_common.model.framing import Framing, Framings
from localsgd_protos import training_pb2 as pb


@dataclass(frozen=True, slots=True)
class Term:
    """What training adds to each gradient: shift + proximal · (weights − global weights)."""

    shift: Tensor | None = None
    """One value for each parameter. Training only reads it."""
    proximal: float = 0.0
    wants_mean_gradient: bool = False
    """Training must also measure the mean of the round's gradients, without this term."""


@dataclass(slots=True)
class Briefing:
    """What a site knows when a global model arrives. Its task need not be to train."""

    start: pb.Start
    snapshot: Tensor
    """The bytes of the global model and its sections. Stages only read them."""
    report: pb.Report
    """The site's answer, for stages to fill in."""
    counted: bool
    """The last update that these stages sent is the last one that the coordinator counted."""
    pull: Callable[[], Tensor] | None
    """Gives the global parameters minus those that the site sent, in memory that may be reused.

    It is set once for each update, and only if this model is the one that the update went into.
    """
    secure: bool
    """The update goes into a secure sum."""
    decays: bool
    """The site's optimizer adds weight decay to each gradient before it scales the step."""


@dataclass(slots=True)
class Draft:
    """An update on its way through the stages. It travels as the last of them leaves it."""

    framing: Framing
    snapshot: Tensor
    """The bytes of the global model that the round started from."""
    read: Callable[[int, int], list[memoryview]]
    """Gives a range of the bytes of the site's model, as a view of each tensor in the range.

    A stage replaces it to send other weights, and leaves the views themselves alone.
    """
    mean_gradient: Tensor | None
    """If the round's term asked for it. A stage may overwrite it, and must copy it to keep it."""
    sections: dict[str, Tensor]
    """The vectors that follow the model. A lossy stage overwrites them with what will arrive."""
    encoded: Tensor | None = None
    """Holds the framing's encoded pieces. While it is None, everything travels as it lies."""


class Stage:
    """One step in the making of an update. It does no I/O, and `state` is all that it keeps."""

    def __init__(self, framings: Framings) -> None:
        self.framings = framings

    def begin(self, briefing: Briefing, term: Term) -> Term:
        """Settle the last update, and return `term` with anything that this stage adds."""
        return term

    def send(self, draft: Draft) -> None:
        """Change the update, after the stages before this one have."""

    def sent(self, draft: Draft) -> None:
        """See the update as the last stage left it."""

    def state(self) -> dict[str, Any]:
        """Return the tensors and numbers that should outlast a restart, under keys of its own."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take up a `state`, which also holds the keys of the other stages."""


class Correction(Stage):
    """The first stage, which chooses the term that is added to gradients. This one adds none."""

    name = "none"
    """What an algorithm's row, and so each plan, calls it."""
