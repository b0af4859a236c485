"""A validity mask, lined up from the left with the entries of a batch.

It is `[*batch]`, or `[*batch, agents]`. What the agents share counts as long as one of them does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from ..functional._checks import sizes_clash
from ..functional._mask import Mask, as_bool
from ._entries import Key, Leaf, leaves, path


def pad_right(x: Tensor, ndim: int) -> Tensor:
    """Add trailing dimensions of size 1, up to `ndim`."""
    for _ in range(ndim - x.ndim):  # for the usual one or none, quicker than `reshape`
        x = x.unsqueeze(-1)
    return x


def with_ndim(x: Tensor, ndim: int) -> Tensor:
    """Add or drop trailing dimensions of size 1."""
    return pad_right(x.reshape(x.shape[:ndim]), ndim)


def any_within(keep: Tensor, ndim: int) -> Tensor:
    """Merge the dimensions after the first `ndim`: a step counts as long as one agent does."""
    return keep.flatten(ndim).any(-1) if keep.ndim > ndim else keep


def both(left: Tensor, right: Tensor) -> Tensor:
    """`left & right`, lined up from the left: a step's flag holds for each of its agents."""
    _check_lined_up(left, right.shape)
    return pad_right(left, right.ndim) & pad_right(right, left.ndim)


def either(flag: Tensor, *others: Tensor | None) -> Tensor:
    """`flag | other` for those that are given, lined up from the left."""
    for other in others:
        if other is not None:
            flag = pad_right(flag, other.ndim) | pad_right(other, flag.ndim)
    return flag


def fit(keep: Tensor, shape: Sequence[int]) -> Tensor:
    """`keep` for data of `shape`, without trailing dimensions. Size 1 merges agents."""
    keep = any_within(keep, len(shape))
    if keep.shape != shape[: keep.ndim]:
        _check_lined_up(keep, shape)
        for dim in range(keep.ndim):
            if shape[dim] == 1:
                keep = keep.any(dim, keepdim=True)
    return keep


class Owners(NamedTuple):
    """Which entries have a part for each agent. A key stands for the same under "next" too."""

    listed: tuple[Key, ...] | None = None  # all of them, if `agent_keys` or a group has said so
    certain: tuple[Key, ...] = ()  # some of them, whatever else is known
    must_ask: bool = False  # if nothing is listed; or else the rest is shared, and its NaN shows

    def with_mask_at(self, data: TensorDictBase, key: Key, ndim: int) -> Owners:
        """Learn from a mask of `ndim` dimensions: a group whose batch size has them is the list."""
        if self.listed is None:
            for depth in range(1, len(key)):
                if data.get(key[:depth]).batch_dims >= ndim:
                    return Owners((_now(key[:depth]),), self.certain)
        return self

    def is_per_agent(self, leaf: Leaf, keep: Tensor) -> bool:
        """Whether `leaf` has a part for each entry of `keep`, a mask for each agent."""
        key, lines_up = _now(leaf.key), leaf.lines_up_with(keep)
        if lines_up and _is_under(key, self.certain):
            return True
        if self.listed is None:
            if lines_up and self.must_ask and keep.shape[-1] > 1:
                raise ValueError(
                    f"The input {key} has shape {tuple(leaf.tensor.shape)}, and the agents' mask "
                    f"{tuple(keep.shape)}. That does not tell whether it has a part for each agent "
                    "or is shared. Pass `agent_keys`, a list of the entries that have one, or keep "
                    "those and the mask in a group whose batch size includes the agents."
                )
            return False
        if not _is_under(key, self.listed):
            return False
        if not (lines_up or leaf.tensor.is_nested):
            raise ValueError(
                f"`agent_keys` covers {key}, of shape {tuple(leaf.tensor.shape)}, which does not "
                f"start with that of the agents' mask, {tuple(keep.shape)}. List only entries that "
                "have a part for each agent."
            )
        return True


