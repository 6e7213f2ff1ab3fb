"""What the callbacks for Lightning and for Hugging Face's Trainer have in common."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

from torch import distributed, nn
from torch.optim import Optimizer

from localsgd_client.run import Run, join
from localsgd_common.errors import SettingsError


class TrainerRun:
    """Joins when a trainer starts, and leaves when it ends."""

    def __init__(
        self,
        target: str | os.PathLike[str],
        *,
        examples: int | None = None,
        submodule: str = "",
        **options: Any,
    ) -> None:
        """Take the arguments of `localsgd.join`, without the model and the optimizer.

        Args:
            examples: Default: the length of the training data set.
            submodule: The name of the part to share, such as `net`. Default: the whole model.
        """
        try:
            inspect.signature(join).bind(target, None, None, examples=examples, **options)
        except TypeError as error:
            raise SettingsError(f"{type(self).__name__}: {error}") from None
        self.run: Run | None = None
        """The run, from the moment training starts."""
        self._target, self._examples, self._submodule = target, examples, submodule
        self._options = options

    def close(self) -> None:
        """Leave the run."""
        if self.run:
            self.run.leave()

    def _join(
        self, model: nn.Module, optimizers: Sequence[Optimizer], loader: Any, processes: int
    ) -> bool:
        """Return whether the run is already over."""
        self.close()
        try:
            examples = len(loader.dataset) if self._examples is None else self._examples
        except (AttributeError, TypeError):
            raise SettingsError("the training data has no length, so give `examples`") from None
        try:
            model = model.get_submodule(self._submodule)
        except AttributeError as error:
            raise SettingsError(f"`submodule`: {error}") from None
        options: dict[str, Any] = {
            "process_group": distributed.group.WORLD if processes > 1 else None
        }
        self.run = join(
            self._target, model, optimizers, examples=examples, **options | self._options
        )
        return self.run.finished

    def _end(self, limit: str | None) -> None:
        """`limit` is the advice to give if the trainer has run out of steps."""
        self.close()
        if limit and self.run and not self.run.finished:
            raise SettingsError(
                f"the trainer ran out of steps after round {self.run.round} of {self.run.rounds}, "
                f"so the model is not the final one; {limit}"
            )
