"""The coordinator picks a run's target and dictionary. This holds them to the site's word."""

import numpy as np

from localsgd_client.nocode.site import SiteData
from localsgd_client.nocode.summary import ColumnChoices, looks_like
from localsgd_client.oversight.turn import Turn, digest_of
from localsgd_common.errors import DataError, StorageError
from localsgd_common.files import write_private
from localsgd_common.nocode.schema import column_key


def require_consent(
    site: SiteData, choices: ColumnChoices, own: str | None, asked: str | None, turn: Turn | None
) -> None:
    """`own` is the site's --target, and `asked` is the run's."""
    if site.file.labels is not None:  # An array or a folder of images has only one outcome.
        return
    if not own:
        _require_target_not_ignored(site, choices)
    if turn:
        _require_no_identifiers(site, choices, own)
    if turn and own and asked and column_key(own) != column_key(asked):
        _require_same_outcome(turn, site, own, asked)


def _require_target_not_ignored(site: SiteData, choices: ColumnChoices) -> None:
    target = site.training.target
    names = target.name, site.originals.get(target.name, target).name
    if set(map(column_key, names)) & set(map(column_key, choices.ignore)):
        raise DataError(f"the run would predict `{target.name}`, which --ignore keeps at this site")


def _require_no_identifiers(site: SiteData, choices: ColumnChoices, own: str | None) -> None:
    """Under an agent nobody has seen what the run names, so the site must have vouched for it."""
    mapping, target, people = site.habits.mapping, site.training.target, site.training.people
    said = *choices.include, *choices.categorical, own or ""
    vouched = set(map(column_key, [*said, *(mapping.columns if mapping else ())]))
    first_rows = people.first_rows(np.arange(site.file.rows))
    for name, column in (site.originals or {target.name: target}).items():
        is_vouched = vouched & {column_key(name), column_key(column.name)}
        if not is_vouched and (kind := looks_like(column, people, first_rows)):
            raise DataError(
                f"the run would use `{column.name}`, which looks like {kind}; if it is not, use "
                "--include"
            )


def _require_same_outcome(turn: Turn, site: SiteData, own: str, asked: str) -> None:
    """The site's --target `own` stands for one outcome, while the runs' may change."""
    problem = f"the run predicts `{asked}`, and --target gives `{own}`"
    if site.file.find(asked) is not None:
        raise DataError(f"{problem}, another column; leave --target out")
    note = turn.folder.parents[1] / f"{digest_of(column_key(own))[:16]}.target"
    try:
        if not note.exists():
            write_private(note, asked.encode())
        first = note.read_text("utf-8", "replace")
    except OSError as error:
        raise StorageError(f"cannot keep {note}: {error.strerror}") from None
    if column_key(first) != column_key(asked):
        raise DataError(
            f"{problem}, which has so far stood for `{first}`; offer a task for each outcome, or, "
            f"if the two are the same, delete {note}"
        )
