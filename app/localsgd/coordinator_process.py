"""Sets up a process whose one job is to coordinate, as those of `server` and `hub` are."""

import ctypes
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import Event

_M_ARENA_MAX = -8


def run_coordinator(work: Callable[["Event"], Awaitable[None]], json_logs: bool) -> None:
    """Run `work` on an event loop. Its argument is set by Ctrl-C and by SIGTERM."""
    _share_one_heap()

    import asyncio

    import torch

    from localsgd.terminal import configure_logging

    async def main() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
        await work(stop)

    configure_logging(json_logs)
    # The fold shares whole pieces among its own threads, so the core count changes no bit.
    torch.set_num_threads(1)
    asyncio.run(main())


def _share_one_heap() -> None:
    """glibc gives each of gRPC's threads a heap of its own, and each hoards freed chunks."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)
