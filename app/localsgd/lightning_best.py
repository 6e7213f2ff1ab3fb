"""Keeps each `ModelCheckpoint`'s ranking through restarts, less what was rolled back.

A new trainer starts with no ranking, so its `best_model_path` would miss every earlier model. Its
checkpoints may also go to a new folder, or hold only weights, so the site keeps the ranking itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from localsgd_client.trainer_origin import Origin
from localsgd_client.training.saved_state import StateFile


class Rankings:
    """Make one when training begins, and have each saver's `_save_checkpoint` be `noting` it."""

    def __init__(
        self,
        trainer: Trainer,
        savers: Sequence[ModelCheckpoint],
        file: StateFile,
        origin: Callable[[], Origin],
    ) -> None:
        self._trainer, self._savers, self._file, self._origin = trainer, savers, file, origin
        self._rollbacks = origin().rollbacks
        saved = file.load() if trainer.is_global_zero and savers else None
        self._ranked: dict[str, dict[str, dict[str, Any]]] = saved["ranked"] if saved else {}
        """For each saver and each of its files: the score and the origin."""
        self._take_up()

    def follow_run(self) -> None:
        if (rollbacks := self._origin().rollbacks) != self._rollbacks:
            self._rollbacks = rollbacks
            self._take_up()

    def noting(self, saver: ModelCheckpoint) -> Callable[[Trainer, str], None]:
        save = saver._save_checkpoint

        def save_and_note(trainer: Trainer, path: str) -> None:
            save(trainer, path)
            if trainer.is_global_zero and path in saver.best_k_models:
                files = self._ranked.get(saver.state_key, {})
                files[path] = {
                    "score": float(saver.best_k_models[path]),
                    "origin": tuple(self._origin()),
                }
                self._ranked[saver.state_key] = {
                    path: note for path, note in files.items() if path in saver.best_k_models
                }
                self._file.save({"ranked": self._ranked})

        return save_and_note

    def _take_up(self) -> None:
        now = self._origin()
        for saver in self._savers:
            scores = None
            if saver.state_key in self._ranked:
                files = self._ranked[saver.state_key] = {
                    path: note
                    for path, note in self._ranked[saver.state_key].items()
                    if Origin(*note["origin"]).leads_to(now) and saver._fs.exists(path)
                }
                self._file.save({"ranked": self._ranked})
                scores = {path: note["score"] for path, note in files.items()}
            if (scores := self._trainer.strategy.broadcast(scores)) is not None:
                _rank(saver, scores, self._trainer.strategy.root_device)


def _rank(saver: ModelCheckpoint, scores: dict[str, float], device: torch.device) -> None:
    paths = sorted(scores, key=scores.__getitem__, reverse=saver.mode == "max")
    paths = paths if saver.save_top_k == -1 else paths[: saver.save_top_k]
    saver.best_k_models = {path: torch.tensor(scores[path], device=device) for path in paths}
    saver.best_model_path, saver.kth_best_model_path = (paths[0], paths[-1]) if paths else ("", "")
    saver.best_model_score = saver.best_k_models.get(saver.best_model_path)
    saver.kth_value = saver.best_k_models.get(saver.kth_best_model_path, saver.kth_value)
