"""`localsgd cancel`."""

from pathlib import Path


def cancel(name: str, *, dir: Path = Path("hub")) -> None:
    """Take a run out of a hub's queue, or stop it. `localsgd submit --resume` carries it on.

    Parameters
    ----------
    name
        A run, or a sweep.
    dir
        The hub's folder.
    """
    from localsgd import queueing

    print(f"Cancelled {', '.join(run.name for run in queueing.cancel(dir, name))}.")
