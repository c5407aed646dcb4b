# Preview it with: epochend preview examples/plan.yaml
# Train with it:   from_config("examples/plan.yaml")
lr: 3e-4
epochs: 20
steps_per_epoch: 500
callbacks:
  - type: LRScheduler
    schedule: {type: cosine, warmup: 5%, final: 0.1}
  - {type: ReduceOnPlateau, monitor: val_loss, factor: 0.5, patience: 2}
  - {type: EarlyStopping, monitor: val_loss, patience: 5}
  - {type: Checkpoint, dir: checkpoints, monitor: val_loss}

# Only a preview reads these: one value for each epoch, and the last repeats.
metrics:
  val_loss: [2.1, 1.7, 1.5, 1.42, 1.43, 1.44, 1.3, 1.24, 1.21, 1.2, 1.19, 1.2]
