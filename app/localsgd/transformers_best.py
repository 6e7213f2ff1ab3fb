"""Keeps the Trainer's best checkpoint through restarts, and gives up one that was rolled back.

A new Trainer knows of no best checkpoint, so it would load a worse one and rotate the best away.
Each `trainer_state.json` is therefore marked with its origin, and the newest of the run is read.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

from localsgd_client.trainer_origin import Origin, must_pass_over

_MARK = "localsgd"
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")


def to_resume_from(trainer: Trainer, given: Any) -> Any:
    """Return `resume_from_checkpoint` as it was given, unless it would lead to another run's."""
    try:
        folder = get_last_checkpoint(trainer.args.output_dir) if given is True else given
        state = json.loads((Path(folder) / "trainer_state.json").read_bytes())
        origin = Origin(*state["stateful_callbacks"][_MARK]["origin"])
    except (OSError, ValueError, KeyError, TypeError):
        return given
    return None if must_pass_over(folder, origin.run) else given


class BestCheckpoint:
    """Make one when training begins, and put its `save` in place of the Trainer's."""

    def __init__(self, trainer: Trainer, origin: Callable[[], Origin]) -> None:
        self._trainer, self._origin, self._save = trainer, origin, trainer._save_checkpoint
        self._ranking = [trainer.args.metric_for_best_model, trainer.args.greater_is_better]
        self._rollbacks = origin().rollbacks
        self._taken_up: tuple[float | None, int | None] = None, None
        self.last_step = 0
        """The step of the run's newest checkpoint from before this Trainer."""
        self._take_up(keep_own=True)

    def follow_run(self) -> None:
        if (rollbacks := self._origin().rollbacks) != self._rollbacks:
            self._rollbacks = rollbacks
            self._take_up(keep_own=False)

    def save(self, *arguments: Any, **options: Any) -> None:
        state = self._trainer.state
        # A step count that has gone back comes to the best checkpoint's name again.
        if (state.best_metric, state.global_step) != self._taken_up:
            mark: Any = {"origin": self._origin(), "ranking": self._ranking}
            state.stateful_callbacks[_MARK] = mark  # type: ignore[call-overload, index]
            self._save(*arguments, **options)

    def _take_up(self, *, keep_own: bool) -> None:
        """With `keep_own`, what `resume_from_checkpoint` has loaded stays if nothing is found."""
        state = self._trainer.state
        found = self._read() if self._trainer.is_world_process_zero() else None
        self.last_step, best = broadcast_object_list([found])[0]
        if best or not keep_own:
            for name in _BEST:
                setattr(state, name, best.get(name))
            self._taken_up = state.best_metric, state.best_global_step

    def _read(self) -> tuple[int, dict[str, Any]]:
        """Return the newest step, and the newest record of a best checkpoint that still exists."""
        folder, now = Path(self._trainer.args.output_dir or ""), self._origin()
        found = []
        for path in folder.glob("checkpoint-*/trainer_state.json"):
            try:
                state = json.loads(path.read_bytes())
                mark = state["stateful_callbacks"][_MARK]
            except (OSError, ValueError, KeyError, TypeError):
                continue  # It was cut short, or was saved outside a run.
            origin = Origin(*mark["origin"])
            if origin.leads_to(now) and mark["ranking"] == self._ranking:
                found.append((origin, state["global_step"], path.parent.name, state))
        found.sort(reverse=True)
        names, last_step = {name for _, _, name, _ in found}, found[0][1] if found else 0
        for *_, state in found:
            if (name := Path(state["best_model_checkpoint"] or "").name) in names:
                # The folder may have moved since.
                state["best_model_checkpoint"] = str(folder / name)
                return last_step, {key: state.get(key) for key in _BEST}
        return last_step, {}
