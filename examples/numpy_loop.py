"""Logistic regression with NumPy alone: a cosine with warm-up, cuts on a plateau, and early stopping."""

import numpy as np

from epochend.callbacks import EarlyStopping, LoopHook, LRScheduler, ReduceOnPlateau
from epochend.core import optimizers, schedules

rng = np.random.default_rng(0)
features = rng.normal(size=(1000, 10))
labels = (features @ rng.normal(size=10) + rng.logistic(size=1000) > 0).astype(float)
train = list(zip(np.split(features[:800], 25), np.split(labels[:800], 25), strict=True))
val_x = features[800:]
val_y = labels[800:]

weights = optimizers.Parameter(np.zeros(10))
optimizer = optimizers.SGD([weights], lr=0.2, momentum=0.9, weight_decay=1e-4)


def compute_loss_and_gradient(x, y):
    logits = x @ weights.data
    loss = np.mean(np.logaddexp(0, logits) - y * logits)
    return loss, x.T @ (1 / (1 + np.exp(-logits)) - y) / len(y)


callbacks = [
    LRScheduler(schedules.cosine(warmup="1 epoch")),
    ReduceOnPlateau("val_loss", factor=0.5, patience=2),
    EarlyStopping("val_loss", patience=6),
]
hook = LoopHook(optimizer, callbacks, epochs=30, steps_per_epoch=len(train))
for epoch in hook.epochs():
    for x, y in hook.batches(train):
        loss, weights.grad = compute_loss_and_gradient(x, y)
        optimizer.step()
        hook.step_end(loss)
    val_loss, _ = compute_loss_and_gradient(val_x, val_y)
    hook.eval_end({"val_loss": val_loss})
    print(f"epoch {epoch:2}  val_loss {val_loss:.4f}  next rate {hook.lr:.4f}")

print(f"accuracy {np.mean((val_x @ weights.data > 0) == val_y):.1%}")
