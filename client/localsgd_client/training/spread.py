"""How the ranks of a site hold its model, and how values pass between them and the first rank.

A rank's `Weights` lay out what that rank holds: under FSDP2 its shards, as if they were a small
model of their own. Loading, correcting and going back then need no other rank. Only the first rank
has the whole model, in host memory, where it is put together and cut up a tensor at a time.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from localsgd_client.model.sharded import Cut, cut_of, is_sharded, local, parts_of
from localsgd_client.model.weights import Source, Weights
from localsgd_client.training.optimizers import second_moments
from localsgd_client.training.ranks import Ranks
from localsgd_common.errors import ModelError
from localsgd_common.model.layout import FROZEN, Layout, allocate, bytes_of, digest
from localsgd_protos import training_pb2 as pb

Cuts = Sequence[Cut]
"""Each rank's part of one tensor."""


class Spread:
    """Each rank holds the whole model, as under DDP. All must make the same calls in order."""

    def __init__(self, weights: Weights, ranks: Ranks) -> None:
        self.weights, self.ranks = weights, ranks
        self.whole: Source = weights
        """The model as the coordinator sees it."""
        self.contributes = ranks.leads
        """This rank's values are among those that the site sends."""

    def room_for(self, model: Tensor) -> Tensor:
        """Return the memory for this rank's part of `model`, which is the bytes of `whole`."""
        return model

    def share_model(self, model: Tensor, room: Tensor) -> None:
        """Fill each rank's `room_for` the model from the first rank's `model`."""
        self.ranks.broadcast(model[: self.whole.layout.nbytes])

    def share_vector(self, vector: Tensor) -> Tensor:
        """Return this rank's part of the first rank's parameter vector."""
        self.ranks.broadcast(vector)
        return vector

    def collect_vector(self, part: Tensor) -> Tensor:
        """Return a whole parameter vector on the first rank, from each rank's part."""
        return part

    def collect_weights(self) -> None:
        """Bring `whole` up to date with what the ranks have trained."""

    def pool(self, report: pb.Report, optimizers: Sequence[Optimizer]) -> None:
        """Make a report that each rank has filled in from its own part speak for the site."""


