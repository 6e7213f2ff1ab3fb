"""The floor: one gRPC stream a client moves the model's bytes up and down, and does nothing else.

`server ADDRESS` or `client ADDRESS INDEX`.
"""

import asyncio
import os
import queue
import sys
import time
from collections.abc import AsyncIterator

import grpc

from systems.case import Case, report

CHUNK = 1 << 20


def model_chunks(case: Case) -> list[bytes]:
    size, chunk = int(case.megabytes * 1e6), os.urandom(CHUNK)
    return [chunk[: size - start] for start in range(0, size, CHUNK)]


async def serve(address: str) -> None:
    case = Case.current()
    chunks, barrier = model_chunks(case), asyncio.Barrier(case.clients)
    round_ends: list[float] = []

    async def exchange(_: AsyncIterator[bytes], stream: grpc.aio.ServicerContext) -> None:
        while True:
            for chunk in chunks:
                await stream.write(chunk)
            for chunk in chunks:
                assert len(await stream.read()) == len(chunk)
            if await barrier.wait() == 0:
                round_ends.append(time.time())
                if len(round_ends) == case.rounds:
                    report("server", round_ends=round_ends, right=True)

    methods = {"Exchange": grpc.stream_stream_rpc_method_handler(exchange)}
    listener = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Floor", methods)])
    listener.add_insecure_port(address)
    await listener.start()
    await listener.wait_for_termination()


def server(address: str) -> None:
    asyncio.run(serve(address))


def client(address: str, _index: str) -> None:
    chunks = model_chunks(Case.current())
    outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    with grpc.insecure_channel(address) as channel:
        inbox = channel.stream_stream("/Floor/Exchange")(iter(outbox.get, None))
        for received, _ in enumerate(inbox, 1):
            if received % len(chunks) == 0:
                for chunk in chunks:
                    outbox.put(chunk)


if __name__ == "__main__":
    {"server": server, "client": client}[sys.argv[1]](*sys.argv[2:])
