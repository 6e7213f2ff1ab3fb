"""`localsgd status`."""

import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from localsgd_common.errors import RunFailedError, SettingsError

if TYPE_CHECKING:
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
    """Show how a run is going.

    Parameters
    ----------
    url
        The coordinator's HTTP address. Default: http://127.0.0.1:8000. If it asks for its token,
        set LOCALSGD_TOKEN.
    dir
        Read a run's folder instead, whether or not its coordinator is running.
    json
        Print JSON, one line for each status.
    watch
        Keep showing it until the run ends. Exits with 1 if the run fails.
    """
    if url and dir:
        raise SettingsError("give a URL or --dir, not both")
    if url and Path(url).is_dir():
        raise SettingsError(f"{url} is a folder; give it as --dir {url}")
    url = url or DEFAULT_URL
    statuses = _poll_folder(dir) if dir else _follow_url(url)
    if watch:
        from localsgd.terminal import show_statuses

        show_statuses(_until_the_end(statuses), json)
    elif json:
        print(next(statuses).model_dump_json())
    else:
        from localsgd.remote_status import fetch_holdup
        from localsgd.status_view import print_report

        print_report(next(statuses), _read_holdup(dir) if dir else fetch_holdup(url))


def _read_holdup(directory: Path) -> str:
    from localsgd_server.storage.history import History
    from localsgd_server.web.queries import timeline

    with closing(History(directory)) as history:
        return timeline(history).summary


def _poll_folder(directory: Path) -> Iterator["Status"]:
    from localsgd_server.storage.stored_status import read_status

    while True:
        yield read_status(directory)
        time.sleep(POLL_SECONDS)


def _follow_url(url: str) -> Iterator["Status"]:
    from localsgd.remote_status import follow_status

    return follow_status(url)


def _until_the_end(statuses: Iterator["Status"]) -> Iterator["Status"]:
    for current in statuses:
        yield current
        if current.state == "failed":
            raise RunFailedError(f"the run failed: {current.reason}")
        if current.state == "finished":
            return
