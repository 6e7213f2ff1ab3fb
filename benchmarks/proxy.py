"""A TCP proxy on loopback that counts bytes, and cuts, stalls, slows, delays or damages them."""

import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

HOST = "127.0.0.1"
BLOCK_BYTES = 1 << 18


@dataclass
class Direction:
    """One way through the proxy, over all its connections."""

    count: int = 0
    """Bytes taken from the sender, delivered or not."""
    bytes_per_second: float | None = None
    flowing: threading.Event = field(default_factory=threading.Event)
    """Clear it to hold the bytes back."""
    trigger: tuple[int, Callable[[], object]] | None = None
    damage_at: int | None = None
    delay: float = 0.0
    """Seconds that each byte is under way, on connections that are made from now on."""

    def after(self, size: float, action: Callable[[], object]) -> None:
        """Call `action` once, when `size` more bytes have come."""
        self.trigger = self.count + int(size), action


class Proxy:
    def __init__(self, target: str) -> None:
        host, _, port = target.rpartition(":")
        self._target = host, int(port)
        self._listener = socket.create_server((HOST, 0))
        self._open: set[socket.socket] = set()
        self._newest: set[socket.socket] = set()
        self.address = f"{HOST}:{self._listener.getsockname()[1]}"
        self.up, self.down = Direction(), Direction()
        self.connections = 0
        self.refusing = False
        """While set, new connections are closed at once."""

    def __enter__(self) -> Self:
        self.up.flowing.set()
        self.down.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        _shut(self._listener)
        self._listener.close()
        self.cut()
        self.up.flowing.set()
        self.down.flowing.set()

    def cut(self, newest_only: bool = False) -> None:
        """Break every connection, or the newest. What the proxy has not passed on is lost."""
        for end in list(self._newest if newest_only else self._open):
            _shut(end)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, suppress(OSError), socket.create_connection(self._target) as server:
            if self.refusing:
                return
            self.connections += 1
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._newest = {client, server}
            self._open |= {client, server}
            back = threading.Thread(target=_pump, args=[server, client, self.down], daemon=True)
            back.start()
            _pump(client, server, self.up)
            back.join()
            self._open -= {client, server}


def _pump(source: socket.socket, sink: socket.socket, way: Direction) -> None:
    block = memoryview(bytearray(BLOCK_BYTES))
    under_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
    delivery = threading.Thread(target=_deliver, args=[under_way, sink], daemon=True)
    if delay := way.delay:
        delivery.start()
    with suppress(OSError):
        while size := source.recv_into(block, 4096 if way.bytes_per_second else BLOCK_BYTES):
            way.count += size
            if way.damage_at is not None and way.count > way.damage_at:
                block[max(way.damage_at - way.count + size, 0)] ^= 0xFF
                way.damage_at = None
            if (trigger := way.trigger) and way.count >= trigger[0]:
                way.trigger = None
                trigger[1]()
            way.flowing.wait()
            if rate := way.bytes_per_second:
                time.sleep(size / rate)
            if delay:
                under_way.put((time.monotonic() + delay, bytes(block[:size])))
            else:
                sink.sendall(block[:size])
    if delay:
        under_way.put((0.0, b""))
        delivery.join()
    _shut(source)
    _shut(sink)


def _deliver(under_way: queue.SimpleQueue[tuple[float, bytes]], sink: socket.socket) -> None:
    with suppress(OSError):
        for due, block in iter(under_way.get, (0.0, b"")):
            time.sleep(max(due - time.monotonic(), 0))
            sink.sendall(block)


def _shut(end: socket.socket) -> None:
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
