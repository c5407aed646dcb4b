"""A run's state: data, with no event logic."""
