"""`localsgd dashboard`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter


def dashboard(
    *,
    dir: Path = Path("run"),
    http: str = "127.0.0.1:8000",
    public_status: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Reopen a run's or a hub's dashboard and REST API from its folder, without training.

    Parameters
    ----------
    dir
        The folder of a run or of a hub.
    http
        HOST:PORT to serve on.
    public_status
        Serve status without the token on addresses other than loopback.
    """
    import asyncio
    from contextlib import AsyncExitStack, closing, suppress
    from functools import partial

    from localsgd_common.settings import Settings
    from localsgd_server.federation.access_folder import AccessFolder
    from localsgd_server.storage.queue import is_hub
    from localsgd_server.web.serve import serve_http, serve_hub_http
    from localsgd_server.web.stored_hub import StoredHub
    from localsgd_server.web.stored_run import StoredRun

    async def serve() -> None:
        async with AsyncExitStack() as stack:
            if is_hub(dir):
                front = partial(serve_hub_http, stack.enter_context(closing(StoredHub(dir))))
            else:
                StoredRun(dir).status()  # A wrong folder is refused before it is written to.
                front = partial(serve_http, StoredRun(dir))
            with closing(AccessFolder(dir)) as access:
                token = access.token()
            settings = Settings(http=http, public_status=public_status)
            url = await stack.enter_async_context(front(settings, token))
            print(f"The dashboard of {dir} is at {url} until you press Ctrl-C.", flush=True)
            await asyncio.Future()

    with suppress(KeyboardInterrupt):
        asyncio.run(serve())
