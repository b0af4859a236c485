"""Reading the containers that `fn` takes and returns, and copying them with other tensors."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

from ..masking._containers import Place, mapped, parts
from ..masking._entries import Key, Leaf, leaves, path


def leaves_in(value: Any) -> dict[Key, Leaf]:
    """The tensors. One that no tensordict holds has no `holder`."""
    return {key: item for key, item in _contents(value) if isinstance(item, Leaf)}


def arrays_in(value: Any) -> list[Key]:
    """The keys of the arrays that are no leaves, such as NumPy's."""
    return [key for key, item in _contents(value) if getattr(item, "ndim", 0)]


def unreadable_in(value: Any) -> dict[Key, str]:
    """The type of each thing that `readings` passes over, and that could hold a number."""
    plain = Leaf | Tensor | numbers.Real | str | type | torch.dtype | torch.device | None
    items = [(key, x) for key, x in _contents(value) if not hasattr(x, "__array__")]
    return {key: type(x).__name__ for key, x in items if not isinstance(x, plain)}


def readings(value: Any) -> dict[Key, Tensor]:
    """Whatever can be compared, as tensors: tensors, arrays, numbers and text."""
    found = {}
    for key, item in _contents(value):
        if isinstance(item, Leaf | Tensor):
            found[key] = item.tensor if isinstance(item, Leaf) else item
        elif isinstance(item, numbers.Real):
            found[key] = torch.tensor(float(item), dtype=torch.float64)
        elif isinstance(item, str):
            found[key] = torch.tensor(list(map(ord, item)))
        elif hasattr(item, "__array__") and not isinstance(item, type):
            array = item.__array__()
            is_numeric = array.dtype.kind in "biufc"
            plain = torch.as_tensor(array.copy()) if is_numeric else array.tolist()
            found |= {key + inner: x for inner, x in readings(plain).items()}
    return found


def with_tensors(value: Any, tensors: dict[Key, Tensor]) -> Any:
    """A copy of a container, with `tensors` in place of its own."""

    def replaced(x: Any, place: Place) -> Any:
        if isinstance(x, Tensor):
            return tensors[_as_key(place)]
        is_ragged = any(leaf.members for leaf in leaves(x))
        x = (x if is_ragged else x.contiguous()).copy()
        for leaf in leaves(x):
            leaf.replace(tensors[_as_key(place) + _name(leaf)])
        return x

    return mapped(replaced, value)


def dense(x: Tensor) -> Tensor:
    """The values of a nested or sparse tensor, in an ordinary one."""
    return torch.cat([row.flatten() for row in x.unbind()]) if x.is_nested else x.to_dense()


def agree(a: Tensor | None, b: Tensor | None) -> bool:
    """Exact equality, in which NaN equals NaN."""
    if a is None or b is None:
        return False
    a, b = dense(a), dense(b)
    if a.shape != b.shape:
        return False
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _contents(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Whatever is not itself a container; a tensor as a `Leaf`."""
    if isinstance(value, Tensor):
        yield key, Leaf(key, value, None, ())
    elif is_tensor_collection(value):
        for leaf in leaves(value):
            yield key + _name(leaf), leaf._replace(key=key + leaf.key)
        for inner, item in _non_tensors(value, key):
            for at, x in _contents(item, inner):  # no mask lines up with a tensor in there
                yield at, x.tensor if isinstance(x, Leaf) else x
    elif (held := parts(value)) is not None:
        for name, item in held.items():
            yield from _contents(item, key + _as_key(name))
    else:
        yield key, value


def _non_tensors(node: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    if is_non_tensor(node):
        yield key, node.tolist() if isinstance(node, LazyStackedTensorDict) else node.data
    elif isinstance(node, LazyStackedTensorDict):
        for index, member in enumerate(node.tensordicts):
            yield from _non_tensors(member, key + _as_key(index))
    elif is_tensor_collection(node):
        for name, entry in node.items():
            yield from _non_tensors(entry, (*key, name))
    elif not isinstance(node, Tensor):
        yield key, node


def _name(leaf: Leaf) -> Key:
    """The key, and the member of a ragged stack: `("agents", "observation[1]")`."""
    return (*leaf.key[:-1], leaf.key[-1] + "".join(f"[{index}]" for _, index in leaf.members))


def _as_key(name: Any) -> Key:
    return path(*map(_as_key, name)) if isinstance(name, tuple) else (str(name),)
