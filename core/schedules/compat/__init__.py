"""The schedulers of other libraries, under their own names and with their own values."""
