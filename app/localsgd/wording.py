"""Numbers and statuses as short plain text."""

import time

from localsgd_common.status import Metrics, Status

METRICS_IN_A_LINE = 4


def printable(text: str) -> str:
    """Names and messages come from clients, and must not move the cursor or start a line."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def metrics_text(metrics: Metrics, most: int | None = None) -> str:
    shown = list(metrics.items())[:most]
    return printable(", ".join(f"{name} {number(value)}" for name, value in shown))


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
        metrics_text(status.metrics, METRICS_IN_A_LINE),
        time_left(status),
    ]
    return " | ".join(part for part in parts if part)
