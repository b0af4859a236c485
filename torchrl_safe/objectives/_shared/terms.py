"""A loss's terms, which are `forward` and its like: finding them, and changing what they return."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from tensordict import is_tensor_collection
from torch import Tensor

NEEDS_THE_BATCH = (
    "`{name}` got no tensordict, so it cannot tell what is masked, and the last batch had masked "
    "positions. Pass that batch as well, or call the loss itself."
)


def cover_terms(cls: type, names: Iterable[str]) -> None:
    """Send calls of the terms among these attributes through the module's `_call_term`."""
    for name in names:
        method = inspect.getattr_static(cls, name)
        if _is_term(name, method) and not hasattr(method, "is_covered"):
            setattr(cls, name, _covered(method))


def _is_term(name: str, method: Any) -> bool:
    if name.startswith("_") or not inspect.isfunction(method):
        return False
    return (
        name == "forward" or "loss" in name or "tensordict" in inspect.signature(method).parameters
    )


def _covered(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def term(self: Any, *args: Any, **kwargs: Any) -> Any:
        # One term may call another, on data that is prepared already.
        if self._given is None and self._prepares_calls():
            return self._call_term(method, args, kwargs)
        return method(self, *args, **kwargs)

    term.is_covered = True  # type: ignore[attr-defined]
    return term


def mapped(change: Callable[[Any, Any], Any], value: Any, name: Any = None) -> Any:
    """`change(x, its name)` for each tensor and tensordict in a structure of plain containers."""
    if isinstance(value, Tensor) or is_tensor_collection(value):
        return change(value, name)
    if isinstance(value, dict):
        return {key: mapped(change, x, key) for key, x in value.items()}
    if isinstance(value, tuple | list):
        items = [mapped(change, x, index) for index, x in enumerate(value)]
        return getattr(value, "_make", type(value))(items)  # a named tuple has _make
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {x.name: getattr(value, x.name) for x in dataclasses.fields(value) if x.init}
        return dataclasses.replace(value, **mapped(change, fields))
    return value
