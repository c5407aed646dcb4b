"""The interfaces that each framework implements."""
