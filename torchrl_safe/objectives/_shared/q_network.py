"""Running a network that ends in TorchRL's `QValueModule`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.modules import QValueActor, QValueModule, SafeSequential

from ...data._keys import require
from ...data._validity import Validity
from ...functional._checks import assert_async
from ...functional._critics import chosen_value
from ...functional._mask import Mask, as_bool
from .parameters import holding
from .perceptrons import is_altered, run_perceptrons


class QValues(NamedTuple):
    """What a network has made of a state."""

    q: Tensor  # the lowest float for an illegal action, as `QValueModule` writes it
    legal: Tensor | None
    outputs: TensorDictBase | None  # with the choice, if the network was called

    def acting(self, valid: Validity) -> Validity:
        """The rows that count and have a legal action."""
        valid.check_fits(self.q.shape[:-1])
        return valid.within(None if self.legal is None else self.legal.any(-1))

    def of(self, action: Tensor, acting: Validity, action_space: str) -> Tensor:
        """`Q(s, a)`, and 0 where `acting` masks."""
        chosen = acting.clear(chosen_value(self.q, action, acting, action_space))
        assert_async(
            chosen != torch.finfo(chosen.dtype).min,
            "`action` is illegal under its own mask at a step that counts, so it has no Q-value. "
            "Explore with an EGreedyModule that has `action_mask_key`, not with random frames.",
        )
        return chosen

    def best(self, value_key: NestedKey, acting: Validity) -> Tensor:
        """`max Q(s, ·)` over the legal actions, and 0 where `acting` masks."""
        if self.outputs is None:
            return acting.clear(self.q.amax(-1))
        return acting.clear(require(self.outputs, value_key, "value").squeeze(-1))

    def best_action(self, action_key: NestedKey) -> Tensor:
        if self.outputs is None:
            return self.q.argmax(-1)
        return require(self.outputs, action_key, "action")


def action_mask_key(network: Any) -> NestedKey | None:
    """The mask of the network's `QValueModule`, if it has one."""
    keys = [part.action_mask_key for part in network.modules() if isinstance(part, QValueModule)]
    return keys[-1] if keys else None


def run_q_network(
    network: Any, params: Any, inputs: TensorDictBase, key: NestedKey, mask_key: NestedKey | None
) -> QValues:
    """Let `network` write into `inputs`, and read the Q-values at `key`."""
    legal = None
    if mask_key in network.in_keys:
        remedy = "The QValueModule reads it, in 'next' as well."
        legal = as_bool(require(inputs, mask_key, "action mask", remedy))
    if _is_one_module_and_a_choice(network):
        q = run_perceptrons(network.module[0], params.get(("module", "0")), inputs, key)
        if q is not None:
            return QValues(Mask(legal).clear(q, torch.finfo(q.dtype).min), legal, None)
    with holding(network, params):
        outputs = network(inputs if legal is None else inputs.set(mask_key, legal))
    legal = None if mask_key is None else outputs.get(mask_key)
    return QValues(require(outputs, key, "action_value"), legal, outputs)


def _is_one_module_and_a_choice(network: Any) -> bool:
    if type(network) not in (TensorDictSequential, SafeSequential, QValueActor):
        return False
    parts = network.module._modules
    if list(parts) != ["0", "1"] or type(last := parts["1"]) is not QValueModule:
        return False
    return last.action_space == "categorical" and not (is_altered(network) or is_altered(last))
