"""From the sites' summaries to one model card. No I/O."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping

from localsgd_common.errors import DataError
from localsgd_common.nocode.schema import (
    MAX_INPUTS,
    MAX_VALUES,
    MIN_ROWS,
    ColumnSummary,
    Dictionary,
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
from localsgd_common.nocode.words import event_last
from localsgd_common.settings import Settings

IMPLIED_TASK: dict[str | None, Task] = {"logistic": "classification", "linear": "regression"}

_RANGE_END = 2.0
"""Scaled by its range, a number lies within this of 0, which bounds every row's length."""
_ZEROS = Moments(mean=0, deviation=0, whole=True)


def fixed_task(settings: Settings) -> Task | None:
    return settings.task or IMPLIED_TASK.get(settings.model)


def choose_task(summaries: Iterable[Summary], settings: Settings) -> Task:
    return fixed_task(settings) or _guess_task([site.target for site in summaries if site.target])


def merge(
    summaries: Mapping[str, Summary], settings: Settings, dictionary: Dictionary | None = None
) -> ModelCard:
    """Build the card of sites without conflicts. Their order makes no difference."""
    sites = [summary for _, summary in sorted(summaries.items())]
    card = (
        _dictionary_card(sites, settings.model, dictionary)
        if dictionary
        else _summaries_card(sites, settings)
    )
    return card.model_copy(update={"noise": privacy_noise(sites) / card.rows or None})


def privacy_noise(sites: Iterable[Summary]) -> float:
    """Estimate the noise in a sum of gradients of length 1, were all budgets spent on that one.

    The curve follows the Gaussian mechanism at δ = 1e-5. It sets the step, and no guarantee.
    """
    return math.hypot(*(4.1 / site.epsilon**0.9 for site in sites if site.epsilon))


def _summaries_card(sites: list[Summary], settings: Settings) -> ModelCard:
    targets = [site.target for site in sites if site.target]
    name = settings.target or targets[0].name
    if choose_task(sites, settings) == "regression":
        return _card(sites, settings.model or "linear", name, ())
    if len(classes := _union(targets)) == 1:
        raise DataError(
            f"too few events: at no site do {MIN_ROWS} people in the training rows have a `{name}` "
            f"other than {classes[0]!r}, so no site may name that class. Name the classes in a "
            "data dictionary, or hold fewer people out"
        )
    if not classes:
        raise DataError(
            f"the target `{name}` has no class with {MIN_ROWS} people at one site. "
            "If it is a quantity, start the coordinator with `--model linear`; if it has over 20 "
            f"numbered classes, start each site with `--categorical {name}`"
        )
    return _card(sites, settings.model or "logistic", name, event_last(classes))


def card_alone(summary: Summary, agreed: ModelCard) -> ModelCard:
    """Return the card that a site's own columns give, for the same model and classes."""
    if agreed.dictionary:
        return _dictionary_card([summary], agreed.model, agreed.dictionary)
    with contextlib.suppress(DataError):
        card = _card([summary], agreed.model, agreed.target, agreed.classes)
        # A test file need only have the agreed columns.
        features = tuple(f.model_copy(update={"optional": True}) for f in card.features)
        return card.model_copy(update={"features": features})
    # It has too few people for a mean.
    return agreed.model_copy(update={"rows": summary.rows, "noise": None})


def implied_summary(card: ModelCard) -> Summary:
    """Return what a card still tells of the codes and scales of the sites that agreed on it."""

    def column(name: str, scaling: Scaling | None, values: tuple[str, ...]) -> ColumnSummary:
        limits = card.dictionary.columns[name].range if card.dictionary else None
        # A range, or the floor for counts, is no deviation.
        if scaling is None or scaling.scale == 1 or scaling == _from_range(limits):
            return ColumnSummary(name=name, kind="text", values=values)
        moments = Moments(mean=scaling.mean, deviation=scaling.scale, whole=False)
        return ColumnSummary(name=name, kind="number", moments=moments)

    columns = tuple(column(each.name, each.scaling, each.categories) for each in card.features)
    return Summary(target=column(card.target, card.target_scaling, card.classes), columns=columns)


def _card(sites: list[Summary], model: ModelName, name: str, classes: tuple[str, ...]) -> ModelCard:
    scaling = _pool_targets(sites)
    if not classes and scaling is None:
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
    card = ModelCard(
        model=model,
        target=name,
        classes=classes,
        target_scaling=None if classes else scaling,
        features=tuple(features),
        images=images,
        rows=sum(site.rows for site in sites),
        row_norm=max(norms),
    )
    return _within_limit(card)


def _dictionary_card(
    sites: list[Summary], model: ModelName | None, dictionary: Dictionary
) -> ModelCard:
    """Scale by the summaries if all sites sent one, and otherwise by the ranges alone."""
    told = [] if any(site.silent for site in sites) else sites
    keyed = [{column_key(column.name): column for column in site.columns} for site in told]
    features, norms = [], [1.0] * len(sites)
    for name in sorted(dictionary.columns.keys() - {dictionary.target}, key=column_key):
        entry, columns = dictionary.columns[name], [own.get(column_key(name)) for own in keyed]
        feature = _merge_column(columns, told) if entry.range else None
        if feature:
            squares = [_mean_square(feature, column) for column in columns]
        else:
            feature = Feature(
                name=name,
                scaling=_from_range(entry.range),
                flag_missing=bool(entry.range),
                categories=tuple(entry.codes),
                optional=None in columns,
            )
            squares = [_RANGE_END**2 if entry.range else 1.0] * len(sites)
        features.append(feature)
        norms = [norm + square for norm, square in zip(norms, squares, strict=True)]
    outcome = dictionary.columns[dictionary.target]
    card = ModelCard(
        model=model or ("logistic" if outcome.codes else "linear"),
        target=dictionary.target,
        classes=event_last(tuple(outcome.codes)),
        target_scaling=_pool_targets(told) or _from_range(outcome.range),
        features=tuple(features),
        rows=sum(site.rows for site in sites),
        row_norm=max(norms),
        dictionary=dictionary,
    )
    return _within_limit(card)


def _from_range(limits: tuple[float, float] | None) -> Scaling | None:
    if limits is None:
        return None
    return Scaling(mean=sum(limits) / 2, scale=(limits[1] - limits[0]) / (2 * _RANGE_END))


def _pool_targets(sites: list[Summary]) -> Scaling | None:
    return _pool((site.target.present, site.target.moments) for site in sites if site.target)


def _within_limit(card: ModelCard) -> ModelCard:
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
    kinds, optional = {column.kind for column in held}, len(held) < len(columns)
    if "withheld" in kinds:
        return None
    if "text" in kinds:
        categories = _union(held)
        return (
            Feature(name=held[0].name, categories=categories, optional=optional)
            if categories
            else None
        )
    scaling = _pool(((column.present, column.moments) for column in held), keep_counts=True)
    missing = sum(site.rows for site in sites) - sum(column.present or 0 for column in held)
    if scaling is None:
        return None
    return Feature(
        name=held[0].name, scaling=scaling, flag_missing=missing >= MIN_ROWS, optional=optional
    )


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
