"""Which steps and agents of a tensordict count."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from .. import _compat
from ..functional._mask import Mask, as_bool
from ._alignment import (
    any_within,
    by_row,
    check_lined_up,
    fit,
    misfit,
    pad_right,
    previous,
    with_ndim,
)
from ._entries import Leaf, leaves
from ._keys import path, require
from ._ownership import Ownership
from ._recurrence import STEPS, restart, restart_agents, restart_next, run_along_time
from ._stand_ins import filled, made_finite, made_in_range
from ._teams import Team, survivors


@dataclass(eq=False)
class Validity(Mask):
    """A `Mask` that lines up with data from the left, and prepares a tensordict for networks.

    It has an entry for each step, or for each step and agent. What the agents share counts as
    long as one of them does.
    """

    fill: str = "zeros"
    owners: Ownership = field(kw_only=True)
    # In a flat batch of the rows that count, those whose successor is not their next step.
    seams: Tensor | None = None
    # The flags in which gaps were marked for code that is not ours, each with what it was.
    marked: tuple[tuple[Tensor, Tensor], ...] = ()
    # Set if the agents share one return.
    team: Team | None = None
    # A loss clears many tensors of a few shapes. A list, since a traced size cannot be hashed.
    _fitted: list[tuple[Any, Tensor]] = field(default_factory=list, init=False, repr=False)

    def keep_for(self, x: Tensor) -> Tensor | None:
        shape = x.shape
        if self.keep is None or self.keep.shape == shape:
            return self.keep
        for known, keep in self._fitted:
            if known == shape:
                return keep
        self._fitted.append((shape, keep := pad_right(fit(self.keep, shape), len(shape))))
        return keep

    def is_per_agent(self, data: TensorDictBase) -> bool:
        return self.keep is not None and self.keep.ndim > data.batch_dims

    def keeps_all(self) -> bool:
        """It waits for the device, and under `vmap` speaks for all the calls."""
        return self.keep is None or bool(torch.func.debug_unwrap(self.keep).all())

    def within(self, keep: Tensor | None) -> Validity:
        """What counts here and in `keep` as well."""
        if keep is None:
            return self
        if self.keep is not None:
            check_lined_up(self.keep, keep.shape)
            ndim = max(keep.ndim, self.keep.ndim)
            keep = pad_right(keep, ndim) & pad_right(self.keep, ndim)
        facts = self.group, self.fill, self.seams, self.marked, self.team
        return Validity(keep, None, *facts, owners=self.owners)

    def spread_over(self, data: TensorDictBase) -> Tensor:
        """The booleans, with an entry for each step at least, even if nothing is masked."""
        every = torch.ones(data.shape, dtype=torch.bool, device=leaves(data)[0].tensor.device)
        return self.within(every).keep  # type: ignore[return-value]

    def within_mask_at(self, keep: Tensor, data: TensorDictBase, key: NestedKey) -> Validity:
        """`within`, for booleans made from an entry whose place may say whose the others are."""
        valid = self.within(keep)
        if keep.ndim > data.batch_dims:
            valid.owners = self.owners.with_mask_at(data, path(key), keep.ndim)
        return valid

    def within_entry(self, data: TensorDictBase, key: NestedKey, invert: bool = False) -> Validity:
        """What counts here and in the mask at `key`, which is read only where this one counts."""
        key, entry = path(key), self.unmarked(data.get(key))
        if isinstance(entry, TensorDictBase):
            raise TypeError(
                f"`loss_mask_key` must name a tensor, found a tensordict at {key}. A list names "
                "several masks; write a nested key as a tuple."
            )
        while entry.ndim > data.batch_dims and entry.shape[-1] == 1:
            entry = entry.squeeze(-1)
        keep = self.as_flag(entry, key)
        return self.within_mask_at(~keep if invert else keep.clone(), data, key)

    def as_flag(self, entry: Tensor, key: NestedKey) -> Tensor:
        """A mask, `done` or `terminated` of any dtype as booleans, read only where this counts."""
        entry = self.unmarked(entry)
        is_bool = entry.dtype == torch.bool
        return entry if is_bool else as_bool(self.clear(entry), "/".join(path(key)))

    def unmarked(self, flag: Tensor) -> Tensor:
        """`flag` as it was before `truncated_at_gaps`."""
        for marked, before in reversed(self.marked):
            flag = before if flag is marked else flag
        return flag

    def with_boolean_ends(self, data: TensorDictBase, keys: Any) -> TensorDictBase:
        """`data`, whose flags under "next" are now the booleans that TorchRL needs."""
        for name in ("done", "terminated", "truncated"):
            for key in dict.fromkeys([("next", name), path("next", getattr(keys, name, name))]):
                if (flag := data.get(key, None)) is not None and flag.dtype != torch.bool:
                    data.set(key, self.as_flag(flag, key))
        return data

    def continuing(self, data: TensorDictBase, keys: Any, stop_at_done: bool = False) -> Validity:
        """The steps that count and bootstrap. Without a `terminated` entry, `done` stands in."""
        end_key = path("next", keys.terminated)
        if stop_at_done or data.get(end_key, None) is None:
            end_key = path("next", keys.done)
            require(data, end_key, "done")
        return self.within_entry(data, end_key, invert=True)

    def check_fits(self, decisions: Sequence[int]) -> None:
        """Refuse a mask with more than one entry for each of a policy's decisions."""
        if self.keep is not None and self.keep.ndim > len(decisions):
            raise misfit(self.keep, decisions)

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

    def cut_episodes(self, done: Tensor, time_dim: int) -> Tensor:
        """End an episode at every masked step, just before it, and at every seam."""
        if self.seams is not None:
            done = done | pad_right(self.seams, done.ndim)
        keep = self.keep_for(done)
        return done if keep is None else done | ~(keep & keep.roll(-1, time_dim))

    def truncated_at_gaps(self, data: TensorDictBase, keys: Any, time_dim: int) -> TensorDictBase:
        """`data`, in which the flags now say what `cut_episodes` does, to code that is not ours."""
        done_key, terminated_key = path("next", keys.done), path("next", keys.terminated)
        done = data.get(done_key, None)
        if done is None or (self.keep is None and self.seams is None):
            return data
        ends = self.cut_episodes(done != 0, time_dim)
        data.set(terminated_key, data.get(terminated_key, done)).set(done_key, ends.to(done.dtype))
        self.marked += ((data.get(done_key), done),)
        truncated_key = (*done_key[:-1], "truncated")
        if (truncated := data.get(truncated_key, None)) is not None:
            data.set(truncated_key, truncated.masked_fill(ends & (done == 0), 1))
            self.marked += ((data.get(truncated_key), truncated),)
        return data

    def inputs(
        self, data: TensorDictBase, *networks: Any, keys: Iterable[NestedKey] | None = None
    ) -> TensorDictBase:
        """A shallow copy of `data`, with what `networks` read (or `keys`) filled where masked."""
        inputs = data.copy()
        if not _compat.SLICES_HAVE_IS_INIT and run_along_time(networks):
            self.restart_after_truncations(inputs)
        if self.keep is None:
            return inputs
        for leaf in leaves(inputs, _in_keys(networks) if keys is None else keys):
            keep = self.keep_for_leaf(leaf, data.batch_dims)
            is_flag = leaf.key[-1] == "is_init" and data.batch_dims and run_along_time(networks)
            # A copied flag would make an episode of each masked step.
            x = by_row(partial(filled, fill="zeros" if is_flag else self.fill), leaf.tensor, keep)
            if is_flag:
                # A recurrent state must not run from padding into the steps after it.
                starts = keep & ~previous(keep, data.batch_dims - 1)
                x = x | pad_right(fit(starts, x.shape), x.ndim)
            leaf.replace(x)
        if 0 < data.batch_dims < self.keep.ndim and data.get("is_init", None) is not None:
            restart_agents(inputs, self.keep, networks, self.owners.is_per_agent)
        return inputs

    def next_inputs(
        self,
        data: TensorDictBase,
        keys: Any,
        *networks: Any,
        clamp_indices: bool = True,
        also: Iterable[NestedKey] = (),
    ) -> TensorDictBase:
        """`inputs` for the next state, in which a terminal one can do no harm.

        A terminal state is real data, which a network that mixes rows may need. So it loses only
        its NaN and ±inf, and any index beyond those of the other states. That is done to what
        `networks` read, and to the entries in `also`.
        """
        later = require(data, "next", "next", "Pass whole transitions.")
        if self.team is not None and (there := survivors(self, data, keys)).is_per_agent(data):
            later = there.inputs(later, keys=_in_keys(networks))
        inputs = self.inputs(later, *networks)
        if data.get("is_init", None) is not None and run_along_time(networks):
            restart_next(inputs, self.inputs(data, *networks, keys=["is_init", STEPS]))
        continuing = self.continuing(data, keys)
        for leaf in leaves(inputs, [*_in_keys(networks), *also]):
            x, keep = leaf.tensor, continuing.keep_for_leaf(leaf, data.batch_dims)
            if x.is_floating_point():
                leaf.replace(by_row(partial(made_finite, fill=self.fill), x, keep))
            elif clamp_indices and x.dtype not in (torch.bool, torch.uint8):
                leaf.replace(by_row(partial(made_in_range, known=self._now(data, leaf)), x, keep))
        return inputs

    def restart_after_truncations(self, data: TensorDictBase) -> None:
        if data.batch_dims and (truncated := data.get(("next", "truncated"), None)) is not None:
            restart(data, previous(self.clear(truncated) != 0, data.batch_dims - 1))

    def make_finite(self, inputs: TensorDictBase, keys: Iterable[NestedKey]) -> None:
        """Replace NaN and ±inf, and nothing else, in the masked rows of those entries."""
        for leaf in leaves(inputs, keys):
            if self.keep is not None and leaf.tensor.is_floating_point():
                keep = self.keep_for_leaf(leaf, inputs.batch_dims)
                leaf.replace(by_row(partial(made_finite, fill=self.fill), leaf.tensor, keep))

    def keep_for_leaf(self, leaf: Leaf, batch_dims: int) -> Tensor:
        """The booleans for an entry of a tensordict, which may be one agent's or shared by all."""
        keep = self.keep
        assert keep is not None
        if keep.ndim > batch_dims and not self.owners.is_per_agent(leaf, keep):
            keep = any_within(keep, batch_dims)
        return leaf.part_of(keep)

    def _now(self, data: TensorDictBase, later: Leaf) -> Tensor | None:
        """The current state's counterpart of an entry of the next state, cleared."""
        for leaf in leaves(data, [later.key]):
            if leaf.members == later.members and not leaf.tensor.is_nested:
                if self.keep is None:
                    return leaf.tensor
                keep = self.keep_for_leaf(leaf, data.batch_dims)
                return by_row(partial(filled, fill="zeros"), leaf.tensor, keep)
        return None


def _in_keys(networks: Iterable[Any]) -> list[NestedKey]:
    return [key for network in networks if network is not None for key in network.in_keys]
