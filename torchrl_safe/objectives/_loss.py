"""What the PPO and SAC losses share: their checks, actor and value estimator."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from torchrl.objectives.value import ValueEstimatorBase

from ..functional._checks import check_choice
from . import _compat
from ._estimator_core import MaskedEstimator
from ._estimators import upgrade
from ._module import MaskedModule
from ._parameters import holding
from ._validity import Validity, path, require


class MaskedLoss(MaskedModule):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _compat.inherit_annotations(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_choice("reduction", self.reduction, ("mean", "sum", "none"))
        self._action_mask_keys = _action_mask_keys(self.actor_network)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("loss_mask_key", "group"):
            self._brief_estimator()

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Any:
        """As in TorchRL. The estimator follows this loss's `loss_mask_key` and `group`."""
        result = super().make_value_estimator(value_type, **hyperparams)
        if not isinstance(value_type, ValueEstimatorBase):
            upgrade(self._value_estimator)
        self._brief_estimator()
        return result

    def _torchrl_in_keys(self) -> list[Any]:
        if self._in_keys is None:
            self._set_in_keys()
        return self._in_keys

    def _actor_dist(self, data: TensorDictBase, params: TensorDictBase | None) -> Any:
        for key in self._action_mask_keys:
            # The actor would pass None, which makes every action legal.
            require(data, key, "action mask", "The actor reads it; for SAC, in 'next' as well.")
        with holding(self.actor_network, params):
            return self.actor_network.get_dist(data)

    def _brief_estimator(self) -> None:
        if isinstance(self._value_estimator, MaskedEstimator):
            self._value_estimator.loss_mask_key = self.loss_mask_key
            self._value_estimator.group = self.group

    def _estimator_input(self, data: TensorDictBase, valid: Validity) -> TensorDictBase:
        """A copy for the estimator. One that is not ours gets it cleared, and cut at the gaps."""
        estimator = self.value_estimator
        if isinstance(estimator, MaskedEstimator) or valid.keep is None:
            return data.copy()
        data = valid.clear_inputs(data, list(data.keys()), estimator.value_network)
        done_key = path("next", self.tensor_keys.done)
        terminated_key = path("next", self.tensor_keys.terminated)
        done = data.get(done_key)
        data.set(terminated_key, data.get(terminated_key, done))
        return data.set(done_key, valid.cut_episodes(done, estimator._get_time_dim(None, data)))


def _action_mask_keys(actor: Any) -> list[Any]:
    inputs = [path(key) for key in actor.in_keys]
    return [
        key
        for module in actor.modules()
        if isinstance(module, ProbabilisticTensorDictModule)
        for argument, key in zip(module.dist_keys, module.in_keys, strict=True)
        if path(argument)[-1] in ("mask", "indices") and path(key) in inputs
    ]
