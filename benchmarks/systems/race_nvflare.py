"""The race on NVIDIA FLARE's FedOpt, in the tuned job of nvflare_job.py.

Runs in NVFlare's own environment: `prepare HOST PORT`, then `submit`.
"""

import sys
from pathlib import Path

from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_opt.pt.fedopt_ctl import FedOpt

from systems import nvflare_job
from systems.case import Case
from systems.race_task import Site, pack, settings, unpack, wide_mlp

MODULE = "systems.race_nvflare"
# By default a receiver fetches arrays in chunks, which takes further round trips.
ARRAYS_IN_MESSAGES = {"np_download_chunk_size": 0}
CONSTANT_RATE = {"path": "torch.optim.lr_scheduler.ConstantLR", "args": {"factor": 1.0}}


def numbered(arrays: list) -> dict:
    return {str(index): array for index, array in enumerate(arrays)}


class CompressedFedOpt(FedOpt):
    """It has no persistor, so it does not spend time on saving the model."""

    def __init__(self, **options) -> None:
        chosen = settings()
        super().__init__(
            source_model=wide_mlp(chosen["seed"]),
            optimizer_args={"path": chosen["optimizer"], "args": chosen["arguments"]},
            lr_scheduler_args=CONSTANT_RATE,
            **options,
        )

    def run(self) -> None:
        # The job's own setting does not reach this loop, which would look only every 0.2 s.
        self.communicator._task_check_period = self._task_check_period
        super().run()

    def load_model(self) -> FLModel:
        return FLModel(params=self.torch_model.state_dict())

    def save_model(self, model: FLModel) -> None:
        pass

    def send_model(self, data: FLModel, callback, **options) -> None:
        weights = self.torch_model.state_dict()

        def receive(result: FLModel):
            changes = unpack(list(result.params.values()))
            result.params = {
                name: each.numpy() for name, each in zip(weights, changes, strict=True)
            }
            return callback(result)

        packed = FLModel(params=numbered(pack(weights.values())), current_round=data.current_round)
        super().send_model(data=packed, callback=receive, **options)


class Trainer(Executor):
    def handle_event(self, event_type, fl_ctx) -> None:
        if event_type == EventType.START_RUN:
            self.site = Site(int(fl_ctx.get_identity_name().removeprefix("client")))

    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        change = self.site.peer_round(list(from_shareable(shareable).data.values()))
        return DXO(DataKind.WEIGHT_DIFF, numbered(change)).to_shareable()


def prepare(host: str, port: str) -> None:
    nvflare_job.prepare(host, port)
    with nvflare_job.editing(Path("job/app/config/config_fed_server.json")) as server:
        server["workflows"][0]["path"] = f"{MODULE}.CompressedFedOpt"
        server["workflows"][0]["args"]["num_rounds"] = Case.current().rounds
        server |= {"components": [], **ARRAYS_IN_MESSAGES}
    with nvflare_job.editing(Path("job/app/config/config_fed_client.json")) as client:
        client["executors"][0]["executor"]["path"] = f"{MODULE}.Trainer"
        client |= ARRAYS_IN_MESSAGES


if __name__ == "__main__":
    {"prepare": prepare, "submit": nvflare_job.submit}[sys.argv[1]](*sys.argv[2:])
