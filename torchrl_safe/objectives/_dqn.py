"""Deep Q-learning (Mnih et al. 2015), and its double form (van Hasselt et al. 2016)."""

from __future__ import annotations

from tensordict import TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl import objectives

from ..masking._entries import require
from ..masking._inputs import Network, inputs, next_inputs
from ..masking._reading import Reading
from ..masking._signatures import drop_in
from ..networks._q_function import QFunction
from ._q_learning import QLearning


@drop_in
class DQNLoss(QLearning, objectives.DQNLoss):
    """TorchRL's `DQNLoss`, over the legal actions and the steps that count.

    The action mask is that of the network's `QValueModule`. A state with no legal action is worth
    0 and trains nothing.

    It takes TorchRL's arguments, the four that `PPOLoss` adds, and one more.

    Args:
        unroll_targets: Have a recurrent network reach the next states by its own run from each
            sequence's first step, even where a state is stored under `"next"`.
    """

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The loss of TorchRL's class. Writes the priorities, 0 where masked."""
        batch, evaluate = self._reading(tensordict), self._q_function(is_read=False)
        now = inputs(batch, self.value_network)
        q = evaluate(now, self.value_network_params, batch.valid, is_trained=True)

        chosen = q.of(require(tensordict, self.tensor_keys.action, "action"))
        return self._td_loss(batch, chosen, self._next_value(evaluate, batch, now), q.acting)

    def _next_value(self, evaluate: QFunction, batch: Reading, now: TensorDictBase) -> Tensor:
        """From `now`, since a network with a memory may have written its next state there."""
        later = next_inputs(batch, self.value_network, source=now)
        targets = self.target_value_network_params
        if not self.double_dqn:
            return self._next_q(evaluate, batch, later, targets).best(self.tensor_keys.value)
        online = self._next_q(evaluate, batch, later.copy(), self.value_network_params.data)
        return self._next_q(evaluate, batch, later, targets).of(online.best_action())

    @property
    def _q_network(self) -> Network:
        return self.value_network
