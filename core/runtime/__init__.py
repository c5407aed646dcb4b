"""The runner, which orders events, and its collaborators."""
