"""Lightning with gradient accumulation. After a kill, it resumes from its last checkpoint."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from epochend.callbacks import Checkpoint, LightningCallback, LRScheduler, ReduceOnPlateau
from epochend.core import schedules

OUTPUT_DIRECTORY = "runs/lightning_trainer"


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))

    def training_step(self, batch, index):
        return cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)  # the curve's peak, and no scheduler


torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
train = DataLoader(TensorDataset(pixels[:1400], labels[:1400]), batch_size=25, shuffle=True)
val = DataLoader(TensorDataset(pixels[1400:], labels[1400:]), batch_size=200)

callbacks = [
    LRScheduler(schedules.cosine(warmup="5%")),
    ReduceOnPlateau("val_loss", factor=0.5, patience=2),
    Checkpoint(OUTPUT_DIRECTORY, monitor="val_loss"),
]
module = Classifier()
trainer = L.Trainer(
    max_epochs=8,
    accumulate_grad_batches=2,
    devices=1,
    callbacks=[LightningCallback(callbacks)],
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(module, train, val, ckpt_path=Checkpoint.latest(OUTPUT_DIRECTORY))

best = Classifier.load_from_checkpoint(Checkpoint.best(OUTPUT_DIRECTORY), map_location="cpu")
accuracy = (best.net(pixels[1400:]).argmax(-1) == labels[1400:]).float().mean().item()
print(f"validation accuracy {accuracy:.1%} at the best checkpoint")