@dataclass(eq=False)
class Validity(Mask):
    """The steps or agents that count. Its statistics line up with any tensor from the left.

    `fill` is what a network gets in their place elsewhere: `"zeros"`, or a `"copy"` of a row.
    """

    fill: str = "zeros"
    owners: Owners = field(default=Owners())
    # A loss clears many tensors of a few shapes. A list, since a traced size cannot be hashed.
    _fitted: list[tuple[torch.Size, Tensor]] = field(default_factory=list, init=False, repr=False)

    def keep_for(self, x: Tensor) -> Tensor | None:
        """The booleans, in a shape that broadcasts to `x`."""
        shape = x.shape
        if self.keep is None or self.keep.shape == shape:
            return self.keep
        for known, keep in self._fitted:
            if known == shape:
                return keep
        self._fitted.append((shape, keep := pad_right(fit(self.keep, shape), len(shape))))
        return keep

    def keep_for_leaf(self, leaf: Leaf, batch_dims: int) -> Tensor:
        """The booleans for an entry of a tensordict, which may be one agent's or shared by all."""
        keep = self.keep
        assert keep is not None
        if keep.ndim > batch_dims and not self.owners.is_per_agent(leaf, keep):
            keep = any_within(keep, batch_dims)
        return leaf.part_of(keep)

    def is_per_agent(self, data: TensorDictBase) -> bool:
        """Whether the mask has more dimensions than the batch."""
        return self.keep is not None and self.keep.ndim > data.batch_dims

    def keeping(self, keep: Tensor | None) -> Validity:
        """Another mask, with this one's ranks, fill and owners."""
        return Validity(keep, None, self.group, self.fill, self.owners)

    def within(self, keep: Tensor | None) -> Validity:
        """What counts here and in `keep` as well."""
        if keep is None:
            return self
        return self.keeping(keep if self.keep is None else both(self.keep, keep))

    def within_mask_at(self, keep: Tensor, data: TensorDictBase, key: NestedKey) -> Validity:
        """`within`, for booleans made from the entry at `key`, whose group may list the owners."""
        valid = self.within(keep)
        if keep.ndim > data.batch_dims:
            valid.owners = self.owners.with_mask_at(data, path(key), keep.ndim)
        return valid

    def within_entry(self, data: TensorDictBase, key: NestedKey, invert: bool = False) -> Validity:
        """What counts here and in the mask at `key`, which is read only where this one counts."""
        key, entry = path(key), data.get(key)
        if isinstance(entry, TensorDictBase):
            raise TypeError(
                f"`loss_mask_key` must name a tensor, found a tensordict at {key}. A list names "
                "several masks; write a nested key as a tuple."
            )
        # A group's batch size may end in 1, for a team of one.
        dims = data.get(key[:-1]).batch_dims if key[:-1] else data.batch_dims
        while entry.ndim > dims and entry.shape[-1] == 1:
            entry = entry.squeeze(-1)
        keep = self.as_flag(entry, key)
        return self.within_mask_at(~keep if invert else keep.clone(), data, key)

    def as_flag(self, entry: Tensor, key: NestedKey) -> Tensor:
        """A mask, `done` or `terminated` of any dtype as booleans, read only where this counts."""
        is_bool = entry.dtype == torch.bool
        return entry if is_bool else as_bool(self.clear(entry), "/".join(path(key)))

    def of_steps(self, data: TensorDictBase) -> Validity:
        """The steps in which an agent counts."""
        if self.keep is None or self.keep.ndim <= data.batch_dims:
            return self
        return self.keeping(any_within(self.keep, data.batch_dims))

    def spread_over(self, data: TensorDictBase) -> Tensor:
        """The booleans, with an entry for each step at least, even if nothing is masked."""
        if self.keep is not None and self.keep.shape[: data.batch_dims] == data.shape:
            return self.keep
        every = torch.ones(data.shape, dtype=torch.bool, device=leaves(data)[0].tensor.device)
        return every if self.keep is None else both(self.keep, every)

    def check_fits(self, decisions: Sequence[int]) -> None:
        """Refuse a mask with more than one entry for each of a policy's decisions."""
        if self.keep is not None and self.keep.ndim > len(decisions):
            raise _misfit(self.keep, decisions)

    def reduce(self, loss: Tensor, reduction: str, weight: Tensor | None = None) -> Tensor:
        """The `"mean"`, `"sum"` or `"none"` of a loss, under prioritised replay's weights."""
        mask: Mask = self
        if weight is not None:
            if weight.shape[loss.ndim :].numel() != 1:
                raise ValueError(
                    f"`priority_weight` has shape {tuple(weight.shape)}, but needs at most one "
                    f"entry for each entry of the loss, {tuple(loss.shape)}."
                )
            mask = Mask(self.keep_for(loss), group=self.group)
            mask.weight = mask.clear(with_ndim(weight, loss.ndim))
        if reduction == "none":
            return mask.weigh(loss)
        return mask.mean(loss) if reduction == "mean" else mask.sum(loss)


def _check_lined_up(keep: Tensor, shape: Sequence[int]) -> None:
    if keep.shape != shape and sizes_clash(keep.shape, shape):
        raise _misfit(keep, shape)


def _misfit(keep: Tensor, shape: Sequence[int]) -> ValueError:
    return ValueError(
        f"The mask of `loss_mask_key` has shape {tuple(keep.shape)}, which does not line up from "
        f"the left with data of shape {tuple(shape)}. It needs one entry for each step, or for "
        "each step and agent."
    )


def _now(key: Key) -> Key:
    return key[1:] if key[:1] == ("next",) else key


def _is_under(key: Key, names: tuple[Key, ...]) -> bool:
    return any(key[: len(name)] == name for name in names)
