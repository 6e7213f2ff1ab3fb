"""A federation with a single run, which is what `localsgd server` and `coordinate` serve."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from localsgd_server.federation.federation import Federation
from localsgd_server.federation.hosted import HostedRun, open_run
from localsgd_server.learning.learner import CustomParts
from localsgd_server.run.coordinator import AfterRound
from localsgd_server.web.serve import serve_http

logger = logging.getLogger("localsgd.server")


@asynccontextmanager
async def serve(
    directory: Path,
    given: Mapping[str, Any],
    parts: CustomParts | None = None,
    after_round: AfterRound | None = None,
) -> AsyncIterator[HostedRun]:
    """Open or resume the run in `directory`, with the settings that the user has `given`."""
    async with AsyncExitStack() as stack:
        run = stack.enter_context(open_run(directory, given, parts, after_round))
        settings = run.view.coordinator.settings
        federation = Federation(directory, settings)
        stack.callback(federation.port.close)
        await stack.enter_async_context(federation.hosting(run))
        token = federation.port.http_token
        run.url = await stack.enter_async_context(serve_http(run.view, settings, token))
        run.address = await stack.enter_async_context(federation.listening())
        run.begin()
        logger.info("clients connect to %s; watch the run at %s", run.address, run.url)
        stack.push_async_callback(federation.see_off, run)
        yield run
