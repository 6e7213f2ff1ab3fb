"""DiLoCo on a small transformer: AdamW at the clients, Nesterov momentum at the coordinator.

    python examples/diloco.py coordinator TEXT --rounds 20
    python examples/diloco.py 0 TEXT         # and likewise 1

TEXT is any file. The model predicts its next byte, each client reads its own half, and the
coordinator scores every round on the last twentieth. This is plaintext, on one machine.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import localsgd

CLIENTS, CONTEXT, WIDTH = 2, 32, 48


class ByteModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.position = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, 256)
        self.head.weight = self.embed.weight
        for embedding in (self.embed, self.position):
            nn.init.normal_(embedding.weight, std=0.05)

    def forward(self, windows: Tensor) -> Tensor:
        """Return the loss."""
        hidden = self.embed(windows[:, :-1]) + self.position.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        logits = self.head(self.block(hidden, mask, is_causal=True))
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def coordinator(test: Tensor, arguments: argparse.Namespace) -> None:
    model = ByteModel().eval()

    @torch.no_grad()
    def on_round(round: localsgd.Round) -> dict[str, float]:
        model.load_state_dict(round.weights())
        loss = model(test[:512]).item()
        print(f"round {round.number}: held-out loss {loss:.3f}")
        return {"loss": loss}

    localsgd.coordinate(
        arguments.dir,
        on_round=on_round,
        algorithm="diloco",
        clients=CLIENTS,
        rounds=arguments.rounds,
        local_steps=arguments.local_steps,
        listen=arguments.address,
        http=arguments.http,
        insecure=True,
    )


def client(train: Tensor, name: str, address: str) -> None:
    model = ByteModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = torch.utils.data.DataLoader(train, batch_size=16, shuffle=True)
    with localsgd.join(
        address, model, optimizer, examples=len(train), name=name, insecure=True
    ) as run:
        for windows in run.batches(loader):
            optimizer.zero_grad()
            model(windows).backward()
            optimizer.step()


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("role", choices=["coordinator", *map(str, range(CLIENTS))])
    parser.add_argument("text", type=Path)
    parser.add_argument("--address", default="127.0.0.1:50051")
    parser.add_argument("--http", default="127.0.0.1:8000")
    parser.add_argument("--dir", default="run")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--local-steps", type=int, default=100)
    arguments = parser.parse_args(words)
    windows = torch.tensor(list(arguments.text.read_bytes())).unfold(0, CONTEXT + 1, CONTEXT)
    train, test = windows.tensor_split([len(windows) * 19 // 20])
    if arguments.role == "coordinator":
        coordinator(test, arguments)
    else:
        client(
            train.chunk(CLIENTS)[int(arguments.role)], f"site{arguments.role}", arguments.address
        )


if __name__ == "__main__":
    main()
