"""A callback made from functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .callback import EVENTS, OPTIONAL_EVENTS, Callback
from .utils.errors import format_suggestion
from .utils.introspection import accepts_arguments


class LambdaCallback(Callback):
    """`LambdaCallback(epoch_end=fn, ...)`: each function takes the context. `close=` takes nothing.

    Args:
        name: Distinguishes it in `History` and in errors.
        **hooks: A function for each event to handle.

    Raises:
        TypeError: An event is unknown, or a function has the wrong signature.
    """

    def __init__(self, *, name: str | None = None, **hooks: Callable[..., Any] | None) -> None:
        self.name = name
        for event, function in hooks.items():
            if event not in (*EVENTS, *OPTIONAL_EVENTS, "close"):
                raise TypeError(
                    f"There is no event {event!r}.{format_suggestion(event, EVENTS)} "
                    f"They are {', '.join(EVENTS)}."
                )
            if function is None:
                continue
            arguments = () if event == "close" else ("ctx",)
            if not accepts_arguments(function, *arguments):
                raise TypeError(
                    f"{event} must be a function like {event}({''.join(arguments)}); got {function!r}."
                )
            setattr(self, event, function)
