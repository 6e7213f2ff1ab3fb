"""The bytes that a site uploads, read a chunk at a time from wherever they already lie."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from localsgd_client.model.weights import Source
from localsgd_common.model.framing import Chunk, Framing
from localsgd_common.model.layout import allocate, bytes_of, padded
from localsgd_common.update.stage import Draft


def copy_of(weights: Source) -> Tensor:
    """Return the bytes of weights that have been captured, so that training can go on."""
    data = allocate(weights.layout.nbytes)
    room, position = bytes_of(data), 0
    for part in weights.parts(0, len(data)):
        room[position : position + len(part)] = part
        position += len(part)
    return data


@dataclass(frozen=True)
class Outgoing:
    """An upload. It can be read any number of times, until the next model is loaded."""

    framing: Framing
    parts: Callable[[Chunk], list[memoryview]]

    @classmethod
    def of(cls, draft: Draft) -> "Outgoing":
        """Return the upload of an update that has passed every stage, without copying it."""
        read, tails = draft.read, []
        if draft.encoded is not None:
            tails.append(bytes_of(draft.encoded)[draft.framing.plain_bytes :])
        else:
            for name in draft.framing.sections:
                tail = bytes_of(draft.sections[name])
                tails += [tail, memoryview(bytes(padded(len(tail)) - len(tail)))]
        model_bytes = draft.framing.nbytes - sum(map(len, tails))

        def parts(chunk: Chunk) -> list[memoryview]:
            found, offset = read(chunk.start, min(chunk.stop, model_bytes)), model_bytes
            for tail in tails:
                found.append(tail[max(chunk.start - offset, 0) : max(chunk.stop - offset, 0)])
                offset += len(tail)
            return found

        return cls(draft.framing, parts)
