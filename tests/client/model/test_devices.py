"""A client on an accelerator beside one on a CPU. Each test skips without its device."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from client.model.test_tensors import Wide
from client.training.test_optimizers import Fused
from harness import ServerThread, in_thread, results
from support.federation import STEPS, assert_same, reference, settings_for, take_part

NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
NO_MPS = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an MPS device")
ALGORITHMS = ["local-sgd", "fedprox", "scaffold", "scaffnew"]


class OnCpu(Wide):
    dtype = torch.float32


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=NO_CUDA), pytest.param("mps", marks=NO_MPS)]
)
def test_devices_mix_in_one_run(tmp_path, device, algorithm):
    class OnDevice(OnCpu):
        def batch(self):
            return [part.to(device) for part in super().batch()]

    alice = OnDevice("alice")
    alice.model.to(device)
    with (
        torch.backends.cudnn.flags(allow_tf32=False),
        ServerThread(tmp_path / "run", **settings_for(algorithm)) as server,
    ):
        results([in_thread(take_part, server, each) for each in (alice, OnCpu("bob"))])
        assert_same(alice.model.cpu().state_dict(), server.model(), 0)
        expected = reference(OnCpu, algorithm)[0] | {"big": torch.tensor(2**62 + 1)}
        assert_same(server.model(), expected, 1e-4)


@NO_CUDA
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_ordinary_steps_never_wait_for_cuda(tmp_path, algorithm):
    model, x = torch.nn.Linear(4, 1).cuda(), torch.ones(2, 4).cuda()
    optimizer, scaler = (
        torch.optim.Adam(model.parameters(), fused=True),
        torch.amp.GradScaler(init_scale=4),
    )
    with (
        ServerThread(tmp_path / "run", clients=1, local_steps=50, algorithm=algorithm) as server,
        server.join("alice", model, optimizer) as run,
    ):
        try:
            for step in range(10):
                torch.cuda.set_sync_debug_mode("error" if step else "default")
                optimizer.zero_grad()
                loss = model(x).square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                run.log(loss=loss)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        run.leave()


class Reads(TorchFunctionMode):
    """Counts the calls that would make the host wait if the tensor were on a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in (
            "item",
            "__bool__",
            "__float__",
            "tolist",
            "numpy",
            "cpu",
        )
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_ordinary_steps_read_no_tensor_that_they_would_not_read_alone(tmp_path, algorithm):
    def reads(learner):
        with Reads() as mode:
            for _ in range(STEPS):
                learner.step()
        return mode.count

    joined = Fused("alice")
    with (
        ServerThread(tmp_path / "run", clients=1, local_steps=50, algorithm=algorithm) as server,
        server.join("alice", joined.model, joined.optimizer) as run,
    ):
        assert reads(joined) == reads(Fused("alice"))
        run.leave()
