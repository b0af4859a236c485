"""Finding the entries of a tensordict, wherever its layout keeps them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tensordict import LazyStackedTensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import NestedKey, is_non_tensor
from torch import Tensor

Key = tuple[str, ...]
# The dimension and the index of each member that leads to a tensor, outermost first.
Members = tuple[tuple[int, int], ...]


def path(*keys: NestedKey) -> Key:
    """Join keys into one flat tuple."""
    flat: Key = ()
    for key in keys:
        flat += (key,) if isinstance(key, str) else path(*key)
    return flat


def listed(keys: NestedKey | list[NestedKey] | None) -> list[NestedKey]:
    """A list of keys, from one, from none, or from a list."""
    return [] if keys is None else keys if isinstance(keys, list) else [keys]


def require(data: TensorDictBase, key: NestedKey, role: str, remedy: str = "") -> Tensor:
    """The entry at `key`. If it is missing, the error names its `role` and ends in `remedy`."""
    value = data.get(key, None)
    if value is None:
        remedy = remedy or f"Add it, or name another entry with set_keys({role}=...)."
        raise KeyError(
            f"The `{role}` entry {key!r} is not in the tensordict, which holds "
            f"{sorted(data.keys(True, True), key=str)}. {remedy}"
        )
    return value


def require_tensor(data: TensorDictBase, key: Key, argument: str) -> Tensor:
    """The tensor at `key`, which the caller has named through `argument`."""
    entry = require(data, key, argument, f"Add it, or name another entry with {argument}=...")
    if not isinstance(entry, Tensor):
        raise TypeError(f"`{argument}` must name a tensor, found {type(entry).__name__} at {key}.")
    return entry


class Leaf(NamedTuple):
    """A tensor in a tensordict. In a lazy stack of unlike members, each has its own for a key."""

    key: Key
    tensor: Tensor
    holder: TensorDictBase
    members: Members

    def replace(self, tensor: Tensor) -> None:
        """Put `tensor` in this one's place."""
        self.holder.set(self.key[-1], tensor)

    def part_of(self, keep: Tensor) -> Tensor:
        """What a mask over the whole stack says of this leaf's member."""
        for dim, index in self.members:
            if dim < keep.ndim:
                keep = keep.select(dim, index if keep.shape[dim] > 1 else 0)
        return keep

    def lines_up_with(self, keep: Tensor) -> bool:
        """Whether the tensor's shape starts with that of a mask over the whole stack."""
        if any(dim < keep.ndim and index >= keep.shape[dim] for dim, index in self.members[:1]):
            return False
        keep = self.part_of(keep)
        return not self.tensor.is_nested and self.tensor.shape[: keep.ndim] == keep.shape


def leaves(data: TensorDictBase, keys: Iterable[NestedKey] | None = None) -> list[Leaf]:
    """The tensors at or under those of `keys` that `data` has; by default all."""
    paths = [path()] if keys is None else [path(key) for key in keys]
    return _leaves(data, list(dict.fromkeys(paths)), (), ())


def stacked(data: TensorDictBase) -> TensorDictBase:
    """`data`, with each lazy stack as tensors, unless some have unlike members."""
    is_uniform_stack = _has_lazy_stack(data) and not any(leaf.members for leaf in leaves(data))
    return data.contiguous() if is_uniform_stack else data


def _leaves(node: TensorDictBase, paths: list[Key], above: Key, members: Members) -> list[Leaf]:
    found: list[Leaf] = []
    if isinstance(node, LazyStackedTensorDict) and not _is_uniform(node):
        for index, member in enumerate(node.tensordicts):
            found += _leaves(member, paths, above, (*members, (node.stack_dim, index)))
        return found
    entries: list[tuple[str, Key, Tensor | TensorDictBase | None]]
    if () in paths:
        entries = [(name, (), entry) for name, entry in node.items()]
    else:
        entries = [(key[0], key[1:], node.get(key[0], None)) for key in paths]
    for name, rest, entry in entries:
        if isinstance(entry, Tensor):
            found += [] if rest else [Leaf((*above, name), entry, node, members)]
        elif entry is not None and is_tensor_collection(entry) and not is_non_tensor(entry):
            found += _leaves(entry, [rest], (*above, name), members)
    return found


def _is_uniform(stack: LazyStackedTensorDict) -> bool:
    """Whether every entry can be read as one tensor."""
    each = [leaves(member) for member in stack.tensordicts]
    if any(leaf.members or leaf.tensor.is_nested for found in each for leaf in found):
        return False
    return len({frozenset((leaf.key, leaf.tensor.shape) for leaf in found) for found in each}) < 2


def _has_lazy_stack(node: Tensor | TensorDictBase) -> bool:
    if isinstance(node, Tensor) or is_non_tensor(node):
        return False
    return isinstance(node, LazyStackedTensorDict) or any(_has_lazy_stack(x) for x in node.values())
