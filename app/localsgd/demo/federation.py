"""The demo's coordinator, and the comparison that it ends with."""

import asyncio
import logging
from collections.abc import Mapping
from pathlib import Path
from subprocess import Popen

from rich.console import Console
from rich.table import Table

from localsgd import digits
from localsgd.demo.site import accuracy_without_federation
from localsgd.terminal import watch_run
from localsgd_common.errors import RunFailedError
from localsgd_server.federation.host import serve
from localsgd_server.federation.hosted import HostedRun
from localsgd_server.federation.invites import create_invite

logger = logging.getLogger("localsgd.demo")

SETTINGS = {
    "clients": len(digits.SITE_LABELS),
    "rounds": 60,
    "algorithm": "auto",
    "local_steps": "auto",
    "evaluate_every": 1,
    "listen": "127.0.0.1:0",
    "http": "127.0.0.1:0",
}
# Enough for each model without federation to have converged.
STEPS_ALONE, STEPS_POOLED = 500, 3000


async def federate(
    directory: Path, invites: Path, sites: Mapping[str, Popen[str]], stay: bool
) -> None:
    async with serve(directory, SETTINGS) as served:
        for name, site in sites.items():
            create_invite(directory, name, served.address, out=invites / f"{name}.invite")
            print(invites / f"{name}.invite", file=site.stdin, flush=True)
        stop = asyncio.Event()
        watcher = asyncio.create_task(_stop_if_a_site_fails(sites, stop))
        with watch_run(served.read_status):
            if not await served.train(stop):
                raise RunFailedError(f"the process of {watcher.result()} failed")
        watcher.cancel()
        Console().print(await asyncio.to_thread(_comparison, served))
        if stay:
            logger.info("the dashboard stays at %s until Ctrl-C", served.url)
            await asyncio.Event().wait()


async def _stop_if_a_site_fails(sites: Mapping[str, Popen[str]], stop: asyncio.Event) -> str:
    while not (failed := [name for name, site in sites.items() if site.poll()]):
        await asyncio.sleep(0.2)
    stop.set()
    return failed[0]


def _comparison(served: HostedRun) -> Table:
    table = Table("Trained on", "Accuracy", title="Held-out images of all ten digits", min_width=40)
    for name, data in digits.sites().items():
        seen = ", ".join(map(str, digits.SITE_LABELS[name]))
        alone = accuracy_without_federation(data, STEPS_ALONE)
        table.add_row(f"{name} alone (digits {seen})", f"{alone:.1%}")
    table.add_row("all four, federated", f"{served.status.metrics['accuracy']:.1%}", style="bold")
    pooled = accuracy_without_federation(digits.pooled(), STEPS_POOLED)
    table.add_row("all four, pooled", f"{pooled:.1%}")
    return table
