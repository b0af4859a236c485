"""Conservative Q-learning for discrete actions (Kumar et al. 2020)."""

from __future__ import annotations

import math

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl import objectives

from ..functional._critics import distance
from ..functional._mask import Mask, mean_in_the_gaps, widen
from ..masking._entries import require
from ..masking._inputs import Network, inputs, next_inputs
from ..masking._reading import Reading, priority_weight
from ..masking._rules import Rules
from ..masking._signatures import drop_in
from ..networks._q_function import QFunction, QValues
from ._objective import bootstrap
from ._q_learning import QLearning


@drop_in
class DiscreteCQLLoss(QLearning, objectives.DiscreteCQLLoss):
    """TorchRL's `DiscreteCQLLoss`, over the legal actions and the steps that count.

    The action mask is that of the network's `QValueModule`. A state with no legal action is worth
    0 and trains nothing. Targets come from the target network, which TorchRL's class keeps but
    does not use; `delay_value=False` gives its numbers.

    It takes TorchRL's arguments, the four that `PPOLoss` adds, and `unroll_targets` as `DQNLoss`
    does.
    """

    _mask_rules = Rules(rowless_outputs=("td_error",))

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The losses and metrics of TorchRL's class. Writes the priorities, 0 where masked."""
        batch, evaluate = self._reading(tensordict), self._q_function()
        loss, metrics = self._fit(batch, q := self._q_values(batch, evaluate), evaluate)
        return TensorDict(loss_qvalue=loss, loss_cql=self._penalty(tensordict, q), **metrics)

    @dispatch
    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The TD loss alone, and the metrics."""
        batch, evaluate = self._reading(tensordict), self._q_function()
        return self._fit(batch, self._q_values(batch, evaluate), evaluate)

    def cql_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The conservative term alone. It runs the network itself."""
        q = self._q_values(self._reading(tensordict), self._q_function())
        return self._penalty(tensordict, q), {}

    def _q_values(self, batch: Reading, evaluate: QFunction) -> QValues:
        now = inputs(batch, self.value_network)
        return evaluate(now, self.value_network_params, batch.valid, is_trained=True)

    def _fit(
        self, batch: Reading, q: QValues, evaluate: QFunction
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The TD loss and the metrics. It writes the priorities and the predicted values."""
        data, keys, acting = batch.data, self.tensor_keys, q.acting
        trained = batch if batch.is_team else batch.within(acting)
        later = next_inputs(trained, self.value_network, source=q.outputs)
        best = self._next_q(evaluate, trained, later, self.target_value_network_params.detach())
        target = bootstrap(self, batch, acting, best.best(keys.value))
        chosen = widen(q.of(require(data, keys.action, "action")))
        loss = distance(chosen, target, self.loss_function) / 2

        td_error = acting.clear((chosen - target).detach().square()).unsqueeze(-1)
        data.set(keys.priority, td_error, inplace=True)
        data.set(keys.pred_val, acting.clear(q.q), inplace=data.is_locked)
        metrics = {
            "td_error": mean_in_the_gaps(acting.mean(td_error, 0), acting.count(td_error, 0)),
            "pred_value": acting.within(q.legal).mean(q.q.detach()),
            "target_value": acting.mean(target.detach()),
        }
        return acting.reduce(loss, self.reduction, priority_weight(self, data)), metrics

    def _penalty(self, data: TensorDictBase, q: QValues) -> Tensor:
        """`logsumexp Q(s, ·) − Q(s, a)`."""
        values = q.acting.clear(Mask(q.legal).clear(widen(q.q), -math.inf))
        gap = values.logsumexp(-1) - q.of(require(data, self.tensor_keys.action, "action"))
        return q.acting.reduce(gap, self.reduction, priority_weight(self, data))

    @property
    def _q_network(self) -> Network:
        return self.value_network
