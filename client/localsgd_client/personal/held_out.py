"""A model's loss on the held-out rows, part by part, so that two models can be compared."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from localsgd_client.model.modes import in_mode
from localsgd_client.personal.batches import count_rows, map_tensors, to_device, without_rows
from localsgd_common.errors import DataError, SettingsError

Loss = Callable[[Any, Any], Tensor]

_PARTS = 32  # Enough for a standard error.


@contextlib.contextmanager
def same_randomness(device: torch.device) -> Iterator[None]:
    """Draw the same numbers each time, and leave the program's generators as they were."""
    devices = [] if device.type == "cpu" else range(torch.get_device_module(device).device_count())
    with torch.random.fork_rng(devices, device_type=device.type):
        torch.default_generator.manual_seed(0)
        if devices:
            torch.get_device_module(device).manual_seed(0)
        yield


def call_loss(loss: Loss, model: nn.Module, batch: Any, device: torch.device) -> Tensor:
    value = loss(model, to_device(batch, device))
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise SettingsError(f"`loss` must return a float tensor, not {found}")
    return value


class HeldOut:
    """The parts are rows if the loss is given by row, and otherwise batches or pieces of them."""

    def __init__(
        self, model: nn.Module, loss: Loss, batches: Iterable[Any], device: torch.device
    ) -> None:
        self._model, self._loss, self._device = model, loss, device
        # Read once, so that shuffling and augmentation give every candidate the same rows.
        # A copy lets go of the file descriptor that comes with each tensor from a worker.
        with same_randomness(device):
            self.batches = [map_tensors(lambda t: t.to("cpu", copy=True), b) for b in batches]
        if not self.batches:
            raise DataError("`held_out` has no batches")

    @torch.no_grad()
    def losses(self) -> tuple[Tensor, Tensor]:
        """Return each part's mean loss, and its number of rows."""
        with in_mode(self._model, training=False), same_randomness(self._device):
            losses, sizes = zip(*map(self._parts_of, self.batches), strict=True)
        return torch.cat(losses), torch.cat(sizes).double()

    def _of(self, batch: Any) -> Tensor:
        return call_loss(self._loss, self._model, batch, self._device).cpu().double()

    def _parts_of(self, batch: Any) -> tuple[Tensor, Tensor]:
        whole = self._of(batch)
        if whole.numel() > 1:
            return whole.reshape(len(whole), -1).mean(1), torch.ones(len(whole))
        rows = count_rows(batch) or 1
        pieces = min(rows, math.ceil(_PARTS / len(self.batches)))
        if pieces > 1 and rows > 3:
            # Rows cannot be taken out of a batch that also has lists of text, or time first.
            with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError):
                return self._jackknife(batch, float(whole), rows, pieces)
        return whole.reshape(1), torch.tensor([float(rows)])

    def _jackknife(self, batch: Any, whole: float, rows: int, pieces: int) -> tuple[Tensor, Tensor]:
        """Find each piece's loss by leaving it out.

        For a mean over rows this is exact. Unlike scoring a piece alone, it also holds for a mean
        over tokens, for class weights, and for a loss that compares rows with each other.
        """
        edges = torch.arange(pieces + 1) * rows // pieces
        spans = itertools.pairwise(edges.tolist())
        rest = torch.stack([self._of(without_rows(batch, *span)).reshape(()) for span in spans])
        sizes = edges.diff().double()
        losses = (rows * whole - (rows - sizes) * rest.nan_to_num(whole)) / sizes
        return losses + (whole - losses @ sizes / rows), sizes
