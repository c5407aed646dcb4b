"""Finds the modules around an optimizer's parameters, for a run that was given no model."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any


def find_modules(parameters: Sequence[Any], base_class: type, children_attribute: str) -> dict[str, Any]:
    """Return every module of each model that contains one of `parameters`.

    A key consists of the module's path below the nearest module that contains a parameter, that module's
    class, and the lowest index of its parameters. So it is the same in another process, and under wrappers.

    Args:
        parameters: The optimizer's parameters.
        base_class: The framework's module class.
        children_attribute: The name of the dict in which a module stores its submodules.
    """
    indices = {id(parameter): index for index, parameter in enumerate(parameters)}
    parents: dict[int, list[Any]] = defaultdict(list)
    owners = []
    for module in _find_instances(base_class):
        for child in vars(module).get(children_attribute, {}).values():
            parents[id(child)].append(module)
        own = [
            indices[id(each)] for each in vars(module).get("_parameters", {}).values() if id(each) in indices
        ]
        if own:
            owners.append((min(own), module))

    containers: dict[int, tuple[int, Any]] = {}
    for index, owner in sorted(owners, key=lambda pair: pair[0]):
        pending = [owner]
        while pending:
            module = pending.pop()
            if id(module) not in containers:
                containers[id(module)] = (index, module)
                pending += parents[id(module)]

    modules: dict[str, Any] = {}
    visited = set(containers)

    def add_module(key: str, module: Any) -> None:
        while key in modules:
            key += "'"
        modules[key] = module
        for name, child in vars(module)[children_attribute].items():
            if child is not None and id(child) not in visited:
                visited.add(id(child))
                add_module(f"{key}.{name}", child)

    for index, container in containers.values():
        add_module(f"{type(container).__name__}[{index}]", container)
    return modules


def _find_instances(base_class: type) -> Iterator[Any]:
    """A parameter has no reference to its module, so only the garbage collector can list the modules."""
    classes = {base_class}
    pending = [base_class]
    while pending:
        subclasses: set[type] = set(type.__subclasses__(pending.pop())) - classes
        classes |= subclasses
        pending += subclasses
    class_ids = set(map(id, classes))
    objects = gc.get_objects()
    return compress(objects, map(class_ids.__contains__, map(id, map(type, objects))))
