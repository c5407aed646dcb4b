"""The algebra from which schedules are built: formulas, boundaries and segments."""
