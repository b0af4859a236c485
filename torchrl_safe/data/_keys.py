"""Finding the entries of a tensordict."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

Key = tuple[str, ...]


def path(*keys: NestedKey) -> Key:
    """Join keys into one flat tuple."""
    flat: Key = ()
    for key in keys:
        flat += (key,) if isinstance(key, str) else path(*key)
    return flat


def listed(keys: NestedKey | list[NestedKey] | None) -> list[NestedKey]:
    return [] if keys is None else keys if isinstance(keys, list) else [keys]


def require(data: TensorDictBase, key: NestedKey, role: str, remedy: str = "") -> Any:
    value = data.get(key, None)
    if value is None:
        remedy = remedy or f"Add it, or name another entry with set_keys({role}=...)."
        raise KeyError(
            f"The `{role}` entry {key!r} is not in the tensordict, which holds "
            f"{sorted(data.keys(True, True), key=str)}. {remedy}"
        )
    return value


def require_tensor(data: TensorDictBase, key: Key, argument: str) -> Tensor:
    entry = require(data, key, argument, f"Add it, or name another entry with {argument}=...")
    if not isinstance(entry, Tensor):
        raise TypeError(f"`{argument}` must name a tensor, found {type(entry).__name__} at {key}.")
    return entry
