"""Models as users bring and take them: safetensors files with their own tensor names."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

from google.protobuf import json_format
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from localsgd_common.errors import StorageError
from localsgd_common.model.layout import BUFFER, FROZEN, Layout, allocate, digest, mismatch
from localsgd_protos import training_pb2 as pb
from localsgd_server.storage.checkpoints import Checkpoints, flush_folder
from localsgd_server.storage.history import History

FORMAT_VERSION = 1
FINAL_MODEL = "model.safetensors"
BEST_MODEL = "best.safetensors"


def store_layout(history: History, layout: Layout) -> None:
    history.put_document("layout", json_format.MessageToJson(layout.message, indent=None))
    history.flush()


def stored_layout(history: History) -> Layout | None:
    text = history.document("layout")
    return Layout(json_format.Parse(text, pb.Layout())) if text else None


def state_dict(layout: Layout, published: Tensor, checkpoints: Checkpoints) -> dict[str, Tensor]:
    """Return the model by name. Its trainable tensors and buffers are views of `published`."""
    frozen = checkpoints.frozen() if layout.frozen_bytes else allocate(8)
    tensors = {}
    for slot in layout.slots:
        if (is_frozen := slot.kind == FROZEN) and layout.message.frozen_stay:
            continue
        tensors[slot.name] = slot.view(frozen, layout.nbytes) if is_frozen else slot.view(published)
        # A strict `load_state_dict` wants every name, and safetensors stores no ties.
        tensors.update({tie: tensors[slot.name].clone() for tie in slot.ties})
    return tensors


def write_model(path: Path, tensors: dict[str, Tensor], round: int, card: str | None) -> None:
    """Replace `path` in one step, so that a crash leaves the old file or the new."""
    metadata = {
        "format": "pt",
        "localsgd.format": str(FORMAT_VERSION),
        "localsgd.round": str(round),
    }
    if card:
        metadata["localsgd.model_card"] = card
    partial = path.with_name(f".{path.name}.partial")
    try:
        save_file(tensors, partial, metadata)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
        flush_folder(path.parent)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    finally:
        partial.unlink(missing_ok=True)


def export_model(directory: Path, out: Path) -> int:
    """Write the last committed model of a live or stopped run, and return its round."""
    with closing(History(directory)) as history:
        layout, card = stored_layout(history), history.document("model_card")
    checkpoints = Checkpoints(directory)
    try:
        # A run with very quick rounds can overwrite all three files while they are being read.
        latest = next(filter(None, (checkpoints.latest() for _ in range(20))), None)
        if layout is None or latest is None:
            raise StorageError(f"{directory} holds no committed model")
        round, state = latest
        write_model(out, state_dict(layout, state["published"], checkpoints), round, card)
    except OSError as error:
        raise StorageError(f"cannot export to {out}: {error}") from None
    return round


def read_model(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"cannot read {path} as safetensors: {error}") from None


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
