"""Tells a trainer's checkpoints of this run from another run's, and from those rolled back."""

from typing import NamedTuple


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
