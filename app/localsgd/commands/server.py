"""`localsgd server`."""

import gc
import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from localsgd.coordinator_process import run_coordinator
from localsgd.settings_flags import with_settings_flags
from localsgd_common.errors import Error
from localsgd_common.settings import check_names, given_settings

if TYPE_CHECKING:
    from asyncio import Event

logger = logging.getLogger("localsgd.server")


@with_settings_flags
def server(
    file: Path | None = None,
    /,
    *,
    dir: Path = Path("run"),
    stay: Annotated[bool, Parameter(negative=())] = False,
    json_logs: Annotated[bool, Parameter(negative=())] = False,
    **flags: Any,
) -> None:
    """Run the coordinator. If the folder holds a run, resume it.

    Each setting is also a key of the TOML file and a LOCALSGD_* variable. A flag overrides a
    variable, which overrides the file.

    Parameters
    ----------
    file
        A TOML file of settings.
    dir
        The run folder.
    stay
        Keep serving after training ends.
    json_logs
        Log JSON lines.
    """
    given = given_settings(file, flags)
    check_names(given)
    run_coordinator(partial(_serve, dir, given, stay), json_logs)


async def _serve(directory: Path, given: dict[str, Any], stay: bool, stop: "Event") -> None:
    from localsgd.terminal import watch_run
    from localsgd_server.federation.host import serve

    async with serve(directory, given) as served:
        gc.freeze()  # A full collection would otherwise walk all of torch, and stall a round.
        try:
            with watch_run(served.read_status):
                finished = await served.train(stop)
        except Error as error:
            if stay:
                logger.error("the run failed: %s", error)
                await stop.wait()
            raise
        if not finished:
            logger.info("stopped after round %d; the same command resumes", served.status.round)
        elif stay:
            await stop.wait()
