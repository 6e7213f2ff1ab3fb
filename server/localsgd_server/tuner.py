"""Chooses H, the correction and the outer momentum from what the rounds measure."""

from pydantic import BaseModel

from localsgd_common.algorithms import Algorithm
from localsgd_common.settings import Settings
from localsgd_common.status import RoundRecord


class Tuner(BaseModel):
    """The current choices. They apply only where a setting says `auto`."""

    local_steps: int = 20
    correct: bool = True
    outer_momentum: float = 0.0
    outer_lr: float = 1.0

    def observe(self, record: RoundRecord, settings: Settings, algorithm: Algorithm) -> str | None:
        """Take in a round. Return what changed and why, if anything did."""
        return None


def advise(record: RoundRecord, settings: Settings) -> str | None:
    """Return a sentence for the operator when drift or communication dominates."""
    return None
