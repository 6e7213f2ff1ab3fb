"""From the sites' summaries to one model card, and why a site does not fit. No I/O."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from localsgd_common.errors import DataError
from localsgd_common.nocode.schema import (
    MAX_INPUTS,
    MAX_VALUES,
    MIN_ROWS,
    ColumnSummary,
    Feature,
    ImageInput,
    ModelCard,
    ModelName,
    Moments,
    Scaling,
    Summary,
    Task,
    column_key,
    value_key,
)
from localsgd_common.settings import Settings

IMPLIED_TASK: dict[str | None, Task] = {"logistic": "classification", "linear": "regression"}

_TARGET = " target"  # No column key has a space.
_FORM = " form"
_ZEROS = Moments(mean=0, deviation=0, whole=True)


@dataclass(frozen=True)
class Conflict:
    message: str
    outvoted: bool
    """False when as many sites agree with this one as disagree."""


def fixed_task(settings: Settings) -> Task | None:
    return settings.task or IMPLIED_TASK.get(settings.model)


def check_alone(site: str, summary: Summary, settings: Settings) -> str | None:
    """Return why this site cannot take part, whatever the others hold."""
    target = summary.target
    if target is None:
        if settings.target is None:
            return f"{site} has a table, but the coordinator was started without `--target`"
        return f"{site} has no column `{settings.target}`, which is the target"
    if target.kind not in ("number", "text") or not summary.rows:
        return f"the target `{target.name}` is empty at {site}"
    if fixed_task(settings) == "regression" and target.kind == "text":
        return (
            f"the target `{target.name}` is text at {site}, but regression needs numbers; "
            "to predict classes, start the coordinator with `--model logistic`"
        )
    if settings.model == "cnn" and not summary.images:
        return f"{site} has a table, but `cnn` needs images; use `mlp` for tables"
    return None


def _traits(summary: Summary) -> dict[str, tuple[str, str]]:
    """Return what must be alike at all sites: by key, a subject and what it is at this one."""
    traits = {_FORM: ("the data", "a set of images" if summary.images else "a table")}
    if summary.images and not summary.images.resizable:
        traits[" shape"] = ("the image size", "×".join(map(str, summary.images.shape)))
    columns = {column_key(column.name): column for column in summary.columns}
    for key, column in ({_TARGET: summary.target} | columns).items():
        if column and column.kind in ("number", "text"):
            traits[key] = (f"column `{column.name}`", _kind_word(column.kind == "number"))
    return traits


def _kind_word(numeric: bool) -> str:
    return "numeric" if numeric else "text"


def find_conflicts(summaries: Mapping[str, Summary]) -> dict[str, Conflict]:
    """Return the sites that disagree with most others. A tie goes against text."""
    sides: dict[str, dict[str, list[str]]] = {}
    subjects: dict[str, str] = {}
    for site, summary in sorted(summaries.items()):
        for key, (subject, trait) in _traits(summary).items():
            subjects.setdefault(key, subject)
            sides.setdefault(key, {}).setdefault(trait, []).append(site)
    conflicts: dict[str, Conflict] = {}
    for key, by_trait in sides.items():
        ranked = sorted(by_trait.items(), key=lambda side: (-len(side[1]), side[0]))
        usual, majority = ranked[0]
        for trait, sites in ranked[1:]:
            for site in sites:
                message = f"{subjects[key]} is {trait} at {site} but {usual} at {_list(majority)}"
                conflicts.setdefault(site, Conflict(message, len(sites) < len(majority)))
    return conflicts


def check_against(site: str, summary: Summary, card: ModelCard) -> str | None:
    """Return why this site cannot train the agreed model."""
    agreed = {column_key(item.name): _kind_word(bool(item.scaling)) for item in card.features}
    if card.task == "regression":
        agreed[_TARGET] = "numeric"
    agreed[_FORM] = "a set of images" if card.images else "a table"
    if card.images:
        agreed[" shape"] = "×".join(map(str, card.images.shape))
    for key, (subject, trait) in _traits(summary).items():
        if agreed.get(key, trait) != trait:
            return f"{subject} is {trait} at {site} but {agreed[key]} at the other sites"
    lacking = _lacking(summary, card)
    if len(lacking) > len(card.features) / 2:
        return f"{site} lacks most of the other sites' columns: {_names(lacking)}"
    return None


def differences(site: str, summary: Summary, card: ModelCard) -> list[str]:
    """Return what this site should know about how the agreed schema treats its columns."""
    used = {column_key(feature.name) for feature in card.features}
    unused = [item.name for item in summary.columns if column_key(item.name) not in used]
    notes = []
    if lacking := _lacking(summary, card):
        notes.append(f"{site} has no column {_names(lacking)}; its rows count as missing there")
    if unused:
        notes.append(
            f"the model leaves out {_names(unused)} of {site}: it needs columns that most sites "
            "have, that vary, and that are not identifiers, dates or free text"
        )
    if narrow := _narrow(summary, card):
        notes.append(
            f"{_names(narrow)} of {site} vary far less than the other sites': "
            "check that all use the same units"
        )
    return notes


def _narrow(summary: Summary, card: ModelCard) -> list[str]:
    scalings = {column_key(feature.name): feature.scaling for feature in card.features}
    pairs = [(c.name, c.moments, scalings.get(column_key(c.name))) for c in summary.columns]
    if summary.target:
        pairs.append((summary.target.name, summary.target.moments, card.target_scaling))
    if summary.images and card.images:
        pairs.append(("pixels", summary.images.moments, card.images.scaling))
    return [
        name
        for name, own, agreed in pairs
        if own and agreed and not summary.sparse and 0 < 100 * own.deviation < agreed.scale
    ]


def _lacking(summary: Summary, card: ModelCard) -> list[str]:
    own = {column_key(column.name) for column in summary.columns}
    lacking = [feature.name for feature in card.features if column_key(feature.name) not in own]
    return [] if summary.sparse else lacking


def merge(summaries: Mapping[str, Summary], settings: Settings) -> ModelCard:
    """Build the card of sites without conflicts. Their order makes no difference."""
    sites = [summary for _, summary in sorted(summaries.items())]
    targets = [site.target for site in sites if site.target]
    name = settings.target or targets[0].name
    task = fixed_task(settings) or _guess_task(targets)
    classes = _union(targets) if task == "classification" else ()
    scaling = _pool((target.present, target.moments) for target in targets)
    if task == "classification" and len(classes) < 2:
        raise DataError(
            f"the target `{name}` has fewer than two classes with {MIN_ROWS} people at one site. "
            "If it is a quantity, start the coordinator with `--model linear`; if it has over 20 "
            f"numbered classes, start each site with `--categorical {name}`"
        )
    if task == "regression" and scaling is None:
        raise DataError(f"the target `{name}` varies in too few rows to learn from")

    images, features, norms = None, [], [1.0] * len(sites)  # The bias is an input of 1.
    if sites[0].images:
        images = _merge_images(sites)
        norms = [1.0 + math.prod(images.shape)]
    for columns in _shared_columns(sites):
        if feature := _merge_column(columns, sites):
            features.append(feature)
            norms = [n + _mean_square(feature, c) for n, c in zip(norms, columns, strict=True)]
    if not features and not images:
        raise DataError(
            f"the sites share no usable column besides `{name}`: check that their column names "
            f"match, and that one of them has at least {2 * MIN_ROWS} people to train on"
        )
    simplest: ModelName = "logistic" if classes else "linear"
    card = ModelCard(
        model=settings.model or simplest,
        target=name,
        classes=classes,
        target_scaling=None if classes else scaling,
        features=tuple(features),
        images=images,
        rows=sum(site.rows for site in sites),
        row_norm=max(norms),
    )
    if card.inputs > MAX_INPUTS:
        raise DataError(f"a row would have {card.inputs:,} inputs; the limit is {MAX_INPUTS:,}")
    return card


def _guess_task(targets: list[ColumnSummary]) -> Task:
    if targets[0].kind == "text":
        return "classification"
    # A small site may have no common value, so only the larger ones can tell.
    telling = [target for target in targets if target.moments]
    numbered = all(t.values and t.moments and t.moments.whole for t in telling)
    return "classification" if numbered else "regression"


def _shared_columns(sites: list[Summary]) -> list[list[ColumnSummary | None]]:
    """Return each column that most sites have, as every site sees it, ordered by name."""
    keyed = [{column_key(column.name): column for column in site.columns} for site in sites]
    names = {key: column.name for own in reversed(keyed) for key, column in own.items()}
    shared = []
    for key, name in sorted(names.items()):
        columns = [own.get(key) for own in keyed]
        for index, site in enumerate(sites):
            if site.sparse and columns[index] is None:
                columns[index] = ColumnSummary(
                    name=name, kind="number", present=site.rows, moments=_ZEROS
                )
        if sum(column is not None for column in columns) > len(sites) / 2:
            shared.append(columns)
    return shared


def _merge_column(columns: list[ColumnSummary | None], sites: list[Summary]) -> Feature | None:
    held = [column for column in columns if column]
    kinds = {column.kind for column in held}
    if "withheld" in kinds:
        return None
    if "text" in kinds:
        categories = _union(held)
        return Feature(name=held[0].name, categories=categories) if categories else None
    scaling = _pool(((column.present, column.moments) for column in held), keep_counts=True)
    missing = sum(site.rows for site in sites) - sum(column.present or 0 for column in held)
    if scaling is None:
        return None
    return Feature(name=held[0].name, scaling=scaling, flag_missing=missing >= MIN_ROWS)


def _merge_images(sites: list[Summary]) -> ImageInput:
    held = [(site.rows, site.images) for site in sites if site.images]
    fixed = [images.shape for _, images in held if not images.resizable]
    scaling = _pool((rows, images.moments) for rows, images in held)
    if scaling is None:
        raise DataError("the images are all blank")
    shapes = fixed or [images.shape for _, images in held]
    _, height, width = Counter(shapes).most_common(1)[0][0]
    return ImageInput(shape=(max(shape[0] for shape in shapes), height, width), scaling=scaling)


def _pool(
    parts: Iterable[tuple[int | None, Moments | None]], *, keep_counts: bool = False
) -> Scaling | None:
    """Return the mean and deviation over all sites, or None if they show no spread."""
    known = [(count, moments) for count, moments in parts if count and moments]
    if not any(m.deviation or m.mean != known[0][1].mean for _, m in known):
        return None
    total = sum(count for count, _ in known)
    mean = sum(count * m.mean for count, m in known) / total
    variance = sum(count * (m.deviation**2 + (m.mean - mean) ** 2) for count, m in known) / total
    # Standardising a rare flag or count would make its few rows enormous.
    floor = 1.0 if keep_counts and all(m.whole for _, m in known) else 1e-100
    return Scaling(mean=mean, scale=max(math.sqrt(variance), floor))


def _mean_square(feature: Feature, column: ColumnSummary | None) -> float:
    """Bound what a feature adds to the mean squared length of a site's encoded rows."""
    if not (feature.scaling and column and column.moments):
        return 1.0
    offset = column.moments.mean - feature.scaling.mean
    square = (column.moments.deviation**2 + offset**2) / feature.scaling.scale**2
    return max(square, float(feature.flag_missing))


def _union(columns: list[ColumnSummary]) -> tuple[str, ...]:
    """Return every site's values, each in the spelling that most sites use."""
    spellings = Counter(value for column in columns for value in column.values or ())
    chosen: dict[str, str] = {}
    for value, _ in spellings.most_common():
        chosen.setdefault(value_key(value), value)
    if len(chosen) > MAX_VALUES:
        raise DataError(f"column `{columns[0].name}` has over {MAX_VALUES:,} common values")
    # By length first among digits, so that class 10 follows class 9.
    order = sorted(chosen, key=lambda key: key.zfill(16) if key.isdigit() else key)
    return tuple(chosen[key] for key in order)


def _names(columns: list[str]) -> str:
    return _list([f"`{name}`" for name in columns])


def _list(items: list[str]) -> str:
    return ", ".join(items[:8]) + (f" and {len(items) - 8} more" if len(items) > 8 else "")
