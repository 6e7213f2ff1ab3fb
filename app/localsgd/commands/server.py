"""`localsgd server`."""

import ctypes
import gc
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from localsgd.settings_flags import with_settings_flags
from localsgd_common.errors import Error
from localsgd_common.settings import check_names, given_settings

logger = logging.getLogger("localsgd.server")

_M_ARENA_MAX = -8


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
    _share_one_heap()

    import asyncio

    import torch

    from localsgd.terminal import configure_logging

    configure_logging(json_logs)
    # The fold shares whole pieces among its own threads, so the core count changes no bit.
    torch.set_num_threads(1)
    asyncio.run(_serve(dir, given, stay))


def _share_one_heap() -> None:
    """glibc gives each of gRPC's threads a heap of its own, and each hoards freed chunks."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)


async def _serve(directory: Path, given: dict[str, Any], stay: bool) -> None:
    import asyncio

    from localsgd.terminal import watch_run
    from localsgd_server.federation.host import serve

    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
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
