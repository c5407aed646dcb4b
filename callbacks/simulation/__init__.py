"""Previews: runs of the callbacks without a model."""
