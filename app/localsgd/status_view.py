"""A status drawn with rich. Whatever came from a client goes in as `Text`, never as markup."""

import json
from collections import Counter
from collections.abc import Iterable

from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from localsgd import wording
from localsgd.wording import duration, number, printable
from localsgd_common.status import ClientStatus, Status
from localsgd_common.text import some

TRANSFER_BARS = 6
CLIENT_ROWS = 20

STYLES = {
    "waiting": "yellow", "paused": "yellow", "late": "yellow", "failed": "red", "lost": "red",
    "stopping": "yellow", "left": "yellow", "excluded": "red", "training": "cyan",
    "finished": "green",
}  # fmt: skip
# Whoever may be holding the run up comes first.
URGENCY = {
    "lost": 0, "excluded": 0, "late": 1, "left": 1, "downloading": 2, "uploading": 2, "training": 2,
}  # fmt: skip
ROUND_LENGTHS = {
    "steps": "",
    "auto": " (chosen automatically)",
    "epochs": " (set by local_epochs)",
    "seconds": " (set by round_seconds)",
}


def bars(rows: Iterable[tuple[str, float, str]]) -> Table:
    """One line for each label, share done and remark."""
    table = Table.grid(padding=(0, 1))
    for label, share, remark in rows:
        table.add_row(Text(printable(label)), ProgressBar(1, share, width=30), Text(remark))
    return table


def run_progress(status: Status) -> RenderableType:
    """The few lines that stay under a running coordinator's log."""
    remark = f"{status.round}/{status.rounds}  {wording.time_left(status)}"
    rows = [("round", status.round / (status.rounds or 1), remark)]
    # A transfer in a quick round is over before anyone could read its bar.
    if status.round_seconds is None or status.round_seconds > 1:
        rows += [
            (client.name, client.progress, f"{client.state} {client.progress:.0%}")
            for client in status.clients
            if client.progress is not None
        ][:TRANSFER_BARS]
    metrics = wording.metrics_text(status, wording.METRICS_IN_A_LINE)
    return Group(bars(rows), _state(status), *([Text(metrics)] if metrics else []))


def run_report(status: Status, *, with_bar: bool, holdup: str = "") -> RenderableType:
    """Everything that `localsgd status` shows."""
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(overflow="fold")
    facts.add_row("state", _state(status))
    if with_bar:
        facts.add_row("progress", ProgressBar(status.rounds, status.round, width=40))
    auto = [("auto", sentence) for sentence in status.in_force]
    for label, text in [*_facts(status).items(), ("pace", holdup), *auto]:
        if text:
            facts.add_row(label, Text(printable(text)))
    return Group(facts, Text(), _clients(status.clients)) if status.clients else facts


def print_report(status: Status, holdup: str) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # One fact to a line, for grep.
    with console.capture() as report:
        console.print(run_report(status, with_bar=False, holdup=holdup))
    print(*(line.rstrip() for line in report.get().splitlines()), sep="\n")


def _state(status: Status) -> Text:
    style = "bold yellow" if wording.finished_without(status) else STYLES[status.state]
    return Text(wording.state_text(status), style)


def _facts(status: Status) -> dict[str, str | None]:
    pace = status.round_seconds and f"{duration(status.round_seconds)} each"
    progress = [f"{status.round} of {status.rounds}", pace, wording.time_left(status)]
    steps = f"{status.local_steps} local steps" if status.local_steps else "local steps"
    facts = {
        "ended without": wording.printable(some(wording.finished_without(status))),
        "round": ", ".join(part for part in progress if part),
        "algorithm": f"{status.algorithm}, {steps}{ROUND_LENGTHS[status.round_length]}",
        "privacy": "secure aggregation" if status.secure_aggregation else None,
        "config": ", ".join(
            f"{name} = {json.dumps(value, ensure_ascii=False)}"
            for name, value in status.config.items()
        ),
        "metrics": wording.metrics_text(status),
    }
    if status.evaluation:
        facts["worst client"] = ", ".join(
            f"{metric} {number(worst.value)} ({worst.name})"
            for metric, worst in status.evaluation.worst.items()
        )
    if status.best_round is not None:
        by_metric = f", by {status.metric}" if status.metric else ""
        facts["best round"] = f"{status.best_round}{by_metric}"
    if status.complete_round not in (None, status.round):
        facts["every site"] = (
            f"last in round {status.complete_round}" if status.complete_round else "in no round"
        )
    facts["kept rounds"] = ", ".join(map(str, status.kept_rounds))
    if status.rollbacks:
        facts["rollbacks"] = str(status.rollbacks)
    counted = sum(client.last_round >= status.round for client in status.clients)
    sites = wording.share_of_sites(counted, len(status.clients))
    if status.drift is not None:
        facts["drift"] = number(status.drift) + sites
    if status.heterogeneity is not None:
        caveat = " (a biased estimate)" if status.heterogeneity_biased else ""
        facts["heterogeneity"] = number(status.heterogeneity) + caveat + sites
    counts = Counter(client.state for client in status.clients).most_common()
    facts["clients"] = ", ".join(f"{count} {state}" for state, count in counts)
    return {**facts, "advice": status.advice}


def _clients(clients: list[ClientStatus]) -> Table:
    names = Column("client", overflow="fold")  # Two names may differ only at the end.
    table = Table(names, "state", "device", box=None, pad_edge=False, header_style="dim")
    is_private = any(client.epsilon is not None for client in clients)
    for heading in ("examples", "last round", "missed", "up", "down", *["ε"] * is_private):
        table.add_column(heading, justify="right")
    if len(clients) > CLIENT_ROWS:
        table.caption = f"and {len(clients) - CLIENT_ROWS} more; --json lists them all"
        clients = sorted(clients, key=lambda client: URGENCY.get(client.state, 3))[:CLIENT_ROWS]
    for client in clients:
        share = "" if client.progress is None else f" {client.progress:.0%}"
        table.add_row(
            Text(printable(client.name)),
            Text(client.state + share, STYLES.get(client.state, "")),
            Text(printable(client.device)),
            f"{client.examples:,}",
            str(client.last_round),
            str(client.rounds_missed),
            decimal(client.bytes_up),
            decimal(client.bytes_down),
            *[_spent(client)] * is_private,
        )
    return table


def _spent(client: ClientStatus) -> str:
    return "off" if client.epsilon is None else wording.spent(client.epsilon)
