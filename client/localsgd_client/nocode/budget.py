"""A no-code site's privacy budget: whose ledger its file uses, and what is drawn before joining."""

import contextlib
import hashlib
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from localsgd_client.nocode.groups import Groups
from localsgd_client.nocode.site import SiteData
from localsgd_client.nocode.summary import ColumnChoices
from localsgd_client.privacy.ledger import FOLDER, Ledger
from localsgd_client.privacy.terms import Privacy
from localsgd_common.errors import DataError, SettingsError, StorageError
from localsgd_common.files import default_state_folder, make_private_folder, write_private

_log = logging.getLogger("localsgd")


@dataclass(frozen=True)
class Notes:
    """Short texts beside the ledgers. Like those, they lie in `state_dir` and in the user's own."""

    state_dir: Path | None

    def keep(self, key: str, text: str, *, replace: bool = False) -> str:
        """Note `text` unless `key` has a note already. Return the note."""
        text, kept = text if replace else self.find(key) or text, False
        for path in self._paths(key):
            with contextlib.suppress(OSError):  # A container's home may be read-only.
                make_private_folder(path.parent)
                write_private(path, text.encode())
                kept = True
        if not kept:
            raise StorageError("cannot keep a privacy ledger; name a folder with --state-dir")
        return text

    def find(self, key: str) -> str | None:
        for path in self._paths(key):
            with contextlib.suppress(OSError):
                return path.read_text("utf-8")
        return None

    def _paths(self, key: str) -> list[Path]:
        name = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
        folders = filter(None, (self.state_dir, default_state_folder()))
        return [folder / FOLDER / f"{name}.note" for folder in folders]


def require_stated_people(site: SiteData, choices: ColumnChoices) -> None:
    """One person can tip a guess at who is who, which would regroup all rows and their count."""
    if site.file.images or choices.one_row_each:
        return
    grouping = site.training.people.likeliest
    if not (choices.person and grouping):
        guess = f", which seems to be {grouping.names}" if grouping else ""
        raise SettingsError(
            "--epsilon protects each person, and a guess at who they are would leak; give "
            f"--person the column that tells people apart{guess}, or give --one-row-each"
        )
    column, rows = grouping.key[0], site.training.rows
    if site.held_out.source is site.training.source:
        rows = np.append(rows, site.held_out.rows)
    if blank := int((Groups.of(column.comparable).codes[rows] < 0).sum()):
        raise DataError(
            f"{site.file.origin}: {blank:,} rows have no `{column.name}`, and --epsilon must know "
            "whose each row is; fill them in, or delete them"
        )


def ledger_of(
    data: Path, named: str | None, site: str, state_dir: Path | None
) -> tuple[str, Callable[[], object]]:
    """Name the ledger. A file keeps its own when it is edited, copied or used by another name.

    Call the function before the first step. Until then, `named` can still correct a wrong ledger.
    """
    contents = hashlib.sha256()
    try:
        for path in sorted(data.rglob("*")) if data.is_dir() else [data]:
            if path.is_file():
                with path.open("rb") as file:
                    contents.update(hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        raise StorageError(f"cannot read {error.filename}: {error.strerror}") from None
    notes = Notes(state_dir)
    same_bytes, same_place = f"contents {contents.hexdigest()}", f"path {data.resolve()}"
    trained = f"trained on {same_bytes}"
    # Other people's data may lie at an old path, but never has the same bytes.
    name = notes.find(trained) or named or notes.find(same_bytes) or notes.find(same_place) or site
    if named and name != named:
        _log.warning("%s has been trained on under the ledger `%s`, and keeps it", data, name)
    for key in same_bytes, same_place:
        notes.keep(key, name, replace=True)
    return name, partial(notes.keep, trained, name)


def secret_seed(state_dir: Path | None) -> int:
    """Return a seed that nobody else knows, and that is the same after a restart."""
    return int(Notes(state_dir).keep("seed", secrets.token_hex(16)), 16)


def noisy_count(privacy: Privacy, people: int, state_dir: Path | None) -> int:
    """Pay for a count that may be shown. `join` then finds it in the ledger, and pays no more."""
    from localsgd_client.privacy.budget import Budget
    from localsgd_client.privacy.randomness import SecretRandom

    assert privacy.data
    with contextlib.closing(Ledger(privacy.data)) as ledger:
        ledger.open(default_state_folder(), state_dir, is_named=True)
        return Budget(privacy, ledger).noisy_count(people, SecretRandom())
