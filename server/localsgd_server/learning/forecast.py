"""Under `overlap`, how the sites guess the next global model, from which they step ahead.

A site's own change is the freshest sign of the next step, but with unlike data it is mostly drift.
The drift lasts from round to round, so its last change is taken off, and the last step put in its
place. Where SGD overshoots, as with a high rate or momentum, sites can then swing: one that begins
where its own loss is low hardly moves, so it next begins where that is high, and goes far.
"""

import math

from pydantic import BaseModel

from localsgd_common.settings.algorithms import Algorithm
from localsgd_common.status import RoundRecord
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.diagnostics import likeness

Shares = tuple[float, float, float]
"""Of the site's change, of its change in the round before, and of that round's global step."""

OWN: Shares = 1, 0, 0
# Under plain averaging the guess is only as bold as the drift is steady.
CAUTIOUS: Shares = 0.55, -0.2, 0.2
BOLD: Shares = 0.4, -0.27, 0.3
# Control variates already take the drift out of a site's change.
CORRECTED: Shares = 0.55, 0, 0
# A drift that grows this many times in one round is a swing.
SWING = 2.5
# The momentum of `auto` makes the last step a good guide.
TUNED_BLIND: Shares = 0, 0, 0.85
TUNED: Shares = 0.5, -0.45, 0.85
# A site's own part of that guess is kept to about this share of the model's step. So a swing,
# which lengthens the sites' changes more than their mean, cannot feed on itself.
OWN_REACH = 0.33

# Changes this many times as long as the shortest so far are a swing that no guess has damped.
RUNAWAY = 3.0


class Brake(BaseModel):
    """Stops the steps ahead for a while when sites swing ever wider. Ordinary rounds calm them."""

    shortest: float = 0.0
    """The shortest typical change so far, scaled up to what it would be at `reach`."""
    reach: float = 0.0
    """The highest H times rate so far. Against the last, a cyclic rate would excuse any growth."""
    rest: int = 0
    """Rounds left without steps ahead."""
    failures: int = 0

    def observe(self, record: RoundRecord, length: float) -> str | None:
        reach = record.local_steps * record.site_rate
        if 0 < self.reach < reach:
            self.shortest *= reach / self.reach
        self.reach = max(self.reach, reach)
        scaled = length * (self.reach / max(reach, 1e-30)) if self.reach else length
        if self.rest or not 0 < self.shortest < scaled:
            self.shortest = scaled
        if self.rest or length <= RUNAWAY * self.shortest:
            self.rest = max(0, self.rest - 1)
            return None
        self.rest, self.failures = 8 << self.failures, self.failures + 1
        return (
            f"`overlap` rests for {self.rest} rounds: the sites' changes have become "
            f"{length / self.shortest:.1f} times as long"
        )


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
    length: float = 0.0
    """The typical length of a site's change in the last round."""
    shared: float = 1.0
    """The length of their mean, over the greater of that and the one before."""

    def observe(self, record: RoundRecord) -> None:
        self.alike = likeness(record) if self.alike is None else self.alike
        if 0 < SWING * self.drift < record.drift:
            self.boldness, self.rise = 0.0, max(self.rise / 2, 0.01)
        elif 0 < self.drift < SWING**2 * record.drift:
            self.boldness = min(1.0, self.boldness + self.rise)
        length = math.sqrt(record.update_norm**2 + record.drift + record.noise)
        self.shared = record.update_norm / max(length, self.length) if length else 0.0
        self.drift, self.length = record.drift, length

    def choose(self, algorithm: Algorithm, outer_rate: float, *, own_outer: bool) -> pb.Forecast:
        if own_outer:
            shares = OWN
        elif algorithm.tuned:
            own = OWN_REACH * outer_rate * self.shared
            shares = _between(TUNED_BLIND, TUNED, min(1.0, own / TUNED[0]))
        elif algorithm.outer == "none" and algorithm.outer_lr <= 1:
            cautious = CORRECTED if algorithm.correction == "control" else CAUTIOUS
            shares = _between(_between(cautious, BOLD, self.boldness), OWN, (self.alike or 0) ** 4)
        else:  # Long outer steps swing unless the site's whole change is in the guess.
            shares = 1, 0, algorithm.outer_momentum if algorithm.outer == "momentum" else 0
        return pb.Forecast(change=shares[0], last_change=shares[1], last_step=shares[2])


def _between(first: Shares, second: Shares, share: float) -> Shares:
    one, two, three = (a + share * (b - a) for a, b in zip(first, second, strict=True))
    return one, two, three
