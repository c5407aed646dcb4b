"""PaddleOCR's Polynomial recipe under paddle's Model.fit. The run supplies epochs and step_each_epoch."""

import paddle

from epochend.callbacks import History, LRScheduler, PaddleCallback
from epochend.core import schedules

RECIPE = {"type": "Polynomial", "learning_rate": 0.05, "end_lr": 1e-4, "power": 0.9, "warmup_epoch": 1}
EPOCHS = 6
BATCHES_PER_EPOCH = 10

paddle.seed(0)
x = paddle.randn([16 * BATCHES_PER_EPOCH, 4])
data = paddle.io.TensorDataset([x, x @ paddle.randn([4, 1])])

model = paddle.Model(paddle.nn.Linear(4, 1))
optimizer = paddle.optimizer.Adam(parameters=model.parameters())  # the recipe sets the rate
model.prepare(optimizer, paddle.nn.MSELoss())

history = History()
callbacks = [LRScheduler(schedules.from_config(RECIPE)), history]
model.fit(data, batch_size=16, epochs=EPOCHS, verbose=0, callbacks=[PaddleCallback(callbacks)])

for epoch in range(EPOCHS):
    rates = history.lr[epoch * BATCHES_PER_EPOCH : (epoch + 1) * BATCHES_PER_EPOCH]
    print(f"epoch {epoch}  rate {rates[0]:.4f} to {rates[-1]:.4f}")
print(f"loss {model.evaluate(data, batch_size=len(data), verbose=0)['loss'][0]:.4f}")
