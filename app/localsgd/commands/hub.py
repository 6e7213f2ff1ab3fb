"""`localsgd hub`."""

import gc
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from localsgd.coordinator_process import run_coordinator
from localsgd.settings_flags import with_settings_flags
from localsgd_common.settings import given_settings
from localsgd_common.settings.fields import NetworkSettings

if TYPE_CHECKING:
    from asyncio import Event


@partial(with_settings_flags, offered=NetworkSettings.model_fields)
def hub(
    file: Path | None = None,
    /,
    *,
    dir: Path = Path("hub"),
    invites_from: Path | None = None,
    json_logs: Annotated[bool, Parameter(negative=())] = False,
    **flags: Any,
) -> None:
    """Run a coordinator that outlives its runs, and takes those that `localsgd submit` queues.

    Parameters
    ----------
    file
        A TOML file of the settings below. Each is also a LOCALSGD_* variable.
    dir
        The hub's folder, which `invite` and `revoke` take too.
    invites_from
        A run folder whose invites shall work at this hub.
    json_logs
        Log JSON lines.
    """
    given = given_settings(file, flags)
    if invites_from:
        from localsgd_server.federation.invites import take_over_invites
        from localsgd_server.storage.lock import lock_folder
        from localsgd_server.storage.queue import Queue

        with closing(Queue(dir, create=True)):
            lock = lock_folder(dir)
            take_over_invites(dir, invites_from)
            lock.release()
    run_coordinator(partial(_serve, dir, given), json_logs)


async def _serve(directory: Path, given: dict[str, Any], stop: "Event") -> None:
    from localsgd_server.hub.hub import serve_hub

    async with serve_hub(directory, given) as hub:
        gc.freeze()  # A full collection would otherwise walk all of torch, and stall a round.
        await hub.work(stop)
