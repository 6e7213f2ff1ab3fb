"""`localsgd rollback`."""

from pathlib import Path


def rollback(*, round: int, dir: Path = Path("run")) -> None:
    """Take a stopped run back to an earlier round, and discard the later ones.

    The sites may stay up. `localsgd server` then trains on from that round.

    Parameters
    ----------
    round
        Go to the latest kept round at or before this one.
    dir
        The run folder.
    """
    from localsgd_server.storage.rollback import roll_back

    before, after = roll_back(dir, round)
    if before == after:
        print(f"The run is at round {before}, so nothing has changed")
    else:
        print(
            f"Went back from round {before} to round {after}; `localsgd server` trains on from it"
        )
