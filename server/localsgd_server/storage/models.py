"""Models as users bring and take them: safetensors files with their own tensor names."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

import torch
from google.protobuf import json_format
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from localsgd_common.errors import StorageError
from localsgd_common.files import flush_folder, replacing
from localsgd_common.model.layout import (
    BUFFER,
    FROZEN,
    Layout,
    Slot,
    allocate,
    bytes_of,
    digest,
    mismatch,
    padded,
)
from localsgd_protos import training_pb2 as pb
from localsgd_server.storage.checkpoints import (
    RECENT_ROUNDS,
    Checkpoints,
    DamagedError,
    StoredBytes,
    blocks,
)
from localsgd_server.storage.history import History

FORMAT_VERSION = 1
FINAL_MODEL = "model.safetensors"
BEST_MODEL = "best.safetensors"
COMPLETE_MODEL = "complete.safetensors"
"""The last model that had every site, in a run that ended without one."""
_CODES = {torch.bfloat16: "BF16", torch.uint8: "U8", torch.bool: "BOOL"}
"""safetensors' names for dtypes."""
_CODES |= {getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)}
_CODES |= {getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)}


def store_layout(history: History, layout: Layout) -> None:
    history.put_document("layout", json_format.MessageToJson(layout.message, indent=None))
    history.flush()


def stored_layout(history: History) -> Layout | None:
    text = history.document("layout")
    return Layout(json_format.Parse(text, pb.Layout())) if text else None


@dataclass(frozen=True)
class Provenance:
    """What a model file says about itself."""

    round: int
    card: str | None = None
    absent: Sequence[str] = ()
    """The sites that its round went without."""
    reason: str | None = None
    """How the run ended, if this is its final model."""
    privacy: Mapping[str, object] | None = None
    """See `privacy_of`."""

    def metadata(self) -> dict[str, str]:
        optional = {
            "localsgd.model_card": self.card,
            "localsgd.absent": json.dumps(self.absent) if self.absent else None,
            "localsgd.reason": self.reason,
            "localsgd.privacy": json.dumps(self.privacy) if self.privacy else None,
        }
        always = {"format": "pt", "localsgd.format": FORMAT_VERSION, "localsgd.round": self.round}
        return {k: str(v) for k, v in always.items()} | {k: v for k, v in optional.items() if v}


def privacy_of(sites: Iterable[str], spent: Mapping[str, object]) -> dict[str, object] | None:
    """Return each site's `epsilon` and `delta`, or None for one without, if any site has them."""
    return (
        {name: spent.get(name) or None for name in sorted(sites)} if any(spent.values()) else None
    )


@dataclass(frozen=True)
class ModelBytes:
    """A global model. Its frozen tensors are in `checkpoints`, and are left out without them."""

    layout: Layout
    published: Tensor | StoredBytes
    checkpoints: Checkpoints | None

    @property
    def weights(self) -> dict[str, Tensor]:
        """Its tensors by name. The trainable ones and the buffers are views of `published`."""
        layout, kept, published = self.layout, self.checkpoints, self.published
        assert isinstance(published, Tensor)
        frozen = kept.frozen() if kept and layout.frozen_bytes else allocate(8)
        return {
            name: slot.view(frozen, layout.nbytes) if slot.kind == FROZEN else slot.view(published)
            for name, slot in self.slots().items()
        }

    def slots(self) -> dict[str, Slot]:
        """Return each tensor's place by every name, as a strict `load_state_dict` wants them."""
        has_frozen = self.checkpoints and not self.layout.message.frozen_stay
        slots = [slot for slot in self.layout.slots if slot.kind != FROZEN or has_frozen]
        slots.sort(key=lambda slot: -slot.dtype.itemsize)  # Laid end to end, all are then aligned.
        return {name: slot for slot in slots for name in (slot.name, *slot.ties)}


@dataclass(frozen=True)
class StoredModel(ModelBytes):
    provenance: Provenance


def write_model(path: Path, model: ModelBytes, provenance: Provenance) -> None:
    """Replace `path` in one step, so that a crash leaves the old file or the new.

    The bytes go out a block at a time, since safetensors would want them all in memory at once.
    """
    layout, kept, published = model.layout, model.checkpoints, model.published
    moving = bytes_of(published) if isinstance(published, Tensor) else published
    frozen = kept.stored_frozen() if kept and layout.frozen_bytes else memoryview(b"")
    header: dict[str, object] = {"__metadata__": provenance.metadata()}
    sources, offset = [], 0
    for name, slot in model.slots().items():
        span = [offset, offset := offset + slot.size]
        header[name] = {"dtype": _CODES[slot.dtype], "shape": slot.shape, "data_offsets": span}
        data, base = (frozen, layout.nbytes) if slot.kind == FROZEN else (moving, 0)
        sources.append(blocks(data, slot.offset - base, slot.offset - base + slot.size))
    text = json.dumps(header).encode()
    text = text.ljust(padded(len(text)))
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(chain([len(text).to_bytes(8, "little"), text], *sources))


