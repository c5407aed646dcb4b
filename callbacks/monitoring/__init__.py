"""Callbacks that observe losses and metrics."""
