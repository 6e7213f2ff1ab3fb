"""`localsgd compare`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from localsgd_common.errors import SettingsError

if TYPE_CHECKING:
    from localsgd_server.web.outcome import Source

HUB = Path("hub")


def compare(
    *runs: str,
    dir: Path | None = None,
    metric: str | None = None,
    plot: Path | None = None,
    csv: Annotated[bool, Parameter(negative=())] = False,
    json: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Set runs side by side, best first.

    Parameters
    ----------
    runs
        Run folders, or names of the hub's runs or sweeps. Default: all of the hub's.
    dir
        A hub's folder, whether or not the hub is running. Default: hub, unless folders are given.
    metric
        What to rank by; train/NAME is what sites pass to `run.log`. Default: the one that most of
        the runs pick their best model by.
    plot
        Draw the curves into this .png, .svg or .pdf file.
    csv
        Print CSV instead of the table.
    json
        Print JSON instead of the table, with every setting.
    """
    from localsgd import comparison_view
    from localsgd_server.storage.queue import is_hub
    from localsgd_server.web import comparison

    if csv and json:
        raise SettingsError("give --csv or --json, not both")
    if not (dir or any(Path(run).is_dir() for run in runs)) and (is_hub(HUB) or not runs):
        dir = HUB
    sources = _of_hub(dir, runs) if dir else _of_folders(runs)
    compared = comparison.compare(sources, metric)
    if plot:
        comparison_view.draw_curves(compared, plot)
    if json:
        print(compared.model_dump_json())
    elif csv:
        sys.stdout.buffer.write(comparison_view.as_csv(compared).encode())
    else:
        print(*comparison_view.table_lines(compared), sep="\n")


def _of_hub(directory: Path, names: Sequence[str]) -> list["Source"]:
    from contextlib import closing

    from localsgd_server.web.comparison import hub_sources
    from localsgd_server.web.stored_hub import StoredHub

    with closing(StoredHub(directory)) as hub:
        sources = hub_sources(hub, names)
    if not sources:
        raise SettingsError(f"the hub in {directory} has no runs yet")
    return sources


def _of_folders(paths: Sequence[str]) -> list["Source"]:
    from localsgd_server.storage.queue import is_hub
    from localsgd_server.web.outcome import Source
    from localsgd_server.web.stored_hub import entry_of

    sources: dict[Path, Source] = {}
    for folder in map(Path, paths):
        if is_hub(folder):
            raise SettingsError(f"{folder} is a hub's folder; give it as --dir {folder}")
        sources.setdefault(folder.resolve(), Source(str(folder), folder, entry_of(folder)))
    return list(sources.values())
