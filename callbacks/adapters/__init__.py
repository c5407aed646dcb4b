"""Adapters translate a host's events for the runner, and decide nothing."""
