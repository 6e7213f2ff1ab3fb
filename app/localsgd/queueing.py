"""A hub's queue from Python. Each call works on its folder, whether or not the hub is running."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from localsgd_common.errors import SettingsError
from localsgd_common.hub import QueuedRun, Submission
from localsgd_server.federation.access_folder import FOLDER_NAME
from localsgd_server.hub import submissions
from localsgd_server.storage.queue import Queue

POLL_SECONDS = 0.25

Folder = str | os.PathLike[str]


def submit(
    dir: Folder,
    name: str,
    *,
    sites: Sequence[str] = (),
    site_task: str = "",
    init_from: str | None = None,
    evaluate: bool = False,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    resume: bool = False,
    **settings: Any,
) -> list[QueuedRun]:
    """Queue a run at the hub in `dir`, and return it, or all the runs of a sweep.

    Args:
        sites: Who takes part. Default: all who have an invite now.
        site_task: Which of its tasks each site starts.
        init_from: Begin with the final model of this run of the hub; NAME:best takes its best.
        evaluate: Only evaluate the model of `init` or `init_from`.
        sweep: Values for settings, or for `config.NAME`. Each combination is one run.
        resume: Queue the earlier run or sweep `name` again, with `settings` changed.
        settings: Any setting of `localsgd server` but those of the network.
    """
    fields = {
        "name": name,
        "settings": settings,
        "sites": sites,
        "site_task": site_task,
        "init_from": init_from,
        "evaluate": evaluate,
        "sweep": sweep or {},
        "resume": resume,
    }
    try:
        submission = Submission.model_validate(to_jsonable_python(fields, fallback=_plain))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"][:2]))
        raise SettingsError(f"`{where}`: {problem['msg'].lower()}") from None
    # Invites may come before the hub's first start. Without them the folder is a mistake.
    with closing(Queue(Path(dir), create=Path(dir, FOLDER_NAME).is_dir())) as queue:
        return submissions.submit(queue, submission)


def runs(dir: Folder, name: str | None = None, *, wait: bool = False) -> list[QueuedRun]:
    """Return the hub's runs, or the run or sweep `name`; with `wait`, once all are over."""
    return next(each for each in follow(dir, name) if not wait or all(r.is_over for r in each))


def cancel(dir: Folder, name: str) -> list[QueuedRun]:
    """Cancel a run, or what is left of a sweep, and return what was cancelled."""
    with closing(Queue(Path(dir))) as queue:
        return submissions.cancel(queue, name)


def follow(dir: Folder, name: str | None) -> Iterator[list[QueuedRun]]:
    """Yield what `runs` would return, a few times a second and for ever."""
    with closing(Queue(Path(dir))) as queue:
        while True:
            yield queue.runs() if name is None else submissions.select(queue, name)
            time.sleep(POLL_SECONDS)


def _plain(value: Any) -> Any:
    """Take a range, or an array or number of NumPy or PyTorch, for what it holds."""
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise SettingsError(f"a run takes only plain values, and {type(value).__name__} is none")
