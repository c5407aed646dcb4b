"""Computes each parameter group's learning rate and applies it to the optimizer."""
