"""`localsgd demo`."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter


def demo(*, dir: Path | None = None, stay: Annotated[bool, Parameter(negative=())] = False) -> None:
    """Train on handwritten digits with four client processes, none of which sees every digit.

    Parameters
    ----------
    dir
        Keep the run in this folder. Default: a temporary one.
    stay
        Keep the dashboard up afterwards.
    """
    from localsgd.digits import SITE_LABELS

    os.environ["OMP_NUM_THREADS"] = "1"  # Five processes share the machine.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    print(f"Starting a coordinator and {len(SITE_LABELS)} clients...", file=sys.stderr)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="localsgd-demo-")))
        sites = {}
        # They start first, so that they import torch while this process does.
        for name in SITE_LABELS:
            command = [sys.executable, "-P", "-m", "localsgd.demo.site", name]
            # In a session of its own, or a group on Windows, a client is spared the terminal's
            # Ctrl-C and its traceback.
            site = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                encoding="utf-8",
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            sites[name] = stack.enter_context(site)
            stack.callback(site.kill)

        import asyncio

        from localsgd.demo.federation import federate
        from localsgd.terminal import configure_logging

        configure_logging(json_logs=False)
        asyncio.run(federate(dir or scratch / "run", scratch, sites, stay))
