"""Which steps and agents of a tensordict count, and the clearing of those that do not."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from tensordict.utils import NestedKey
from torch import Tensor, nn

from ..data._keys import path, require
from ..functional._checks import sizes_clash
from ..functional._distributed import Group
from ..functional._mask import Mask, as_bool, widen


def pad_right(x: Tensor, ndim: int) -> Tensor:
    return x if x.ndim == ndim else x.reshape(x.shape + (1,) * (ndim - x.ndim))


def with_ndim(x: Tensor, ndim: int) -> Tensor:
    """Add or drop trailing dimensions of size 1."""
    return pad_right(x.reshape(x.shape[:ndim]), ndim)


def previous(x: Tensor, dim: int) -> Tensor:
    """Each step's predecessor along `dim`; the first step is its own."""
    return torch.cat([x.narrow(dim, 0, 1), x.narrow(dim, 0, x.shape[dim] - 1)], dim)


class Validity:
    """A boolean mask that lines up with data from the left, as batch dimensions do.

    `keep` is None when everything counts. `in_group` says that a per-agent mask came from a nested
    tensordict whose batch size includes the agents.
    """

    def __init__(self, keep: Tensor | None, group: Group = None, in_group: bool = False) -> None:
        self.keep = keep
        self.group = group
        self.in_group = in_group
        self._fitted: list[tuple[torch.Size, Mask]] = []

    def within(self, keep: Tensor, in_group: bool = False) -> Validity:
        """What counts here and in `keep` as well."""
        if self.keep is not None:
            _check_lined_up(self.keep, keep.shape)
            ndim = max(keep.ndim, self.keep.ndim)
            keep = pad_right(keep, ndim) & pad_right(self.keep, ndim)
        return Validity(keep, self.group, self.in_group or in_group)

    def within_entry(self, data: TensorDictBase, key: NestedKey, invert: bool = False) -> Validity:
        keep = as_bool(data.get(key), "/".join(path(key)))
        while keep.ndim > data.batch_dims and keep.shape[-1] == 1:
            keep = keep.squeeze(-1)
        in_group = keep.ndim > data.batch_dims and _parent(data, key).batch_dims >= keep.ndim
        return self.within(~keep if invert else keep, in_group)

    def continuing(self, data: TensorDictBase, keys: Any, stop_at_done: bool = False) -> Validity:
        """The steps that count and bootstrap. Without a `terminated` entry, `done` stands in."""
        end_key = path("next", keys.terminated)
        if stop_at_done or data.get(end_key, None) is None:
            end_key = path("next", keys.done)
        require(data, end_key, "done")
        return self.within_entry(data, end_key, invert=True)

    def check_fits(self, decisions: torch.Size) -> None:
        """Refuse a mask with more than one entry for each of a policy's decisions."""
        if self.keep is not None and self.keep.ndim > len(decisions):
            raise _misfit(self.keep, decisions)

    def over(self, x: Tensor) -> Mask:
        """The mask for `x`. What agents share counts as long as one of them does."""
        shape = x.shape
        for known, mask in self._fitted:
            if known == shape:
                return mask
        mask = Mask(None if self.keep is None else _fit(self.keep, x), group=self.group)
        self._fitted.append((shape, mask))
        return mask

    def clear(self, x: Tensor, fill: float | Tensor = 0) -> Tensor:
        return x if self.keep is None else self.over(x).clear(x, fill)

    def reduce(self, loss: Tensor, reduction: str, weight: Tensor | None = None) -> Tensor:
        """Reduce a loss that is 0 wherever this masks, under prioritised replay's weights."""
        mask, loss = self.over(loss), widen(loss)
        if weight is not None:
            if weight.shape[loss.ndim :].numel() != 1:
                raise ValueError(
                    f"`priority_weight` has shape {tuple(weight.shape)}, but needs at most one "
                    f"entry for each entry of the loss, {tuple(loss.shape)}."
                )
            weight = with_ndim(weight, loss.ndim)
            mask = Mask(mask.keep, mask.clear(weight), self.group)
        if reduction == "none":
            return mask.weighted(loss)
        return mask.average(loss) if reduction == "mean" else mask.total(loss)

    def cut_episodes(self, done: Tensor, time_dim: int) -> Tensor:
        """End an episode at every masked step and just before it."""
        keep = self.over(done).keep
        return done if keep is None else done | ~(keep & keep.roll(-1, time_dim))

    def clear_inputs(
        self, data: TensorDictBase, keys: Iterable[NestedKey], *readers: nn.Module | None
    ) -> TensorDictBase:
        """A shallow copy of `data` for the networks `readers`, zero at `keys` where masked."""
        cleared = data.copy()
        if self.keep is None:
            return cleared
        for key, leaf in leaves(data, keys):
            mask = self.over_input(data, key, leaf)
            leaf = mask.clear(leaf)
            if key[-1] == "is_init" and data.batch_dims and _run_along_time(readers):
                # A recurrent state must not run from padding into the steps after it.
                assert mask.keep is not None
                leaf = leaf | (mask.keep & ~previous(mask.keep, data.batch_dims - 1))
            cleared.set(key, leaf)
        return cleared

    def over_input(self, data: TensorDictBase, key: tuple[str, ...], leaf: Tensor) -> Mask:
        """The mask for a network's input, which may be one agent's or shared by all."""
        keep = self.keep
        if keep is None or keep.ndim <= data.batch_dims or self._is_per_agent(data, key, leaf):
            return self.over(leaf)
        return Validity(keep.flatten(data.batch_dims).any(-1)).over(leaf)

    def _is_per_agent(self, data: TensorDictBase, key: tuple[str, ...], leaf: Tensor) -> bool:
        # Shape alone cannot tell: a global state may have as many features as there are agents.
        assert self.keep is not None
        ndim = self.keep.ndim
        if leaf.shape[:ndim] != self.keep.shape:
            return False
        if _parent(data, key).batch_dims >= ndim:
            return True
        is_nested = key[:-1] not in ((), ("next",))
        has_features = leaf.ndim > ndim or not leaf.is_floating_point()
        return not self.in_group and (is_nested or has_features)


