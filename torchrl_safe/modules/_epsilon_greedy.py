"""Epsilon-greedy exploration among the legal actions."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl import modules
from torchrl.data import Categorical, MultiCategorical, MultiOneHot, OneHot
from torchrl.envs import ExplorationType, exploration_type

from .._public import public
from ..functional._checks import check_broadcast
from ..functional._logits import draw_uniformly
from ..functional._mask import as_bool
from ..functional._q_values import in_empty_heads
from ..masking._entries import path, require
from ..masking._validity import pad_right


@public
class EGreedyModule(modules.EGreedyModule):
    """TorchRL's `EGreedyModule`, which gives action 0 in a row or head with no legal action.

    It takes TorchRL's arguments, and draws the same random numbers. A spec with several heads
    is explored by TorchRL's own code.
    """

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Replace each action, with probability `eps`, by a legal one that is drawn uniformly."""
        spec: Any = None if self.spec is None else self.spec[self.action_key]
        key = self.action_mask_key
        mask = None if key is None else tensordict.get(key, None)
        if mask is not None and isinstance(spec, MultiOneHot | MultiCategorical):
            inputs = tensordict.copy().set(key, _with_a_legal_action_in_each_head(mask, spec))
            return tensordict.set(self.action_key, super().forward(inputs).get(self.action_key))
        if mask is None or type(spec) not in (Categorical, OneHot):
            return super().forward(tensordict)
        *above, name = path(self.action_key)
        holder = tensordict.get(tuple(above)) if above else tensordict
        action = require(holder, name, "action", "Put a policy that writes it first.")
        is_one_hot = isinstance(spec, OneHot)
        legal = _for_each_action(mask, action, spec.space.n, is_one_hot)

        replaced = ~legal.any(-1)
        if exploration_type() in (ExplorationType.RANDOM, None):
            _check_same_device(self.eps, action)
            explores = torch.rand(holder.shape, device=action.device) < self.eps
            replaced = replaced | pad_right(explores, replaced.ndim)
            drawn = draw_uniformly(legal)
        else:
            drawn = torch.zeros_like(replaced, dtype=torch.long)
        if is_one_hot:
            drawn = drawn.unsqueeze(-1) == torch.arange(spec.space.n, device=action.device)
        drawn = drawn.view_as(action).to(action.dtype)
        holder.set(name, torch.where(pad_right(replaced, action.ndim), drawn, action))
        return tensordict


def _with_a_legal_action_in_each_head(mask: Tensor, spec: Any) -> Tensor:
    legal, sizes = as_bool(mask, "action mask"), torch.as_tensor(spec.nvec)
    heads = sizes.reshape(-1, sizes.shape[-1])[0].tolist()
    is_first = torch.cat([torch.arange(size, device=mask.device) == 0 for size in heads])
    return legal | (in_empty_heads(legal, heads) & is_first)


def _check_same_device(eps: Tensor, action: Tensor) -> None:
    """A kernel takes a CPU scalar by value, so a captured graph would never see `eps` anneal."""
    if eps.device != action.device:
        raise RuntimeError(
            f"The EGreedyModule is on {eps.device}, but the action is on {action.device}. "
            "Pass it `device=`, or move it with `.to(device)`."
        )


def _for_each_action(mask: Tensor, action: Tensor, size: int, is_one_hot: bool) -> Tensor:
    """The mask as booleans, with a row for each action."""
    has_last_dim = is_one_hot or action.shape == (*mask.shape[:-1], 1)
    shape = (*(action.shape[:-1] if has_last_dim else action.shape), size)
    check_broadcast("action mask", mask, shape, "the actions to choose from")
    return as_bool(mask, "action mask").expand(shape)
