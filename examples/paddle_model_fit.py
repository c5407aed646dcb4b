"""paddle's Model.fit. If it is killed and restarted, it resumes from its last checkpoint."""

import paddle
from sklearn.datasets import load_digits

from epochend.callbacks import Checkpoint, LRScheduler, PaddleCallback, ReduceOnPlateau
from epochend.core import schedules

OUTPUT_DIRECTORY = "runs/paddle_model_fit"
paddle.seed(0)
pixels, labels = load_digits(return_X_y=True)
pixels = paddle.to_tensor(pixels / 16, "float32")
labels = paddle.to_tensor(labels[:, None], "int64")
train = paddle.io.TensorDataset([pixels[:1400], labels[:1400]])
val = paddle.io.TensorDataset([pixels[1400:], labels[1400:]])

net = paddle.nn.Sequential(paddle.nn.Linear(64, 64), paddle.nn.ReLU(), paddle.nn.Linear(64, 10))
model = paddle.Model(net)
optimizer = paddle.optimizer.AdamW(0.01, parameters=net.parameters())  # the curve's peak, and no scheduler
model.prepare(optimizer, paddle.nn.CrossEntropyLoss(), paddle.metric.Accuracy())

callbacks = [
    LRScheduler(schedules.cosine(warmup="5%")),
    ReduceOnPlateau("val_acc", mode="max", factor=0.5, patience=2),
    Checkpoint(OUTPUT_DIRECTORY, every="20 steps"),
]
adapter = PaddleCallback(callbacks, resume=Checkpoint.latest(OUTPUT_DIRECTORY))
model.fit(train, val, batch_size=50, epochs=6, log_freq=100, callbacks=[adapter])

accuracy = model.evaluate(val, batch_size=200, verbose=0)["acc"]
print(f"validation accuracy {accuracy:.1%}")
