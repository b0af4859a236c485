"""Conservative Q-learning for discrete actions (Kumar et al. 2020)."""

from __future__ import annotations

import math
from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl import objectives

from ..data._keys import require
from ..functional._critics import distance
from ..functional._mask import Mask, mean_in_the_gaps, widen
from ._shared.q_function import QFunction, QValues
from ._shared.q_learning import QLearning
from ._shared.rules import Rules
from ._shared.signatures import drop_in
from ._shared.targets import bootstrap, present, priority_weight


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
        q = self._q_values(tensordict, evaluate := self._q_function())
        loss, metrics = self._fit(tensordict, q, evaluate)
        return TensorDict(loss_qvalue=loss, loss_cql=self._penalty(tensordict, q), **metrics)

    @dispatch
    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The TD loss alone, and the metrics."""
        evaluate = self._q_function()
        return self._fit(tensordict, self._q_values(tensordict, evaluate), evaluate)

    def cql_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The conservative term alone. It runs the network itself."""
        return self._penalty(tensordict, self._q_values(tensordict, self._q_function())), {}

    def _q_values(self, data: TensorDictBase, evaluate: QFunction) -> QValues:
        valid = self._validity(data)
        inputs = valid.inputs(data, self.value_network)
        return evaluate(inputs, self.value_network_params, valid, is_trained=True)

    def _fit(
        self, data: TensorDictBase, q: QValues, evaluate: QFunction
    ) -> tuple[Tensor, dict[str, Tensor]]:
        keys, acting = self.tensor_keys, q.acting
        valid = present(self, data, acting)
        later = valid.next_inputs(q.outputs, keys, self.value_network)
        best = evaluate(later, self.target_value_network_params.detach(), valid)
        target = bootstrap(self, data, acting, best.best(keys.value))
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
    def _q_network(self) -> Any:
        return self.value_network
