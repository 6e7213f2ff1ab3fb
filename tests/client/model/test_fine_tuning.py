"""Frozen bases: LoRA, quantised layers and backbones, with the base stored or kept at the sites."""

import copy
import shlex
import threading
from unittest.mock import Mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn
from transformers import GPT2Config, GPT2ForSequenceClassification

import localsgd
from harness import ServerThread, cli, in_thread, results
from localsgd_client.model import staging, weights
from localsgd_client.model.tensors import find_tensors
from manual.pages import block
from support.federation import Learner, assert_same, federate, reference

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.arange(24).view(4, 6) + 1
BATCH = {"input_ids": TOKENS, "labels": torch.tensor([0, 1, 1, 0])}


def lora_config():
    return LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["c_attn"], fan_in_fan_out=True)


@pytest.fixture(scope="module")
def load_base():
    """As from a public checkpoint: the same body each time, under a new random head."""
    config = GPT2Config(vocab_size=4000, n_embd=16, n_layer=1, n_head=1, pad_token_id=0)
    published = GPT2ForSequenceClassification(config)

    def load():
        base = copy.deepcopy(published)
        base.score.reset_parameters()
        return base

    return load


def train(server, name, model, loss=lambda model: model(**BATCH).loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with server.join(name, model, optimizer) as run:
        while not run.finished:
            optimizer.zero_grad()
            loss(model).backward()
            optimizer.step()
    return model


@pytest.mark.parametrize("frozen", ["store", "local"])
def test_the_manuals_lora_with_an_unseeded_head(tmp_path, monkeypatch, load_base, frozen):
    monkeypatch.chdir(tmp_path)
    names = {"localsgd": localsgd, "torch": torch, "load_file": load_file, "loader": [BATCH]}
    names |= {"get_peft_model": get_peft_model, "lora_config": lora_config(), "dataset": TOKENS}
    base_bytes = sum(each.nbytes for each in load_base().parameters())
    settings = {"rounds": 2, "local_steps": 2, "frozen": frozen, "insecure": False}
    with ServerThread(tmp_path / "run", **settings) as server:
        server.invite("alice")
        bob = in_thread(train, server, "bob", get_peft_model(load_base(), lora_config()))
        exec(block("docs/fine-tuning.md", "python", "localsgd.join"), names | {"base": load_base()})
        expected = results([bob])[0].eval()(TOKENS).logits
        server.wait()

    def from_adapter():
        return PeftModel.from_pretrained(load_base(), "adapter")(TOKENS).logits

    assert torch.equal(from_adapter(), expected)
    (tmp_path / "adapter/adapter_model.safetensors").unlink()
    command = shlex.split(block("docs/fine-tuning.md", "sh", "export"))
    assert cli(*command[1:]).returncode == 0
    assert (tmp_path / "trained.safetensors").stat().st_size < base_bytes / 10
    exec(block("docs/fine-tuning.md", "python", "load_file"), names | {"base": load_base()})
    assert torch.equal(from_adapter(), expected)
    stored = sum(file.stat().st_size for file in server.directory.rglob("*.safetensors"))
    assert (stored > base_bytes) == (frozen == "store")
    if frozen == "store":
        get_peft_model(load_base(), lora_config()).load_state_dict(server.model(), strict=True)

    init = server.directory / "model.safetensors"
    with ServerThread(tmp_path / "next", **settings, clients=1, init=str(init)) as server:
        model = get_peft_model(load_base(), lora_config()).eval()
        server.join("carol", model, torch.optim.SGD(model.parameters())).leave()
    assert torch.equal(model(TOKENS).logits, expected)


def test_a_local_base_is_never_read_for_sending_and_another_is_refused(
    tmp_path, monkeypatch, load_base
):
    read, parts = [], weights.Weights.parts
    monkeypatch.setattr(weights.Weights, "parts", lambda *a: read.append(a[2]) or parts(*a))
    model, other = (get_peft_model(load_base(), lora_config()) for _ in range(2))
    other.transformer.wte.weight.data[7, 7] += 1
    settings = {"clients": 1, "rounds": 1, "local_steps": 1, "frozen": "local"}
    with ServerThread(tmp_path / "run", **settings) as server:
        train(server, "alice", model)
        server.wait()
        server.stop()
        server.start(rounds=2)
        with pytest.raises(localsgd.ModelError, match=r"wte\.weight` is frozen at other values"):
            train(server, "bob", other)
        train(server, "alice", get_peft_model(load_base(), lora_config()))
        assert len(server.rounds()) == 2
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert server.model().keys() == trained.keys()
    assert max(read) == sum(each.nbytes for each in trained.values())


class Packed(nn.Parameter):
    pass


class LikeBitsAndBytes(nn.Linear):
    """Its scale is in the state dict alone, and a forward pass repacks and casts its tensors."""

    def __init__(self, scale):
        super().__init__(4, 4)
        self.weight = Packed(torch.arange(16, dtype=torch.uint8).view(16, 1), requires_grad=False)
        self.bias = nn.Parameter(torch.ones(4), requires_grad=False)
        self.scale = torch.tensor(scale)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight.absmax"] = self.scale

    def forward(self, x):
        self.weight.data, self.bias.data = self.weight.data.view(4, 4), self.bias.data.bfloat16()
        return x @ (self.weight * self.scale) + self.bias


class Wrapped(torch.Tensor):
    """A tensor that holds its values and its scale as attributes, as in torchao."""

    def __new__(cls, codes, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        self.codes, self.scale = codes, scale
        return self

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        assert function is torch.ops.aten.detach.default
        return cls(args[0].codes, args[0].scale)


class LikeTorchao(nn.Module):
    def __init__(self, scale):
        super().__init__()
        weight = Wrapped(torch.eye(4, dtype=torch.int8), torch.tensor(scale))
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x):
        return x @ (self.weight.codes * self.weight.scale)


class LikeGptq(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.register_buffer("qweight", torch.eye(4, dtype=torch.int32))
        self.register_buffer("scales", torch.tensor(scale))

    def forward(self, x):
        return x @ (self.qweight * self.scales)


@pytest.mark.parametrize("layer", [LikeBitsAndBytes, LikeTorchao, LikeGptq])
def test_a_quantised_base(tmp_path, layer):
    def run(server, name, scale=0.01):
        model = nn.Sequential(layer(scale), nn.Linear(4, 1))
        return train(server, name, model, lambda model: model(torch.eye(4)).square().mean())

    with ServerThread(tmp_path / "run", rounds=3, local_steps=1, frozen="local") as server:
        alice, _ = results([in_thread(run, server, name) for name in ("alice", "bob")])
        assert_same(server.model(), alice[1].state_dict(prefix="1."), 0)
        server.stop()
        server.start(rounds=4)
        with pytest.raises(localsgd.ModelError, match="is frozen at other values"):
            run(server, "carol", scale=0.02)
    if layer is not LikeGptq:  # Its plain buffers can travel.
        with (
            ServerThread(tmp_path / "storing") as server,
            pytest.raises(localsgd.ModelError, match='frozen = "local"'),
        ):
            run(server, "alice")


def test_other_extra_state_is_still_refused_when_the_base_stays():
    class Counting(nn.Linear):
        def get_extra_state(self):
            return torch.tensor(1)

    model = nn.Sequential(LikeBitsAndBytes(1.0), Counting(4, 1))
    with pytest.raises(localsgd.ModelError, match=r"`1\._extra_state` is no .* `private`"):
        find_tensors(model, [], frozen_stay=True)


def test_a_backbone_built_under_inference_mode(tmp_path):
    class Ordinary(Learner):
        def make_model(self):
            backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
            return nn.Sequential(backbone.requires_grad_(False).eval(), nn.Linear(4, 1))

    class Inferring(Ordinary):
        def make_optimizer(self):
            with torch.inference_mode():
                self.model[0] = copy.deepcopy(self.model[0])
            assert self.model[0][1].running_mean.is_inference()
            return super().make_optimizer()

    model, _ = federate(tmp_path / "run", Inferring, "scaffold")
    assert_same(model, reference(Ordinary, "scaffold")[0])


def test_what_opacus_adds_to_names_is_stripped():
    wrapper = type("GradSampleModule", (nn.Module,), {"__module__": "opacus.grad_sample"})()
    wrapper._module = nn.Module()
    wrapper._module._module = nn.Linear(1, 1, bias=False)  # The user's own name stays.
    assert [entry.name for entry in find_tensors(wrapper, [])[0]] == ["_module.weight"]


def test_tensors_overlap_only_within_one_storage_of_a_device():
    class OnMps(nn.Parameter):
        """Its address is an offset from a buffer's handle, and handles lie close together."""

        is_cpu = False

        def data_ptr(self):
            return 4096 + self.storage_offset() * self.element_size()

    first, second = torch.ones(8), torch.ones(8)
    assert len(find_tensors(nn.ParameterList([OnMps(first), OnMps(second)]), [])[0]) == 2
    with pytest.raises(localsgd.ModelError, match="on the same memory"):
        find_tensors(nn.ParameterList([OnMps(first), OnMps(first[4:])]), [])


def test_only_the_training_thread_reads_frozen_tensors_on_a_device(tmp_path, monkeypatch):
    readers, bytes_of = set(), weights.bytes_of

    def reading(tensor):
        readers.add(threading.current_thread())
        return bytes_of(tensor)

    monkeypatch.setattr(staging, "needs_staging", lambda tensor: True)
    monkeypatch.setattr(weights, "bytes_of", reading)
    model = nn.Sequential(nn.Linear(4, 100_000).requires_grad_(False), nn.Linear(100_000, 1))
    with ServerThread(tmp_path / "run", clients=1, rounds=1, local_steps=1) as server:
        train(server, "alice", model, lambda model: model(torch.ones(4)).sum())
        assert_same(server.model(), model.state_dict(), 0)
    assert readers == {threading.current_thread()}


def test_staging_pins_only_the_bytes_that_it_needs_until_it_is_dropped(monkeypatch):
    class OnCuda(nn.Parameter):
        is_cuda = True

    runtime = Mock()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", Mock())
    tensor = OnCuda(torch.ones(5 << 10))  # Not a power of two.
    slots = weights.Weights(nn.ParameterList([tensor]), []).layout.slots
    held = staging.Staging(slots, [tensor])
    address, size, _ = runtime.cudaHostRegister.call_args.args
    assert size == tensor.nbytes == len(held.bytes[0])
    runtime.cudaHostUnregister.assert_not_called()
    del held
    runtime.cudaHostUnregister.assert_called_once_with(address)
