"""Tells a trainer's checkpoints of this run from another run's, and from those rolled back."""

import logging
from typing import NamedTuple

from localsgd_client.oversight.turn import current_turn

logger = logging.getLogger("localsgd.client")


class Origin(NamedTuple):
    """Which global model a checkpoint holds. Within one run, a later one compares as greater."""

    run: str
    """Differs from run to run, and from site to site."""
    rollbacks: int
    round: int

    def leads_to(self, now: "Origin") -> bool:
        """Whether this model is part of the history of the model `now`."""
        is_kept = self.rollbacks == now.rollbacks or self.round <= now.round
        return self.run == now.run and is_kept


def must_pass_over(checkpoint: object, run: str | None) -> bool:
    """Whether a checkpoint, whose `Origin.run` is `run`, would bring another run into this one.

    Under an agent one script serves every run, and so finds the last run's checkpoints.
    """
    turn = current_turn()
    if not (turn and run) or run.endswith(turn.run_id):
        return False
    logger.warning("%s is from another run, so this one does not resume from it", checkpoint)
    return True
