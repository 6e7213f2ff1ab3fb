"""A hub's status as text."""

from collections import Counter
from collections.abc import Iterable, Iterator

from localsgd.terminal import LineThrottle
from localsgd.wording import number, printable
from localsgd_common.hub import HubStatus


def hub_lines(status: HubStatus) -> Iterator[str]:
    """The queue and the sites in a line each, and then each site that has something to say."""
    if status.reason:
        yield status.reason
    runs = ", ".join(f"{count} {state}" for state, count in status.runs.items() if count)
    yield f"hub runs: {runs or 'none yet'}"
    if status.sites:
        activities = Counter(site.activity for site in status.sites).most_common()
        yield "hub sites: " + ", ".join(f"{count} {activity}" for activity, count in activities)
    for site in status.sites:
        if site.activity not in ("idle", "running"):
            yield printable(": ".join(filter(None, [f"  {site.name}", site.activity, site.reason])))
    if run := status.running:
        metrics = ", ".join(f"{name} {number(value)}" for name, value in run.metrics.items())
        parts = [f"running: {run.name}", f"round {run.round}/{run.rounds}", run.reason, metrics]
        yield printable(" | ".join(filter(None, parts)))


def watch_hub(statuses: Iterable[HubStatus], as_json: bool) -> None:
    """Print a line when something has changed, until no run is queued or running."""
    throttle = LineThrottle()
    for status in statuses:
        line = " | ".join(each.strip() for each in hub_lines(status))
        if throttle.allows(f"{status.reason} {status.runs}", line):
            print(status.model_dump_json() if as_json else line, flush=True)
        if not (status.runs["queued"] or status.running):
            return
