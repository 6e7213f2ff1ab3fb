"""One stream over several connections, for a link that holds more than one can keep in flight.

A connection has at most 4 MiB in flight: that is gRPC's window here, and by default Linux lets TCP
have no more. A site that finds its window to be the limit opens *lanes*, as many as the coordinator
grants. A chunk then travels on the next lane in turn, and the stream holds a pointer in its place,
so frames keep their order. A lane that breaks takes its stream with it.
"""

import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count

import grpc

from localsgd_client.connection.dialer import CallBrokenError
from localsgd_common import wire
from localsgd_common.limits import HEARTBEAT_SECONDS

# Nearer than this, one connection carries over 3 Gbit/s.
FAR_SECONDS = 0.01
# gRPC renews its window by halves, so one that is the limit has 2 to 4 MiB in flight.
FULL_BYTES = 2 << 20
# Buffers can take a window's worth of frames at once, so a rate needs several times as many.
METERED_FRAMES = 12
_PROBES = 3
_WAIT_SECONDS = 0.2

Metadata = Sequence[tuple[str, str | bytes]]


class _Lane:
    def __init__(self, number: int) -> None:
        self.pointer = wire.LANE_POINTERS[number]
        self.outbox: queue.Queue[bytes] = queue.Queue(1)
        self.inbox: queue.Queue[bytes] = queue.Queue(1)
        self.has_ended = False


class Call:
    """A site's stream. It sends `frames`, and iterating gives those of the coordinator."""

    def __init__(
        self,
        channel: grpc.Channel,
        open_channel: Callable[[], grpc.Channel],
        metadata: Metadata,
        frames: Iterator[bytes],
    ) -> None:
        self._channel, self._open_channel = channel, open_channel
        self._metadata = (*metadata, (wire.STREAM_KEY, secrets.token_hex(8)))
        self._lanes = {wire.LANE_POINTERS[n]: _Lane(n) for n in wire.LANE_POINTERS}
        self._granted: list[_Lane] = []
        self._lane_calls: list[grpc.RpcContext] = []
        self._asking = threading.Lock()
        """Taken for good by whichever direction first wants lanes."""
        self._is_cancelled = False
        self._hello_sent = self._round_trip = 0.0
        session: grpc.StreamStreamMultiCallable[bytes, bytes]
        session = channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")
        self._call = session(self._deal(frames), metadata=self._metadata)

    def __iter__(self) -> Iterator[bytes]:
        meter: deque[tuple[float, int]] = deque(maxlen=METERED_FRAMES)
        for index, frame in enumerate(self._call):
            if index == 0 and self._hello_sent:
                self._time_round_trip()
            if len(frame) >= wire.LANE_FRAME_BYTES:
                self._measure(meter, frame)
            elif lane := self._lanes.get(frame):
                frame = self._take(lane)
            yield frame

    def cancel(self) -> None:
        self._is_cancelled = True
        for call in (self._call, *self._lane_calls):
            call.cancel()

    def _deal(self, frames: Iterator[bytes]) -> Iterator[bytes]:
        meter: deque[tuple[float, int]] = deque(maxlen=METERED_FRAMES)
        turns = count()
        for frame in frames:
            if len(frame) >= wire.LANE_FRAME_BYTES:
                self._measure(meter, frame)
                if self._granted:
                    lane = self._granted[next(turns) % len(self._granted)]
                    if not self._put(lane, lane.outbox, frame):
                        return  # The coordinator ends the stream, after any last word.
                    frame = lane.pointer
            yield frame
            self._hello_sent = self._hello_sent or time.monotonic()

    # Whether lanes would help

    def _time_round_trip(self) -> None:
        """The Welcome has come. If it took long, find out whether a busy coordinator was why."""

        def probe(shortest: float) -> None:
            check: grpc.UnaryUnaryMultiCallable[bytes, bytes]
            with suppress(grpc.RpcError, ValueError):  # The latter is for a closed channel.
                check = self._channel.unary_unary("/grpc.health.v1.Health/Check")
                for _ in range(_PROBES):
                    began = time.monotonic()
                    check(b"")
                    shortest = min(shortest, time.monotonic() - began)
            self._round_trip = shortest

        if (seconds := time.monotonic() - self._hello_sent) >= FAR_SECONDS:
            threading.Thread(target=probe, args=[seconds], daemon=True).start()

    def _measure(self, meter: deque[tuple[float, int]], frame: bytes) -> None:
        """Ask for lanes once the last frames of one direction have filled the window."""
        if self._round_trip < FAR_SECONDS or self._asking.locked():
            return
        meter.append((time.monotonic(), len(frame)))
        moved, seconds = sum(size for _, size in meter) - meter[0][1], meter[-1][0] - meter[0][0]
        is_full = len(meter) == meter.maxlen and moved * self._round_trip >= FULL_BYTES * seconds
        if is_full and self._asking.acquire(blocking=False):
            for number, pointer in wire.LANE_POINTERS.items():
                arguments = number, self._lanes[pointer]
                threading.Thread(target=self._serve, args=arguments, daemon=True).start()

    # Lanes

    def _serve(self, number: int, lane: _Lane) -> None:
        """Open a lane, and read it until it ends. Its own pointer is its heartbeat."""

        def outgoing() -> Iterator[bytes]:
            while not lane.has_ended:
                try:
                    yield lane.outbox.get(timeout=HEARTBEAT_SECONDS)
                except queue.Empty:
                    yield lane.pointer

        method: grpc.StreamStreamMultiCallable[bytes, bytes]
        try:
            with suppress(grpc.RpcError), self._open_channel() as channel:
                method = channel.stream_stream(f"/{wire.SERVICE}/{wire.LANE_METHOD}")
                call = method(outgoing(), metadata=(*self._metadata, (wire.LANE_KEY, str(number))))
                self._lane_calls.append(call)
                if self._is_cancelled or next(call, None) is None:
                    return
                self._granted.append(lane)
                for frame in call:
                    if frame != lane.pointer:
                        self._put(lane, lane.inbox, frame)
        finally:
            lane.has_ended = True

    def _put(self, lane: _Lane, box: queue.Queue[bytes], frame: bytes) -> bool:
        while not (lane.has_ended or self._is_cancelled):
            with suppress(queue.Full):
                box.put(frame, timeout=_WAIT_SECONDS)
                return True
        return False

    def _take(self, lane: _Lane) -> bytes:
        is_awaited = self._asking.locked()
        while is_awaited:
            is_awaited = not (lane.has_ended or self._is_cancelled)
            with suppress(queue.Empty):
                return lane.inbox.get(timeout=_WAIT_SECONDS)
        raise CallBrokenError("one of its connections broke")
