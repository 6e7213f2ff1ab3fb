"""Takes the runs of the queue in turn, and answers for the hub over HTTP."""

import asyncio
import gc
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any, cast

from localsgd_common.errors import Error, RunFailedError, SettingsError, StorageError
from localsgd_common.hub import Activity, QueuedRun, StandingSite, Submission
from localsgd_common.limits import MAX_REASON
from localsgd_common.settings import Settings, check_names, parse_settings
from localsgd_common.settings.fields import NetworkSettings
from localsgd_common.status import Status
from localsgd_common.text import some
from localsgd_protos import training_pb2 as pb
from localsgd_protos.standby_pb2 import SiteState
from localsgd_server.federation.federation import NO_SUCH_RUN, Federation
from localsgd_server.federation.hosted import HostedRun, Placement, open_run
from localsgd_server.hub import submissions
from localsgd_server.hub.outlook import dead_end, gaps
from localsgd_server.run.phases import Phase
from localsgd_server.run.status import LiveRun
from localsgd_server.storage import resuming
from localsgd_server.storage.given import FILES
from localsgd_server.storage.lock import lock_folder
from localsgd_server.storage.queue import Queue, run_folder
from localsgd_server.web.serve import serve_hub_http

logger = logging.getLogger("localsgd.server")

POLL_SECONDS = 0.1
RETRY_SECONDS = 5.0
GIVE_WAY_SECONDS = 10.0
"""How long a run that has not begun waits for an offline site, if a later run could begin."""


