"""Fine-tuning under Lightning: a backbone trained on digits 0 to 4 learns 5 to 9.

The head trains alone for two epochs. The backbone then follows the schedule at a tenth of the head's rate.
"""

import lightning as L
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from epochend.callbacks import LambdaCallback, LightningCallback, LRScheduler, ParamScheduler
from epochend.core import schedules


class Classifier(L.LightningModule):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone
        self.head = torch.nn.Linear(64, 5)

    def forward(self, pixels):
        return self.head(self.backbone(pixels))

    def training_step(self, batch, index):
        return cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=0.02)


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 2:
            self.unfreeze_and_add_param_group(module.backbone, optimizer, initial_denom_lr=10)


def print_rates(ctx):
    rates = ", ".join(f"{group['lr']:.5f}" for group in ctx.session.optimizer.param_groups)
    print(f"epoch {ctx.epoch}: loss {ctx.metrics['loss']:.3f}, rates of the groups {rates}")


def train_module(module, mask, epochs, callbacks):
    data = DataLoader(TensorDataset(pixels[mask], labels[mask] % 5), batch_size=32, shuffle=True)
    disabled_features = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    L.Trainer(max_epochs=epochs, devices=1, callbacks=callbacks, **disabled_features).fit(module, data)
    return module.cpu()


torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
is_test = torch.arange(len(labels)) % 4 == 0
scheduler = LRScheduler(schedules.cosine(warmup="10%"))

pretrained = Classifier(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()))
train_module(pretrained, labels < 5, 2, [LightningCallback([scheduler])])

decay = ParamScheduler("weight_decay", schedules.ramp(0.01, 0.1, "100%"))
adapter = LightningCallback([scheduler, decay, LambdaCallback(epoch_end=print_rates)])
finetuned = train_module(Classifier(pretrained.backbone), (labels >= 5) & ~is_test, 8, [Unfreeze(), adapter])

test_mask = (labels >= 5) & is_test
accuracy = (finetuned(pixels[test_mask]).argmax(-1) == labels[test_mask] % 5).float().mean().item()
print(f"held-out accuracy {accuracy:.1%}")
