"""Background tasks that cannot end in silence."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

logger = logging.getLogger("localsgd.server")

LONGEST_DELAY_SECONDS = 30.0


async def supervise(
    what: str, work: Callable[[], Awaitable[None]], report: Callable[[str], None] = logger.error
) -> None:
    """Run `work` until it returns or is cancelled. Whenever it raises, start it again.

    A fault that repeats is reported once, so that it cannot fill the log.
    """
    delay, reported = 0.25, None
    while True:
        try:
            return await work()
        except Exception as error:
            if reported != (reported := type(error)):
                report(f"{what} failed and was started again: {type(error).__name__}: {error}")
                logger.debug("where %s failed", what, exc_info=True)
                delay = 0.25
        await asyncio.sleep(delay)
        delay = min(2 * delay, LONGEST_DELAY_SECONDS)