class Hub:
    """Get one from `serve_hub`, and call `work`. It is also the HTTP front's `HubView`."""

    def __init__(self, queue: Queue, aside: Queue, settings: Settings) -> None:
        """`aside` is a second connection, for threads: no round should wait for the queue."""
        self.directory = queue.directory
        self.federation = Federation(self.directory, settings, self._look_up)
        self.address = self.url = ""
        self._queue, self._aside, self._insecure = queue, aside, settings.insecure

    def runs(self) -> list[QueuedRun]:
        return self._queue.runs()

    def sites(self) -> list[StandingSite]:
        states = self.federation.standby.states
        joined = live.coordinator.machine.roster.connected() if (live := self.live()) else []
        states = dict.fromkeys(joined, SiteState(activity=SiteState.RUNNING)) | states  # No agent.
        names = sorted({*self.federation.port.access.invited(), *states})
        return [_describe(name, states.get(name)) for name in names]

    def submit(self, submission: Submission) -> list[QueuedRun]:
        return submissions.submit(self._queue, submission, files_in=self.directory / "files")

    def cancel(self, name: str) -> list[QueuedRun]:
        return submissions.cancel(self._queue, name)

    def folder(self, name: str) -> Path | None:
        return self._queue.folder(name)

    def live(self) -> LiveRun | None:
        return self.federation.run.view if self.federation.run else None

    async def work(self, stop: asyncio.Event) -> None:
        """Give each run its turn, until `stop` suspends the open one for the next start."""
        while not stop.is_set():
            try:
                if run := self._next():
                    await self._take_turn(run, stop)
                    gc.collect()  # A run's parts refer to each other, and hold whole models.
                    continue
            except StorageError as error:  # The hub's own disk, which is no run's fault.
                logger.error("%s; trying again", error)
                await _pause(stop, RETRY_SECONDS)
            await _pause(stop, POLL_SECONDS)

    def _next(self) -> QueuedRun | None:
        """The run that a restart interrupted; or the first whose sites stand by; or the first."""
        free = self._free()
        return min(free, key=lambda r: (r.state != "running", bool(self._offline(r))), default=None)

    def _free(self) -> list[QueuedRun]:
        """The runs that are not over, but for those that need another's model first."""
        pending = self._queue.pending()
        names = {run.name for run in pending}
        return [
            run
            for run in pending
            if run.state == "running" or (run.init_from or "").partition(":")[0] not in names
        ]

    def _offline(self, run: QueuedRun, joined: list[str] | None = None) -> set[str]:
        """Return the sites that are not there, if the run cannot begin without them."""
        settings = submissions.settings_of(self.directory, run)
        absent = set(run.sites).difference(self.federation.standby.states, joined or ())
        is_short = len(run.sites) - len(absent) < settings["clients"]
        return absent if is_short else absent.intersection(settings.get("required", ()))

    async def _take_turn(self, queued: QueuedRun, stop: asyncio.Event) -> None:
        begin = {"turns": queued.turns + 1, "began_at": queued.began_at or time.time()}
        run = (
            queued
            if queued.state == "running"
            else self._queue.update(queued, "queued", state="running", reason="", **begin)
        )
        if run is None:
            return
        logger.info("%s: its turn has come, with %s", run.name, some(run.sites))
        try:
            placement = Placement(run.run_id, _turn(run), frozenset(run.sites), run.site_task)
            folder = run_folder(self.directory, run.name)
            with open_run(folder, self._given(run), placement=placement) as hosted:
                async with self.federation.hosting(hosted):
                    hosted.begin()
                    await self._drive(run, hosted, stop)
        except Exception as error:
            self._fail(run, error)
        else:
            if hosted.ending:
                self._finish(run, hosted, hosted.ending)
            elif not stop.is_set():
                self._queue.update(run, "running", state="queued")
        self.federation.standby.announce()

    def _fail(self, run: QueuedRun, error: Exception) -> None:
        """Whatever is wrong with one run, the next may be sound; but a full disk would fail all."""
        if isinstance(error, StorageError) and (problem := _disk_problem(self.directory / "runs")):
            self._queue.update(run, "running", reason=problem)
            raise StorageError(problem)
        reason = str(error) or type(error).__name__
        if self._queue.update(run, "running", state="failed", reason=reason, ended_at=time.time()):
            is_bug = not isinstance(error, Error)
            logger.error("%s: failed: %s", run.name, error, exc_info=error if is_bug else None)
        else:
            logger.info("%s: cancelled", run.name)

    def _finish(self, run: QueuedRun, hosted: HostedRun, ending: pb.End) -> None:
        remarks = gaps(hosted.view.coordinator, run.sites)
        end = _progress(hosted.status) | {
            "reason": "; ".join([ending.reason, *remarks]),
            "incomplete": ending.incomplete or bool(remarks),
            "ended_at": time.time(),
        }
        # A cancel that came this late stopped nothing.
        self._queue.update(run, "running", "cancelled", state="finished", **end)

    def _given(self, run: QueuedRun) -> dict[str, Any]:
        given = submissions.settings_of(self.directory, run)
        if resuming.has_begun(self.directory, run):
            # It needs its files no more, and the hub may have moved.
            return {key: value for key, value in given.items() if key not in FILES}
        if run.init_from:
            earlier = self._queue.find(run.init_from.partition(":")[0])
            if not (earlier and earlier.state == "finished" and given["init"].exists()):
                raise RunFailedError(f"it begins with {run.init_from}, which left no such model")
        return given

    async def _drive(self, run: QueuedRun, hosted: HostedRun, stop: asyncio.Event) -> None:
        """Train until the run ends, is cancelled, cannot go on or gives way, or the hub stops."""
        suspend = asyncio.Event()
        training = asyncio.create_task(hosted.train(suspend))
        try:
            verdict = await self._watch(run, hosted, training, stop)
        finally:
            suspend.set()
            await asyncio.wait([training])
        try:
            if not training.result() and verdict:
                hosted.abandon(verdict)
                raise RunFailedError(verdict)
        finally:
            await self.federation.see_off(hosted)
            await self._store_progress(run, hosted)

    async def _watch(
        self, run: QueuedRun, hosted: HostedRun, training: asyncio.Task[bool], stop: asyncio.Event
    ) -> str | None:
        """Return when the turn must end, with a reason if the run cannot have another."""
        coordinator, opened_at, stored_at = hosted.view.coordinator, time.monotonic(), 0.0
        while not (stop.is_set() or training.done()):
            await asyncio.wait([training], timeout=POLL_SECONDS)
            with suppress(StorageError):  # A queue that is locked or lost must not fail the run.
                now = await asyncio.to_thread(self._aside.find, run.name)
                if now is None or (now.state, now.position) != ("running", run.position):
                    return "it was cancelled"
            if reason := dead_end(coordinator, run.sites, self._out(run, hosted)):
                return "; ".join(filter(None, [reason, hosted.last_refusal()]))
            if time.monotonic() > stored_at + 1:
                await self._store_progress(run, hosted)
                stored_at = time.monotonic()
                if stored_at > opened_at + GIVE_WAY_SECONDS and self._gives_way(run, hosted):
                    break
        return None

    def _out(self, run: QueuedRun, hosted: HostedRun) -> Mapping[str, str]:
        invited = run.sites if self._insecure else self.federation.port.access.invited()
        uninvited = dict.fromkeys(set(run.sites).difference(invited), "has no valid invite")
        return hosted.given_up | uninvited

    def _gives_way(self, run: QueuedRun, hosted: HostedRun) -> bool:
        machine = hosted.view.coordinator.machine
        if machine.phase is not Phase.GATHERING:
            return False
        absent = self._offline(run, machine.roster.connected())
        if ready := absent and any(not self._offline(each) for each in self._free()):
            hosted.note("control", None, f"gives way to a later run, while {some(absent)} is away")
        return bool(ready)

    async def _store_progress(self, run: QueuedRun, hosted: HostedRun) -> None:
        shown, reason = _progress(hosted.view.status()), self._reason(run, hosted)
        update = self._aside.update
        with suppress(StorageError):  # A full disk pauses the run, and must not fail it.
            if not await asyncio.to_thread(update, run, "running", reason=reason, **shown):
                await asyncio.to_thread(update, run, "cancelled", **shown)

    def _reason(self, run: QueuedRun, hosted: HostedRun) -> str:
        """What holds the run up, if anything does."""
        state, reason = hosted.view.state()
        if state not in ("waiting", "paused"):
            return ""
        states = self.federation.standby.states
        asking = [n for n in run.sites if n in states and states[n].activity == SiteState.ASKING]
        offline = self._offline(run, hosted.view.coordinator.machine.roster.connected())
        causes = {"offline": offline, "yet to approve it": asking}
        return "; ".join([reason, *(f"{what}: {some(who)}" for what, who in causes.items() if who)])

    def _look_up(self, site: str, run_id: str) -> pb.End | str:
        run = self._queue.find_by_id(run_id)
        if run is None or site not in run.sites:
            return NO_SUCH_RUN
        if run.state == "finished":
            return pb.End(reason=run.reason, incomplete=run.incomplete, best_round=run.best_round)
        if run.is_over:
            return pb.End(cause=pb.End.FAILED, reason=run.reason)
        return _turn(run) if run.state == "running" else ""


