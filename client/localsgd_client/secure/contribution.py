"""One answer of a site, split into what the coordinator may read and what goes only into a sum."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from localsgd_common.limits import LARGEST_SQUARE
from localsgd_common.model.framing import SECTION, Chunk, Framings
from localsgd_common.model.layout import BUFFER, PARAMETER, Layout, bytes_of, dtype_name
from localsgd_common.secure import scalars
from localsgd_common.secure.fixed_point import Array, Block, fixed_point_for
from localsgd_common.secure.masks import Masks, digest
from localsgd_common.secure.terms import METRIC_KINDS, Terms, is_squared
from localsgd_common.update.stage import Draft
from localsgd_protos import secure_pb2 as spb
from localsgd_protos import training_pb2 as pb

# The fields of a report that say nothing of the site's rows. Any other stays, until it is listed.
OPEN_FIELDS = (
    *("ticket", "steps", "step_sum", "plain_sgd", "peak_rate", "effort", "idle", "control_lost"),
    *("compute_seconds", "download_seconds", "evaluation_examples", "spent", "noise_squared"),
    *("overlapped_seconds", "mask_key"),
)
_LARGEST_METRIC = 1e22  # Its square, weighted, still fits among the scalars.


def context_of(run_id: str, plan: pb.Plan, framings: Framings, snapshot: Tensor) -> bytes:
    """Return a hash of what a site was given. Sites that were given other things will not sum."""
    shared = copy.copy(plan)
    # An honest coordinator may change these two while a round is open.
    shared.rounds, shared.control_strength = 0, 0
    tensors = [(slot.name, dtype_name(slot.dtype), slot.shape) for slot in framings.layout.slots]
    parts = run_id.encode(), shared.SerializeToString(deterministic=True), ascii(tensors).encode()
    return digest("context", *parts, bytes_of(snapshot))


class Contribution:
    """A report and, after training, its update. The model must stay as it is while this lives."""

    def __init__(
        self,
        context: bytes,
        report: pb.Report,
        framings: Framings,
        draft: Draft | None,
        show_metrics: bool = False,
    ) -> None:
        self.context = context
        self._report, self._draft = report, draft
        self.open_report = pb.Report(
            **{
                field.name: value
                for field, value in report.ListFields()
                if field.name in OPEN_FIELDS
            }
        )
        """All that the coordinator gets to read."""
        self._hidden: dict[tuple[str, str], float] = {}
        for kind in METRIC_KINDS:
            for metric in getattr(report, kind):
                told = getattr(self.open_report, kind).add(name=metric.name)
                if show_metrics or not math.isfinite(metric.value):
                    told.value = metric.value
                elif abs(metric.value) < _LARGEST_METRIC:
                    told.hidden, self._hidden[kind, metric.name] = True, metric.value
                else:
                    told.value = math.inf
        self._vectors = {
            name: list(vector.values)
            for name, vector in report.sums.items()
            if all(abs(value) < scalars.LARGEST for value in vector.values)
        }
        for name in self._vectors:
            self.open_report.sums[name].Clear()
        self.fixed_point = fixed_point_for(framings, draft.framing.sections) if draft else None
        self._largest = [0.0] * len(self.fixed_point.parts) if self.fixed_point else []
        self._squares = {PARAMETER: 0.0, BUFFER: 0.0, SECTION: 0.0}
        self.open_report.fault = self._measure()
        lengths = map(math.sqrt, self._squares.values())
        self.measures = [*lengths, report.gradient_scale, self._variance_growth(framings.layout)]
        """In the order of the guard's."""

    def describe(self, offer: spb.Offer) -> None:
        report, offer.context = self._report, self.context
        offer.steps, offer.step_sum = report.steps, report.step_sum
        offer.evaluation_examples = report.evaluation_examples
        for kind, name in self._hidden:
            getattr(offer, kind).append(name)
        offer.sums.update({name: len(values) for name, values in self._vectors.items()})

    def largest(self, terms: Terms, name: str) -> list[float]:
        """Return each part's largest value, as this site's weight in the sum will scale it."""
        factors, parts = _factors(terms, name), self.fixed_point.parts if self.fixed_point else []
        return [factors[part.kind] * size for part, size in zip(parts, self._largest, strict=True)]

    def figures(self, terms: Terms, name: str) -> bytes:
        weight, squared_change = (
            terms.weight(name),
            self._squares[PARAMETER] * terms.pace(name) ** 2,
        )
        values = [1, weight * squared_change, weight * self._report.correction_norm_squared]
        for kind, metric in terms.summed_metrics():
            value = self._hidden.get((kind, metric), 0.0) ** (2 if is_squared(kind, metric) else 1)
            values.append(terms.weight(name, kind) * value)
        for vector, length in terms.summed_vectors():
            own = self._vectors.get(vector, [])
            values += own if len(own) == length else [0] * length
        return scalars.pack(values)

    def change(self, block: Block) -> Array:
        """Return how far a block lies from the global model, or its values if it is a section's."""
        draft, piece, change = self._draft, block.plain, block.new_floats()
        assert draft is not None
        if piece.section:
            change[:] = draft.sections[piece.section][piece.span].numpy()
            return change
        snapshot = bytes_of(draft.snapshot)
        for run in block.runs:
            own = _values(draft.read(run.raw.start, run.raw.stop)[-1], piece.dtype)
            before, out = _values(snapshot[run.raw], piece.dtype), change[run.values]
            exact = out.dtype if piece.dtype.is_floating_point else np.dtype(np.int64)
            with np.errstate(all="ignore"):
                np.subtract(own, before, out, dtype=exact)
            if piece.kind == BUFFER:
                out[own == before] = 0  # An attention mask holds −∞ on purpose.
        return change

    def _measure(self) -> str:
        """Find the update's sizes. Return what is wrong with it, if it is not finite."""
        report = self._report
        if not 0 <= report.correction_norm_squared < LARGEST_SQUARE:
            return "non-finite values in its control variate"
        if not 0 <= report.gradient_scale < math.inf:
            return "non-finite values in its optimizer's state"
        for block in self.fixed_point.blocks if self.fixed_point else ():
            change = self.change(block)
            starts = [run.values.start for run in block.runs]
            with np.errstate(all="ignore"):
                square = float(change @ change)
            largest = np.maximum.reduceat(np.abs(change, change), starts)
            if not square < LARGEST_SQUARE:
                return self._describe_fault(block, largest)
            self._squares[block.plain.kind] += square
            for run, size in zip(block.runs, largest.tolist(), strict=True):
                self._largest[run.part] = max(self._largest[run.part], size)
        return ""

    def _describe_fault(self, block: Block, largest: Array) -> str:
        assert self.fixed_point is not None
        worst = int(largest.argmax())  # NaN counts as the largest.
        part = self.fixed_point.parts[block.runs[worst].part]
        where = "its control variate" if part.kind == SECTION else f"`{part.name}`"
        return f"{'huge' if np.isfinite(largest[worst]) else 'non-finite'} values in {where}"

    def _variance_growth(self, layout: Layout) -> float:
        """Return the most that any BatchNorm layer's mean variance has been multiplied by."""
        draft, growth = self._draft, 0.0
        if draft is None or self.open_report.fault:
            return growth
        for slot in layout.variances:
            raw = slice(slot.offset, slot.offset + slot.size)
            own = _values(draft.read(raw.start, raw.stop)[-1], slot.dtype).sum(dtype=float)
            before = _values(bytes_of(draft.snapshot)[raw], slot.dtype).sum(dtype=float)
            growth = max(growth, own / before if 0 < before < math.inf else 0.0)
        return growth


