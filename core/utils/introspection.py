"""Inspects users' functions, classes and calls."""

import inspect
import sys
from types import FrameType
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    _OPTIONS: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    _OPTIONS: dict[str, Any] = {}


def get_signature(function: Any) -> inspect.Signature:
    """Return `inspect.signature`, also if annotations name types that only a type checker imports."""
    return inspect.signature(function, **_OPTIONS)


def get_keyword_parameters(function: Any) -> dict[str, inspect.Parameter]:
    """Return the parameters of a function or class that can be passed by name."""
    parameters = get_signature(function).parameters.values()
    return {
        each.name: each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }


def is_method_lookup(frame: FrameType) -> bool:
    """Return whether `frame` is loading an attribute in order to call it."""
    import dis

    code = frame.f_code.co_code
    return code[frame.f_lasti] == dis.opmap["LOAD_ATTR"] and bool(code[frame.f_lasti + 1] & 1)


def accepts_arguments(function: Any, *args: Any, **kwargs: Any) -> bool:
    """Return whether `function` can be called with these arguments, as far as its signature shows."""
    try:
        get_signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature
        pass
    return True


def get_class_names(value: Any) -> list[str]:
    """Return the names of an object's class and bases, to identify it without importing its library."""
    return [cls.__name__ for cls in type(value).__mro__]


def get_package_names(*values: Any) -> set[str]:
    """Return the packages that define these objects' classes and their bases."""
    return {cls.__module__.partition(".")[0] for value in values for cls in type(value).__mro__}
