"""The update that DQN and QMIX share."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from ..functional._checks import check_choice
from ..functional._critics import DISTANCES, distance
from ..functional._mask import widen
from ..masking._inputs import Network
from ..masking._reading import Reading, priority_weight
from ..masking._validity import Validity
from ..networks._q_function import QFunction, QValues, chooser
from ..networks._unrolling import unrolled
from ._objective import Objective, bootstrap


class QLearning(Objective):
    """A subclass names its `_q_network`, and writes `forward`."""

    unroll_targets = False

    def __init__(self, *args: Any, unroll_targets: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if unroll_targets and "is_init" not in self._q_network.in_keys:
            raise ValueError(
                "`unroll_targets=True` needs a recurrent network, which reads 'is_init'."
            )
        self.unroll_targets = unroll_targets
        check_choice("loss_function", self.loss_function, DISTANCES)
        self._action_mask_key = getattr(chooser(self._q_network), "action_mask_key", None)

    @property
    def _q_network(self) -> Network:
        raise NotImplementedError

    def _q_function(self, is_read: bool = True) -> QFunction:
        keys, mask_key = self.tensor_keys, self._action_mask_key
        return QFunction(self._q_network, keys, mask_key, self.action_space, is_read)

    def _next_q(
        self, evaluate: QFunction, batch: Reading, later: TensorDictBase, params: TensorDictBase
    ) -> QValues:
        """The Q-values of the next states `later`, into which the network may write."""
        later = unrolled(later, batch, self._q_network, params, self.unroll_targets)
        return evaluate(later, params, batch.staying)

    def _td_loss(
        self, batch: Reading, chosen: Tensor, next_value: Tensor, acting: Validity
    ) -> TensorDictBase:
        """The distance to the bootstrapped target. Its square is written as the priority."""
        chosen, target = widen(chosen), bootstrap(self, batch, acting, next_value)
        loss = distance(chosen, target, self.loss_function)
        td_error = (chosen - target).detach().square()
        batch.data.set(self.tensor_keys.priority, td_error.unsqueeze(-1), inplace=True)
        reduction, weight = getattr(self, "reduction", "mean"), priority_weight(self, batch.data)
        return TensorDict({"loss": acting.reduce(loss, reduction, weight)}, [])
