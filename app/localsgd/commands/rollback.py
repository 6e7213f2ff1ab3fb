"""`localsgd rollback`."""

from pathlib import Path


def rollback(*, round: int, dir: Path = Path("run")) -> None:
    """Take a stopped run back to an earlier round, and discard the later ones.

    The sites may stay up. `localsgd server` then trains on from that round, or for a hub's run
    `localsgd submit --resume`.

    Parameters
    ----------
    round
        Go to the latest kept round at or before this one.
    dir
        The run folder.
    """
    from localsgd_server.storage.queue import hub_of
    from localsgd_server.storage.rollback import roll_back

    before, after = roll_back(dir, round)
    if before == after:
        print(f"The run is at round {before}, so nothing has changed")
    else:
        then = "submit --resume" if hub_of(dir) else "server"
        print(
            f"Went back from round {before} to round {after}; `localsgd {then}` trains on from it"
        )
