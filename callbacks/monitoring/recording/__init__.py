"""The data of a `History`, and its file."""
