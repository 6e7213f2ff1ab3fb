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
DOUBT_SECONDS = 2.0
_QUIET_PROBES = 3
_HEALTH = "/grpc.health.v1.Health/Check"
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
        """Taken by whichever direction first wants lanes, and kept once they are asked for."""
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
        """The Welcome has come. If it took long, probe now, before chunks queue up on the link."""
        self._round_trip = time.monotonic() - self._hello_sent
        if self._round_trip >= FAR_SECONDS:
            _start(lambda: all(self._probe() for _ in range(_QUIET_PROBES)))

    def _probe(self) -> bool:
        """Time one more round trip. Return whether the coordinator still seems far."""
        check: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        try:
            check, began = self._channel.unary_unary(_HEALTH), time.monotonic()
            check(b"")
            self._round_trip = min(self._round_trip, time.monotonic() - began)
        except (grpc.RpcError, ValueError):  # The latter is for a closed channel.
            self._round_trip = 0.0
        return self._round_trip >= FAR_SECONDS

    def _measure(self, meter: deque[tuple[float, int]], frame: bytes) -> None:
        """Ask for lanes once the last frames of one direction seem to have filled the window."""
        if self._round_trip < FAR_SECONDS or self._asking.locked():
            return
        meter.append((time.monotonic(), len(frame)))
        moved, seconds = sum(size for _, size in meter) - meter[0][1], meter[-1][0] - meter[0][0]

        def is_full() -> bool:
            return moved * self._round_trip >= FULL_BYTES * seconds

        if len(meter) == meter.maxlen and is_full() and self._asking.acquire(blocking=False):
            _start(self._ask, is_full)

    def _ask(self, is_full: Callable[[], bool]) -> None:
        """A busy machine passes for a distant one, but now and then it answers quickly."""
        until = time.monotonic() + DOUBT_SECONDS
        while self._probe() and is_full():
            if time.monotonic() >= until:
                self._serve(1)
                return
        self._asking.release()

    # Lanes

    def _serve(self, number: int) -> None:
        """Open a lane, and read it until it ends. Its own pointer is its heartbeat."""
        lane = self._lanes[wire.LANE_POINTERS[number]]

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
                if number == 1:  # A coordinator that has none left is spared seven handshakes.
                    for other in wire.LANE_POINTERS.keys() - {1}:
                        _start(self._serve, other)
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


def _start(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="localsgd-lanes", daemon=True).start()
