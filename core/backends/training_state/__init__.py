"""The one definition of the state that training changes, for snapshots, checkpoints and evaluation."""
