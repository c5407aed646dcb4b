"""Collective operations and consistency checks between ranks."""