class Assembled:
    """A sharded model in host memory. Other ranks never write to it, so it costs them nothing."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.data = allocate(layout.nbytes + layout.frozen_bytes)

    def capture(self) -> None:
        """The ranks have already filled `data`."""

    def parts(self, start: int, stop: int) -> list[memoryview]:
        return [bytes_of(self.data[start:stop])]

    def parameter_vector(self) -> Tensor:
        return self.layout.parameter_vector(self.data).clone()


class Shards(Spread):
    """Each rank holds a part of every sharded tensor, and the whole of any other."""

    def __init__(self, weights: Weights, ranks: Ranks) -> None:
        """Gather the model as it is now, since the first rank alone may be asked to upload it."""
        super().__init__(weights, ranks)
        self.contributes = True
        tensors, slots = [*weights.parameters(), *weights.others()], weights.layout.slots
        kinds = [(s.name, s.kind, s.dtype, t.shape) for s, t in zip(slots, tensors, strict=True)]
        found = ranks.each(lambda: (kinds, list(map(cut_of, tensors)), [s.digest for s in slots]))
        if any(theirs != kinds for theirs, _, _ in found):
            raise ModelError("the ranks of this site hold different models")
        self._cuts: list[Cuts] = list(zip(*(cuts for _, cuts, _ in found), strict=True))
        self._require_copies_alike(range(len(slots)), [digests for _, _, digests in found])

        message = pb.Layout()
        message.CopyFrom(weights.layout.message)
        specs = {spec.name: spec for spec in message.tensors}
        for slot, tensor in zip(slots, tensors, strict=True):
            specs[slot.name].shape[:] = tensor.shape
        first = Assembled(Layout(message))
        for slot, tensor, cuts in zip(first.layout.slots, tensors, self._cuts, strict=True):
            stays = slot.kind == FROZEN and message.frozen_stay
            whole = _room(tensor) if stays else slot.view(first.data)
            self.gather(local(tensor), cuts, whole)
            if slot.digest and ranks.leads:
                specs[slot.name].digest = digest(whole)
        first.layout = Layout(ranks.first(lambda: message))
        self.whole = self._assembled = first

    def room_for(self, model: Tensor) -> Tensor:
        return allocate(self.weights.layout.nbytes)

    def share_model(self, model: Tensor, room: Tensor) -> None:
        layout = self.whole.layout
        if len(self._assembled.data) > layout.nbytes:  # The run has the frozen tensors by now.
            self._assembled.data = allocate(layout.nbytes)
        self._scatter_all(_views(layout, model), _views(self.weights.layout, room))

    def collect_model(self, room: Tensor) -> Tensor:
        """Undo `share_model`."""
        model = allocate(self.whole.layout.nbytes)
        self._gather_all(_views(self.weights.layout, room), _views(self.whole.layout, model))
        return model

    def share_vector(self, vector: Tensor) -> Tensor:
        part = vector.new_empty(self.weights.layout.parameter_count)
        self._scatter_all(self.whole.layout.split(vector), self.weights.layout.split(part))
        return part

    def collect_vector(self, part: Tensor) -> Tensor:
        vector = part.new_empty(self.whole.layout.parameter_count)
        self._gather_all(self.weights.layout.split(part), self.whole.layout.split(vector))
        return vector

    def collect_weights(self) -> None:
        weights = self.weights
        # FSDP2 averages no gradient of a parameter that it does not manage.
        plain = {i: each for i, each in enumerate(weights.parameters()) if not is_sharded(each)}

        def check() -> list[int]:
            weights.capture()
            return list(map(digest, plain.values()))

        self._require_copies_alike(plain, self.ranks.each(check))
        self._gather_all(weights.moving(), _views(self.whole.layout, self._assembled.data))

    def pool(self, report: pb.Report, optimizers: Sequence[Optimizer]) -> None:
        square = sum(total * parts_of(moment) for moment, total in second_moments(optimizers))
        square /= self.ranks.size  # Ranks that hold the same part count once between them.
        found = self.ranks.each(lambda: (square, set(report.idle)))
        report.gradient_scale = math.sqrt(abs(sum(square for square, _ in found)))
        report.idle[:] = sorted(set.intersection(*(idle for _, idle in found)))

    def gather(self, own: Tensor, cuts: Cuts, whole: Tensor) -> None:
        """Fill the first rank's `whole`. A part that several ranks hold comes from their first."""
        ranks = self.ranks
        if not ranks.leads:
            if cuts.index(cuts[ranks.index]) == ranks.index:
                ranks.send(own, 0)
            return
        cuts[0].of(whole).copy_(own.detach())
        for cut in dict.fromkeys(cuts):
            if holder := cuts.index(cut):
                ranks.receive(cut.of(whole), holder)

    def scatter(self, whole: Tensor, cuts: Cuts, own: Tensor) -> None:
        """Fill each rank's `own`, which is in host memory, from the first rank's `whole`."""
        if not self.ranks.leads:
            self.ranks.receive(own, 0)
            return
        own.copy_(cuts[0].of(whole))
        for holder, cut in enumerate(cuts[1:], 1):
            self.ranks.send(cut.of(whole), holder)

    def _gather_all(self, parts: Sequence[Tensor], wholes: Sequence[Tensor]) -> None:
        for own, cuts, whole in zip(parts, self._cuts, wholes, strict=False):
            self.gather(own, cuts, whole)

    def _scatter_all(self, wholes: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
        for whole, cuts, own in zip(wholes, self._cuts, parts, strict=False):
            self.scatter(whole, cuts, own)

    def _require_copies_alike(self, places: Iterable[int], digests: list[list[int]]) -> None:
        """`digests` has, for each rank, those of its parts of the tensors at these `places`."""
        for place, found in zip(places, zip(*digests, strict=True), strict=True):
            cuts, slot = self._cuts[place], self.weights.layout.slots[place]
            if len(set(zip(cuts, found, strict=True))) > len(set(cuts)):
                remedy = (
                    "load the same frozen values on every rank"
                    if slot.kind == FROZEN
                    else "call `fully_shard` on the whole model too, or average its gradient"
                )
                raise ModelError(f"the ranks' copies of `{slot.name}` differ; {remedy}")


def spread_of(weights: Weights, ranks: Ranks) -> Spread:
    return Shards(weights, ranks) if weights.is_sharded else Spread(weights, ranks)


def _room(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _views(layout: Layout, data: Tensor) -> list[Tensor]:
    return [slot.view(data) for slot in layout.slots if slot.kind != FROZEN]
