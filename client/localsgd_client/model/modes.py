"""Putting a model back into the training and evaluation modes that it was in."""

import contextlib
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Switch the model, and afterwards leave each module in the mode that it was in.

    Both go through `train`, in which a module may do more: loralib's layers merge their weights.
    """
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in modes:  # Parents come first, so children have the last word.
            if module.training != was_training:
                module.train(was_training)
                module.training = was_training
