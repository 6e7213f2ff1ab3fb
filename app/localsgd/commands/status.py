"""`localsgd status`."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from localsgd_common.errors import RunFailedError, SettingsError, StorageError

if TYPE_CHECKING:
    from localsgd_common.hub import HubStatus
    from localsgd_common.status import Status

DEFAULT_URL = "http://127.0.0.1:8000"
POLL_SECONDS = 0.5


def status(
    url: str | None = None,
    /,
    *,
    dir: Path | None = None,
    json: Annotated[bool, Parameter(negative=())] = False,
    watch: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Show how a run or a hub is going.

    Parameters
    ----------
    url
        The coordinator's HTTP address. Default: http://127.0.0.1:8000. If it asks for its token,
        set LOCALSGD_TOKEN. One run of a hub is at URL/runs/NAME.
    dir
        Read a run's or a hub's folder instead, whether or not its coordinator is running.
    json
        Print JSON, one line for each status.
    watch
        Keep showing it until the run ends. Exits with 1 if the run fails. A hub is shown until
        its queue is empty.
    """
    if url and dir:
        raise SettingsError("give a URL or --dir, not both")
    if url and Path(url).is_dir():
        raise SettingsError(f"{url} is a folder; give it as --dir {url}")
    place = dir or url or DEFAULT_URL
    from localsgd_common.hub import HubStatus

    later = _follow(place)
    first = next(later)
    statuses: Iterator[Any] = chain([first], later)  # They are all of the first one's kind.
    if json and not watch:
        print(first.model_dump_json())
    elif not watch:
        _report(place, first)
    elif isinstance(first, HubStatus):
        from localsgd.hub_status import watch_hub

        watch_hub(statuses, json)
    else:
        from localsgd.terminal import show_statuses

        show_statuses(_until_the_end(statuses), json)


def _report(place: Path | str, current: "Status | HubStatus") -> None:
    """Print a run's status, or a hub's and then that of the run whose turn it is."""
    from localsgd.hub_status import hub_lines
    from localsgd.remote_status import fetch_holdup, run_url
    from localsgd.status_view import print_report
    from localsgd_common.hub import HubStatus
    from localsgd_server.storage.queue import run_folder

    if not isinstance(current, HubStatus):
        holdup = _read_holdup(place) if isinstance(place, Path) else fetch_holdup(place)
        print_report(current, holdup)
        return
    print(*hub_lines(current), sep="\n")
    if current.running:
        name = current.running.name
        own = run_folder(place, name) if isinstance(place, Path) else run_url(place, name)
        print()
        with suppress(StorageError):  # Its folder may not be ready yet.
            _report(own, next(_follow(own)))


def _follow(place: Path | str) -> Iterator["Status | HubStatus"]:
    from localsgd.remote_status import follow_status

    return follow_status(place) if isinstance(place, str) else _poll_folder(place)


def _poll_folder(directory: Path) -> Iterator["Status | HubStatus"]:
    from localsgd_server.storage.queue import is_hub
    from localsgd_server.storage.stored_status import read_status, status_in_queue
    from localsgd_server.web.stored_hub import StoredHub, entry_of, hub_status

    while True:
        if is_hub(directory):
            with closing(StoredHub(directory)) as hub:
                yield hub_status(hub)
        else:
            entry = entry_of(directory)
            yield status_in_queue(entry, directory) if entry else read_status(directory)
        time.sleep(POLL_SECONDS)


def _read_holdup(directory: Path) -> str:
    from localsgd_server.storage.history import History
    from localsgd_server.web.queries import timeline

    with closing(History(directory)) as history:
        return timeline(history).summary


def _until_the_end(statuses: Iterator["Status"]) -> Iterator["Status"]:
    for current in statuses:
        yield current
        if current.state == "failed":
            raise RunFailedError(f"the run failed: {current.reason}")
        if current.state == "finished":
            return
