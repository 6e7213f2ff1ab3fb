"""FedAvg on NVIDIA FLARE, tuned: short polls, and an Executor in place of the Client API.

Like any FedAvgRecipe job, it saves the global model after every round. Runs in NVFlare's own
environment: `prepare HOST PORT` writes startup kits and the job, and `submit` hands the job in.
This file is shipped with the job, as its custom code.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from nvflare.apis.dxo import from_shareable
from nvflare.apis.executor import Executor
from nvflare.apis.fl_component import FLComponent
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_opt.pt.decomposers import TensorDecomposer
from nvflare.fuel.utils import fobs

from systems.case import Case, report
from systems.workload import initial_tensors, is_exact, train

ADMIN = "admin@example.com"
MODULE = "nvflare_job"


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        for name, tensor in initial_tensors(Case.current()):
            self.register_buffer(name, tensor)


class RoundTimer(FLComponent):
    """Note when each round's model has been saved, and check the last one."""

    def __init__(self) -> None:
        super().__init__()
        self.case = Case.current()
        self.round_ends: list[float] = []

    def handle_event(self, event_type, fl_ctx) -> None:
        if event_type != AppEventType.AFTER_LEARNABLE_PERSIST:
            return
        self.round_ends.append(time.time())
        if len(self.round_ends) == self.case.rounds:
            state = fl_ctx.get_prop(AppConstants.GLOBAL_MODEL)["weights"]
            report("server", round_ends=self.round_ends, right=is_exact(state, self.case))


class Trainer(Executor):
    def __init__(self) -> None:
        super().__init__()
        fobs.register(TensorDecomposer)

    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        model = from_shareable(shareable)
        train(model.data.values(), int(fl_ctx.get_identity_name().removeprefix("client")))
        return model.to_shareable()


@contextlib.contextmanager
def editing(path: Path) -> Iterator[dict[str, Any]]:
    config = json.loads(path.read_text())
    yield config
    path.write_text(json.dumps(config, indent=2))


def export_job(case: Case) -> None:
    from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
    from nvflare.client.config import ExchangeFormat

    shutil.copy(__file__, f"{MODULE}.py")
    FedAvgRecipe(
        name="job",
        model={"class_path": f"{MODULE}.Model", "args": {}},
        min_clients=case.clients,
        num_rounds=case.rounds,
        train_script=f"{MODULE}.py",
        server_expected_format=ExchangeFormat.PYTORCH,
    ).export(str(Path.cwd()))
    interval = max(0.02, 0.005 * case.clients)  # Shorter polls cost more CPU than they save.
    with editing(Path("job/app/config/config_fed_server.json")) as server:
        server["components"].append({"id": "timer", "path": f"{MODULE}.RoundTimer"})
        server.setdefault("server", {})["task_request_interval"] = interval
        server["workflows"][0]["args"]["task_check_period"] = 0.01
    with editing(Path("job/app/config/config_fed_client.json")) as client:
        client["default_task_fetch_interval"] = interval
        client["executors"] = [{"tasks": ["train"], "executor": {"path": f"{MODULE}.Trainer"}}]


def provision(case: Case, host: str, port: int) -> None:
    participants = [
        {"name": "server", "type": "server", "default_host": host, "fed_learn_port": port},
        {"name": ADMIN, "type": "admin", "role": "project_admin"},
        *({"name": f"client{index}", "type": "client"} for index in range(case.clients)),
    ]
    builders = "nvflare.lighter.impl"
    project = {
        "api_version": 3,
        "name": "rounds",
        "description": "round benchmark",
        "participants": [
            {"org": "benchmark", "connection_security": "clear", **entry} for entry in participants
        ],
        "builders": [
            {"path": f"{builders}.workspace.WorkspaceBuilder"},
            {"path": f"{builders}.static_file.StaticFileBuilder", "args": {"scheme": "grpc"}},
            {"path": f"{builders}.cert.CertBuilder"},
            {"path": f"{builders}.signature.SignatureBuilder"},
        ],
    }
    Path("project.yml").write_text(json.dumps(project))
    subprocess.run(["nvflare", "provision", "-p", "project.yml", "-w", "workspace"], check=True)
    Path("kits").symlink_to("workspace/rounds/prod_00")
    # Keep the server's job store in the benchmark's folder.
    local = Path("kits/server/local")
    resources = (local / "resources.json.default").read_text()
    store = Path("store").resolve()
    (local / "resources.json").write_text(resources.replace("/tmp/nvflare", str(store)))


def prepare(host: str, port: str) -> None:
    provision(Case.current(), host, int(port))
    export_job(Case.current())


def submit() -> None:
    from nvflare.fuel.flare_api.flare_api import new_secure_session

    session = new_secure_session(ADMIN, str(Path("kits", ADMIN).resolve()), timeout=60)
    with contextlib.closing(session):
        while len(session.get_connected_client_list()) < Case.current().clients:
            time.sleep(0.2)
        session.submit_job(str(Path("job").resolve()))


if __name__ == "__main__":
    {"prepare": prepare, "submit": submit}[sys.argv[1]](*sys.argv[2:])
