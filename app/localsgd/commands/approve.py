"""`localsgd approve`."""

import sys
from pathlib import Path

from localsgd.file_options import Switch
from localsgd_common.errors import SettingsError


def approve(
    coordinator: str,
    code: str | None = None,
    /,
    *,
    decline: Switch = False,
    state_dir: Path | None = None,
    name: str | None = None,
    insecure: Switch = False,
) -> None:
    """Show the run that waits for this site's approval, and approve or decline it.

    Run it at a site whose policy has `approve = true`. On a terminal it asks.

    Parameters
    ----------
    coordinator
        This site's invite file, or HOST:PORT with --name and --insecure.
    code
        The code that was shown with the run. It approves those very terms, without asking.
    decline
        Decline the run.
    state_dir
        The folder that `localsgd site` was given, if any.
    name
        This site's name, without an invite.
    insecure
        The site connects without an invite.
    """
    from localsgd.site_log import terms_lines
    from localsgd_client.connection.endpoint import Endpoint
    from localsgd_client.standing.folder import Decision, SiteFolder

    folder = SiteFolder(state_dir, Endpoint.parse(coordinator, name, insecure))
    record = folder.record()
    if record is None or record.activity != "ASKING":
        raise SettingsError(
            f"no run waits for approval in {folder.path}; if `localsgd site` has a --state-dir or "
            "runs as another user, do the same here"
        )
    if code not in (None, record.code):
        raise SettingsError("the run that waits has another code; leave the code out to see it")
    print("\n".join(terms_lines(record.name, record.task, record.terms)))
    if code is None and not decline:
        if not sys.stdin.isatty():
            print(f"To approve it, repeat this command with the code {record.code}")
            return
        answer = input("Approve it? [yes, no, or Enter to decide later] ").strip().lower()
        if answer not in ("y", "yes", "n", "no"):
            return
        decline = answer.startswith("n")
    folder.decide(Decision(code=record.code, is_approved=not decline))
    print("Declined." if decline else "Approved.")
