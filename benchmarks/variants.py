"""Time a round of 4 × 45 MB under every algorithm, aggregate and codec, and on other models.

Clients take one SGD step on fixed random gradients, so that corrections have something to correct.
"""

import argparse
import dataclasses
from typing import get_args

from localsgd_common.settings.algorithms import ALGORITHMS
from localsgd_common.settings.fields import AggregateName, CompressionName
from processes import keep_to_loopback
from systems import launch
from systems.case import Case
from tables import duration, print_header, print_row

BASE = Case(
    clients=4, megabytes=45, tensors=120, rounds=7, matrices=True, gradients=True, exact=False
)
VARIANTS: dict[str, tuple[Case, dict[str, object]]] = {
    **{name: (BASE, {"algorithm": name}) for name in ALGORITHMS},
    **{name: (BASE, {"aggregate": name}) for name in get_args(AggregateName) if name != "mean"},
    **{name: (BASE, {"compression": name}) for name in get_args(CompressionName) if name != "none"},
    "5-tensors": (dataclasses.replace(BASE, tensors=5), {}),
    "5000-tensors": (dataclasses.replace(BASE, tensors=5000), {}),
    "bfloat16-weights": (dataclasses.replace(BASE, dtype="bfloat16"), {}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args()
    keep_to_loopback()
    print_header("Variant", "Median round", "Start-up", "Server MB", "Client MB")
    for name in args.only:
        case, settings = VARIANTS[name]
        timing = launch.time_ours(case, insecure=True, **settings)
        memory = (f"{timing.server_mb:,.0f}", f"{timing.client_mb:,.0f}")
        print_row(f"`{name}`", duration(timing.median), duration(timing.start_up), *memory)


if __name__ == "__main__":
    main()
