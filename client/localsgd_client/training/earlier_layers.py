"""Under an agent, private layers pass from a run to any that begins with its final model."""

import hashlib
import logging
from typing import Any

from torch import Size, Tensor

from localsgd_client.oversight.turn import Turn
from localsgd_client.training.local_state import Values
from localsgd_client.training.saved_state import StateFile, read_state
from localsgd_common.model.layout import Layout, bytes_of

logger = logging.getLogger("localsgd.client")

_SUFFIX = ".layers"


def leave_layers(turn: Turn, name: str, layout: Layout, model: Tensor, private: Values) -> None:
    StateFile(turn.folder, _digest(layout, model), name, _SUFFIX).save({"private": private})


def has_left_layers(turn: Turn) -> bool:
    return bool(turn.files_of_all_runs(f"*{_SUFFIX}"))


def find_layers(
    turn: Turn, layout: Layout, model: Tensor, shapes: dict[str, Size]
) -> dict[str, Any] | None:
    """Return, as a state, the private tensors with which a run ended at this very model."""
    for path in turn.files_of_all_runs(f"*-{_digest(layout, model)}{_SUFFIX}"):
        private = read_state(path, ())["private"]
        if {name: each.shape for name, each in private.items()} == shapes:
            logger.info("the private layers are those of the run %s", path.parent.name)
            return {"private": private, "rollbacks": None}
    return None


def _digest(layout: Layout, model: Tensor) -> str:
    digest = hashlib.sha256()
    for slot in layout.parameters:
        digest.update(bytes_of(slot.view(model)))
    return digest.hexdigest()[:16]