class MaskedChunks:
    """Encodes and masks an update a chunk at a time, so that it needs no copy of the model."""

    def __init__(
        self, source: Contribution, terms: Terms, name: str, exponents: Sequence[int], masks: Masks
    ) -> None:
        assert source.fixed_point is not None
        self.framing = source.fixed_point.framing
        self._blocks = {block.masked.wire.start: block for block in source.fixed_point.blocks}
        self._source, self._exponents, self._masks = source, exponents, masks
        self._factors = _factors(terms, name)

    def __call__(self, chunk: Chunk) -> list[memoryview]:
        data = np.zeros(chunk.stop - chunk.start, np.uint8)
        for piece in chunk.pieces:
            block = self._blocks[piece.wire.start]
            place = slice(piece.wire.start - chunk.start, piece.wire.stop - chunk.start)
            values = data[place].view(f"u{block.width}")
            factor = self._factors[piece.kind]
            block.encode(self._source.change(block), factor, self._exponents, values)
            self._masks.add_to_block(block.index, values)
        return [data.data]


def _factors(terms: Terms, name: str) -> dict[int, float]:
    """Return what a site multiplies each kind of value by."""
    share = terms.weight(name) / terms.total_weight(terms.names)
    return {PARAMETER: share * terms.pace(name), BUFFER: share, SECTION: share}


def _values(data: memoryview, dtype: torch.dtype) -> Array:
    if dtype == torch.bfloat16:  # NumPy lacks it, but it is the upper half of a float32.
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, dtype_name(dtype))
