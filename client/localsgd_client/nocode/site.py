"""A site's files, split into rows to train on and rows to hold out."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from localsgd_client.nocode.column import Column, Indices, Mask, Numbers
from localsgd_client.nocode.conforming import conform, ignored_entries
from localsgd_client.nocode.encoding import (
    Inputs,
    encode_inputs,
    encode_targets,
)
from localsgd_client.nocode.markers import doubtful_markers, markers_of_absence, markers_of_nines
from localsgd_client.nocode.moments import MIN_NUMBERS
from localsgd_client.nocode.people import People, people_by
from localsgd_client.nocode.people_search import find_people
from localsgd_client.nocode.source import Source
from localsgd_client.nocode.summary import ColumnChoices, is_quantity, summarise, summarise_under
from localsgd_common.errors import DataError, ProblemsError, SettingsError
from localsgd_common.nocode.dictionary import Habits, SiteMapping
from localsgd_common.nocode.schema import MIN_ROWS, Dictionary, ModelCard, Summary, column_key

_SPLITS = frozenset({"train", "test", "testing", "val", "valid", "validation"})
_FEW_CLASSES = 20
_log = logging.getLogger("localsgd")


class MissingTargetError(DataError):
    """The data has nothing to predict."""


@dataclass(frozen=True)
class SecretShare:
    """Hold each person out by a secret coin, as differential privacy needs.

    In a known shuffle, adding one person would change which of all the others train.
    """

    share: float
    seed: int = field(repr=False)


@dataclass(frozen=True)
class Rows:
    """Some rows of a source, each with a target."""

    source: Source
    target: Column
    rows: Indices
    people: People

    @property
    def headcount(self) -> int:
        return self.people.count(self.rows)


@dataclass(frozen=True)
class Examples:
    inputs: Inputs
    targets: Numbers

    def __len__(self) -> int:
        return len(self.targets)


@dataclass(frozen=True)
class SiteData:
    """A site's rows, and what it says about them."""

    training: Rows
    held_out: Rows
    summary: Summary
    withheld: dict[str, str]
    """By column: why none of its values are sent, and how to release them."""
    file: Source
    """The training table as it was read, with the columns that no model sees."""
    habits: Habits
    dictionary: Dictionary | None = None
    originals: dict[str, Column] = field(default_factory=dict)
    """By the dictionary's names: the file's own columns."""

    @property
    def sent(self) -> Summary:
        """What the coordinator gets in place of `summary`, which may have to stay here."""
        silent = self.dictionary and not self.dictionary.summaries
        return Summary(rows=self.summary.rows) if silent else self.summary

    def absent(self, card: ModelCard) -> frozenset[str]:
        """Name the model's columns that this site trains without."""
        offered = {column_key(c.name) for c in self.summary.columns if c.kind != "withheld"}
        return frozenset(f.name for f in card.features if column_key(f.name) not in offered)

    @property
    def people_note(self) -> str | None:
        """Say how rows were grouped into people, if the site had to guess."""
        return _people_note(self.training)

    def encode(self, card: ModelCard) -> tuple[Examples, Examples]:
        """Return the training and the held-out examples."""
        absent = self.absent(card)

        def examples(part: Rows) -> Examples:
            inputs = encode_inputs(part.source, card, part.rows, absent=absent)
            return Examples(inputs, encode_targets(part.target, card)[part.rows])

        return examples(_of_known_classes(self.training, card)), examples(self.held_out)

    def persons(self, card: ModelCard) -> Indices:
        """Number the person of each training example."""
        return self.training.people.of(self.training.rows[self.known(card)])

    def known(self, card: ModelCard) -> Mask:
        """Mark the training rows whose class the model has."""
        return ~np.isnan(encode_targets(self.training.target, card)[self.training.rows])


