"""Epsilon-greedy exploration among the legal actions."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torchrl import modules
from torchrl.data import OneHot

from .._public import public
from ..data._alignment import pad_right
from ..data._keys import require
from ..functional._mask import as_bool


@public
class EGreedyModule(modules.EGreedyModule):
    """TorchRL's `EGreedyModule`, which gives action 0 in a row with no legal action.

    It takes TorchRL's arguments, and draws the same random numbers.
    """

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Replace each action, with probability `eps`, by a legal one that is drawn uniformly."""
        if self.action_mask_key is None:
            return super().forward(tensordict)
        remedy = "Add it, or pass another `action_mask_key`."
        legal = as_bool(require(tensordict, self.action_mask_key, "action mask", remedy))
        empty = ~legal.any(-1)
        first = torch.arange(legal.shape[-1], device=legal.device) == 0
        drawable = tensordict.copy().set(self.action_mask_key, legal | (empty[..., None] & first))
        action = super().forward(drawable).get(self.action_key)

        is_one_hot = self.spec is not None and isinstance(self.spec[self.action_key], OneHot)
        default = first.to(action.dtype) if is_one_hot else torch.zeros_like(action)
        action = torch.where(pad_right(empty, action.ndim), default, action)
        return tensordict.set(self.action_key, action)
