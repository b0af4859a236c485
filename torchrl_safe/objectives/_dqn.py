"""Deep Q-learning (Mnih et al. 2015), and its double form (van Hasselt et al. 2016)."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl import objectives

from ..data._keys import require
from ..data._validity import Validity
from ._shared.q_learning import QLearning
from ._shared.signatures import drop_in


@drop_in
class DQNLoss(QLearning, objectives.DQNLoss):
    """TorchRL's `DQNLoss`, over the legal actions and the steps that count.

    The action mask is that of the network's `QValueModule`. A state with no legal action is worth
    0 and trains nothing.

    It takes TorchRL's arguments, and `loss_mask_key`, `fill` and `group` as `PPOLoss` does.
    """

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The loss of TorchRL's class. Writes the priorities, 0 where masked."""
        keys, valid = self.tensor_keys, self._validity(tensordict)
        current = valid.inputs(tensordict, self.value_network)
        q = self._q_values(current, self.value_network_params)
        acting = q.acting(valid)

        chosen = q.of(require(tensordict, keys.action, "action"), acting)
        return self._td_loss(tensordict, chosen, self._next_value(current, valid), acting)

    def _next_value(self, current: TensorDictBase, valid: Validity) -> Tensor:
        """From `current`, since a recurrent network has written its next state there."""
        keys, targets = self.tensor_keys, self.target_value_network_params
        later = valid.next_inputs(current, keys, self.value_network)
        if not self.double_dqn:
            q = self._q_values(later, targets)
            return q.best(keys.value, q.acting(valid))
        online = self._q_values(later.copy(), self.value_network_params.data)
        q = self._q_values(later, targets)
        return q.of(online.best_action(keys.action), q.acting(valid))

    @property
    def _q_network(self) -> Any:
        return self.value_network
