"""Messages as gRPC carries them, and the channel options on which both ends must agree.

Protobuf copies a `bytes` field on every set, serialise, parse and read. A chunk is field 1, so
these functions splice it in front of the serialised message and slice it off again. The result is
ordinary protobuf, which any generated stub reads and writes.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, TypeVar

import xxhash
from google.protobuf.message import DecodeError

from localsgd_common.errors import ProtocolError
from localsgd_common.limits import MAX_MESSAGE_BYTES
from localsgd_protos import training_pb2 as pb

SERVICE = "localsgd.Training"
METHOD = "Session"
LANE_METHOD = "Lane"
KEEPALIVE_SECONDS = 10

STREAM_KEY, LANE_KEY = "localsgd-stream", "localsgd-lane"
LANE_POINTERS = {n: pb.ClientMessage(lane=n).SerializeToString() for n in range(1, 9)}
"""For each lane that a stream may have, the frame that stands for the next one on that lane."""
LANE_FRAME_BYTES = 1 << 16
"""Shorter frames always travel on the stream itself."""

CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Pings notice a peer that vanished, and go on through hours of local work without data.
    ("grpc.keepalive_time_ms", KEEPALIVE_SECONDS * 1000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_SECONDS * 500),
    ("grpc.http2.max_ping_strikes", 0),
    # Left to probe, gRPC widens its window until it buffers whole models. This much is all that
    # Linux lets TCP have in flight by default. A link that holds more gets lanes.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.http2.max_frame_size", 4 << 20),
]

_DATA_TAG = 0x0A
Message = TypeVar("Message", pb.ClientMessage, pb.ServerMessage)


def require_same_protocol(
    client: int = pb.PROTOCOL_VERSION, coordinator: int = pb.PROTOCOL_VERSION
) -> None:
    """Give the other end's version. 0 is version 1, not all of whose messages carried it."""
    if client != coordinator:
        raise ProtocolError(
            f"the client speaks protocol {client or 1} and the coordinator {coordinator or 1}; "
            "install the same localsgd on both"
        )


def study_terms(target: str, dictionary_json: str) -> dict[str, Any]:
    """Return the fields of a Welcome that say what a no-code run studies."""
    digest = dictionary_json and hashlib.sha256(dictionary_json.encode()).hexdigest()
    return {"target": target, "dictionary": digest}


def keep_freed_chunks() -> None:
    """Have the allocator reuse the memory of chunks, where it would fault it in anew each time.

    Once glibc has freed a block of this size, it keeps up to twice as much for reuse (mallopt(3),
    M_MMAP_THRESHOLD). The block is never touched, so it costs nothing on any system.
    """
    bytes(16 << 20)


def pack(message: Message, parts: Sequence[memoryview], index: int) -> bytes:
    """Serialise `message` with chunk number `index`, which is the concatenation of `parts`."""
    checksum = xxhash.xxh3_64(seed=index)
    size = 0
    for part in parts:
        checksum.update(part)
        size += len(part)
    message.checksum = checksum.intdigest()
    prefix = bytearray([_DATA_TAG])
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return b"".join([prefix, *parts, message.SerializeToString()])


def unpack(kind: type[Message], frame: bytes) -> tuple[Message, memoryview]:
    """Parse a frame into its message and its chunk, which may be empty."""
    start = size = 0
    try:
        if frame and frame[0] == _DATA_TAG:
            for start in range(2, 7):
                size |= (frame[start - 1] & 0x7F) << 7 * (start - 2)
                if frame[start - 1] < 0x80:
                    break
        if start + size > len(frame):
            raise DecodeError
        message = kind.FromString(frame[start + size :])
    except (DecodeError, IndexError):
        raise ProtocolError("a message could not be parsed") from None
    return message, memoryview(frame)[start : start + size] if size else memoryview(message.data)


def intact(message: Message, data: memoryview, index: int) -> bool:
    return xxhash.xxh3_64_intdigest(data, index) == message.checksum