def round_of(path: Path) -> int | None:
    """Return the round of a model file, or None if there is no such file or it is damaged."""
    with suppress(FileNotFoundError, SafetensorError, LookupError), safe_open(path, "pt") as file:
        return int((file.metadata() or {})["localsgd.round"])
    return None


def set_results_aside(directory: Path, last_round: int) -> None:
    """The run will go on from `last_round`, so files that pass for its results get other names."""
    for name in (FINAL_MODEL, COMPLETE_MODEL, BEST_MODEL):
        round = round_of(directory / name)
        if round is not None and (name != BEST_MODEL or round > last_round):
            (directory / name).replace(directory / f"former-{name}")
            flush_folder(directory)


def read_round(
    directory: Path, at_most: int | None = None, *, trained_only: bool = False, load: bool = True
) -> StoredModel:
    """Return the last kept model of a live or stopped run, up to round `at_most`.

    Without `load` its bytes stay on disk, where a later round may overwrite them.
    """
    with closing(History(directory)) as history:
        layout, card = stored_layout(history), history.document("model_card")
    checkpoints = Checkpoints(directory)
    limit = math.inf if at_most is None else at_most
    # A run with very quick rounds can overwrite its newest slots while they are being read.
    newest = max((round for round in checkpoints.rounds() if round <= limit), default=0)
    for _ in range(20):
        if (latest := checkpoints.latest(limit, load)) and latest[0] > newest - RECENT_ROUNDS:
            break
    if layout is None or latest is None:
        kept = ", ".join(map(str, checkpoints.rounds())) if layout else ""
        which = f"no round up to {at_most}; it keeps {kept}" if kept else "no committed model"
        raise StorageError(f"{directory} holds {which}")
    round, state = latest
    attendance = state.get("attendance", {})
    privacy = privacy_of(attendance.get("members", ()), attendance.get("privacy", {}))
    absent = [*attendance.get("absent", ())]
    provenance = Provenance(round, card, absent, privacy=privacy)
    return StoredModel(
        layout, state["published"], None if trained_only else checkpoints, provenance
    )


def export_model(
    directory: Path, out: Path, at_most: int | None = None, *, trained_only: bool = False
) -> Provenance:
    """Write what `read_round` gives to `out`, and return its provenance."""

    def copy(load: bool) -> Provenance:
        stored = read_round(directory, at_most, trained_only=trained_only, load=load)
        write_model(out, stored, stored.provenance)
        return stored.provenance

    try:
        with suppress(DamagedError, FileNotFoundError):  # Quick rounds may outrun a copy from disk.
            return copy(load=False)
        return copy(load=True)
    except OSError as error:
        raise StorageError(f"cannot export to {out}: {error}") from None


def read_model(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"cannot read {path} as safetensors: {error}") from None


def adopt_card(history: History, init: Path | None) -> None:
    """A no-code model's weights hold only for the columns and scales of its own card."""
    if init and not history.document("model_card"):
        with safe_open(init, "pt") as file:
            if card := (file.metadata() or {}).get("localsgd.model_card"):
                history.put_document("model_card", card)


def unprotected(init: Path) -> list[str] | None:
    """Return the sites whose data a model of ours holds without privacy. None if any site's may."""
    with safe_open(init, "pt") as file:
        metadata = file.metadata() or {}
    privacy = json.loads(metadata.get("localsgd.privacy", "{}"))
    if privacy and "localsgd.format" in metadata:  # A site's own copy names no other site.
        return [name for name, spent in privacy.items() if not spent]
    return None if any(key.startswith("localsgd.") for key in metadata) else []


def initial_weights(path: Path, layout: Layout, private: Sequence[str]) -> Tensor:
    """Return the bytes of `layout`, filled from a file. It may leave out frozen tensors."""
    tensors, data = read_model(path), allocate(layout.nbytes)

    def fill() -> Iterator[str]:
        for slot in layout.slots:
            found = [tensors.pop(name) for name in (slot.name, *slot.ties) if name in tensors]
            if not found:
                if slot.kind != FROZEN:
                    yield f"`{slot.name}` is not in the file"
            elif found[0].shape != slot.shape:
                yield f"`{slot.name}` has shape {slot.shape}, not {tuple(found[0].shape)}"
            elif slot.kind == FROZEN:
                if slot.digest and digest(found[0].to(slot.dtype)) != slot.digest:
                    yield f"`{slot.name}` is frozen at other values"
            elif not _is_sound(slot.view(data).copy_(found[0]), slot.kind):
                yield f"`{slot.name}` is not finite in the file"
        for name in tensors:
            if not any(fnmatchcase(name, pattern) for pattern in private):
                yield f"`{name}` is missing"

    if problems := list(fill()):
        raise mismatch(f"this model does not fit the run's `init` file {path.name}", problems)
    return data


def _is_sound(values: Tensor, kind: int) -> bool:
    return not values.isnan().any() if kind == BUFFER else bool(values.isfinite().all())
