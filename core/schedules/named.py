"""The entry point that schedules pickled by release 0.1.0 refer to."""

from .builder import restore_schedule

_rebuild = restore_schedule