def _turn(run: QueuedRun) -> str:
    return f"{run.run_id}-{run.turns}"


def _progress(status: Status) -> dict[str, Any]:
    return status.model_dump(include={"round", "rounds", "best_round", "metric", "metrics"})


def _disk_problem(folder: Path) -> str | None:
    """Return why the folder has no room for even a small run, if so."""
    try:
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(1 << 20))
    except OSError as error:
        return f"cannot write in {folder}: {error.strerror}"
    return None


def _describe(name: str, state: SiteState | None) -> StandingSite:
    if state is None:
        return StandingSite(name=name, activity="offline")
    known = state.activity in SiteState.Activity.values()
    return StandingSite(
        name=name,
        activity=cast(Activity, SiteState.Activity.Name(state.activity if known else 0).lower()),
        tasks=list(state.tasks),
        reason=state.reason[:MAX_REASON],
        restarts=state.restarts,
    )


async def _pause(stop: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(stop.wait(), seconds)


@asynccontextmanager
async def serve_hub(directory: Path, given: Mapping[str, Any]) -> AsyncIterator[Hub]:
    """Open or create the hub in `directory`. `given` has settings of the network alone."""
    check_names(given)
    if of_runs := sorted(given.keys() - NetworkSettings.model_fields.keys()):
        raise SettingsError(f"`{of_runs[0]}` is a run's setting; give it to `localsgd submit`")
    settings = parse_settings(given)
    async with AsyncExitStack() as stack:
        queue = stack.enter_context(closing(Queue(directory, create=True)))
        stack.callback(lock_folder(directory).release)
        hub = Hub(queue, stack.enter_context(closing(Queue(directory))), settings)
        port = stack.enter_context(closing(hub.federation.port))
        hub.url = await stack.enter_async_context(serve_hub_http(hub, settings, port.http_token))
        hub.address = await stack.enter_async_context(hub.federation.listening())
        logger.info("sites connect to %s; watch the queue at %s", hub.address, hub.url)
        yield hub
