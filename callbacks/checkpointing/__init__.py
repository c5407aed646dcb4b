"""Checkpoints and the directory that holds them."""
