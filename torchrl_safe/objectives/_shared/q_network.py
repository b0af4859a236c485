"""A network that ends in TorchRL's `QValueModule`, run on the actions that are legal."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.modules import QValueModule

from ...data._keys import require
from ...data._validity import Validity
from ...functional._checks import assert_async
from ...functional._critics import chosen_value
from ...functional._mask import as_bool, widen
from .parameters import holding


def action_mask_key(network: Any) -> NestedKey | None:
    """The mask of the network's `QValueModule`, if it has one."""
    keys = [part.action_mask_key for part in network.modules() if isinstance(part, QValueModule)]
    return keys[-1] if keys else None


def run_q_network(
    network: Any, params: Any, inputs: TensorDictBase, mask_key: NestedKey | None
) -> Tensor | None:
    """Let `network` write into `inputs`. Returns which rows have a legal action; None for all."""
    if mask_key in network.in_keys:
        remedy = "The QValueModule reads it, in 'next' as well."
        inputs.set(mask_key, as_bool(require(inputs, mask_key, "action mask", remedy)))
    with holding(network, params):
        network(inputs)
    return None if mask_key is None else inputs.get(mask_key).any(-1)


def value_of(
    outputs: TensorDictBase, keys: Any, action: Tensor, acting: Validity, action_space: str
) -> Tensor:
    """`Q(s, a)` from what the network wrote, and 0 where there is no choice that counts."""
    q = require(outputs, keys.action_value, "action_value")
    acting.check_fits(q.shape[:-1])
    chosen = acting.clear(chosen_value(q.unsqueeze(0), action, acting, action_space).squeeze(0))
    assert_async(
        chosen != torch.finfo(q.dtype).min,  # which QValueModule writes for an illegal action
        "`action` is illegal under its own mask at a step that counts, so it has no Q-value. "
        "Explore with an EGreedyModule that has `action_mask_key`, not with random frames.",
    )
    return widen(chosen)
