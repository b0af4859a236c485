"""Deep Q-learning (Mnih et al. 2015), and its double form (van Hasselt et al. 2016)."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl import objectives

from ..data._keys import require
from ..data._validity import Validity
from ..functional._checks import check_choice
from ..functional._critics import DISTANCES, distance
from ..functional._mask import widen
from ._shared.masked_loss import MaskedLoss
from ._shared.q_network import QValues, action_mask_key, run_q_network
from ._shared.signatures import drop_in


@drop_in
class DQNLoss(MaskedLoss, objectives.DQNLoss):
    """TorchRL's `DQNLoss`, over the legal actions and the steps that count.

    The action mask is that of the network's `QValueModule`. A state with no legal action is worth
    0 and trains nothing.

    It takes TorchRL's arguments, and `loss_mask_key`, `fill` and `group` as `PPOLoss` does.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_choice("loss_function", self.loss_function, DISTANCES)
        self._action_mask_key = action_mask_key(self.value_network)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The loss of TorchRL's class. Writes the priorities, 0 where masked."""
        keys, valid = self.tensor_keys, self._validity(tensordict)
        current = valid.inputs(tensordict, self.value_network)
        q = self._q_values(current, self.value_network_params)
        acting = q.acting(valid)

        action = require(tensordict, keys.action, "action")
        chosen = widen(q.of(action, acting, self.action_space))
        target = self._bootstrap(tensordict, acting, self._next_value(current, valid))
        loss = distance(chosen, target, self.loss_function)

        td_error = acting.clear((chosen - target).detach().square())
        tensordict.set(keys.priority, td_error.unsqueeze(-1), inplace=True)
        loss = acting.reduce(loss, self.reduction, self._priority_weight(tensordict))
        return TensorDict({"loss": loss}, [])

    def _next_value(self, current: TensorDictBase, valid: Validity) -> Tensor:
        """From `current`, since a recurrent network has written its next state there."""
        keys, targets = self.tensor_keys, self.target_value_network_params
        later = valid.next_inputs(current, keys, self.value_network)
        if not self.double_dqn:
            q = self._q_values(later, targets)
            return q.best(keys.value, q.acting(valid))
        online = self._q_values(later.copy(), self.value_network_params.data)
        q = self._q_values(later, targets)
        return q.of(online.best_action(keys.action), q.acting(valid), self.action_space)

    def _q_values(self, inputs: TensorDictBase, params: Any) -> QValues:
        key = self.tensor_keys.action_value
        return run_q_network(self.value_network, params, inputs, key, self._action_mask_key)
