"""A hub and its runs as the HTTP front sees them. Nothing is kept of a run that nobody watches."""

import asyncio
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from fastapi import HTTPException
from pydantic_core import to_json

from localsgd_common.errors import SettingsError, StorageError
from localsgd_common.hub import HubStatus, QueuedRun
from localsgd_common.status import Status
from localsgd_server.storage.queue import run_folder
from localsgd_server.storage.stored_status import status_in_queue
from localsgd_server.web.api import Watched
from localsgd_server.web.comparison import Comparison, compare, hub_sources
from localsgd_server.web.feed import Feed, RunFeed
from localsgd_server.web.queries import PassingReader
from localsgd_server.web.schema import RunIdentity, quoted_folder
from localsgd_server.web.stored_hub import hub_status
from localsgd_server.web.stored_run import StoredRun
from localsgd_server.web.view import HubView, RunView


class WatchedHub:
    def __init__(self, view: HubView) -> None:
        self.view = view
        self.feed = _HubFeed(self)
        self._reading_thread = ThreadPoolExecutor(1, thread_name_prefix="history-reader")
        self._feeding_thread = ThreadPoolExecutor(1, thread_name_prefix="history-reader")
        self._comparing_thread = ThreadPoolExecutor(1, thread_name_prefix="history-reader")
        self._run_feeds: WeakValueDictionary[str, Feed] = WeakValueDictionary()

    def close(self) -> None:
        for thread in (self._reading_thread, self._feeding_thread, self._comparing_thread):
            thread.shutdown(cancel_futures=True)

    def feeds(self) -> list[Feed]:
        return [self.feed, *self._run_feeds.values()]

    def status(self) -> HubStatus:
        return hub_status(self.view)

    def entry(self, name: str) -> QueuedRun:
        """Look a name from outside up in the queue. Only one that is there gets any further."""
        for run in self.view.runs():
            if run.name == name:
                return run
        raise HTTPException(404, "the hub has no run of that name")

    async def compare(self, names: Collection[str], metric: str | None) -> Comparison:
        sources = hub_sources(self.view, names)
        return await asyncio.wrap_future(self._comparing_thread.submit(compare, sources, metric))

    def watch(self, name: str) -> Watched:
        run = _HubRun(self, self.entry(name).name)
        if (feed := self._run_feeds.get(name)) is None:
            read = PassingReader(lambda: run.directory, self._feeding_thread)
            feed = self._run_feeds[name] = RunFeed(run, read, run.identity)
        return Watched(run, PassingReader(lambda: run.directory, self._reading_thread), feed)


class _HubFeed(Feed):
    def __init__(self, hub: WatchedHub) -> None:
        super().__init__()
        self._hub = hub
        self._listed: dict[str, list[QueuedRun]] = {}

    async def _renew(self) -> None:
        # The run that changes every second is in `status`, so the long lists are seldom sent.
        runs = self._hub.view.runs()
        queued = [run for run in runs if run.state == "queued"]
        for kind, listed in [("queued", queued), ("ended", [r for r in runs if r.is_over])]:
            if self._listed.get(kind) != listed:
                self._listed[kind] = listed
                self._put(kind, to_json(listed, inf_nan_mode="null").decode())
        self._put("status", self._hub.status().model_dump_json())
        self._put_clock()


class _HubRun:
    """A `RunView` that follows a run from the queue, through its turn, to its folder."""

    def __init__(self, hub: WatchedHub, name: str) -> None:
        self._hub, self._name = hub, name

    @property
    def directory(self) -> Path:
        folder = self._hub.view.folder(self._name)
        if folder is None:
            raise StorageError(f"the run {self._name} has not begun")
        return folder

    def identity(self) -> RunIdentity:
        hub = self._hub
        return RunIdentity(
            folder=quoted_folder(run_folder(hub.view.directory, self._name)),
            steerable=self._live() is not None,
            name=self._name,
            queue_state=hub.entry(self._name).state,
        )

    def status(self) -> Status:
        if live := self._live():
            return live.status()
        return status_in_queue(self._hub.entry(self._name), self._hub.view.folder(self._name))

    def pause(self) -> None:
        self._steered().pause()

    def resume(self) -> None:
        self._steered().resume()

    def stop(self) -> None:
        self._steered().stop()

    def change(self, changes: dict[str, Any]) -> None:
        self._steered().change(changes)

    async def export(self, path: Path) -> None:
        await (self._live() or StoredRun(self.directory)).export(path)

    def _live(self) -> RunView | None:
        live = self._hub.view.live()
        return live if live and live.directory.name == self._name else None

    def _steered(self) -> RunView:
        if live := self._live():
            return live
        raise SettingsError(f"only the open run can be steered, and {self._name} is not open")
