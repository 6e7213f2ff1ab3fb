"""`localsgd history`."""

import sys
from pathlib import Path
from typing import Literal

from localsgd_common.errors import StorageError


def history(
    *,
    dir: Path = Path("run"),
    table: Literal["rounds", "clients", "evaluations", "events"] = "rounds",
    out: Path | None = None,
) -> None:
    """Write a run's history as CSV.

    Parameters
    ----------
    dir
        The run folder.
    table
        What a row is: a round, a client in a round, one value of an evaluation, or an event.
    out
        The file to write. Default: standard output.
    """
    import itertools
    import sqlite3

    from localsgd_server.storage.history_csv import history_csv

    pieces = (piece.encode() for piece in history_csv(dir, table))
    try:
        # A wrong folder is reported before an existing file is emptied.
        text = itertools.chain([next(pieces)], pieces)
        if out is None:
            sys.stdout.buffer.writelines(text)
            return
        try:
            with out.open("wb") as file:
                file.writelines(text)
        except OSError as error:
            raise StorageError(f"cannot write {out}: {error.strerror}") from None
    except sqlite3.Error as error:
        raise StorageError(f"the history in {dir} is damaged: {error}") from None
