"""A client that speaks the protocol by hand, so that a test decides every message and its moment.

It uses the generated messages alone, and none of the product's client or framing.
"""

import queue
import secrets

import grpc
import numpy as np
import xxhash

from harness import PATIENCE
from localsgd_protos import training_pb2 as pb

CHUNK_BYTES = 1 << 20
VALUES = 8


def spec(name="w", shape=(VALUES,), dtype="float32", kind=pb.TensorSpec.PARAMETER):
    return pb.TensorSpec(name=name, dtype=dtype, shape=shape, kind=kind)


class RawClient:
    def __init__(self, server, name, values=VALUES, examples=1, tensors=None):
        self.name, self.values, self.examples = name, values, examples
        self.address = server.address
        self.tensors = tensors or [spec(shape=[values])]
        self.instance = secrets.randbits(63)
        self.start, self.model, self._channel = None, None, None

    def connect(self, protocol=pb.PROTOCOL_VERSION, **claims):
        """Open a stream, and ask to join."""
        self._outbox = queue.SimpleQueue()
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.insecure_channel(self.address, options)
        session = self._channel.stream_stream(
            "/localsgd.Training/Session", response_deserializer=pb.ServerMessage.FromString
        )
        metadata = [("localsgd-name-bin", self.name.encode())]
        self._call = session(iter(self._outbox.get, None), PATIENCE, metadata)
        self.send(hello=pb.Hello(protocol=protocol, instance=self.instance))
        layout = pb.Layout(tensors=self.tensors)
        self.send(join=pb.Join(layout=layout, examples=self.examples, **claims))
        return self

    def join(self, **claims):
        self.connect(**claims).expect("welcome")
        self.expect("joined")
        return self

    def drop(self):
        """Vanish without a word."""
        if self._channel:
            self._call.cancel()
            self._outbox.put(None)
            self._channel.close()
            self._channel = None

    def send(self, **fields):
        self._outbox.put(pb.ClientMessage(**fields).SerializeToString())

    def next(self):
        """Skip heartbeats, which are empty or say why the run waits."""
        return next(m for m in self._call if m.ByteSize() and not m.HasField("waiting"))

    def expect(self, kind):
        message = self.next()
        assert message.WhichOneof("body") == kind, str(message)[-500:]
        return getattr(message, kind)

    def take(self):
        """Read a Start and its model, up to the go."""
        message = self.next()
        assert message.HasField("start"), str(message)[-500:]
        self.start, parts = message.start, [message.data]
        while not message.go:
            parts.append((message := self.next()).data)
        if any(parts):
            self.model = np.frombuffer(b"".join(parts), np.float32)
        return self.start

    def answer(self, values=None, chunks=slice(None), damage=False, **fields):
        """Send `values` as the update, or only some of its `chunks`."""
        data = b"" if values is None else np.asarray(values, np.float32).tobytes()
        report = {"ticket": self.start.ticket, "upload_id": 7, "steps": 1, "total_bytes": len(data)}
        head = {"report": pb.Report(first_chunk=chunks.start, **report | fields)}
        for index in range(max(-(-len(data) // CHUNK_BYTES), 1))[chunks]:
            chunk = data[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES]
            self.send(data=chunk, checksum=xxhash.xxh3_64_intdigest(chunk, index + damage), **head)
            head = {}

    def move(self, by, **fields):
        self.answer(self.model + by, **fields)


def play(clients, moves):
    """Answer the open round, and take the next. Return its model."""
    for client, by in zip(clients, moves, strict=True):
        client.move(by)
    for client in clients:
        client.take()
    return clients[0].model
