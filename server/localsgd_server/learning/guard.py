"""The guard against wild updates: it picks out those that are far out of scale.

An update is wild if one of its sizes is far above both that of its peers in the same round and that
of earlier rounds. Either comparison alone would catch honest sites: data that differs makes one
site's updates long in every round, and a schedule makes all of them long at once.

A site's first update has only its peers to go by. If it stands out among two or more it is left out
once: an accident does not happen again, whereas a site whose data differs sends as long a second.

The guard only reads sizes, so a run in which it finds nothing has the same bits as one without it.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import product
from typing import NamedTuple, TypeVar

from pydantic import BaseModel

from localsgd_protos import training_pb2 as pb
from localsgd_server.learning.updates import Update

RECENT_ROUNDS = 5
# A site whose learning rate is this many times its peers' is held to the strictest factor.
ODD_RATE, STRICTEST = 50.0, 3.0
# One step on a hard example can be this many times the usual, and few steps do not average it out.
HARD_STEP = 25.0
# A change below this share of the model's length is harmless, however small the others are.
NEGLIGIBLE = 1e-3


class Measure(NamedTuple):
    """One size of an update, and by what factor it may exceed those that it is compared with."""

    what: str
    factor: float
    """When there are both peers and earlier rounds of this site to go by."""
    first_factor: float
    """For a site's first update, when it has at least two peers."""
    blind_factor: float
    """In any other case."""


# Honest updates on non-i.i.d. data reach at most 4 times the round's median length, and 3 times the
# longest of the last five rounds; benchmarks/guard.py gives the margins. Adam and BatchNorm hide a
# wild gradient from the parameters, but not from the other sizes. Variances are squares, so buffers
# get more room.
MEASURES = (
    Measure("its change to the weights", 4, 8, 100),
    Measure("its change to the buffers", 1e3, 1e4, 1e6),
    Measure("its change to its control variate", 20, 100, 1e4),
    Measure("its gradient, going by the optimizer's state,", 10, 100, 1e4),
)
WEIGHTS = 0


class Standing(Enum):
    """How much the run's earlier rounds say about a site."""

    NEW = auto()
    """This is its first update."""
    REFUSED = auto()
    """All its updates so far have been wild."""
    RETURNING = auto()
    """It has been away or has lost state, so the last few rounds say little about it."""
    SETTLED = auto()


class Size(NamedTuple):
    value: float
    effort: float
    """The steps behind it, each counted by its share of the full learning rate."""

    def at(self, effort: float) -> float:
        """Return the most that the same training would give with this much effort."""
        return self.value * max(1.0, effort / self.effort) if self.effort else 0.0


NO_SIZE = Size(0.0, 0.0)
Item = TypeVar("Item")


class Limit(NamedTuple):
    """The size from which a site must find its own update wild, and what it would be told."""

    size: float = math.inf
    reason: str = ""


class _Case(NamedTuple):
    """A size that stands out, taken as one site's, beside the other sites' sizes."""

    report: pb.Report
    standing: Standing
    size: Size
    others: Sequence[Size]
    odd_rate: bool


def weight_sizes(updates: Sequence[Update]) -> list[Size]:
    """Return the size of each update's change to the weights."""
    return [Size(math.sqrt(each.lengths.parameters), _effort(each.report)) for each in updates]


def _effort(report: pb.Report) -> float:
    return min(report.effort, report.steps) if report.HasField("effort") else report.steps


def _sizes(updates: Sequence[Update]) -> list[list[Size]]:
    """Return the updates' sizes by each of `MEASURES`. Only the first grows with effort."""
    others = (
        [math.sqrt(update.lengths.buffers) for update in updates],
        [math.sqrt(update.lengths.sections) for update in updates],
        [update.report.gradient_scale for update in updates],
    )
    unused = [NO_SIZE] * len(updates)
    rest = ([Size(value, 1) for value in values] if any(values) else unused for values in others)
    return [weight_sizes(updates), *rest]