def leaves(data: TensorDictBase, keys: Iterable[NestedKey]) -> list[tuple[tuple[str, ...], Tensor]]:
    """The tensors at or under those of `keys` that `data` has."""
    found = []
    for key in keys:
        entry = data.get(key, None)
        if isinstance(entry, Tensor):
            found.append((path(key), entry))
        elif is_tensor_collection(entry):
            found += [
                (path(key, inner), leaf)
                for inner, leaf in entry.items(True, True)
                if isinstance(leaf, Tensor)
            ]
    return found


def _run_along_time(networks: Iterable[nn.Module | None]) -> bool:
    """Only TorchRL's sequence modules say so. To another network, rows may be unrelated steps."""
    modules = [
        module for network in networks if network is not None for module in network.modules()
    ]
    return any(getattr(module, "recurrent_mode", False) for module in modules)


def _fit(keep: Tensor, x: Tensor) -> Tensor:
    if keep.ndim > x.ndim:
        keep = keep.flatten(x.ndim).any(-1)
    if keep.shape != x.shape[: keep.ndim]:
        _check_lined_up(keep, x.shape)
        for dim in range(keep.ndim):
            if x.shape[dim] == 1:
                keep = keep.any(dim, keepdim=True)
    return pad_right(keep, x.ndim)


def _parent(data: TensorDictBase, key: NestedKey) -> TensorDictBase:
    above = path(key)[:-1]
    return data.get(above) if above else data


def _check_lined_up(keep: Tensor, shape: torch.Size) -> None:
    if sizes_clash(keep.shape, shape):
        raise _misfit(keep, shape)


def _misfit(keep: Tensor, shape: torch.Size) -> ValueError:
    return ValueError(
        f"The mask of `loss_mask_key` has shape {tuple(keep.shape)}, which does not line up from "
        f"the left with data of shape {tuple(shape)}. It needs one entry for each step, or for "
        "each step and agent."
    )
