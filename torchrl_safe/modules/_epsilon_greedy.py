"""Epsilon-greedy exploration among the legal actions."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl import modules
from torchrl.data import Categorical, OneHot
from torchrl.envs import ExplorationType, exploration_type

from .._public import public
from ..data._alignment import pad_right
from ..data._keys import path, require
from ..functional._checks import check_broadcast
from ..functional._mask import as_bool


@public
class EGreedyModule(modules.EGreedyModule):
    """TorchRL's `EGreedyModule`, which gives action 0 in a row with no legal action.

    It takes TorchRL's arguments, and draws the same random numbers. A spec with several heads
    is explored by TorchRL's own code.
    """

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Replace each action, with probability `eps`, by a legal one that is drawn uniformly."""
        spec: Any = None if self.spec is None else self.spec[self.action_key]
        if self.action_mask_key is None or type(spec) not in (Categorical, OneHot):
            return super().forward(tensordict)
        *above, name = path(self.action_key)
        holder = tensordict.get(tuple(above)) if above else tensordict
        action = require(holder, name, "action", "Put a policy that writes it first.")
        is_one_hot = isinstance(spec, OneHot)
        legal = self._legal(tensordict, action, spec.space.n, is_one_hot)

        # A row with no legal action always draws, and can draw only action 0.
        replaced = ~legal.any(-1)
        legal[..., 0] |= replaced
        if exploration_type() in (ExplorationType.RANDOM, None):
            explores = torch.rand(holder.shape, device=action.device) < self.eps
            replaced = replaced | pad_right(explores, replaced.ndim)
            drawn = torch.multinomial(legal.reshape(-1, legal.shape[-1]).float(), 1)
        else:
            drawn = torch.zeros_like(replaced, dtype=torch.long)
        if is_one_hot:
            drawn = drawn.view(*replaced.shape, 1) == torch.arange(
                spec.space.n, device=action.device
            )
        drawn = drawn.view_as(action).to(action.dtype)
        holder.set(name, torch.where(pad_right(replaced, action.ndim), drawn, action))
        return tensordict

    def _legal(self, data: TensorDictBase, action: Tensor, size: int, is_one_hot: bool) -> Tensor:
        """A copy of the mask, with a row for each action."""
        remedy = "Add it, or pass another `action_mask_key`."
        mask = require(data, self.action_mask_key, "action mask", remedy)
        has_last_dim = is_one_hot or action.shape == (*mask.shape[:-1], 1)
        shape = (*(action.shape[:-1] if has_last_dim else action.shape), size)
        check_broadcast("action mask", mask, shape, "the actions to choose from")
        return as_bool(mask.expand(shape), "action mask").contiguous()
