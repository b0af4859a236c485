"""The update that DQN and QMIX share."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from ...data._validity import Validity
from ...functional._checks import check_choice
from ...functional._critics import DISTANCES, distance
from ...functional._mask import widen
from .masked_loss import MaskedLoss
from .q_function import QFunction, chooser
from .targets import bootstrap, priority_weight
from .unrolling import UnrolledQFunction


class QLearning(MaskedLoss):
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
    def _q_network(self) -> Any:
        raise NotImplementedError

    def _q_function(self, is_read: bool = True) -> QFunction:
        keys, function = self.tensor_keys, UnrolledQFunction if self.unroll_targets else QFunction
        return function(self._q_network, keys, self._action_mask_key, self.action_space, is_read)

    def _td_loss(
        self, data: TensorDictBase, chosen: Tensor, next_value: Tensor, acting: Validity
    ) -> TensorDictBase:
        """The distance to the bootstrapped target. Its square is written as the priority."""
        chosen, target = widen(chosen), bootstrap(self, data, acting, next_value)
        loss = distance(chosen, target, self.loss_function)
        td_error = acting.clear((chosen - target).detach().square())
        data.set(self.tensor_keys.priority, td_error.unsqueeze(-1), inplace=True)
        reduction = getattr(self, "reduction", "mean")
        return TensorDict({"loss": acting.reduce(loss, reduction, priority_weight(self, data))}, [])
