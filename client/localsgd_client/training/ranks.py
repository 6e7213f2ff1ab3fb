"""The processes of one site. The first speaks for all, and the rest follow it."""

import datetime
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import distributed_c10d as c10d

from localsgd_client.model.sharded import mesh_members
from localsgd_common.errors import Error, RunFailedError, SettingsError

Result = TypeVar("Result")

# Ranks wait here for other sites, which takes far longer than a training group's own timeout.
_PATIENCE = datetime.timedelta(days=14)
_MESSAGE_BYTES = 256 << 20


class Ranks:
    """One process alone. Every rank must make the same calls in the same order."""

    size = 1
    index = 0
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

    def send(self, values: Tensor, index: int) -> None:
        """Hand `values`, which may be on any device, to the rank that calls `receive`."""

    def receive(self, room: Tensor, index: int) -> None:
        """Fill `room`, in host memory, with what that rank sends."""

    def close(self) -> None:
        pass


class GroupRanks(Ranks):
    """Several ranks, which talk over gloo so that no GPU is held up.

    Their group is unknown to torch. `new_group` would give some ranks of a world the same name each
    time that they join, and with it the addresses of the last time.
    """

    def __init__(self, members: list[int]) -> None:
        """`members` are global ranks, in order."""
        self.size, self.index = len(members), members.index(dist.get_rank())
        self.leads = self.index == 0
        world, name = c10d._get_default_store(), f"localsgd/{hash(tuple(members))}"
        joins = world.add(f"{name}/joins/{self.index}", 1)
        store = dist.PrefixStore(f"{name}/{joins}", world)  # type: ignore[attr-defined]
        try:
            self._group: Any = dist.ProcessGroupGloo(store, self.index, self.size, _PATIENCE)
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
        own = bytearray(pickle.dumps(outcome))
        size = max(map(int, self._gather(torch.tensor([len(own)], device="cpu"))))
        pickles = self._gather(torch.frombuffer(own.ljust(size), dtype=torch.uint8))
        outcomes = [pickle.loads(each.numpy().data) for each in pickles]
        for found in (outcome, *outcomes):
            if isinstance(found, Error):
                raise found
        return outcomes

    def agree(self, flag: bool) -> bool:
        message = torch.tensor([flag], dtype=torch.uint8, device="cpu")
        self.broadcast(message)
        return bool(message)

    def broadcast(self, data: Tensor) -> None:
        for part in _messages(data):
            self._call("broadcast", part, 0)

    def send(self, values: Tensor, index: int) -> None:
        for part in _messages(values.detach().cpu().contiguous()):
            self._call("send", [part], index, 0)

    def receive(self, room: Tensor, index: int) -> None:
        for part in _messages(arrived := room.contiguous()):
            self._call("recv", [part], index, 0)
        if arrived is not room:
            room.copy_(arrived)

    def close(self) -> None:
        """Dropping the group closes its sockets, which wakes any rank that waits for this one."""
        self._group = None

    def _gather(self, own: Tensor) -> list[Tensor]:
        found = [torch.empty_like(own) for _ in range(self.size)]
        self._call("allgather", [found], [own])
        return found

    def _call(self, method: str, *arguments: object) -> None:
        try:
            getattr(self._group, method)(*arguments).wait()
        except RuntimeError as error:
            raise RunFailedError("another rank of this site has stopped; see its output") from error


def _messages(data: Tensor) -> tuple[Tensor, ...]:
    return data.view(-1).view(torch.uint8).split(_MESSAGE_BYTES) if data.numel() else ()


def ranks_of(model: nn.Module, group: "dist.ProcessGroup | None") -> Ranks:
    """Return the ranks of `group`, or else those of the model's mesh or DDP wrapper, if any."""
    mesh = mesh_members(model) if isinstance(model, nn.Module) else []
    if group is None and not mesh and isinstance(model, nn.Module):
        wrappers = (
            m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)
        )
        group = next((wrapper.process_group for wrapper in wrappers), None)
    members = mesh if group is None else sorted(dist.get_process_group_ranks(group))
    if mesh and members != mesh:
        raise SettingsError(
            f"`process_group` has the ranks {members}, but the model is sharded over {mesh}"
        )
    return GroupRanks(members) if len(members) > 1 else Ranks()
