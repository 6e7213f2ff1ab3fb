"""LoRA on distilgpt2 with Hugging Face's Trainer. Each client is one of Shakespeare's roles.

    localsgd server --clients 2 --rounds 10 --local-steps 5 --evaluate-every 2
    localsgd invite romeo --address localhost:50051 --out romeo.invite
    python examples/lora_shakespeare.py romeo.invite tinyshakespeare.txt.gz adapter/romeo

and likewise juliet. The text is Tiny Shakespeare, compiled by Andrej Karpathy, gzipped: speeches
with a blank line between them, each headed by `ROLE:`.
"""

import gzip
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from localsgd.transformers import LocalSGDCallback

BASE = "distilbert/distilgpt2"
LENGTH, HELD_OUT = 48, 6


def passages(text: str, role: str) -> torch.Tensor:
    """Return the role's speeches as rows of tokens."""
    speeches = gzip.decompress(Path(text).read_bytes()).decode().split("\n\n")
    own = [each.partition("\n")[2] for each in speeches if each.startswith(f"{role.upper()}:\n")]
    if not own:
        sys.exit(f"{role} has no lines in {text}; name the invite after a role")
    rows = AutoTokenizer.from_pretrained(BASE)([f"{each}\n\n" for each in own]).input_ids
    return torch.tensor([token for row in rows for token in row]).unfold(0, LENGTH, LENGTH)


def make_model() -> torch.nn.Module:
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), lora)


def perplexity(model: torch.nn.Module, tokens: torch.Tensor) -> dict[str, float]:
    tokens = tokens.to(next(model.parameters()).device)
    return {"perplexity": model(input_ids=tokens, labels=tokens).loss.exp().item()}


def main(invite: str, text: str, out: str) -> None:
    tokens = passages(text, Path(invite).stem)
    train, test = tokens[:-HELD_OUT], tokens[-HELD_OUT:]
    model = make_model()
    with torch.no_grad():
        before = perplexity(model.eval(), test)
    arguments = TrainingArguments(
        out,
        learning_rate=3e-3,  # It decays over the run, which sets the length.
        per_device_train_batch_size=2,
        logging_steps=5,
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in train],
        eval_dataset=[{"input_ids": row, "labels": row} for row in test],
        callbacks=[LocalSGDCallback(invite)],  # The coordinator gets `eval_loss`.
    ).train()
    model.save_pretrained(out)  # The global adapters, for `PeftModel.from_pretrained`.
    with torch.no_grad():
        print({"before": before, "after": perplexity(model.eval(), test)})


if __name__ == "__main__":
    main(*sys.argv[1:])
