"""FedAvg on Flower's `start_server` and `start_client`, its fastest mode: one stream a client.

Runs in Flower's own environment: `server ADDRESS` or `client ADDRESS INDEX`.
"""

import sys
import time

import torch
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from systems.case import Case, report
from systems.workload import initial_tensors, is_exact, train

LARGEST_MESSAGE = 2**31 - 1


def server(address: str) -> None:
    case = Case.current()
    round_ends = []

    class TimedFedAvg(FedAvg):
        def evaluate(self, server_round, parameters):
            """Decode the model only after the last round, when it is checked."""
            if server_round > 0:
                round_ends.append(time.time())
            if server_round == case.rounds:
                arrays = map(torch.from_numpy, parameters_to_ndarrays(parameters))
                state = {f"t{index}": tensor for index, tensor in enumerate(arrays)}
                report("server", round_ends=round_ends, right=is_exact(state, case))

    strategy = TimedFedAvg(
        fraction_evaluate=0.0,
        min_fit_clients=case.clients,
        min_available_clients=case.clients,
        initial_parameters=ndarrays_to_parameters(
            [tensor.numpy() for _, tensor in initial_tensors(case)]
        ),
    )
    start_server(
        server_address=address,
        config=ServerConfig(num_rounds=case.rounds),
        strategy=strategy,
        grpc_max_message_length=LARGEST_MESSAGE,
    )


def client(address: str, index: str) -> None:
    class Client(NumPyClient):
        def fit(self, parameters, config):
            train(map(torch.from_numpy, parameters), int(index))
            return parameters, 1, {}

    start_client(
        server_address=address,
        client=Client().to_client(),
        insecure=True,
        grpc_max_message_length=LARGEST_MESSAGE,
    )


if __name__ == "__main__":
    {"server": server, "client": client}[sys.argv[1]](*sys.argv[2:])
