"""`localsgd audit`."""

from pathlib import Path

from localsgd.file_options import Switch
from localsgd_common.errors import SettingsError


def audit(
    coordinator: str,
    run: str | None = None,
    /,
    *,
    state_dir: Path | None = None,
    name: str | None = None,
    insecure: Switch = False,
) -> None:
    """Show this site's own log: a line for each run, or all that one run asked and got.

    Parameters
    ----------
    coordinator
        This site's invite file, or HOST:PORT with --name and --insecure.
    run
        A run's name or id.
    state_dir
        The folder that `localsgd site` was given, if any.
    name
        This site's name, without an invite.
    insecure
        The site connects without an invite.
    """
    from localsgd.site_log import entry_lines, summarise
    from localsgd_client.connection.endpoint import Endpoint
    from localsgd_client.standing.folder import SiteFolder

    folder = SiteFolder(state_dir, Endpoint.parse(coordinator, name, insecure))
    found = sorted(map(summarise, folder.logs()), key=lambda each: each.time)
    if not found:
        raise SettingsError(
            f"{folder.path} holds no log; if `localsgd site` has a --state-dir or runs as another "
            "user, do the same here"
        )
    if run is None:
        print("\n".join(map(str, found)))
        return
    if not (chosen := [each for each in found if run in (each.name, each.log.run_id)]):
        raise SettingsError(f"this site has no log of a run {run!r}; leave it out for a list")
    for summary in chosen:
        print(summary.log.path)
        for entry in summary.log.read():
            print("\n".join(entry_lines(entry)))
