"""The terms on which a run's folder carries on under other settings.

`RunFolder` applies them as it opens. A hub applies them when a run is queued again, perhaps hours
before its turn, and must not wait for torch to load.
"""

import json
import sqlite3
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from localsgd_common.errors import SettingsError, StorageError
from localsgd_common.hub import QueuedRun
from localsgd_common.settings.fields import Lifetime, lifetime
from localsgd_server.storage import history
from localsgd_server.storage.given import DECIDE_THE_STOP, FILES
from localsgd_server.storage.queue import run_folder


def document(stored: history.History, name: str) -> Any:
    return json.loads(stored.document(name) or "null")


def has_started(stored: history.History) -> bool:
    """Until it has a model or a card, any setting may change."""
    return bool(stored.document("layout") or stored.document("model_card"))


def is_fixed(key: str, has_best: bool) -> bool:
    return lifetime(key) is Lifetime.FIXED or (has_best and lifetime(key) is Lifetime.FIXED_BY_BEST)


def is_extended(changed: Collection[str], rounds: int, ended_with: int, done: int) -> bool:
    """Whether a run has more to do, which has ended when `rounds` was `ended_with`."""
    return rounds > done and (rounds != ended_with or not DECIDE_THE_STOP.isdisjoint(changed))


def has_begun(directory: Path, run: QueuedRun) -> bool:
    """Whether it has a model. Raise if it has lost its rounds, and so would begin again."""
    with _history(directory, run) as stored:
        return bool(stored and stored.document("layout"))


def check_changes(directory: Path, run: QueuedRun, changes: Mapping[str, Any]) -> None:
    """Refuse changes that the folder would refuse at the run's turn, or would not act on."""
    with _history(directory, run) as stored:
        if not (stored and has_started(stored)):
            return
        before = (document(stored, "settings") or {}) | {
            key: run.settings.get(key) for key in FILES
        }
        ending, done = document(stored, "ending"), stored.last_round()
    changed = {key for key, value in changes.items() if value != before.get(key)}
    if refused := sorted(key for key in changed if is_fixed(key, run.best_round is not None)):
        raise SettingsError(f"`{refused[0]}` cannot change during a run; submit a new one")
    rounds = changes.get("rounds", before["rounds"])
    stays_ended = ending and not is_extended(changed, rounds, ending["rounds"], done)
    if rounds < done or (stays_ended and (changed or run.state == "finished")):
        raise SettingsError(
            f"{run.name} has done {done} rounds of {before['rounds']}; raise `rounds` to extend it"
        )


def let_go_on(directory: Path, run: QueuedRun, changes: Mapping[str, Any]) -> None:
    """End a pause, wait for the sites as a new run does, and let all of `changes` count.

    A folder acts only on what differs from the settings that it was last given, which would miss a
    change that undoes one made over REST.
    """
    with _history(directory, run) as stored:
        if stored:
            given = document(stored, "given") or {}
            names = given.get("config", {}).keys() - changes.get("config", {}).keys()
            config = {name: given["config"][name] for name in names}
            given = {key: given[key] for key in given.keys() - changes.keys()} | {"config": config}
            with stored.transaction():
                stored.put_document("given", json.dumps(given))
                stored.put_document("pause", "null")
                if stored.document("layout") and not document(stored, "ending"):
                    stored.put_document("gather", "true")


@contextmanager
def _history(directory: Path, run: QueuedRun) -> Iterator[history.History | None]:
    folder = run_folder(directory, run.name)
    if (folder / history.FILE_NAME).exists():
        try:
            with closing(history.History(folder)) as stored:
                yield stored
        except sqlite3.Error as error:
            raise StorageError(f"cannot use the history of {run.name}: {error}") from None
    elif run.round:
        raise SettingsError(f"the {run.round} rounds of {run.name} are gone from its folder")
    else:
        yield None