def prepare_site(
    data: Source,
    test: Source | None,
    target: str | None,
    holdout: float | SecretShare,
    choices: ColumnChoices,
    dictionary: Dictionary | None = None,
    mapping: SiteMapping | None = None,
) -> SiteData:
    """Check, split and summarise. The same files and `holdout` always give the same split."""
    if dictionary:
        return _prepare_under(dictionary, mapping, data, test, target, holdout, choices)
    if mapping:
        raise SettingsError("--mapping maps columns to a data dictionary, and this run has none")
    apart = {column_key(name) for name in (target or "", *choices.ignore, *choices.categorical)}
    markers = markers_of_absence(c for key, c in data.columns.items() if key not in apart)
    markers += markers_of_nines(_measurements(data, target, choices))
    data, test = data.noted(markers), test and test.noted(markers)
    parts = [_labelled(source, target, choices) for source in (data, test) if source]
    training, held_out = _training_and_held_out(parts, holdout)
    summary, withheld = summarise(data, training.target, training.rows, training.people, choices)
    numeric = [c.name for c in (*summary.columns, summary.target) if c and c.present]
    problems = doubtful_markers(data, filter(None, map(data.find, numeric)))
    for column in filter(None, map(test.find, numeric)) if test else ():
        problems += column.parsed[1]
    if problems:
        raise ProblemsError(problems)
    return SiteData(
        training, held_out, summary, withheld, data, _habits(data, None, choices.ignore)
    )


def _measurements(data: Source, target: str | None, choices: ColumnChoices) -> list[Column]:
    """Return the columns that may be quantities, and of which the user has said nothing."""
    said = {data.find(name) for name in choices.ignore + choices.categorical + choices.include}
    outcome = data.find(target or "")
    if outcome is not None and len(np.unique(outcome.comparable)) <= _FEW_CLASSES:
        said.add(outcome)
    return [] if data.sparse else [c for c in data.columns.values() if c not in said]


def _prepare_under(
    dictionary: Dictionary,
    mapping: SiteMapping | None,
    data: Source,
    test: Source | None,
    target: str | None,
    holdout: float | SecretShare,
    choices: ColumnChoices,
) -> SiteData:
    if target and column_key(target) != column_key(dictionary.target):
        raise SettingsError(
            f"the dictionary's target is `{dictionary.target}`; give this site's name for it in "
            "--mapping"
        )
    skipped = ignored_entries(data, dictionary, mapping, choices.ignore)
    files = [source for source in (data, test) if source]
    checked = [conform(file, dictionary, mapping, skipped=skipped) for file in files]
    numeric = [c for name, c in checked[0].originals.items() if dictionary.columns[name].range]
    problems = [line for each in checked for line in each.faults + each.surprises]
    if problems := list(dict.fromkeys(problems + doubtful_markers(data, numeric))):
        raise ProblemsError(problems)
    parts = [
        # People show in the columns that the dictionary leaves out, so the whole file is searched.
        _filled(
            each.source,
            each.source.require(dictionary.target),
            _people(file, each.originals[dictionary.target], choices),
        )
        for file, each in zip(files, checked, strict=True)
    ]
    training, held_out = _training_and_held_out(parts, holdout)
    summary = summarise_under(dictionary, training.source, training.rows, training.people)
    habits, originals = _habits(data, mapping, skipped), checked[0].originals
    return SiteData(training, held_out, summary, {}, data, habits, dictionary, originals)


def _habits(data: Source, mapping: SiteMapping | None, ignored: Iterable[str]) -> Habits:
    missing, censored = data.notation.missing, data.notation.censored
    return Habits(missing=missing, censored=censored, mapping=mapping, ignored=(*sorted(ignored),))


def _training_and_held_out(parts: list[Rows], holdout: float | SecretShare) -> tuple[Rows, Rows]:
    """Take the rows of --data, and those of --test if there is one."""
    training, held_out = parts if len(parts) > 1 else _split(parts[0], holdout)
    if training.headcount < MIN_ROWS:
        note = _people_note(training)
        found = f"{training.headcount} {'people' if training.people.likeliest else 'rows'}"
        raise DataError(
            f"{training.source.origin} has {found} to train on, and a site needs {MIN_ROWS}: with "
            f"fewer, its updates would give them away{f'. {note}' if note else ''}"
        )
    return training, held_out


def _split(part: Rows, holdout: float | SecretShare) -> tuple[Rows, Rows]:
    """Hold out a share of the people, each with all their rows."""
    persons = part.people.of(part.rows)
    if isinstance(holdout, SecretShare):
        coins = np.random.default_rng(holdout.seed).random(persons.max(initial=0) + 1)
        held = coins[persons] < holdout.share
    else:
        held = _fixed_share(part, persons, holdout)
    return replace(part, rows=part.rows[~held]), replace(part, rows=part.rows[held])


