"""The race on Flower's `start_server` and `start_client`, with one of its own strategies.

Runs in Flower's own environment: `server ADDRESS` or `client ADDRESS INDEX`.
"""

import sys

import torch
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server, strategy

from systems.case import Case
from systems.race_task import SITES, Site, pack, settings, unpack, wide_mlp


def server(address: str) -> None:
    chosen = settings()

    class Compressed(getattr(strategy, chosen["strategy"])):
        def configure_fit(self, server_round, parameters, client_manager):
            arrays = parameters_to_ndarrays(parameters)
            self.weights = [torch.from_numpy(array).float() for array in arrays]
            packed = ndarrays_to_parameters(pack(self.weights))
            return super().configure_fit(server_round, packed, client_manager)

        def aggregate_fit(self, server_round, results, failures):
            """Hand the strategy one mean of the equal sites, which spares it four copies."""
            assert not failures, failures
            for _, result in results:
                changes = unpack(parameters_to_ndarrays(result.parameters))
                torch._foreach_add_(self.weights, changes, alpha=1 / SITES)
            result.parameters = ndarrays_to_parameters([each.numpy() for each in self.weights])
            return super().aggregate_fit(server_round, results[-1:], failures)

    initial = [each.numpy() for each in wide_mlp(chosen["seed"]).state_dict().values()]
    start_server(
        server_address=address,
        config=ServerConfig(num_rounds=Case.current().rounds),
        strategy=Compressed(
            fraction_evaluate=0.0,
            min_fit_clients=SITES,
            min_available_clients=SITES,
            initial_parameters=ndarrays_to_parameters(initial),
            **chosen["arguments"],
        ),
    )


def client(address: str, index: str) -> None:
    site = Site(int(index))

    class Client(NumPyClient):
        def fit(self, parameters, config):
            return site.peer_round(parameters), len(site.rows), {}

    start_client(server_address=address, client=Client().to_client(), insecure=True)


if __name__ == "__main__":
    {"server": server, "client": client}[sys.argv[1]](*sys.argv[2:])
