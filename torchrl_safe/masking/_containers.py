"""The plain containers in which tensors and tensordicts are passed and returned."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from tensordict import is_tensor_collection
from torch import Tensor

Place = tuple[Any, ...]  # the keys, positions and field names that lead to something


def parts(value: Any) -> dict[Any, Any] | None:
    """What a container holds. None for anything else, a tensordict included."""
    if isinstance(value, Tensor) or is_tensor_collection(value):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list | deque):
        return dict(enumerate(value))
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def mapped(change: Callable[[Any, Place], Any], value: Any, place: Place = ()) -> Any:
    """A copy of `value`, with `change(x, its place)` for each tensor and tensordict."""
    if isinstance(value, Tensor) or is_tensor_collection(value):
        return change(value, place)
    if (held := parts(value)) is None:
        return value
    held = {name: mapped(change, x, (*place, name)) for name, x in held.items()}
    if isinstance(value, Mapping):
        return held
    if isinstance(value, tuple | list | deque):
        return getattr(value, "_make", type(value))(held.values())  # a named tuple has _make
    value = copy.copy(value)  # built anew, a dataclass would run its `__post_init__` again
    for name, x in held.items():
        object.__setattr__(value, name, x)
    return value


def each_tensor(change: Callable[[Tensor, Place], Tensor], value: Any) -> Any:
    """`mapped`, which goes into the tensordicts too."""

    def inside(x: Any, place: Place) -> Any:
        if isinstance(x, Tensor):
            return change(x, place)
        return x.named_apply(lambda name, entry: change(entry, (*place, name)))

    return mapped(inside, value)