def _fixed_share(part: Rows, persons: Indices, holdout: float) -> Mask:
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(np.bincount(persons)))
    count = round(holdout * len(shuffled))
    if part.people.likeliest:  # Leave enough for the means that the model is scaled by.
        count = min(count, max(0, len(shuffled) - MIN_NUMBERS))
    held = np.isin(persons, shuffled[:count], kind="table")
    if holdout and held.sum() < MIN_ROWS:
        _log.warning("%s has too few people to hold some out, so all train", part.source.origin)
        held[:] = False
    return held


def _people_note(part: Rows) -> str | None:
    people = part.people
    if people.is_stated:
        return None
    if people.likeliest and part.headcount < len(part.rows):
        note = f"Rows that agree in {people.likeliest.names} count as one person's"
    elif doubts := [g.names for g in people.possible if g.signs >= 0 and g.groups.typical_size > 1]:
        note = (
            f"Rows that agree in {' or in '.join(doubts)} may be one person's, "
            f"so a value is sent only if {MIN_ROWS} such groups share it"
        )
    else:
        return None
    return f"{note}. If that is wrong, name the right column with --person, or use --one-row-each"


def _labelled(source: Source, name: str | None, choices: ColumnChoices) -> Rows:
    target = source.labels
    if target is None:
        target = _target_column(source, name)
    if source.images and "train" in target.labels.keys and _SPLITS.issuperset(target.labels.keys):
        raise DataError(
            f"the folders in {source.origin} are splits, not classes; "
            "give the training folder to --data, and the other to --test"
        )
    return _filled(source, target, _people(source, target, choices))


def _filled(source: Source, target: Column, people: People) -> Rows:
    # Bad cells count as filled for now. The summary reports them with those of other columns.
    readable = is_quantity(target) and not target.parsed[1]
    filled = ~np.isnan(target.numbers) if readable else target.labels.codes >= 0
    if lacking := source.rows - int(filled.sum()):
        _log.warning(
            "%s: %d rows have no `%s` and are left out", source.origin, lacking, target.name
        )
    return Rows(source, target, np.flatnonzero(filled), people)


def _people(source: Source, target: Column, choices: ColumnChoices) -> People:
    if choices.one_row_each:
        return People(is_stated=True)
    if choices.person:
        return people_by([source.require(name) for name in choices.person])
    keys = map(column_key, choices.include + choices.categorical)
    return find_people(source, target, {source.columns[k] for k in keys if k in source.columns})


def _target_column(source: Source, name: str | None) -> Column:
    if source.images:
        raise MissingTargetError(
            f"{source.origin} has no labels: put image files in one folder for each class, "
            "or name an array's labels with --labels"
        )
    if not name:
        raise MissingTargetError(
            f"nothing says which column of {source.origin} to predict; start the coordinator "
            "with --target, or name an array's labels with --labels"
        )
    if (column := source.find(name)) is None:
        advice = source.suggestion(name)
        raise MissingTargetError(f"{source.origin} has no target column `{name}`. {advice}")
    return column


def _of_known_classes(part: Rows, card: ModelCard) -> Rows:
    unknown = np.isnan(encode_targets(part.target, card)[part.rows])
    if not unknown.any():
        return part
    labels = part.target.labels
    example = labels.spellings[labels.codes[part.rows[unknown]].min()][:60]
    problem = (
        f"{part.source.origin}: {unknown.sum()} of {len(unknown)} training rows have a "
        f"`{part.target.name}` such as {example!r}, which is not among the agreed classes "
        f"({', '.join(card.classes[:12])})"
    )
    if unknown.mean() > 0.5:
        raise DataError(problem)
    # With few events, a site that writes 1 and 2 sends only the 1, which others use for an event.
    if len(labels.keys) == len(card.classes) == 2:
        raise DataError(
            f"{problem}. This site seems to code the outcome in another way: use the others' "
            "codes, or a data dictionary. If it is a third class, delete those rows"
        )
    _log.warning("%s; they are left out", problem)
    return replace(part, rows=part.rows[~unknown])
