"""What a callable can reach, which the audit watches and puts back."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, ModuleType, SimpleNamespace
from typing import Any

from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from ..masking._options import BatchModule

# Enough for a decorated method of a trainer that keeps its networks in a dict.
_MAX_STEPS = 5


class _Global:
    """A global variable, which is read and rebound as a closure's cell is."""

    __slots__ = ("name", "table")

    def __init__(self, table: dict[str, Any], name: str) -> None:
        self.table, self.name = table, name

    @property
    def cell_contents(self) -> Any:
        return self.table.get(self.name)

    @cell_contents.setter
    def cell_contents(self, value: Any) -> None:
        self.table[self.name] = value


Variable = CellType | _Global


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
            pending += [(joined(name, label), x, steps + 1) for label, x in _references(value)]
    return found


def networks_in(modules: Iterable[nn.Module]) -> list[TensorDictModuleBase]:
    """TorchRL keeps a functional network in a plain attribute, not among the children."""
    pending, seen = list(modules), {}
    while pending:
        module = pending.pop()
        if id(module) not in seen:
            seen[id(module)] = module
            pending += [x for x in vars(module).values() if isinstance(x, nn.Module)]
            pending += module.children()
    networks = [x for x in seen.values() if isinstance(x, TensorDictModuleBase)]
    return [x for x in networks if not isinstance(x, LossModule | ValueEstimatorBase | BatchModule)]


def holders_of(fn: Any, modules: dict[str, nn.Module]) -> list[tuple[str, Any]]:
    """The tensors, arrays, containers and attribute tables of `modules` and of `fn`'s variables.

    No other function is entered: a library's globals are not ours to put back.
    """
    found: list[tuple[str, Any]] = []
    seen: dict[int, Any] = {}
    pending = collections.deque((*root, 0) for root in (*modules.items(), *_own_variables(fn)))
    while pending:
        name, value, steps = pending.popleft()
        steps = 0 if isinstance(value, nn.Module) else steps
        value = vars(value) if _has_own_attributes(value) else value
        if id(value) in seen or steps > _MAX_STEPS:
            continue
        seen[id(value)] = value
        found.append((name, value))
        pending += [(joined(name, label), x, steps + 1) for label, x in slots(value).items()]
    return found


def slots(holder: Any) -> dict[str, Any]:
    """What a container holds, by name or else by position."""
    if isinstance(holder, dict):
        return {k if isinstance(k, str) else str(i): x for i, (k, x) in enumerate(holder.items())}
    if isinstance(holder, list | tuple | collections.deque):
        return {str(index): item for index, item in enumerate(holder)}
    if isinstance(holder, Variable):
        with contextlib.suppress(ValueError):  # not assigned yet
            return {"": holder.cell_contents}
    return {}


def joined(name: str, label: str) -> str:
    is_implied = label in ("_modules", "_parameters", "_buffers")
    return name if is_implied else f"{name}.{label}".strip(".")


def _own_variables(fn: Any) -> Iterator[tuple[str, Any]]:
    if inspect.ismethod(fn):
        yield from (("", fn.__self__), *_own_variables(fn.__func__))
    elif isinstance(fn, functools.partial):
        yield from (("args", fn.args), ("", fn.keywords), *_own_variables(fn.func))
    elif hasattr(fn, "__wrapped__"):
        yield from _own_variables(fn.__wrapped__)
    elif inspect.isfunction(fn):
        yield from zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
        known = fn.__globals__
        yield from (
            (name, _Global(known, name)) for name in _names_in(fn.__code__) if name in known
        )
        yield from _variables(fn)
    else:
        yield "", fn


def _has_own_attributes(value: Any) -> bool:
    """The standard library's objects, such as loggers, queues and functions, are left alone."""
    is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    is_opaque = is_standard or isinstance(value, Tensor | dict | list | type | ModuleType)
    return isinstance(value, SimpleNamespace) or (not is_opaque and hasattr(value, "__dict__"))


def _references(value: Any) -> Iterator[tuple[str, Any]]:
    if inspect.ismethod(value):
        yield from (("", value.__self__), ("", value.__func__))
    elif isinstance(value, functools.partial):
        yield from (("", value.func), ("args", value.args), ("", value.keywords))
    elif inspect.isfunction(value):
        yield from _variables(value)
    elif isinstance(value, dict | list | tuple):
        yield from slots(value).items()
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
