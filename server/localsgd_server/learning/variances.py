"""BatchNorm's running variances, which one bad cell can ruin and a long outer step can outdate.

A variance is a square, and the averaged one scales every activation of the exported model. Training
uses each batch's own statistics and so notices nothing. A bad cell comes back in every pass over
the data, so earlier rounds excuse nothing here.
"""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from localsgd_common.model.framing import Framings
from localsgd_common.model.layout import BUFFER
from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.guard import Limit
from localsgd_server.learning.updates import Update

# A site is wild if a layer's mean variance is this many times its peers'. Unscaled columns have
# given honest sites a few hundred.
FACTOR = 1000.0
# Or this many times, if it has also jumped that far above the model's own.
SUDDEN_FACTOR = 100.0
# It must also have grown, since a site with few steps lags while variances fall from their first 1.
GROWTH = 3.0
# Over this last share of a run, `auto`'s outer rate falls from the highest to one that, with its
# momentum, moves the model about as far as the sites had gone when they measured the statistics.
SETTLING_SHARE, TOP_RATE, LAST_RATE = 0.4, 2.0, 0.2


def growth_limit(growths: Sequence[float], is_trained: bool) -> Limit:
    """Return the limit for sites that judge themselves, given how far all their variances grew."""
    usual = statistics.median_low(growths)
    size = SUDDEN_FACTOR * max(1.0, usual) if is_trained else max(GROWTH, FACTOR * usual)
    reason = "wild: a `running_var` has grown far more than the other sites'; check its data"
    return Limit(size, f"{reason} for a bad cell or other units")


class Variances:
    """Reads the mean of each `running_var` of one model."""

    def __init__(self, framings: Framings) -> None:
        slots = framings.layout.variances
        self.names = [slot.name for slot in slots]
        self._counts = torch.tensor([slot.size // slot.dtype.itemsize for slot in slots])
        self._pieces = []
        """Each piece that holds variances, and for each of its values the layer; or one past it."""
        for piece in framings.change().pieces if slots else ():
            if piece.kind == BUFFER:
                layers, size = torch.full([piece.count], len(slots)), piece.dtype.itemsize
                for layer, slot in enumerate(slots):
                    start = slot.offset - piece.raw.start
                    layers[max(0, start) // size : max(0, start + slot.size) // size] = layer
                if (layers < len(slots)).any():
                    self._pieces.append((piece, layers))

    def highest_rate(self, plan: pb.Plan) -> float:
        """Return a limit on `auto`'s outer rate, since a long step leaves the statistics behind."""
        if not self.names:
            return math.inf
        left = (plan.rounds - plan.round) / (SETTLING_SHARE * plan.rounds)
        return round(max(LAST_RATE, TOP_RATE * min(1.0, left)), 2)

    def find_wild(
        self, updates: Sequence[Update], published: Tensor, is_trained: bool
    ) -> dict[str, str]:
        """Return the senders of wild updates, each with the reason.

        Until the `published` model `is_trained`, its own variances say nothing of the data.
        """
        if not self.names:
            return {}
        before = self._means([piece.view(published) for piece, _ in self._pieces])
        means = torch.stack([self._means_of(update) for update in updates])
        wild = {}
        for place, layer in (means > GROWTH * before).nonzero().tolist():
            others = means[:, layer].tolist()
            own = others.pop(place)
            known = float(before[layer]) * is_trained
            usual = statistics.median_high(others) if others else known
            is_sudden = bool(others) and 0 < SUDDEN_FACTOR * known < own
            if 0 < (SUDDEN_FACTOR if is_sudden else FACTOR) * usual < own:
                whose = "the other sites'" if others else "the model's"
                wild[updates[place].name] = (
                    f"wild: its `{self.names[layer]}` is {own / usual:,.3g} times {whose}; check "
                    "its data for a bad cell or other units"
                )
        return wild

    def _means_of(self, update: Update) -> Tensor:
        read = update.payload.read
        return self._means([read(piece.wire, piece.dtype).clone() for piece, _ in self._pieces])

    def _means(self, values: Sequence[Tensor]) -> Tensor:
        sums = torch.zeros(len(self.names) + 1, dtype=torch.float64)
        for part, (_, layers) in zip(values, self._pieces, strict=True):
            sums.index_add_(0, layers, part.double())
        return sums[:-1] / self._counts
