"""What a site asks for. Unlike the rest of this package, it can be imported without Opacus."""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from numbers import Real

from localsgd_client.policy import Policy
from localsgd_common.errors import SettingsError

LEAST_EPSILON, MOST_EPSILON = 0.05, 1000


@dataclass(frozen=True)
class Privacy:
    """An (ε, δ) guarantee for each row of a site's training data, or for each of its `people`."""

    epsilon: float
    """All that this data may ever spend, in this run and in earlier ones."""
    delta: float = 1e-5
    clip: float = field(default=1.0, kw_only=True)
    """The length to which each row's gradient is cut."""
    people: Collection[Hashable] | None = field(default=None, kw_only=True, repr=False)
    """Whose each row is, in the order of the data set."""
    data: str | None = field(default=None, kw_only=True)
    """The name of this data's ledger. Default: the site's name."""
    public_evaluation: bool = field(default=False, kw_only=True)
    """`evaluate` reads only data that needs no protection, so its results may be sent."""

    def __post_init__(self) -> None:
        if not (_is_between(0, self.epsilon, MOST_EPSILON) and self.epsilon >= LEAST_EPSILON):
            raise SettingsError(
                f"`epsilon` must be at least {LEAST_EPSILON} and below {MOST_EPSILON}, "
                f"not {self.epsilon!r}"
            )
        if not _is_between(1e-16, self.delta, 0.1):
            raise SettingsError(f"`delta` must be between 1e-16 and 0.1, not {self.delta!r}")
        if not _is_between(0, self.clip, math.inf):
            raise SettingsError(f"`clip` must be a positive number, not {self.clip!r}")
        if self.data is not None and not (isinstance(self.data, str) and 0 < len(self.data) <= 64):
            raise SettingsError(f"`data` must be a name of 1 to 64 characters, not {self.data!r}")
        people = self.people
        is_list = isinstance(people, Collection) and not isinstance(people, str | set | dict)
        is_flat = getattr(people, "ndim", 1) == 1  # A table would give the names of its columns.
        if people is not None and not (is_list and is_flat and len(people)):
            raise SettingsError("`people` must be a list or a 1-D array, with an id for each row")
        if find_spec("opacus") is None:
            raise SettingsError("`Privacy` needs Opacus: pip install 'localsgd[privacy]'")

    def within(self, policy: Policy) -> "Privacy":
        """Return these terms, cut down to what the policy allows."""
        if policy.max_epsilon is None:
            return self
        epsilon, delta = min(self.epsilon, policy.max_epsilon), min(self.delta, policy.max_delta)
        return replace(self, epsilon=epsilon, delta=delta)


def _is_between(low: float, value: object, high: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and low < float(value) < high
