"""`localsgd runs`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter


def runs(
    name: str | None = None,
    /,
    *,
    dir: Path = Path("hub"),
    json: Annotated[bool, Parameter(negative=())] = False,
    watch: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """List a hub's runs, in the order of their turns.

    Parameters
    ----------
    name
        Only this run or sweep.
    dir
        The hub's folder.
    json
        Print JSON, one line for each run.
    watch
        Follow them until all are over. Exits with 1 if one fails or is cancelled.
    """
    from localsgd import queue_view, queueing

    if watch:
        queue_view.watch_runs(dir, name, json)
    elif json:
        for run in queueing.runs(dir, name):
            print(run.model_dump_json())
    else:
        queue_view.print_runs(dir, queueing.runs(dir, name))
