"""The processes of one site. Under DDP the first speaks for all, and the rest follow it."""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from localsgd_common.errors import Error, RunFailedError

Result = TypeVar("Result")

# Ranks wait here for other sites, which takes far longer than a training group's own timeout.
_PATIENCE = datetime.timedelta(days=14)
_BROADCAST_BYTES = 256 << 20


class Ranks:
    """One process alone. Every rank must make the same calls in the same order."""

    size = 1
    leads = True

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """Return every rank's result. An `Error` on any is raised on all."""
        return [work()]

    def first(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the first rank, and return its result on all."""
        return self.each(lambda: work() if self.leads else None)[0]  # type: ignore[return-value]

    def agree(self, flag: bool) -> bool:
        """Return the first rank's `flag`."""
        return flag

    def broadcast(self, data: Tensor) -> None:
        """Overwrite `data` with the first rank's."""

    def close(self) -> None:
        pass


class GroupRanks(Ranks):
    """The ranks of a process group, which talk over gloo so that no GPU is held up."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        members = dist.get_process_group_ranks(group)
        self.size, self.leads = len(members), dist.get_rank() == min(members)
        self._leader = min(members)
        only_members = self.size < dist.get_world_size()
        try:
            self._group = dist.new_group(
                members, _PATIENCE, "gloo", use_local_synchronization=only_members
            )
        except RuntimeError as error:
            # gloo listens where the host's name resolves to, which is often the loopback.
            raise RunFailedError(
                "the ranks of this site cannot reach each other over gloo; on each node, set "
                f"GLOO_SOCKET_IFNAME to the interface that leads to the others ({error})"
            ) from error

    def each(self, work: Callable[[], Result]) -> list[Result]:
        outcome: Result | Error
        try:
            outcome = work()
        except Error as error:
            outcome = error
        outcomes: list[Any] = [None] * self.size
        with _together():
            dist.all_gather_object(outcomes, outcome, self._group)
        for found in (outcome, *outcomes):
            if isinstance(found, Error):
                raise found
        return outcomes

    def agree(self, flag: bool) -> bool:
        message = torch.tensor([flag], dtype=torch.uint8, device="cpu")
        self.broadcast(message)
        return bool(message)

    def broadcast(self, data: Tensor) -> None:
        with _together():
            for part in data.view(torch.uint8).split(_BROADCAST_BYTES):
                dist.broadcast(part, self._leader, self._group)

    def close(self) -> None:
        """Dropping the group closes its sockets, which wakes any rank that waits for this one."""
        group, self._group = self._group, None
        with contextlib.suppress(ValueError, AssertionError):  # The user has destroyed them all.
            dist.destroy_process_group(group)


@contextlib.contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunFailedError("another rank of this site has stopped; see its output") from error


def ranks_of(model: nn.Module, group: "dist.ProcessGroup | None") -> Ranks:
    """Return the ranks of `group`, or else those of the model's DDP wrapper, if it has one."""
    if group is None and isinstance(model, nn.Module):
        wrappers = (
            m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)
        )
        group = next((wrapper.process_group for wrapper in wrappers), None)
    return GroupRanks(group) if group is not None and group.size() > 1 else Ranks()
