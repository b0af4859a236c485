"""The tensors of a tensordict, wherever its layout keeps them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from tensordict import LazyStackedTensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import NestedKey, is_non_tensor
from torch import Tensor

from ._keys import Key, path

# The dimension and the index of each member that leads to a tensor, outermost first.
Members = tuple[tuple[int, int], ...]


class Leaf(NamedTuple):
    """A tensor. In a lazy stack of unlike members, each member has its own leaf for a key."""

    key: Key
    tensor: Tensor
    holder: TensorDictBase
    members: Members

    def replace(self, tensor: Tensor) -> None:
        self.holder.set(self.key[-1], tensor)

    def part_of(self, keep: Tensor) -> Tensor:
        """What a mask over the whole stack says of this leaf's member."""
        for dim, index in self.members:
            if dim < keep.ndim:
                keep = keep.select(dim, index if keep.shape[dim] > 1 else 0)
        return keep

    def lines_up_with(self, keep: Tensor) -> bool:
        if any(dim < keep.ndim and index >= keep.shape[dim] for dim, index in self.members[:1]):
            return False
        keep = self.part_of(keep)
        return not self.tensor.is_nested and self.tensor.shape[: keep.ndim] == keep.shape


def leaves(data: TensorDictBase, keys: Iterable[NestedKey] | None = None) -> list[Leaf]:
    """The tensors at or under those of `keys` that `data` has; by default all."""
    paths = [path()] if keys is None else [path(key) for key in keys]
    return _leaves(data, list(dict.fromkeys(paths)), (), ())


def _leaves(node: Any, paths: list[Key], above: Key, members: Members) -> list[Leaf]:
    found: list[Leaf] = []
    if isinstance(node, LazyStackedTensorDict) and not _is_uniform(node):
        for index, member in enumerate(node.tensordicts):
            found += _leaves(member, paths, above, (*members, (node.stack_dim, index)))
        return found
    entries: list[tuple[str, Key, Any]]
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
    layouts = {
        frozenset(
            (
                leaf.key,
                leaf.members,
                id(leaf.tensor) if leaf.tensor.is_nested else leaf.tensor.shape,
            )
            for leaf in leaves(member)
        )
        for member in stack.tensordicts
    }
    return len(layouts) < 2
