"""Numbers and statuses as short plain text."""

import math
import time

from localsgd_common.status import ABSENT_STATES, Status
from localsgd_common.text import printable as printable
from localsgd_common.text import some

METRICS_IN_A_LINE = 4


def number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"


def spent(epsilon: float) -> str:
    """Round up, so as never to show less than was spent."""
    return f"{math.ceil(epsilon * 100) / 100:.2f}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def share_of_sites(sites: int, of: int) -> str:
    """What follows an overall figure: nothing, unless the figure lacks a site."""
    return f" ({sites} of {of} sites)" if sites < of else ""


def metrics_text(status: Status, most: int | None = None) -> str:
    """The latest metrics, led by the one that picks the best model, and whom they leave out."""
    figures, absent = [], set[str]()
    for name in sorted(status.metrics, key=lambda name: name != status.metric)[:most]:
        figures.append(f"{name} {number(status.metrics[name])}")
        if coverage := status.coverage.get(name):
            figures[-1] += share_of_sites(coverage.sites, coverage.of)
            absent.update(coverage.absent)
    return printable(", ".join(figures) + (f"; without {some(absent)}" if absent else ""))


def finished_without(status: Status) -> list[str]:
    """The sites that a finished run ended without."""
    absent = [client.name for client in status.clients if client.state in ABSENT_STATES]
    return absent if status.state == "finished" else []


def time_left(status: Status) -> str:
    if status.state != "training" or status.estimated_finish is None:
        return ""
    return f"{duration(max(status.estimated_finish - time.time(), 1))} left"


def state_text(status: Status) -> str:
    """The state with its reason, which may already begin with the state."""
    if status.reason.startswith(status.state):
        return printable(status.reason)
    joint = ", " if ": " in status.reason else ": "
    return printable(status.state + joint + status.reason) if status.reason else status.state


def status_line(status: Status) -> str:
    parts = [
        f"round {status.round}/{status.rounds}",
        state_text(status),
        metrics_text(status, METRICS_IN_A_LINE),
        time_left(status),
    ]
    return " | ".join(part for part in parts if part)
