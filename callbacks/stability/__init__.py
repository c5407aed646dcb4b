"""Callbacks that detect divergence and recover from it."""
