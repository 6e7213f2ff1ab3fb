"""The coordinator as a Python function, with a callback after each round."""

import asyncio
import os
import queue
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, SupportsFloat

from torch import Tensor

from localsgd_client.training.metrics import mean_of, read_metrics
from localsgd_common.errors import SettingsError
from localsgd_common.status import RoundRecord, Status
from localsgd_server.federation.host import serve
from localsgd_server.learning.aggregates import Aggregate
from localsgd_server.learning.diagnostics import as_metrics
from localsgd_server.learning.learner import CustomParts
from localsgd_server.learning.outer import OuterFactory
from localsgd_server.run.coordinator import Coordinator


class Round:
    """A committed round. The next cannot close until the callback has returned."""

    def __init__(self, coordinator: Coordinator, record: RoundRecord) -> None:
        self.number = record.round
        self.record = record
        """What the history holds of it: clients, logged metrics, drift and times."""
        self.stop_reason: str | None = None
        self._coordinator = coordinator

    def weights(self) -> dict[str, Tensor]:
        """Return a copy of the global model, for `load_state_dict`."""
        if self._coordinator.committed != self.number:
            raise SettingsError(f"the weights of round {self.number} are gone; ask in its callback")
        weights = self._coordinator.model().weights
        return {name: tensor.clone() for name, tensor in weights.items()}

    def stop(self, reason: str = "stopped by `on_round`") -> None:
        """Make this round's model the final one."""
        self.stop_reason = reason


OnRound = Callable[[Round], Mapping[str, SupportsFloat] | None]
Call = tuple[Round, Future[Any]]


def coordinate(
    dir: str | os.PathLike[str],
    *,
    on_round: OnRound | None = None,
    aggregate: Aggregate | str | None = None,
    outer: OuterFactory | str | None = None,
    **settings: Any,
) -> Status:
    """Coordinate the run in `dir`, or resume it, and return its status once it has finished.

    Args:
        on_round: Called in this thread after each round. Metrics that it returns are the round's
            central evaluation.
        aggregate: The setting of that name; or a function of `changes` (clients × values) and
            `weights` (one a client, summing to 1) that returns the combined values.
        outer: The setting of that name; or a function from a list of parameters to a
            `torch.optim.Optimizer`, whose gradient will be minus the combined change.
        settings: Any setting of `localsgd server`.
    """
    named = {"aggregate": aggregate, "outer": outer}
    settings |= {key: value for key, value in named.items() if isinstance(value, str)}
    parts = CustomParts(
        _checked(aggregate) if callable(aggregate) else None, outer if callable(outer) else None
    )
    calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
    loop, suspend = asyncio.new_event_loop(), asyncio.Event()

    async def after_round(coordinator: Coordinator, record: RoundRecord) -> bool:
        round, answer = Round(coordinator, record), Future[Any]()
        calls.put((round, answer))
        if (metrics := await asyncio.wrap_future(answer)) is None:
            return False  # The callback raised, or was never called.
        if metrics:
            board = coordinator.results.scoreboard
            await coordinator.score(board.from_coordinator(record.round, metrics))
        if round.stop_reason and not coordinator.training_is_over:
            coordinator.stop(round.stop_reason)
        return True

    async def main() -> Status:
        async with serve(Path(dir), settings, parts, after_round if on_round else None) as served:
            await served.train(suspend)
        return served.status

    def run_loop() -> Status:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(main())

    # The event loop gets a thread of its own, so it serves clients while a callback runs, and a
    # notebook's loop is not in the way.
    with ThreadPoolExecutor(1, "localsgd") as pool:
        outcome = pool.submit(run_loop)
        outcome.add_done_callback(lambda _: calls.put(None))
        call = None
        try:
            while (call := _next(calls)) and on_round:
                result = on_round(call[0])
                metrics = read_metrics({} if result is None else result, "on_round")
                call[1].set_result(as_metrics(mean_of([metrics])))
            return outcome.result()
        except BaseException:
            # Ctrl-C, or a fault in the callback: clients wait, and the same call resumes the run.
            if not outcome.done():
                loop.call_soon_threadsafe(suspend.set)
                while call := call if call and not call[1].done() else calls.get():
                    call[1].set_result(None)
            raise


def _next(calls: queue.SimpleQueue[Call | None]) -> Call | None:
    """Wait in short spells, since on Windows Ctrl-C is raised only when a wait ends."""
    while True:
        with suppress(queue.Empty):
            return calls.get(timeout=0.2)


def _checked(aggregate: Aggregate) -> Aggregate:
    def checked(changes: Tensor, weights: Tensor) -> Tensor:
        combined = aggregate(changes.clone(), weights.clone())
        if not isinstance(combined, Tensor) or combined.shape != changes.shape[1:]:
            raise SettingsError("`aggregate` must return a tensor shaped like one row of `changes`")
        if not combined.isfinite().all():
            raise SettingsError("`aggregate` returned values that are not finite")
        return combined.to(changes.dtype)

    return checked
