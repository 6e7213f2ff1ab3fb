"""Runs every script in examples/. Those that need no process of their own run in this one."""

import ast
import importlib
import inspect

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from harness import ROOT, ServerThread, free_port, in_thread, results, shared_data
from support.site_processes import running, torchrun

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def test_a_plain_loop_lightning_and_ddp_train_one_cnn(tmp_path, example):
    cnn, lightning_cnn = example("cnn"), example("lightning_cnn")
    settings = {"clients": 4, "rounds": 15, "local_steps": 5, "algorithm": "scaffold"}
    with (
        ServerThread(tmp_path / "run", insecure=False, **settings) as server,
        running(torchrun(EXAMPLES / "ddp.py", server.invite("carol"))) as ddp,
    ):
        mains = {"alice": cnn.main, "bob": lightning_cnn.main, "dave": cnn.main}
        results(
            [
                in_thread(ddp),
                *(in_thread(main, str(server.invite(name))) for name, main in mains.items()),
            ]
        )
        final = server.evaluations()[-1]
    assert final.clients.keys() == {"alice", "bob", "carol", "dave"}
    assert final.metrics["accuracy"] > 0.6  # No site alone can pass 0.3.
    cnn.make_model().load_state_dict(server.model(), strict=True)


def test_diloco(tmp_path, example, capsys):
    diloco, text = example("diloco"), tmp_path / "text"
    text.write_text(inspect.getsource(inspect))
    words = [str(text), f"--address=127.0.0.1:{free_port()}", "--http=127.0.0.1:0"]
    words += [f"--dir={tmp_path / 'run'}", "--rounds=12", "--local-steps=15"]
    results(in_thread(diloco.main, [role, *words]) for role in ("coordinator", "0", "1"))
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 12
    assert losses[-1] < losses[0] - 0.3


def test_lora_lowers_perplexity_and_moves_only_the_adapters(tmp_path, example, capsys):
    lora, text = example("lora_shakespeare"), str(shared_data("text/tinyshakespeare.txt.gz"))
    fresh = lora.make_model()
    adapter_bytes = sum(each.nbytes for each in fresh.parameters() if each.requires_grad)
    with (
        ServerThread(tmp_path / "run", insecure=False, rounds=3, local_steps=2) as server,
        running([lora.__file__, server.invite("juliet"), text, tmp_path / "juliet"]) as juliet,
    ):
        lora.main(str(server.invite("romeo")), text, str(tmp_path / "romeo"))
        outputs = [capsys.readouterr().out, juliet()]
    reports = [ast.literal_eval(output.splitlines()[-1]) for output in outputs]
    for report in reports:
        assert report["after"]["perplexity"] < 0.9 * report["before"]["perplexity"]
    for record in server.rounds():
        for client in record.clients:
            assert adapter_bytes <= client.bytes_up <= 1.05 * adapter_bytes
            assert client.bytes_down <= 1.05 * adapter_bytes

    fresh.load_state_dict(server.model(), strict=True)
    fresh.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(lora.BASE), tmp_path / "adapter"
    )
    with torch.no_grad():
        found = lora.perplexity(loaded, lora.passages(text, "romeo")[-lora.HELD_OUT :])
    assert found == pytest.approx(reports[0]["after"], rel=1e-4)
