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
from ._shared.masked_loss import MaskedLoss
from ._shared.q_network import action_mask_key, run_q_network, value_of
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
        acting = valid.within(self._run(current, self.value_network_params))
        action = require(tensordict, keys.action, "action")

        chosen = value_of(current, keys, action, acting, self.action_space)
        target = self._bootstrap(tensordict, acting, self._next_value(current, valid, acting))
        loss = distance(chosen, target, self.loss_function)

        td_error = acting.clear((chosen - target).detach().square())
        tensordict.set(keys.priority, td_error.unsqueeze(-1), inplace=True)
        loss = acting.reduce(loss, self.reduction, self._priority_weight(tensordict))
        return TensorDict({"loss": loss}, [])

    def _next_value(self, current: TensorDictBase, valid: Validity, acting: Validity) -> Tensor:
        """From `current`, since a recurrent network has written its next state there."""
        keys = self.tensor_keys
        later = valid.next_inputs(current, keys, self.value_network)
        online = later.copy() if self.double_dqn else None
        if online is not None:
            self._run(online, self.value_network_params.data)
        acting = acting.within(self._run(later, self.target_value_network_params))
        if online is None:
            return acting.clear(require(later, keys.value, "value").squeeze(-1))
        return value_of(later, keys, online.get(keys.action), acting, self.action_space)

    def _run(self, inputs: TensorDictBase, params: Any) -> Tensor | None:
        return run_q_network(self.value_network, params, inputs, self._action_mask_key)
