"""Under `overlap`, how the sites guess the next global model, from which they step ahead.

A site's own change is the freshest sign of the next step, but with unlike data it is mostly drift.
The drift lasts from round to round, so its last change is taken off, and the last step put in its
place. Where SGD overshoots, as with a high rate or momentum, that makes sites swing: a long change,
then a short one, then a longer. So the guess is only as bold as the drift is steady.
"""

from collections.abc import Sequence

from pydantic import BaseModel

from localsgd_common.settings.algorithms import Algorithm
from localsgd_common.status import RoundRecord
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.diagnostics import likeness
from localsgd_server.learning.updates import Update

Shares = tuple[float, float, float]
"""Of the site's change, of its change in the round before, and of that round's global step."""

OWN: Shares = 1, 0, 0
CAUTIOUS: Shares = 0.55, 0, 0
BOLD: Shares = 0.35, -0.3, 0.6
# Steps of a bounded length, such as Adam's, keep a swing from growing.
BOUNDED: Shares = 0.6, -0.4, 0.4
# The momentum of `auto` makes the last step a good guide.
TUNED_CAUTIOUS: Shares = 0.2, -0.15, 0.85
TUNED_BOLD: Shares = 0.25, -0.25, 1
# A drift that grows this many times in one round is a swing.
SWING = 2.5


class Forecaster(BaseModel):
    """What the rounds so far say about the sites."""

    boldness: float = 0.5
    """From 0 to 1."""
    rise: float = 0.25
    """What a steady round adds to that. Each swing halves it."""
    drift: float = 0.0
    """That of the last round."""
    alike: float | None = None
    """The likeness of their first changes. At 1, a site's own change is the right guess."""
    takes_sgd: bool = True

    @property
    def pace(self) -> float:
        """The share of its outer step that `auto` takes. Like sites swing at the whole of it."""
        return 0.6 + self.boldness * (0.4 - 0.3 * (self.alike or 0))

    def observe(self, record: RoundRecord, updates: Sequence[Update]) -> None:
        self.alike = likeness(record) if self.alike is None else self.alike
        self.takes_sgd = any(update.report.step_sum for update in updates)
        if 0 < SWING * self.drift < record.drift:
            self.boldness, self.rise = 0.0, max(self.rise / 2, 0.01)
        elif 0 < self.drift < SWING**2 * record.drift:
            self.boldness = min(1.0, self.boldness + self.rise)
        self.drift = record.drift

    def choose(self, algorithm: Algorithm, *, own_outer: bool) -> pb.Forecast:
        if own_outer:
            shares = OWN
        elif algorithm.tuned:
            shares = _between(TUNED_CAUTIOUS, TUNED_BOLD, self.boldness)
        elif algorithm.outer == "none" and algorithm.outer_lr <= 1:
            shares = _between(CAUTIOUS, BOLD, self.boldness) if self.takes_sgd else BOUNDED
            shares = _between(shares, OWN, self.alike or 0)
        else:  # Long outer steps swing unless the site's whole change is in the guess.
            shares = 1, 0, algorithm.outer_momentum if algorithm.outer == "momentum" else 0
        return pb.Forecast(change=shares[0], last_change=shares[1], last_step=shares[2])


def _between(first: Shares, second: Shares, share: float) -> Shares:
    one, two, three = (a + share * (b - a) for a, b in zip(first, second, strict=True))
    return one, two, three
