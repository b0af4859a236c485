"""Q-values from a network that ends in TorchRL's `QValueModule`."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.modules import DistributionalQValueModule, QValueActor, QValueModule, SafeSequential

from .. import modules
from ..functional._critics import chosen_value
from ..functional._mask import Mask, as_bool
from ..functional._q_values import in_empty_heads
from ..masking._entries import require
from ..masking._inputs import Network, make_finite
from ..masking._memory import stored_next
from ..masking._validity import Validity
from ._calling import holding
from ._perceptrons import Perceptron, is_altered

_SEQUENCES = (TensorDictSequential, SafeSequential, QValueActor, modules.QValueActor)


class QKeys(Protocol):
    """The `tensor_keys` of a Q-learning loss."""

    action: NestedKey
    action_value: NestedKey


class QValues(NamedTuple):
    """What a network has made of a state. Each value is 0 where `acting` masks."""

    q: Tensor
    legal: Tensor | None
    acting: Validity  # the rows that count and have a legal action
    outputs: TensorDictBase
    action_space: str
    marks_ties: bool
    choice_key: NestedKey | None  # where `outputs` holds the choice, if it does

    def of(self, action: Tensor) -> Tensor:
        """`Q(s, a)`."""
        chosen = chosen_value(self.q, action, self.acting, self.action_space, legal=self.legal)
        return self.acting.clear(chosen)

    def best(self, value_key: NestedKey) -> Tensor:
        """`max Q(s, ·)` over the legal actions."""
        if self.choice_key is None:
            return self.acting.clear(self._ranked().amax(-1))
        if self.action_space == "mult_one_hot":
            return self.of(self.best_action())
        best = self._untied(require(self.outputs, value_key, "value"))
        return self.acting.clear(best.squeeze(-1))

    def best_action(self) -> Tensor:
        """The legal action of the highest value, in the form of a stored one."""
        if self.choice_key is None:
            return self._ranked().argmax(-1)
        return self._untied(require(self.outputs, self.choice_key, "action"))

    def _ranked(self) -> Tensor:
        """The lowest float for an illegal action, as `QValueModule` writes it."""
        return Mask(self.legal).clear(self.q, torch.finfo(self.q.dtype).min)

    def _untied(self, x: Tensor) -> Tensor:
        """TorchRL's `QValueModule` marks every best one-hot action, and adds their values up."""
        if not self.marks_ties:
            return x
        return x / (self.q == self.q.amax(-1, True)).sum(-1, True).clamp_min(1)


class QFunction:
    """Runs `network`, with any parameters, during one call of a loss.

    `is_read` says that something other than `QValues` may read what the network writes.
    """

    def __init__(
        self,
        network: Network,
        keys: QKeys,
        mask_key: NestedKey | None,
        action_space: str,
        is_read: bool = True,
    ) -> None:
        self._network, self._key, self._mask_key = network, keys.action_value, mask_key
        self._action_space = action_space
        is_simple = _is_one_module_and_a_choice(network)
        self._chooser: QValueModule = network.module[1] if is_simple else chooser(network)
        chooses_one = isinstance(self._chooser, modules.QValueModule | DistributionalQValueModule)
        self._marks_ties = action_space == "one_hot" and not chooses_one
        self._choice_key = keys.action if self._chooser is None else self._chooser.out_keys[0]
        self._perceptron = Perceptron.of(network.module[0], self._key) if is_simple else None
        self._must_choose = is_read or not is_simple or not _is_plain_argmax(self._chooser)

    def __call__(
        self,
        inputs: TensorDictBase,
        params: TensorDictBase,
        valid: Validity,
        is_trained: bool = False,
    ) -> QValues:
        """The values in the states `inputs`, into which the network may write."""
        legal = self._stored_mask(inputs)
        acting = self._acting(valid, legal, inputs)
        if is_trained:  # a NaN in a row that trains nothing would still reach the gradient
            make_finite(inputs, acting, self._network.in_keys)
        outputs, has_chosen = self._run(
            inputs if legal is None else inputs.set(self._mask_key, legal), params
        )
        q = require(outputs, self._key, "action_value")
        if self._mask_key is not None and outputs.get(self._mask_key) is not legal:
            legal = as_bool(outputs.get(self._mask_key))  # the network wrote it
            acting = self._acting(valid, legal, outputs)
        valid.check_fits(q.shape[:-1])
        if legal is not None and self._action_space == "mult_one_hot":
            is_idle = in_empty_heads(legal, list(self._chooser.var_nums))  # and so worth 0
            q, legal = Mask(~is_idle).clear(q), legal | is_idle
        choice_key = self._choice_key if has_chosen else None
        return QValues(q, legal, acting, outputs, self._action_space, self._marks_ties, choice_key)

    def _run(self, inputs: TensorDictBase, params: TensorDictBase) -> tuple[TensorDictBase, bool]:
        if self._perceptron is not None:
            q = self._perceptron.run(params.get(("module", "0")), inputs)
            if q is not None:
                inputs.set(self._key, q)
                return (self._chooser(inputs), True) if self._must_choose else (inputs, False)
        stored = stored_next(inputs, self._network)
        with holding(self._network, params):
            return self._network(inputs).update(stored), True

    def _acting(self, valid: Validity, legal: Tensor | None, data: TensorDictBase) -> Validity:
        return valid if legal is None else valid.within_mask_at(legal.any(-1), data, self._mask_key)

    def _stored_mask(self, inputs: TensorDictBase) -> Tensor | None:
        if self._mask_key not in self._network.in_keys:
            return None
        remedy = "The QValueModule reads it, in 'next' as well."
        return as_bool(require(inputs, self._mask_key, "action mask", remedy))


def chooser(network: Network) -> QValueModule | None:
    """The module that picks the action, and names the action mask."""
    found = [part for part in network.modules() if isinstance(part, QValueModule)]
    return found[-1] if found else None


def _is_one_module_and_a_choice(network: Network) -> bool:
    if type(network) not in _SEQUENCES:
        return False
    parts = network.module._modules
    if list(parts) != ["0", "1"] or type(parts["1"]) not in (QValueModule, modules.QValueModule):
        return False
    writes_all = network.inplace in (None, True) and not network._select_before_return
    return writes_all and not is_altered(network)


def _is_plain_argmax(last: QValueModule) -> bool:
    is_stock = type(last) is QValueModule and not is_altered(last)
    return is_stock and last.action_space == "categorical"
