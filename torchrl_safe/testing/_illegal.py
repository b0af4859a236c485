"""Filling what a network outputs for the illegal actions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import NestedKey
from torch import Tensor, nn

from ..masking._entries import leaves, path, require
from ._reach import networks_in


class IllegalOutputs:
    """The `[..., actions]` entry `key` that networks write, under the mask at `mask_key`."""

    def __init__(
        self, key: NestedKey, mask_key: NestedKey, inputs: Any, modules: Iterable[nn.Module]
    ) -> None:
        if not isinstance(inputs, TensorDictBase):
            raise TypeError(
                f"`outputs` needs a tensordict as `inputs`, found {type(inputs).__name__}."
            )
        require(inputs, mask_key, "action mask", "Name it in `outputs`.")
        self.key, self._mask_key = path(key), path(mask_key)
        networks = networks_in(modules)
        self._written = {path(key) for network in networks for key in network.out_keys}
        self._writers = [network for network in networks if self._is_first_writer(network)]
        if not self._writers:
            raise KeyError(
                f"`outputs` names {key!r}, but the tensordict modules that `fn` refers to write "
                f"only {sorted(self._written)}. Name one of those."
            )
        states = [inputs, inputs.get("next", None)]
        self._states = [x for x in states if x is not None and x.get(mask_key, None) is not None]
        self.has_filled = False

    @contextlib.contextmanager
    def filled_with(self, value: float | None) -> Iterator[None]:
        """None fills nothing. A hook can change the rounding, so the clean run needs one too."""

        def fill(_: nn.Module, __: Any, data: TensorDictBase) -> None:
            if value is None:
                return
            output = data.get(self.key)
            legal = self._legal(data, output)
            illegal = ~legal & legal.any(-1, keepdim=True)  # where none is, action 0 stands in
            self.has_filled |= bool(torch.func.debug_unwrap(illegal).any())
            data.set(self.key, torch.where(illegal, output.new_full((), value), output))

        with contextlib.ExitStack() as hooks:
            for writer in self._writers:
                hooks.enter_context(writer.register_forward_hook(fill))
            yield

    def _is_first_writer(self, network: TensorDictModuleBase) -> bool:
        """Not a sequence around it, nor a module that rewrites it, as `QValueModule` does."""
        is_innermost = sum(isinstance(x, TensorDictModuleBase) for x in network.modules()) == 1
        writes, reads = (self.key in map(path, x) for x in (network.out_keys, network.in_keys))
        return is_innermost and writes and not reads

    def _legal(self, data: TensorDictBase, output: Tensor) -> Tensor:
        """A loss may hand a network only what it reads, so rows are then known by their values."""
        if (mask := data.get(self._mask_key, None)) is not None:
            return mask != 0
        votes: Any = 0
        for state in self._states:
            mask = state.get(self._mask_key).flatten(0, state.batch_dims - 1)
            matches = self._matches(data, state).to(output.dtype)
            votes = votes + torch.tensordot(matches, (mask != 0).to(output.dtype), 1)
        return votes > 0

    def _matches(self, data: TensorDictBase, state: TensorDictBase) -> Tensor:
        """`[*rows of data, rows of state]`: whether the two agree in all that they were given."""
        found = None
        for leaf in leaves(data):
            stored = None if leaf.key in self._written else state.get(leaf.key, None)
            if stored is not None:
                stored = stored.reshape(state.numel(), -1)
                rows = leaf.tensor.reshape(*data.batch_size, 1, -1)
                same = (rows == stored).all(-1)
                found = same if found is None else found & same
        if found is None:
            return state.get(self._mask_key).new_zeros(*data.batch_size, state.numel())
        return found
