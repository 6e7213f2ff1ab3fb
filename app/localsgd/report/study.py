"""All that the report says about a run, read from its folder, and the page that shows it."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np
from pydantic import ValidationError

from localsgd.report.coefficients import COLLINEAR, SEPARATED, Fit, fit
from localsgd.report.risks import Performance, performance
from localsgd_common.errors import SettingsError, StorageError
from localsgd_common.nocode import sums
from localsgd_common.nocode.schema import CARD_DOCUMENT, ModelCard, column_key, listed, value_key
from localsgd_common.status import Evaluation, Status
from localsgd_server.nocode.schema_service import stored_summaries
from localsgd_server.storage.history import History
from localsgd_server.storage.models import read_round
from localsgd_server.storage.stored_status import read_status


@dataclass(frozen=True)
class Study:
    card: ModelCard
    status: Status
    totals: sums.Totals
    evaluation: Evaluation | None
    cohort: dict[str, int]
    unused_columns: list[str]
    baseline: int
    """The place of the class that the others are compared with."""
    fit: Fit | None
    performance: dict[str, Performance]
    """By the rows that it is measured on."""


def read_study(directory: Path, references: Sequence[str] = ()) -> Study:
    """Each of `references` is COLUMN=CATEGORY."""
    status = read_status(directory)
    with closing(History(directory)) as history:
        card_text, totals_text = map(history.document, (CARD_DOCUMENT, sums.DOCUMENT))
        if card_text is None:
            raise SettingsError(f"{directory} holds no no-code run, and only those have a report")
        if status.state != "finished":
            raise SettingsError(f"the run in {directory} has not finished, so it has no report yet")
        nothing = sums.Totals(round=status.round, model_version=0)
        try:
            card, summaries = ModelCard.model_validate_json(card_text), stored_summaries(history)
            totals = sums.Totals.model_validate_json(totals_text) if totals_text else nothing
        except ValidationError:
            raise StorageError(f"{directory} is damaged, or from a newer localsgd") from None
        totals = totals if totals.round == status.round else nothing
        evaluation = next(iter(history.evaluations(after=status.round - 1)), None)
    chosen = dict(_reference(card, text) for text in references)
    baseline = card.classes.index(chosen[card.target]) if card.target in chosen else 0
    counts = totals.by_name.get(sums.COHORT)
    used = {column_key(feature.name) for feature in card.features}
    offered = {column_key(c.name): c.name for each in summaries.values() for c in each.columns}
    rest = "Training rows" if status.round else "Other rows"
    parts = {"Held-out rows": sums.HELD_OUT, rest: sums.TRAINING}
    measured = {title: performance(totals, p, flipped=bool(baseline)) for title, p in parts.items()}
    return Study(
        card=card,
        status=status,
        totals=totals,
        evaluation=evaluation,
        cohort=dict(
            zip(sums.COHORT_COUNTS, map(int, counts.values if counts else ()), strict=False)
        ),
        unused_columns=[name for key, name in sorted(offered.items()) if key not in used],
        baseline=baseline,
        fit=_fit(directory, card, totals, baseline, chosen),
        performance={title: each for title, each in measured.items() if each},
    )


def _fit(
    directory: Path, card: ModelCard, totals: sums.Totals, baseline: int, chosen: dict[str, str]
) -> Fit | None:
    if (total := totals.by_name.get(sums.MODEL)) is None:
        return None
    layer = read_round(directory, totals.round).weights
    weights = np.column_stack([layer["1.bias"].double(), layer["1.weight"].double()])
    trained = (weights[1:] - weights[0] if len(weights) > 1 else weights).ravel()
    point, values = np.array(totals.coefficients), np.array(total.values)
    if not totals.coefficients:
        # Version 1 has the sums at the trained model, and counts people whom its matrices lack.
        if values[2]:
            return None
        point, values = trained, np.delete(values, 2)
        values[2] = values[2] or np.inf  # It has no deviance.
    return fit(card, sums.Derivatives.unpack(values, len(point)), point, trained, baseline, chosen)


def _reference(card: ModelCard, text: str) -> tuple[str, str]:
    column, _, value = text.partition("=")
    known = {f.name: f.categories for f in card.features} | {card.target: card.classes}
    for name, levels in known.items():
        if levels and column_key(name) == column_key(column):
            for level in levels:
                if value_key(level) == value_key(value):
                    return name, level
            raise SettingsError(f"--reference: `{name}` has {listed(levels)}, and not {value!r}")
    choices = listed([f"`{name}`" for name, levels in known.items() if levels])
    raise SettingsError(f"--reference takes COLUMN=CATEGORY, for one of {choices or 'no columns'}")


def render(study: Study) -> str:
    pages = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters |= {"figure": _figure, "exp": lambda value: np.exp(min(value, 700))}
    template = pages.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        vars(study), sums=sums, zip=zip, SEPARATED=SEPARATED, COLLINEAR=COLLINEAR
    )


def _figure(value: float | None, form: str = ".4g") -> str:
    return "–" if value is None or np.isnan(value) else format(value, form).replace("-", "−")