class Guard(BaseModel):
    """Remembers how large the updates that counted were."""

    recent: list[list[Size]] = []
    """The largest sizes in each of the last few rounds."""
    largest: list[Size] = [NO_SIZE] * len(MEASURES)
    """The largest sizes in any round."""

    def find_wild(
        self,
        updates: Sequence[Update],
        standing: Callable[[Update], Standing],
        model_length: Callable[[], float],
    ) -> dict[str, str]:
        """Return the senders of wild updates, each with the reason."""
        plain = [each for each in updates if not each.report.HasField("spent")]
        wild = self._find_among(updates, standing, model_length)
        if len(plain) == len(updates):
            return wild
        # Differential privacy clips a site's gradients, so it is no measure for a site without.
        for update in plain:
            wild.pop(update.name, None)
        return wild | self._find_among(plain, standing, model_length)

    def _find_among(
        self,
        updates: Sequence[Update],
        standing: Callable[[Update], Standing],
        model_length: Callable[[], float],
    ) -> dict[str, str]:
        wild: dict[str, str] = {}
        for index, sizes in enumerate(_sizes(updates)):
            for place in _outliers(sizes):
                update, others = updates[place], _without(sizes, place)
                odd_rate = _has_odd_rate(update, _without(updates, place))
                case = _Case(update.report, standing(update), sizes[place], others, odd_rate)
                if reason := self._judge(index, case, model_length):
                    wild.setdefault(update.name, reason)
        return wild

    def find_limits(
        self,
        updates: Sequence[Update],
        standing: Callable[[Update], Standing],
        model_length: Callable[[], float],
    ) -> dict[str, list[Limit]]:
        """Return each site's limit by each measure, when it is not known whose size is whose.

        Each site is judged as if it had each size that stands out.
        """
        limits = {update.name: [Limit()] * len(MEASURES) for update in updates}
        # Sites with and without differential privacy are no guide to each other.
        is_mixed = len({update.report.HasField("spent") for update in updates}) > 1
        for index, sizes in enumerate(_sizes(updates)):
            largest_first = sorted(_outliers(sizes), key=lambda place: -sizes[place].value)
            for holder, (place, update) in product(largest_first, enumerate(updates)):
                size, swapped = Size(sizes[holder].value, sizes[place].effort or 1), list(sizes)
                swapped[holder] = sizes[place]
                odd_rate = _has_odd_rate(update, _without(updates, place))
                others = [] if is_mixed and not odd_rate else _without(swapped, place)
                case = _Case(update.report, standing(update), size, others, odd_rate)
                if reason := self._judge(index, case, model_length):
                    # The value has been through a square and a root.
                    limits[update.name][index] = Limit(0.999 * size.value, reason)
        return limits

    def observe(self, updates: Sequence[Update]) -> None:
        """Take in a round's updates that count."""
        largest = list(map(max, _sizes(updates)))
        self.recent = [*self.recent[1 - RECENT_ROUNDS :], largest]
        self.largest = list(map(max, self.largest, largest))

    def _judge(self, index: int, case: _Case, model_length: Callable[[], float]) -> str | None:
        """Return why the case is wild by the measure at `index`, or None if it is not."""
        report, standing, size, others, odd_rate = case
        if not odd_rate and _may_be_noise(report, index, size.value):
            return None
        measure, effort = MEASURES[index], size.effort
        peers = statistics.median_high([s.at(effort) for s in others if s.at(effort)] or [0.0])
        ever = self.largest[index].at(effort)
        recent = max((sizes[index].at(effort) for sizes in self.recent), default=0.0)
        informed = standing in (Standing.RETURNING, Standing.SETTLED) and peers > 0 and ever > 0
        factor = measure.factor if informed else measure.blind_factor
        if standing is Standing.NEW and len(others) > 1:
            factor = measure.first_factor
        factor = max(factor, HARD_STEP / report.steps)
        # Late in a run the updates may have all but vanished. One that is no longer than what the
        # run has already taken in is then a hard example, or a site that has restarted.
        usual = factor if informed else measure.factor
        earlier = max(recent, ever / usual if standing is Standing.SETTLED else ever)
        if odd_rate and index == WEIGHTS:
            informed, factor = True, STRICTEST
        if not 0 < factor * max(peers, earlier) < size.value:
            return None
        if index == WEIGHTS and size.value < (NEGLIGIBLE if informed else 1) * model_length():
            return None
        times = size.value / (peers or earlier)
        compared = "the other sites'" if peers else "any before"
        hint = "check its learning rate" if odd_rate else "check its data and its learning rate"
        return f"wild: {measure.what} is {times:,.3g} times {compared}; {hint}"


def _outliers(sizes: Sequence[Size]) -> list[int]:
    """Return the places of the sizes that could be wild under the strictest factor."""
    middle = statistics.median_low(size.value for size in sizes) if len(sizes) > 1 else 0.0
    return [place for place, size in enumerate(sizes) if size.value > STRICTEST * middle]


def _without(items: Sequence[Item], place: int) -> list[Item]:
    return [*items[:place], *items[place + 1 :]]


def _may_be_noise(report: pb.Report, index: int, size: float) -> bool:
    """Whether differential privacy explains this size. Only the weights' noise is reported."""
    if index == WEIGHTS:
        return size < STRICTEST * math.sqrt(report.noise_squared)
    return report.HasField("spent")


def _has_odd_rate(update: Update, others: Sequence[Update]) -> bool:
    """Whether it has a far higher learning rate than the others with its kind of optimizer."""
    is_sgd = update.report.step_sum > 0
    rates = [each.report.peak_rate for each in others if (each.report.step_sum > 0) == is_sgd]
    return 0 < ODD_RATE * statistics.median_high(rates or [0.0]) <= update.report.peak_rate
