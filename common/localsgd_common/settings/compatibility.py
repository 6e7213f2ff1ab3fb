"""The one place that refuses settings which cannot go together.

A run is made of parts, such as an algorithm, an aggregate and a codec. Each declares what it needs
of the run and what it takes away, and no part may take away what another needs.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import permutations

from localsgd_common.errors import SettingsError
from localsgd_common.limits import MAX_SECURE_SITES, MIN_SECURE_SITES
from localsgd_common.settings.algorithms import ALGORITHMS
from localsgd_common.settings.codecs import CODECS
from localsgd_common.settings.fields import Settings
from localsgd_common.settings.needs import Need


@dataclass(frozen=True)
class Part:
    name: str
    """As the user would know it."""
    needs: Collection[Need] = ()
    takes: Collection[Need] = ()


def check_compatible(settings: Settings, custom: Collection[str] = ()) -> None:
    """Raise unless the run can work. `custom` names the settings that are a user's functions."""
    _check_counts(settings)
    for needer, taker in permutations(_parts(settings, custom), 2):
        for need in needer.needs:
            if need in taker.takes:
                raise SettingsError(need.value.format(needer=needer.name, taker=taker.name))
    outer = settings.outer or ALGORITHMS[settings.algorithm].outer
    if settings.outer_momentum and outer == "none":
        raise SettingsError(f"`outer_momentum` needs an `outer`; {settings.algorithm} has none")


def _parts(settings: Settings, custom: Collection[str]) -> Iterator[Part]:
    yield Part(settings.algorithm, needs=ALGORITHMS[settings.algorithm].needs)
    decodes = [Need.SINGLE_UPDATES] if settings.compression != "none" else []
    yield Part(f"`{settings.compression}`", decodes, takes=CODECS[settings.compression])
    if settings.secure_aggregation:
        yield Part("`secure_aggregation`", [Need.SAME_SITES], takes=[Need.SINGLE_UPDATES])
    if settings.clients_per_round:
        yield Part("`clients_per_round`", takes=[Need.SAME_SITES])

    if "aggregate" in custom:
        yield Part("your own `aggregate`", [Need.SINGLE_UPDATES], takes=[Need.PLAIN_MEAN])
    elif settings.aggregate != "mean":
        by_value = [Need.EVERY_VALUE] if settings.aggregate != "clipped-mean" else []
        needs = [*by_value, Need.SINGLE_UPDATES]
        yield Part(f"`aggregate = {settings.aggregate!r}`", needs, takes=[Need.PLAIN_MEAN])

    if settings.outer or settings.outer_momentum is not None or "outer" in custom:
        yield Part("`outer`", takes=[Need.OUTER_OPTIMIZER])

    for name, given in (
        ("`round_seconds`", settings.round_seconds),
        ("`local_epochs`", settings.local_epochs),
        ('`local_steps = "auto"`', settings.local_steps == "auto"),
    ):
        if given:
            yield Part(name, needs=[Need.ROUND_LENGTH], takes=[Need.ROUND_LENGTH])


def _check_secure_counts(settings: Settings) -> None:
    if not MIN_SECURE_SITES <= settings.clients <= MAX_SECURE_SITES:
        raise SettingsError(
            f"`secure_aggregation` is for {MIN_SECURE_SITES} to {MAX_SECURE_SITES} sites, and "
            f"`clients` is {settings.clients}"
        )
    least = max(MIN_SECURE_SITES, settings.clients // 2 + 1)
    if (settings.min_clients or least) < least:
        raise SettingsError(
            f"under `secure_aggregation`, `min_clients` must be at least {least}: a sum needs "
            f"{MIN_SECURE_SITES} sites, and more than half of `clients`"
        )


def _check_counts(settings: Settings) -> None:
    if not (settings.rounds or settings.init):
        raise SettingsError("`rounds` cannot be 0 without `init`, the model to evaluate")
    if settings.secure_aggregation:
        _check_secure_counts(settings)
    sample = settings.clients_per_round
    if sample and sample > settings.clients:
        raise SettingsError(f"`clients_per_round` ({sample}) is more than `clients`")
    most, limit = (sample, "clients_per_round") if sample else (settings.clients, "clients")
    if settings.quorum > most:
        raise SettingsError(f"`min_clients` ({settings.quorum}) is more than `{limit}`")
    if (count := len(set(settings.required))) > most:
        raise SettingsError(f"`required` names {count} sites, which is more than `{limit}`")
