"""Callbacks that set the learning rate and other hyperparameters."""
