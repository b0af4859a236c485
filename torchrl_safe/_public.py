"""The name that a public class goes by."""

from __future__ import annotations

from typing import TypeVar

Class = TypeVar("Class", bound=type)


def public(cls: Class) -> Class:
    """Pickle the class, and those nested in it, as `torchrl_safe.<name>`, so its file can move."""
    for inner in vars(cls).values():
        if isinstance(inner, type) and inner.__module__ == cls.__module__:
            inner.__module__ = "torchrl_safe"
    cls.__module__ = "torchrl_safe"
    return cls
