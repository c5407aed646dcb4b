"""The paddle backend."""
