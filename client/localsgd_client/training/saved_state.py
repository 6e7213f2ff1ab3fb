"""What a client keeps in its `state_dir`, so that a restart loses nothing of its own."""

import os
import pickle
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from localsgd_common.errors import StorageError

FORMAT_VERSION = 1


class SavedState:
    """One file for each run and client, so that a folder can be shared or used again."""

    def __init__(self, directory: Path, run_id: str, name: str) -> None:
        self.path = directory / quote(f"{name}-{run_id}.pt", safe="")
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"cannot use {directory} for state: {error.strerror}") from None

    def load(self) -> dict[str, Any] | None:
        try:
            state: dict[str, Any] = torch.load(self.path, map_location="cpu", weights_only=True)
        except FileNotFoundError:
            return None
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            raise StorageError(
                f"{self.path} is damaged; delete it to rejoin without the saved state"
            ) from None
        if state["format"] > FORMAT_VERSION:
            raise StorageError(f"{self.path} was written by a newer localsgd; upgrade it")
        return state

    def save(self, state: dict[str, Any]) -> None:
        """Replace the file in one step, so that a crash leaves the old state or the new."""
        partial = self.path.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                torch.save({"format": FORMAT_VERSION, **state}, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        except (OSError, RuntimeError) as error:
            raise StorageError(f"cannot write {self.path}: {error}") from None
