"""The files in which a client keeps what is its own, so that a restart loses none of it."""

import glob
import pickle
import sys
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch

from localsgd_common.errors import StorageError
from localsgd_common.files import default_state_folder, file_name, make_private_folder, replacing

FORMAT_VERSION = 2


class StateFile:
    """One file for each run and client, so that a folder can be shared or used again."""

    def __init__(self, folder: Path | None, run_id: str, name: str, suffix: str = ".pt") -> None:
        self.path = (folder or default_state_folder()) / file_name(name, f"-{run_id}{suffix}")

    def make_folder(self) -> None:
        try:
            make_private_folder(self.path.parent)
        except OSError as error:
            raise StorageError(
                f"cannot keep state in {self.path.parent}: {error.strerror}; give another "
                "folder as `state_dir`"
            ) from None

    def load(self, packages: Collection[str] = ()) -> dict[str, Any] | None:
        """Return the state, which an earlier start may have left in the default folder."""
        for path in (self.path, default_state_folder() / self.path.name):
            try:
                return read_state(path, packages)
            except (FileNotFoundError, NotADirectoryError):
                pass
            except PermissionError:
                if path == self.path and path.parent != default_state_folder():
                    raise StorageError(f"cannot read {path}: permission denied") from None
        return None

    def save(self, state: dict[str, Any]) -> None:
        """Replace the file in one step, so that a crash leaves the old state or the new."""
        self.make_folder()
        try:
            with replacing(self.path) as temporary:
                torch.save({"format": FORMAT_VERSION, **state}, temporary)
        except (OSError, RuntimeError, pickle.PicklingError, TypeError, AttributeError) as error:
            raise StorageError(f"cannot write {self.path}: {error}") from None


def read_earlier_run(source: Path, name: str, packages: Collection[str]) -> dict[str, Any]:
    """Return the state in the file `source`, or the newest of this client's in that folder."""
    try:
        if source.is_dir():
            stem = file_name(name, f"-{'0' * 16}.pt").rpartition("-")[0]
            found = list(source.glob(f"{glob.escape(stem)}-{'[0-9a-f]' * 16}.pt"))
            if not found:
                raise StorageError(f"`private_from`: {source} holds no state of {name}")
            source = max(found, key=lambda path: path.stat().st_mtime)
        return read_state(source, packages)
    except OSError as error:
        raise StorageError(f"`private_from`: cannot read {source}: {error.strerror}") from None


def read_state(path: Path, packages: Collection[str]) -> dict[str, Any]:
    """Read tensors and plain values, and objects of those classes alone that `packages` define."""
    load = partial(torch.load, path, map_location="cpu", weights_only=True)
    try:
        try:
            state = load()
        except pickle.UnpicklingError:
            classes = _classes_in(path, packages)
            with torch.serialization.safe_globals(classes):
                state = load()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        raise
    except (OSError, RuntimeError, EOFError, ValueError, pickle.UnpicklingError):
        raise StorageError(f"{path} is damaged; delete it to rejoin without its state") from None
    if not isinstance(state, dict) or "format" not in state:
        raise StorageError(f"{path} is not a client's state")
    if state["format"] > FORMAT_VERSION:
        raise StorageError(f"{path} was written by a newer localsgd; upgrade it")
    return state


def _classes_in(path: Path, packages: Collection[str]) -> list[Any]:
    """Some optimizers keep objects of their own in their state, such as GaLore's projectors."""
    if not hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint"):
        raise StorageError(f"{path} is damaged, or holds objects that need torch 2.6 or later")
    classes = []
    for name in torch.serialization.get_unsafe_globals_in_checkpoint(path):
        module, _, attribute = name.rpartition(".")
        found = getattr(sys.modules.get(module), attribute, None)
        if not isinstance(found, type) or found.__module__.partition(".")[0] not in packages:
            raise StorageError(
                f"{path} holds a `{name}`, which is not from this optimizer's package and so is "
                "not safe to load; use the optimizer that wrote it, or rejoin without `state_dir`"
            )
        classes.append(found)
    return classes
