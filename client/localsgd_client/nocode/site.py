"""A site's files, split into rows to train on and rows to hold out."""

import logging
from dataclasses import dataclass

import numpy as np

from localsgd_client.nocode.column import Column, Indices, Numbers
from localsgd_client.nocode.encoding import (
    Inputs,
    encode_inputs,
    encode_targets,
    warn_of_unknown_categories,
)
from localsgd_client.nocode.source import Source
from localsgd_client.nocode.summary import ColumnChoices, is_quantity, summarise
from localsgd_common.errors import DataError
from localsgd_common.nocode.schema import MIN_ROWS, ModelCard, Summary, column_key

_SPLITS = frozenset({"train", "test", "testing", "val", "valid", "validation"})
_log = logging.getLogger("localsgd")


class MissingTargetError(DataError):
    """The data has nothing to predict."""


@dataclass(frozen=True)
class Part:
    """Some rows of a source, each with a target."""

    source: Source
    target: Column
    rows: Indices


@dataclass(frozen=True)
class Examples:
    inputs: Inputs
    targets: Numbers

    def __len__(self) -> int:
        return len(self.targets)


@dataclass(frozen=True)
class SiteData:
    training: Part
    held_out: Part
    summary: Summary

    def encode(self, card: ModelCard) -> tuple[Examples, Examples]:
        """Return the training and the held-out examples."""
        offered = {column_key(c.name) for c in self.summary.columns if c.kind != "withheld"}
        absent = frozenset(f.name for f in card.features if column_key(f.name) not in offered)
        warn_of_unknown_categories(self.training.source, card)

        def examples(part: Part) -> Examples:
            inputs = encode_inputs(part.source, card, part.rows, absent=absent)
            return Examples(inputs, encode_targets(part.target, card)[part.rows])

        training = _of_known_classes(self.training, card)
        return examples(training), examples(self.held_out)


def prepare_site(
    data: Source, test: Source | None, target: str | None, holdout: float, choices: ColumnChoices
) -> SiteData:
    """Split and summarise. The same files always give the same split."""
    training = _labelled(data, target)
    if test:
        held_out = _labelled(test, target)
    else:
        shuffled = np.random.default_rng(0).permutation(training.rows)
        count = round(holdout * len(shuffled))
        if holdout and count < MIN_ROWS:
            _log.warning("%s has too few rows to hold some out, so all train", data.origin)
            count = 0
        held_out = Part(data, training.target, np.sort(shuffled[:count]))
        training = Part(data, training.target, np.sort(shuffled[count:]))
    if len(training.rows) < MIN_ROWS:
        raise DataError(
            f"{data.origin} has {len(training.rows)} rows to train on, and a site needs "
            f"{MIN_ROWS}: with fewer, its updates would give them away"
        )
    return SiteData(training, held_out, summarise(data, training.target, training.rows, choices))


def _labelled(source: Source, name: str | None) -> Part:
    target = source.labels
    if target is None:
        target = _target_column(source, name)
    if source.images and "train" in target.labels.keys and _SPLITS.issuperset(target.labels.keys):
        raise DataError(
            f"the folders in {source.origin} are splits, not classes; "
            "give the training folder to --data, and the other to --test"
        )
    filled = ~np.isnan(target.numbers) if is_quantity(target) else target.labels.codes >= 0
    if lacking := source.rows - int(filled.sum()):
        _log.warning(
            "%s: %d rows have no `%s` and are left out", source.origin, lacking, target.name
        )
    return Part(source, target, np.flatnonzero(filled))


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


def _of_known_classes(part: Part, card: ModelCard) -> Part:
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
    _log.warning("%s; they are left out", problem)
    return Part(part.source, part.target, part.rows[~unknown])
