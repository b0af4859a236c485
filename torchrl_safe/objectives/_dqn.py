"""Deep Q-learning (Mnih et al. 2015), and its double form (van Hasselt et al. 2016)."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl import objectives

from ..data._keys import require
from ..data._validity import Validity
from ._shared.q_function import QFunction
from ._shared.q_learning import QLearning
from ._shared.signatures import drop_in


@drop_in
class DQNLoss(QLearning, objectives.DQNLoss):
    """TorchRL's `DQNLoss`, over the legal actions and the steps that count.

    The action mask is that of the network's `QValueModule`. A state with no legal action is worth
    0 and trains nothing.

    It takes TorchRL's arguments, the four that `PPOLoss` adds, and one more.

    Args:
        unroll_targets: Have a recurrent network reach the next states by its own run from each
            sequence's first step, and read no state that is stored under `"next"`.
    """

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The loss of TorchRL's class. Writes the priorities, 0 where masked."""
        valid, evaluate = self._validity(tensordict), self._q_function(is_read=False)
        current = valid.inputs(tensordict, self.value_network)
        q = evaluate(current, self.value_network_params, valid, is_trained=True)

        chosen = q.of(require(tensordict, self.tensor_keys.action, "action"))
        next_value = self._next_value(evaluate, current, valid)
        return self._td_loss(tensordict, chosen, next_value, q.acting)

    def _next_value(self, evaluate: QFunction, current: TensorDictBase, valid: Validity) -> Tensor:
        """From `current`, since a network with a memory may have written its next state there."""
        keys, targets = self.tensor_keys, self.target_value_network_params
        later = valid.next_inputs(current, keys, self.value_network)
        if not self.double_dqn:
            return evaluate(later, targets, valid).best(keys.value)
        online = evaluate(later.copy(), self.value_network_params.data, valid)
        return evaluate(later, targets, valid).of(online.best_action())

    @property
    def _q_network(self) -> Any:
        return self.value_network
