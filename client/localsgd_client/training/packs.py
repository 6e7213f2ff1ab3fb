"""Files that hold a saved state's large tensors, so that saving it again writes only what is new.

A site saves as it sends and again when the next model comes. In between, its optimizer's state has
seldom changed, and the control variate that it proposed has merely become its own.
"""

import glob
import logging
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from localsgd_common.errors import StorageError
from localsgd_common.files import flush_file, flush_folder
from localsgd_common.model.layout import bytes_of

logger = logging.getLogger("localsgd.client")

State = dict[str, Any]

SMALLEST_BYTES = 16 << 10
_PARTS = ("optimizers", "exchange")
"""What a site can do without. Its private tensors stay in the state's own file."""
_PACK = "localsgd.pack"


class Packs:
    """A pack is tensors' bytes end to end. It is on disk before any state names it."""

    def __init__(self, beside: Path) -> None:
        self._beside = beside
        self._recent: dict[str, dict[str, int]] = {}
        """Offsets by digest in the last two packs. One tensor must not keep an old pack alive."""
        self._named: set[str] = set()
        """The packs of the last state that was stored, or until then of all that were fetched."""

    def store(self, state: State) -> State:
        """Return `state` with a note of its place for each large tensor."""
        if not self._recent:  # Earlier processes may have died in a save, time after time.
            self.drop_unused()
        new = secrets.token_hex(4)
        named: set[str] = set()
        packs = {name: each for name, each in self._recent.items() if self._path(name).exists()}
        written = packs[new] = {}

        def note(value: Any) -> Any:
            if not _is_large(value):
                return value
            digest = xxhash.xxh3_128_hexdigest(data := bytes_of(value))
            name = next((name for name, each in packs.items() if digest in each), new)
            if digest not in packs[name]:
                written[digest] = file().tell()
                file().write(data)
            named.add(name)
            place = {_PACK: name, "offset": packs[name][digest], "digest": digest}
            return place | {"dtype": value.dtype, "shape": tuple(value.shape)}

        try:
            with ExitStack() as stack:
                file = cache(lambda: stack.enter_context(self._path(new).open("xb")))
                state = _with_parts(state, note)
                if written:
                    file().flush()
                    flush_file(file().fileno())
                    flush_folder(self._beside.parent)
                    self._recent = dict(list(packs.items())[-2:])
        except OSError as error:
            with suppress(OSError):
                self._path(new).unlink()
            raise StorageError(f"cannot write {self._path(new)}: {error.strerror}") from None
        self._named = named
        return state

    def drop_unused(self) -> None:
        """Delete the packs that no state names. The last one to be stored must be on disk."""
        pattern = f"{glob.escape(self._beside.stem)}.{'?' * 8}.tensors"
        for path in set(self._beside.parent.glob(pattern)) - set(map(self._path, self._named)):
            with suppress(OSError):
                path.unlink()

    def fetch(self, state: State) -> State:
        """Undo `store`. If a pack is missing or damaged, leave out all that packs may hold."""
        try:
            return _with_parts(state, self._read)
        except OSError as error:
            logger.warning("the optimizer and the control variate start over (%s)", error)
            return {key: value for key, value in state.items() if key not in _PARTS}

    def _read(self, note: Any) -> Any:
        if type(note) is not dict:
            return note
        self._named.add(note[_PACK])
        tensor = torch.empty(note["shape"], dtype=note["dtype"], device="cpu")
        with self._path(note[_PACK]).open("rb") as file:
            file.seek(note["offset"])
            file.readinto(data := bytes_of(tensor))
        if xxhash.xxh3_128_hexdigest(data) != note["digest"]:
            raise OSError(f"{file.name} is damaged")
        return tensor

    def _path(self, name: str) -> Path:
        return self._beside.with_suffix(f".{name}.tensors")


def _is_large(value: Any) -> bool:
    """Only `torch.save` can keep a tensor's class, and strides that a fused optimizer relies on."""
    is_plain = type(value) is Tensor and value.layout == torch.strided and not value.is_quantized
    return is_plain and value.is_contiguous() and value.nbytes >= SMALLEST_BYTES


def _with_parts(state: State, convert: Callable[[Any], Any]) -> State:
    """Return a copy of `state` in which the leaves of `_PARTS` are converted."""

    def mapped(value: Any) -> Any:
        if type(value) is dict and _PACK not in value:
            return {key: mapped(each) for key, each in value.items()}
        return list(map(mapped, value)) if type(value) is list else convert(value)

    return state | {key: mapped(state[key]) for key in _PARTS if key in state}
