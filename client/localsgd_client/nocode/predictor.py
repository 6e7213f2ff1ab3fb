"""A trained no-code model as one file, and predictions from it."""

import csv
import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import safetensors
import safetensors.torch
import torch
from numpy.typing import NDArray

from localsgd_client.nocode.column import Column, Numbers
from localsgd_client.nocode.conforming import conform
from localsgd_client.nocode.encoding import doubts, encode_inputs, warn_of_unknown_categories
from localsgd_client.nocode.models import build_model, outputs_of, probabilities
from localsgd_client.nocode.readers import from_array, from_arrow, read
from localsgd_client.nocode.source import ReadOptions, Source
from localsgd_common.errors import DataError, ProblemsError, SettingsError, StorageError
from localsgd_common.files import replacing
from localsgd_common.nocode.dictionary import Habits, SiteMapping, read_toml
from localsgd_common.nocode.schema import (
    CARD_METADATA_KEY,
    ModelCard,
    column_key,
    listed,
    number_text,
)

_HABITS_KEY = "localsgd.habits"
_MISSING_KEY = "localsgd.missing"  # All that a site's copy kept of them, up to 0.2.0.
_HOLDS_KEY = "localsgd.holds"
_PRIVACY_KEY = "localsgd.privacy"
_CHUNK_ROWS = 1 << 16
_FORMULA = re.compile(r"\s*([=@]|[+-](?![\d.,]*([eE][+-]?\d+)?$))")
_log = logging.getLogger("localsgd")


