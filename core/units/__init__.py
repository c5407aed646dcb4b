"""A run's progress counters and planned length."""
