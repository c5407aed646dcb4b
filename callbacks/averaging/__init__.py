"""Callbacks that average the weights."""
