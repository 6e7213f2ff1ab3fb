"""The CNN of cnn.py under Lightning. It can take part in the same run.

python examples/lightning_cnn.py bob.invite
"""

import sys

import lightning
import torch
from cnn import accuracy, make_model, site_data
from torch.utils.data import DataLoader

from localsgd.lightning import LocalSGDCallback


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = make_model()

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> None:
        # This sees the global model, and what it logs reaches the coordinator.
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.02)


def main(invite: str) -> None:
    train, test = site_data(invite)
    # With `submodule`, the tensors have the same names as at the sites that use no Lightning.
    callback = LocalSGDCallback(invite, submodule="net")
    trainer = lightning.Trainer(
        max_epochs=-1, callbacks=[callback], logger=False, enable_checkpointing=False
    )
    model = Classifier()
    trainer.fit(model, DataLoader(train, batch_size=32, shuffle=True), DataLoader(test, 256))
    print(accuracy(model.net.eval(), test))


if __name__ == "__main__":
    main(sys.argv[1])
