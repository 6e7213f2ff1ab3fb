"""`localsgd site`."""

import shutil
import signal
import sys
import threading
from pathlib import Path

from localsgd.file_options import Switch
from localsgd_common.errors import SettingsError
from localsgd_common.text import printable

DISMISSED = 77
"""EX_NOPERM, by which a service manager knows that starting the agent again is of no use."""


def site(
    coordinator: str,
    /,
    *command: str,
    policy: Path | None = None,
    state_dir: Path | None = None,
    restarts: int = 3,
    linger: float = 3600.0,
    name: str | None = None,
    insecure: Switch = False,
    json_logs: Switch = False,
) -> None:
    """Stay connected, and start this site's own command for each run.

    For example: localsgd site alice.invite -- python train.py

    Parameters
    ----------
    coordinator
        This site's invite file, or HOST:PORT with --name and --insecure.
    command
        After `--`, a program and its arguments. It is started as it stands, without a shell.
        Only {RUN_ID} in it is replaced, by the run's id.
    policy
        A TOML file with what this site accepts, and with any named tasks.
    state_dir
        Where to keep the site's log and keys, and the state of a command that names no folder.
        Default: the user's state folder.
    restarts
        How often to start a crashed command again in one run.
    linger
        Seconds for which the command of a finished run may keep the next run waiting.
    name
        This site's name, without an invite.
    insecure
        Connect in plaintext, without an invite.
    json_logs
        Log one JSON object a line.
    """
    from localsgd.terminal import configure_logging
    from localsgd_client.connection.endpoint import Endpoint
    from localsgd_client.policy import Policy
    from localsgd_client.standing.agent import Agent, Duties
    from localsgd_client.standing.folder import SiteFolder
    from localsgd_client.standing.standby import DismissedError

    configure_logging(json_logs)
    endpoint = Endpoint.parse(coordinator, name, insecure)
    rules = Policy.of(policy) if policy else None
    tasks = (rules.tasks if rules else {}) | ({"": list(command)} if command else {})
    if not tasks:
        raise SettingsError(
            "give a command, as in `localsgd site INVITE -- python train.py`, or a --policy "
            "with `tasks`"
        )
    for program, *arguments in tasks.values():
        if "\0" in "".join([program, *arguments]) or not shutil.which(program):
            advice = "; no shell is used, so give each word by itself" if " " in program else ""
            raise SettingsError(f"there is no program {program!r} to start{advice}")
    if not (restarts >= 0 and linger >= 0):
        raise SettingsError("--restarts and --linger cannot be negative")
    stop = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stop.set())
    duties = Duties(tasks=tasks, policy=rules, restarts=restarts, linger=linger)
    try:
        Agent(endpoint, SiteFolder(state_dir, endpoint), duties).run(stop)
    except DismissedError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(DISMISSED)
