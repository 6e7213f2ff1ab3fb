"""An epoch script with a warm-up, an EMA and checkpoints, on three sites of unequal size.

localsgd server --clients 3 --rounds 20 --local-epochs 1 --algorithm local-sgd --config lr=0.2
localsgd invite alice --address localhost:50051 --out alice.invite
python examples/epochs.py alice.invite checkpoints/alice      # and likewise bob and carol
"""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

import localsgd

ROWS = {"alice": slice(0, 1000), "bob": slice(1000, 1500), "carol": slice(1500, None)}
EPOCHS, WARM_UP = 20, 3


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def site_data(name: str) -> tuple[TensorDataset, TensorDataset]:
    """Return a site's handwritten digits for training, and its last 50 for validation."""
    pixels, labels = (torch.tensor(part[ROWS[name]]) for part in load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    return TensorDataset(pixels[:-50], labels[:-50]), TensorDataset(pixels[-50:], labels[-50:])


def main(invite: str, folder: str) -> None:
    train, validation = site_data(Path(invite).stem)
    loader = DataLoader(train, 32, shuffle=True, generator=torch.Generator().manual_seed(0))
    model = make_model()
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    rate = localsgd.config(invite).get("lr", 0.2)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.5)
    warm_up = LinearLR(optimizer, start_factor=0.1, total_iters=WARM_UP)
    decay = CosineAnnealingLR(optimizer, EPOCHS - WARM_UP)
    scheduler = SequentialLR(optimizer, [warm_up, decay], milestones=[WARM_UP])

    Path(folder).mkdir(parents=True, exist_ok=True)
    if earlier := sorted(Path(folder).glob("round-*.pt")):  # This is a restart.
        ema.load_state_dict(torch.load(earlier[-1])["ema"])

    def validate(model: nn.Module) -> dict[str, float]:
        pixels, labels = validation.tensors
        return {"accuracy": (model(pixels).argmax(1) == labels).float().mean().item()}

    def keep_checkpoint(model: nn.Module) -> None:
        ema.update_parameters(model)
        checkpoint = {"model": model.state_dict(), "ema": ema.state_dict()}
        torch.save(checkpoint, Path(folder) / f"round-{run.round:04}.pt")

    with localsgd.join(
        invite,
        model,
        optimizer,
        examples=len(train),
        scheduler=scheduler,
        evaluate=validate,
        on_model=keep_checkpoint,
    ) as run:
        for epoch in run.epochs():
            for pixels, labels in loader:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(pixels), labels)
                loss.backward()
                optimizer.step()
                run.log(loss=loss)
            scheduler.step()
            print(f"epoch {epoch}: this site's own model scores {validate(model)}")
    print(f"the final model scores {validate(model)}, and the EMA {validate(ema)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
