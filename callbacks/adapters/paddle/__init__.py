"""The adapter for paddle's `Model.fit`."""
