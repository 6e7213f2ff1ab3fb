"""A hub's folder behind the HTTP front, with no hub."""

from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import NoReturn, get_args

from localsgd_common.errors import SettingsError
from localsgd_common.hub import HubStatus, QueuedRun, QueueState, StandingSite
from localsgd_server.storage.queue import Queue, hub_of
from localsgd_server.storage.stored_status import is_running
from localsgd_server.web.schema import quoted_folder
from localsgd_server.web.view import HubView

NOT_RUNNING = "the hub is not running; `localsgd hub` starts it again"


class StoredHub:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._queue = Queue(directory)

    def close(self) -> None:
        self._queue.close()

    def runs(self) -> list[QueuedRun]:
        return self._queue.runs()

    def sites(self) -> list[StandingSite]:
        """Only a running hub knows what its sites are doing."""
        return []

    def submit(self, _: object) -> NoReturn:
        raise SettingsError("this dashboard only reads the hub; use `localsgd submit` or `cancel`")

    cancel = submit

    def folder(self, name: str) -> Path | None:
        return self._queue.folder(name)

    def live(self) -> None:
        return None


def hub_status(hub: HubView) -> HubStatus:
    """Return the status of a hub, be it running or stored."""
    runs, is_stored = hub.runs(), isinstance(hub, StoredHub)
    counts = Counter(run.state for run in runs)
    return HubStatus(
        folder=quoted_folder(hub.directory),
        steerable=not is_stored,
        reason=NOT_RUNNING if is_stored and not is_running(hub.directory) else "",
        runs={state: counts[state] for state in get_args(QueueState)},
        running=next((run for run in runs if run.state == "running"), None),
        sites=hub.sites(),
    )


def entry_of(folder: Path) -> QueuedRun | None:
    """Return what the queue says of a run's folder, if that lies in a hub."""
    if (hub := hub_of(folder)) is None:
        return None
    with closing(Queue(hub)) as queue:
        return queue.find(folder.resolve().name)