@dataclass(frozen=True)
class Predictions:
    """One entry for each row, in order."""

    prediction: NDArray[Any]
    """The class as the sites spelled it, or the number in the target's own unit."""
    probabilities: dict[str, Numbers]
    """By class. Empty for regression."""
    warning: NDArray[Any]
    """Why the row is unlike the training data, such as `blank`. Empty text for most rows."""

    def write_csv(self, file: TextIO, kept: list[Column]) -> None:
        """Write the `kept` columns of the data, the prediction, its probabilities and warning."""
        writer = csv.writer(file, lineterminator="\n")
        classes = (f"probability_{label}" for label in self.probabilities)
        writer.writerow(
            [*(_as_text(column.name) for column in kept), "prediction", *classes, "warning"]
        )
        safe = {label: _as_text(label) for label in self.probabilities}
        for start in range(0, len(self.prediction), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            cells = [_kept_cells(column, rows) for column in kept]
            predicted = self.prediction[rows].tolist()
            cells.append([safe[label] for label in predicted] if safe else predicted)
            cells += [shares[rows].round(6).tolist() for shares in self.probabilities.values()]
            cells.append([note and _as_text(note) for note in self.warning[rows].tolist()])
            writer.writerows(zip(*cells, strict=True))


def _kept_cells(column: Column, rows: slice) -> list[str]:
    cells = column.cells[rows]
    if isinstance(cells, np.ndarray):
        return [number_text(number).removeprefix("nan") for number in cells.tolist()]
    return [_as_text(cell or "") for cell in cells.to_pylist()]


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a label, which may come from another site, as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


@dataclass(frozen=True)
class Predictor:
    """A model with its preprocessing."""

    card: ModelCard
    module: torch.nn.Module
    habits: Habits = field(default_factory=Habits)
    is_personal: bool = False
    """This is the global model fine-tuned on one site's rows."""
    privacy: Mapping[str, Any] | None = None
    """By site, its `epsilon` and `delta`. A site's own copy knows only its own."""

    def predict(self, data: Any, **options: Any) -> Predictions:
        """Predict for a path, a dict of columns, a list of dicts, a data frame or an array.

        `options` are those of `localsgd predict` for reading: `mapping`, `encoding` and so on.
        """
        mapping = options.pop("mapping", None)
        source = self._as_trained(
            data if isinstance(data, Source) else _source(data, ReadOptions(**options)),
            read_toml(SiteMapping, Path(mapping)) if mapping else self.habits.mapping,
        )
        lacking = [f.name for f in self.card.features if f.optional and not source.find(f.name)]
        if lacking and not source.sparse:
            _log.warning(
                "%s: taking %s as missing, as a site did in training",
                source.origin,
                listed(lacking),
            )
        warn_of_unknown_categories(source, self.card)
        size = max(1, 64 * _CHUNK_ROWS // self.card.inputs)
        chunks = np.array_split(np.arange(source.rows), source.rows // size + 1)
        encoded = (torch.from_numpy(encode_inputs(source, self.card, rows)) for rows in chunks)
        outputs = torch.cat([outputs_of(self.module, inputs) for inputs in encoded])
        warning = doubts(source, self.card)
        if flagged := np.count_nonzero(warning):
            _log.warning("%d of %d predictions come with a warning", flagged, source.rows)
        if scaling := self.card.target_scaling:
            numbers = outputs[:, 0].double().numpy() * scaling.scale + scaling.mean
            return Predictions(numbers, {}, warning)
        shares = probabilities(outputs).numpy()
        labels = np.array(self.card.classes, dtype=object)[shares.argmax(1)]
        return Predictions(labels, dict(zip(self.card.classes, shares.T, strict=True)), warning)

    def _as_trained(self, source: Source, mapping: SiteMapping | None) -> Source:
        """Read the cells as the sites did, and name all those that cannot be read."""
        card, source = self.card, source.noted(self.habits.missing, self.habits.censored)
        ignored = self.habits.ignored
        if card.dictionary:
            optional = [feature.name for feature in card.features if feature.optional]
            checked = conform(
                source, card.dictionary, mapping, skipped=[card.target, *ignored], optional=optional
            )
            source, problems = checked.source, checked.faults
        elif mapping:
            raise SettingsError(
                "--mapping maps columns to a data dictionary, and this model has none"
            )
        else:
            numeric = {column_key(feature.name) for feature in card.features if feature.scaling}
            left_out = set(map(column_key, ignored))
            columns = {
                key: column.as_quantity() if key in numeric else column
                for key, column in source.columns.items()
                if key not in left_out
            }
            source = replace(source, columns=columns)
            problems = [line for k in columns if k in numeric for line in columns[k].parsed[1]]
        if problems:
            raise ProblemsError(problems)
        return source

    def save(self, path: Path) -> None:
        tensors = {name: value.cpu() for name, value in self.module.state_dict().items()}
        metadata = {CARD_METADATA_KEY: self.card.model_dump_json(exclude_none=True)}
        metadata[_HABITS_KEY] = self.habits.model_dump_json()
        metadata[_HOLDS_KEY] = "personal" if self.is_personal else "global"
        if self.privacy:
            metadata[_PRIVACY_KEY] = json.dumps(self.privacy)
        try:
            with replacing(path) as temporary:
                temporary.write_bytes(safetensors.torch.save(tensors, metadata))
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error.strerror}") from None


def _source(data: Any, options: ReadOptions) -> Source:
    if isinstance(data, str | os.PathLike):
        return read(Path(data), options)
    if isinstance(data, np.ndarray):
        return from_array("the array", data, None, options)
    try:
        if isinstance(data, list) and all(isinstance(row, Mapping) for row in data):
            names = dict.fromkeys(name for row in data for name in row)
            data = {name: [row.get(name) for row in data] for name in names}
        return from_arrow("the data", pa.table(data), options)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise DataError(f"cannot take this {type(data).__name__} as a table: {error}") from None


def load_model(path: str | os.PathLike[str]) -> Predictor:
    """Load the model of a no-code run, from its file or its run folder."""
    path = Path(path)
    if path.is_dir():
        path /= "model.safetensors"
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        tensors = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise StorageError(f"cannot read the model {path}: {error}") from None
    if CARD_METADATA_KEY not in metadata:
        raise StorageError(
            f"{path} holds weights without preprocessing, so it is not from a no-code run; "
            "load it into your own model with `load_state_dict`"
        )
    try:
        card = ModelCard.model_validate_json(metadata[CARD_METADATA_KEY])
        earlier = f'{{"missing": {metadata.get(_MISSING_KEY, "[]")}}}'
        habits = Habits.model_validate_json(metadata.get(_HABITS_KEY, earlier))
        privacy = json.loads(metadata.get(_PRIVACY_KEY, "null"))
        module = build_model(card)
        module.load_state_dict(tensors)
    except (ValueError, RuntimeError):
        raise StorageError(f"{path} is damaged, or from a newer localsgd") from None
    return Predictor(card, module.eval(), habits, metadata.get(_HOLDS_KEY) == "personal", privacy)
