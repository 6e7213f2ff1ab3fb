"""BatchNorm for sites with unlike data: each normalises as if its batches came from all of them.

A layer that normalises by a site's own batches removes what sets that site apart, so each site
trains another function than the one that is evaluated. Here the difference is put back:

    (x − batch mean) / batch deviation · ratio + offset

`ratio` and `offset` say how the site's statistics lay against the global ones in its last round.
These are the r and d of Batch Renormalization (arXiv 1702.03275), but held for a whole round, which
makes them control variates for the statistics. The layer still divides by the batch's deviation,
so it still ignores the scale of its input, and the user's learning rate holds.

A site soon drifts to weights that no global model will have, and its statistics drift along, unseen
by its loss. So a round's statistics come from its first batches, which meet the global weights.

The coordinator only averages the running statistics, as it does any buffer.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.parametrize import is_parametrized

from localsgd_client.model.tensors import Entry
from localsgd_protos import training_pb2 as pb

# A batch of this many rows makes half of a round's statistics. Each next has its share of the rest.
HALF_ROWS = 64
# A feature map's many positions are worth this many flat rows, and no more, as they are alike.
MAP_ROWS = 4
# Within a round the running statistics follow the site's weights, at this pace.
MOMENTUM = 0.1
# A round moves the global statistics as far as its share of the sites, and at least this far.
LEAST_PACE = 0.25
# The largest ratio and offset, which keeps a site that is far from all others trainable.
LIMIT = 5.0
# A layer's mean squared offset. Up to the first it may be noise; from the second the site is apart.
ALIKE, APART = 0.02, 0.07


class Alignment:
    """How one layer's input at this site lies against the global statistics."""

    def __init__(self, layer: Any, is_shared: bool) -> None:
        self.layer = layer
        self._is_shared = is_shared
        """Private statistics have no offset, but must suit the global weights all the same."""
        self.started_from = self._running()
        self.forget()

    def forget(self) -> None:
        self.offset = torch.zeros_like(self._running()[0])
        self.ratio = torch.ones_like(self.offset)
        self.sent: Tensor | None = None

    def compare(self, is_next: bool) -> None:
        """Set the last round's statistics against the global ones that they were averaged into.

        The layer holds those only if this round `is_next`. Later ones belong to other weights, so
        a site that has sat out takes the ones that its own round started from.
        """
        if self._is_shared and self.sent is not None and self.sent.isfinite().all():
            mean, variance = self._running() if is_next else self.started_from
            own_mean, own_variance = self.sent.to(mean)
            self.offset = ((own_mean - mean) / variance.sqrt()).clamp(-LIMIT, LIMIT)
            self.ratio = (own_variance / variance).sqrt().clamp(max=LIMIT)

    def begin(self) -> None:
        """Start a round from the global statistics that the layer holds."""
        mean, variance = self.started_from = self._running()
        self.offset, self.ratio, self.sent = self.offset.to(mean), self.ratio.to(mean), None
        self._gap = self.offset * variance.sqrt()
        self._expected = mean + self._gap, variance * self.ratio**2
        # A channel that was silent here may wake up, and then says little about the global one.
        self._spread = self.ratio.clamp(min=1 / LIMIT) ** 2
        self.apart = ((self.offset.square().mean() - ALIKE) / (APART - ALIKE)).clamp(0, 1)
        self._sums = mean.new_zeros(3, len(mean))
        """Weighted sums of the batches' means, of their variances, and of one."""
        if not isinstance(self.layer, _Aligned):
            kind: type = type(self.layer)
            self.layer.__class__ = _aligned(kind)
            self.layer._alignment = self

    def observe(self, rows: int, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Take in a batch's statistics, and return the global ones that they stand for."""
        eps = self.layer.eps
        batch = torch.stack([mean, variance + eps, torch.ones_like(mean)]).to(self._sums)
        self._sums.add_(rows / (rows + HALF_ROWS) * (1 - self._sums[2]) * batch)
        return (batch[0] - self._gap).to(mean), (batch[1] / self._spread - eps).relu().to(variance)

    def end(self, absent_share: float, round: int) -> None:
        """Give the layer this site's term of the mean that makes the next global statistics.

        The variance includes the site's distance from the global mean, so that it averages to that
        of the pooled data. For the `absent_share`, the site stands in with its guess at the global
        values, or else these would follow whichever sites were sampled. An error in that guess
        would enter the next site's offset, and so go round for good, unless the pace damped it.
        """
        if not (weight := float(self._sums[2, 0])):
            return  # The layer has not trained.
        mean, variance = self.sent = self._sums[:2] + (1 - weight) * torch.stack(self._expected)
        pooled = torch.lerp(variance + self._gap**2, variance / self._spread, absent_share)
        if absent_share and self._is_shared:
            # The first statistics, 0 and 1, may be far off, so early rounds make a plain mean.
            pace = max(LEAST_PACE, 1 - absent_share, 1 / round)
            mean = self.started_from[0].lerp(mean - absent_share * self._gap, pace)
            pooled = self.started_from[1].lerp(pooled, pace)
        with torch.inference_mode():  # A tensor made in this mode can be written only in it.
            self.layer.running_mean.copy_(mean)
            self.layer.running_var.copy_((pooled - self.layer.eps).relu())

    def release(self) -> None:
        if vars(self.layer).pop("_alignment", None):
            self.layer.__class__ = type(self.layer).__bases__[1]

    def _running(self) -> tuple[Tensor, Tensor]:
        """Return copies of the running mean, and of the running variance plus eps."""
        layer = self.layer
        wide = torch.promote_types(layer.running_mean.dtype, torch.float32)
        return layer.running_mean.to(wide, copy=True), layer.running_var.to(wide) + layer.eps


class _Aligned(nn.Module):
    """Mixed into a layer's class during a round. Unlike a hook, `torch.compile` notices that."""

    _alignment: Alignment

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the layer's own `forward`, which may do more than normalise, on other tensors."""
        if not (self.training and self.track_running_stats):
            return super().forward(*args, **kwargs)
        site, attributes, buffers = self._alignment, self.__dict__, self._buffers
        mean, variance = buffers["running_mean"], buffers["running_var"]
        weight = torch.ones_like(mean) if self.weight is None else self.weight
        ratio, offset = site.ratio, site.offset
        inputs = next(iter((*args, *kwargs.values())))
        rows, is_flat = HALF_ROWS, False  # A subclass may take anything, such as a point cloud.
        if isinstance(inputs, Tensor) and inputs.dim() > 1:
            is_flat = inputs.shape[1:].numel() == len(mean)
            rows = inputs.shape[0] * (1 if is_flat else MAP_ROWS)
        if is_flat and rows > 1 and self.bias is not None and self.bias.requires_grad:
            moves = site.apart * _moves_for_their_gradient(inputs, self.eps).to(ratio)
            offset, ratio = offset + ratio * moves[0], ratio * (1 + moves[1])
        scale, shift = weight * ratio.to(weight), weight * offset.to(weight)
        lent = {
            "weight": scale,
            "bias": shift if self.bias is None else shift + self.bias,
            "momentum": 1.0,  # So the copies come back as the statistics of this batch.
        }
        kept = {name: attributes[name] for name in lent if name in attributes}
        for name, value in lent.items():
            attributes[name] = value
        buffers["running_mean"], buffers["running_var"] = mean.clone(), variance.clone()
        try:
            output = super().forward(*args, **kwargs)
            batch = buffers["running_mean"].detach(), buffers["running_var"].detach()
        finally:
            buffers["running_mean"], buffers["running_var"] = mean, variance
            for name in lent:
                if name in kept:
                    attributes[name] = kept[name]
                else:
                    del attributes[name]
        if self.momentum == 0:  # The loop keeps this pass out of the statistics, as SAM's does.
            return output
        # A loop may evaluate or save its model in the middle of a round.
        pooled = site.observe(rows, *batch)
        for running, value in zip((mean, variance), pooled, strict=True):
            running.lerp_(value, MOMENTUM)
        return output

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is of the ordinary layer."""
        state = dict(self.__getstate__())  # type: ignore[no-untyped-call]
        del state["_alignment"]
        return object.__new__, (type(self).__bases__[1],), state


def _moves_for_their_gradient(rows: Tensor, eps: float) -> Tensor:
    """Return zeros with the gradients of the batch's mean and deviation, in units of the latter.

    Normalising hides from earlier layers how to tell one site's rows from another's, and these undo
    that in the backward pass alone. In a feature map it is little of the signal, and training is
    steadier without it. In flat features it is much of the signal, as long as the sites lie apart.
    What the sites' gradients have in common is taken up by the layer's bias and weight, so those
    must be trainable.
    """
    rows = rows.flatten(1).to(torch.promote_types(rows.dtype, torch.float32))
    variance, mean = torch.var_mean(rows, 0, correction=0)
    moments = torch.stack([mean, (variance + eps).sqrt()])
    return (moments - moments.detach()) / moments[1].detach()


@cache
def _aligned(kind: type) -> type:
    return type(kind.__name__, (_Aligned, kind), {"__module__": kind.__module__})


class BatchNorms:
    """A model's layers with running statistics. A round is `take_model`, `begin` and `end`."""

    def __init__(self, model: nn.Module, private: Iterable[Entry]) -> None:
        hidden = {id(entry.tensor) for entry in private}
        self._layers = [
            Alignment(layer, hidden.isdisjoint(map(id, (layer.running_mean, layer.running_var))))
            for layer in model.modules()
            if isinstance(layer, _BatchNorm)
            and layer.running_mean is not None
            and not is_parametrized(layer)
        ]
        self._plan = pb.Plan()
        self._sent_round = -1

    def take_model(self, plan: pb.Plan, diverged: bool) -> None:
        """The model holds the global weights. Learn from them how this site lies apart."""
        if diverged or not plan.global_batch_norm:
            self.forget()
        elif plan.task == pb.Plan.TRAIN and plan.round > self._sent_round:
            is_next = plan.round == self._sent_round + 1
            if is_next or self._sent_round > 1:  # Round 1 did not start from the sites' statistics.
                for layer in self._layers:
                    layer.compare(is_next)
        self._plan = plan

    def begin(self) -> None:
        """Get ready for the round's first step."""
        if self._is_on():
            for layer in self._layers:
                layer.begin()

    def end(self) -> None:
        """Leave ordinary layers, whose running statistics are the ones to send."""
        if self._is_on():
            self._sent_round = self._plan.round
            for layer in self._layers:
                layer.end(self._plan.absent_share, self._plan.round)
        self.release()

    def release(self) -> None:
        for layer in self._layers:
            layer.release()

    def forget(self) -> None:
        """Drop what was learnt, because training has diverged or has lost its state."""
        for layer in self._layers:
            layer.forget()

    def state(self) -> dict[str, Any]:
        return {
            "batch_norms": [(layer.offset, layer.ratio) for layer in self._layers],
            "sent_statistics": [(layer.sent, layer.started_from) for layer in self._layers],
            "sent_round": self._sent_round,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        for layer, saved in zip(self._layers, state.get("batch_norms", ()), strict=False):
            layer.offset, layer.ratio = saved
        for layer, saved in zip(self._layers, state.get("sent_statistics", ()), strict=False):
            layer.sent, layer.started_from = saved
        self._sent_round = state.get("sent_round", -1)

    def _is_on(self) -> bool:
        return self._plan.global_batch_norm and self._plan.task == pb.Plan.TRAIN
