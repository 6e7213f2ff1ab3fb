"""What a run means for the whole process: SIGTERM, an early exit, and who holds a model."""

import atexit
import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

_training: list[nn.Module] = []


def is_in_a_run(model: nn.Module) -> bool:
    """Whether a run that is still training holds any of the model's parameters."""
    own = set(model.parameters())
    return any(not own.isdisjoint(each.parameters()) for each in list(_training))


@contextlib.contextmanager
def noted_as_training(model: nn.Module, on_early_exit: Callable[[], None]) -> Iterator[None]:
    """Let `is_in_a_run` find `model`, and call `on_early_exit` if the process ends meanwhile."""
    _training.append(model)
    atexit.register(on_early_exit)
    try:
        yield
    finally:
        _training.remove(model)
        atexit.unregister(on_early_exit)


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Let SIGTERM leave the run on its way out, unless the program has a handler of its own."""

    def leave(number: int, frame: object) -> None:
        sys.exit(128 + number)

    def swap(old: object, new: Any) -> None:
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and signal.getsignal(signal.SIGTERM) is old:
            signal.signal(signal.SIGTERM, new)

    swap(signal.SIG_DFL, leave)
    try:
        yield
    finally:
        swap(leave, signal.SIG_DFL)
