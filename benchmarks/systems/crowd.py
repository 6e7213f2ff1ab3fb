"""A load generator: every client of a case in one process, each on a TLS connection of its own.

It speaks the protocol itself, since a thousand training loops would measure only the generator.
Each client still checks every model that it gets, changes it and sends it back.
"""

import asyncio
import secrets
import time
from pathlib import Path

import grpc
import numpy as np

from localsgd_client.connection.endpoint import Endpoint
from localsgd_common import wire
from localsgd_common.model.framing import CHUNK_BYTES
from localsgd_protos import training_pb2 as pb
from systems.case import Case, report
from systems.workload import client_shift, initial_tensors, mean_shift


def open_channel(endpoint: Endpoint) -> grpc.aio.Channel:
    options = [
        *wire.CHANNEL_OPTIONS,
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),
        ("grpc.ssl_target_name_override", endpoint.invite.certificate_name),
    ]
    credentials = grpc.ssl_channel_credentials(endpoint.invite.authority.encode())
    return grpc.aio.secure_channel(endpoint.address, credentials, options)


async def take_part(case: Case, index: int, initial: np.ndarray, round_ends: list[float]) -> None:
    endpoint = Endpoint.parse(Path(f"client{index}.invite"))
    spec = pb.TensorSpec(name="weights", dtype="float32", shape=initial.shape, kind="PARAMETER")
    hello = pb.Hello(protocol=pb.PROTOCOL_VERSION, instance=secrets.randbits(64))
    join = pb.Join(layout=pb.Layout(tensors=[spec]), examples=1)
    async with open_channel(endpoint) as channel:
        session = channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")
        call = session(metadata=endpoint.metadata, wait_for_ready=True)
        await call.write(pb.ClientMessage(hello=hello).SerializeToString())
        await call.write(pb.ClientMessage(join=join).SerializeToString())
        while True:
            message, data = wire.unpack(pb.ServerMessage, await call.read())
            if message.HasField("end"):
                assert message.end.cause == pb.End.FINISHED, message.end.reason
                return
            assert not message.HasField("rejected"), message.rejected.reason
            if message.HasField("start"):
                start, weights = message.start, initial
            if data:
                weights = np.frombuffer(data, np.float32)
                expected = initial[-1] + mean_shift(case, start.plan.round - 1)
                assert wire.intact(message, data, 0) and abs(weights[-1] - expected) < 1e-3
            if not message.go:
                continue
            if start.plan.round > 1:
                round_ends[start.plan.round - 2] = time.time()
            answer = pb.ClientMessage(report=pb.Report(ticket=start.ticket, upload_id=1, steps=1))
            if start.plan.task == pb.Plan.FINISH:
                await call.write(answer.SerializeToString())
                continue
            if start.plan.task == pb.Plan.TRAIN:
                weights = weights + client_shift(index)
            answer.report.total_bytes = weights.nbytes
            await call.write(wire.pack(answer, [weights.data.cast("B")], 0))


async def main() -> None:
    case = Case.current()
    ((_, tensor),) = initial_tensors(case)
    assert tensor.nbytes <= CHUNK_BYTES, "the generator sends a model as one chunk"
    round_ends = [0.0] * case.rounds
    clients = (take_part(case, index, tensor.numpy(), round_ends) for index in range(case.clients))
    await asyncio.gather(*clients)
    report("crowd", round_ends=round_ends, right=all(round_ends))


if __name__ == "__main__":
    asyncio.run(main())
