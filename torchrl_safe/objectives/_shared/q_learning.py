"""Q-learning with a network that ends in TorchRL's `QValueModule`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictSequential
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.modules import QValueActor, QValueModule, SafeSequential

from ...data._keys import require
from ...data._validity import Validity
from ...functional._checks import assert_async, check_choice
from ...functional._critics import DISTANCES, chosen_value, distance
from ...functional._mask import Mask, as_bool, widen
from .masked_loss import MaskedLoss
from .parameters import holding
from .perceptrons import is_altered, run_perceptrons


class QValues(NamedTuple):
    """What a network has made of a state."""

    q: Tensor  # the lowest float for an illegal action, as `QValueModule` writes it
    legal: Tensor | None
    outputs: TensorDictBase | None  # with the choice, if the network was called
    action_space: str

    def acting(self, valid: Validity) -> Validity:
        """The rows that count and have a legal action."""
        valid.check_fits(self.q.shape[:-1])
        return valid.within(None if self.legal is None else self.legal.any(-1))

    def of(self, action: Tensor, acting: Validity) -> Tensor:
        """`Q(s, a)`, and 0 where `acting` masks."""
        chosen = acting.clear(chosen_value(self.q, action, acting, self.action_space))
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
        return acting.clear(self._untied(require(self.outputs, value_key, "value")).squeeze(-1))

    def best_action(self, action_key: NestedKey) -> Tensor:
        if self.outputs is None:
            return self.q.argmax(-1)
        return self._untied(require(self.outputs, action_key, "action"))

    def _untied(self, x: Tensor) -> Tensor:
        """`QValueModule` marks every best one-hot action, and adds their values up."""
        if self.action_space != "one_hot":
            return x
        return x / (self.q == self.q.amax(-1, True)).sum(-1, True).clamp_min(1)


class QLearning(MaskedLoss):
    """What DQN and QMIX share."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_choice("loss_function", self.loss_function, DISTANCES)
        choosers = [part for part in self._q_network.modules() if isinstance(part, QValueModule)]
        self._action_mask_key = choosers[-1].action_mask_key if choosers else None

    @property
    def _q_network(self) -> Any:
        raise NotImplementedError

    def _q_values(self, inputs: TensorDictBase, params: Any) -> QValues:
        """Run the network, which may write into `inputs`."""
        network, key, mask_key = (
            self._q_network,
            self.tensor_keys.action_value,
            self._action_mask_key,
        )
        legal = None
        if mask_key in network.in_keys:
            remedy = "The QValueModule reads it, in 'next' as well."
            legal = as_bool(require(inputs, mask_key, "action mask", remedy))
        if _is_one_module_and_a_choice(network):
            q = run_perceptrons(network.module[0], params.get(("module", "0")), inputs, key)
            if q is not None:
                q = Mask(legal).clear(q, torch.finfo(q.dtype).min)
                return QValues(q, legal, None, self.action_space)
        with holding(network, params):
            outputs = network(inputs if legal is None else inputs.set(mask_key, legal))
        legal = None if mask_key is None else outputs.get(mask_key)
        return QValues(require(outputs, key, "action_value"), legal, outputs, self.action_space)

    def _td_loss(
        self, data: TensorDictBase, chosen: Tensor, next_value: Tensor, acting: Validity
    ) -> TensorDictBase:
        """The distance to the bootstrapped target. Its square is written as the priority."""
        chosen, target = widen(chosen), self._bootstrap(data, acting, next_value)
        loss = distance(chosen, target, self.loss_function)
        td_error = acting.clear((chosen - target).detach().square())
        data.set(self.tensor_keys.priority, td_error.unsqueeze(-1), inplace=True)
        reduction = getattr(self, "reduction", "mean")
        return TensorDict({"loss": acting.reduce(loss, reduction, self._priority_weight(data))}, [])


def _is_one_module_and_a_choice(network: Any) -> bool:
    if type(network) not in (TensorDictSequential, SafeSequential, QValueActor):
        return False
    parts = network.module._modules
    if list(parts) != ["0", "1"] or type(last := parts["1"]) is not QValueModule:
        return False
    return last.action_space == "categorical" and not (is_altered(network) or is_altered(last))
