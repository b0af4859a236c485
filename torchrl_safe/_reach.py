"""The modules that a callable can reach, which the audit watches and puts back."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

# Enough for a decorated method of a trainer that keeps its networks in a dict.
_MAX_STEPS = 5


def modules_of(fn: Any) -> dict[str, nn.Module]:
    """Those that `fn` is or refers to, by the prefix of their parameters' names."""
    found: dict[str, nn.Module] = {}
    seen: dict[int, Any] = {}
    pending = collections.deque([("", fn, 0)])
    while pending:
        name, value, steps = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, nn.Module):
            found[name if name not in found else f"{name}#{len(found)}"] = value
            seen |= {id(part): part for part in value.modules()}
        elif steps < _MAX_STEPS:
            pending += [
                (f"{name}.{label}".strip("."), item, steps + 1)
                for label, item in _references(value)
            ]
    return found


def _references(value: Any) -> Iterator[tuple[str, Any]]:
    if inspect.ismethod(value):
        yield from (("", value.__self__), ("", value.__func__))
    elif isinstance(value, functools.partial):
        yield from (("", value.func), ("args", value.args), ("", value.keywords))
    elif inspect.isfunction(value):
        yield from _variables(value)
    elif isinstance(value, dict):
        yield from ((key, item) for key, item in value.items() if isinstance(key, str))
    elif isinstance(value, list | tuple):
        yield from ((str(index), item) for index, item in enumerate(value))
    elif not (inspect.ismodule(value) or inspect.isclass(value)):
        yield from getattr(value, "__dict__", {}).items()


def _variables(function: Any) -> Iterator[tuple[str, Any]]:
    """`inspect.getclosurevars` misses the globals of inner functions and generator expressions."""
    code, known = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents
    yield from ((name, known[name]) for name in _names_in(code) if name in known)
    yield "defaults", function.__defaults__


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
