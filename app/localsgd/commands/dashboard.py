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
    """Reopen a run's dashboard and REST API from its folder, without training.

    Parameters
    ----------
    dir
        The run folder.
    http
        HOST:PORT to serve on.
    public_status
        Serve status without the token on addresses other than loopback.
    """
    import asyncio
    from contextlib import closing, suppress

    from localsgd_common.settings import Settings
    from localsgd_server.federation.access_folder import AccessFolder
    from localsgd_server.web.serve import serve_http
    from localsgd_server.web.stored_run import StoredRun

    run = StoredRun(dir)
    run.status()  # A folder that holds no run is refused before anything is written to it.
    with closing(AccessFolder(dir)) as access:
        token = access.token()

    async def serve() -> None:
        async with serve_http(run, Settings(http=http, public_status=public_status), token) as url:
            print(f"The dashboard of {dir} is at {url} until you press Ctrl-C.", flush=True)
            await asyncio.Future()

    with suppress(KeyboardInterrupt):
        asyncio.run(serve())
