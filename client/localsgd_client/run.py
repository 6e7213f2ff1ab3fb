"""`join`, and the handle that it gives to a training loop."""

import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Self, SupportsFloat, TypeVar, cast

from torch import distributed, nn
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from localsgd_client.connection.endpoint import Endpoint
from localsgd_client.connection.link import Patience
from localsgd_client.training.metrics import Evaluate
from localsgd_client.training.participant import Participant, Site
from localsgd_client.training.ranks import ranks_of
from localsgd_common.errors import DataError, SettingsError
from localsgd_common.limits import MAX_EXAMPLES

Batch = TypeVar("Batch")


class Run:
    """A client's place in a run. Leaving the `with` block before the end leaves the run."""

    def __init__(self, participant: Participant) -> None:
        self._participant = participant

    @property
    def finished(self) -> bool:
        """Training is over, and the model holds the final global weights."""
        return self._participant.finished

    @property
    def round(self) -> int:
        """How many rounds had been committed when the model last took the global weights."""
        return self._participant.plan.round - 1

    @property
    def rounds(self) -> int:
        return self._participant.plan.rounds

    @property
    def local_steps(self) -> int:
        """H for the round under way."""
        return self._participant.plan.local_steps

    @property
    def transfer(self) -> tuple[str, int, int] | None:
        """The direction, bytes done and bytes in all of a transfer under way."""
        link = self._participant.link
        return link.transfer if link else None

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Cycle through `loader` until training ends. A distributed sampler is told each epoch."""
        sampler, epoch = getattr(loader, "sampler", None), 0
        while not self.finished:
            if epoch and isinstance(sampler, DistributedSampler):
                sampler.set_epoch(sampler.epoch + 1)
            empty = True
            for batch in loader:
                empty = False
                yield batch
                if self.finished:
                    break
            if empty:
                raise DataError(
                    "the loader can be read only once; give a DataLoader or a list, not a generator"
                    if epoch
                    else "the loader gives no batches"
                )
            epoch += 1
        self._participant.keep_final_weights()

    def log(self, **metrics: SupportsFloat) -> None:
        """Report numbers such as the loss. The coordinator gets each one's mean over the round.

        A round ends inside `optimizer.step()`, so what is logged after that counts in the next.
        """
        for name, value in metrics.items():
            self._participant.log.add(name, value)

    def close(self) -> None:
        self._participant.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()


def join(
    target: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    examples: int,
    name: str | None = None,
    insecure: bool = False,
    evaluate: Evaluate | None = None,
    evaluation_examples: int | None = None,
    private: Sequence[str] = (),
    state_dir: str | os.PathLike[str] | None = None,
    process_group: "distributed.ProcessGroup | None" = None,
    connect_timeout: float = 60.0,
    reconnect_timeout: float = 24 * 3600.0,
) -> Run:
    """Join a run, and return once `model` holds the global weights.

    From then on, every H-th `optimizer.step()` averages `model` with the other clients.

    Args:
        target: An invite file; or HOST:PORT, with `name` and `insecure`.
        optimizer: One optimizer; or a list, in the order in which the loop steps them.
        examples: How many training examples this client has, which sets its weight.
        evaluate: Takes the global model and returns a dict of metrics on held-out data.
        evaluation_examples: The weight of those metrics. Default: `examples`.
        private: Name patterns, such as `head.*`, of tensors that never leave this client.
        state_dir: A folder in which optimizer and algorithm state outlive a restart.
        process_group: The ranks that are this one client. Default: those of a DDP `model`.
        connect_timeout: Seconds to wait for a coordinator that is not up yet.
        reconnect_timeout: Seconds to wait for one that has gone away.
    """
    endpoint = Endpoint.parse(target, name, insecure)
    optimizers = tuple(optimizer) if isinstance(optimizer, list | tuple) else (optimizer,)
    site = Site(
        model,
        cast(tuple[Optimizer, ...], optimizers),
        _count("examples", examples),
        evaluate,
        0 if evaluation_examples is None else _count("evaluation_examples", evaluation_examples),
        (private,) if isinstance(private, str) else tuple(private),
        Path(state_dir) if state_dir else None,
    )
    if not optimizers:
        raise SettingsError("`optimizer` is an empty list")
    participant = Participant(site, ranks_of(model, process_group))
    try:
        participant.join(endpoint, Patience(connect_timeout, reconnect_timeout))
    except BaseException:
        participant.close()
        raise
    return Run(participant)


def _count(name: str, value: int) -> int:
    try:
        if 1 <= operator.index(value) <= MAX_EXAMPLES:
            return operator.index(value)
    except TypeError:
        pass
    raise SettingsError(
        f"`{name}` must be a whole number from 1 to {MAX_EXAMPLES:,}, not {value!r}"
    )
