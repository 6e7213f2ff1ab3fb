"""The seeded order in which a round samples sites."""

from collections.abc import Iterable

import xxhash

from localsgd_common.settings import Settings


def ranked(names: Iterable[str], round: int, settings: Settings) -> list[str]:
    """Return `names` in the order in which this round asks them, required sites first."""
    prefix, required = f"{settings.seed}/{round}/", set(settings.required)
    return sorted(
        names, key=lambda n: (n not in required, xxhash.xxh3_64_intdigest((prefix + n).encode()))
    )
