"""Temporal-difference targets."""

from __future__ import annotations

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import value as stock

from ...data._keys import path, require
from ...data._teams import shared
from ...data._validity import Validity
from ...functional._returns import lambda_returns
from .._shared.signatures import drop_in
from ._masked_estimator import MaskedEstimator, Steps


class TemporalDifference(MaskedEstimator):
    """A subclass writes `_returns`."""

    _REWARD_EPS = 1e-5

    def value_estimate(
        self,
        tensordict: TensorDictBase,
        target_params: TensorDictBase | None = None,
        next_value: Tensor | None = None,
        time_dim: int | None = None,
    ) -> Tensor:
        """The value target alone."""
        valid = self._validity(tensordict)
        if next_value is None and self.value_network is None:
            next_value = require(tensordict, path("next", self.tensor_keys.value), "value")
        elif next_value is None:
            later = valid.next_inputs(tensordict, self.tensor_keys, self.value_network)
            next_value = self._next_value(tensordict.copy().set("next", later), target_params, {})
        return self._target(tensordict, valid, next_value, time_dim)

    def _advantage(
        self,
        data: TensorDictBase,
        valid: Validity,
        value: Tensor,
        next_value: Tensor,
        time_dim: int | None,
    ) -> tuple[Tensor, Tensor]:
        target = self._target(data, valid, next_value, time_dim, value)
        return target - value, target

    def _target(
        self,
        data: TensorDictBase,
        valid: Validity,
        next_value: Tensor,
        time_dim: int | None,
        value: Tensor | None = None,
    ) -> Tensor:
        steps = self._steps(data, valid, next_value, time_dim, value)
        if self.average_rewards:
            reward = self._standardize(steps.reward, data, valid, self._REWARD_EPS)
            steps = steps._replace(reward=shared(reward, valid, data))
        return self._returns(steps)

    def _returns(self, steps: Steps) -> Tensor:
        raise NotImplementedError


@drop_in
class TD0Estimator(TemporalDifference, stock.TD0Estimator):
    """TorchRL's `TD0Estimator`, masked as `GAE` is."""

    _sums_over_time = False

    def _returns(self, steps: Steps) -> Tensor:
        return steps.reward + steps.gamma * steps.next_value


@drop_in
class TD1Estimator(TemporalDifference, stock.TD1Estimator):
    """TorchRL's `TD1Estimator`, masked as `GAE` is."""

    def _returns(self, steps: Steps) -> Tensor:
        reward, next_value, _, gamma, time_dim, _ = steps
        return lambda_returns(reward, next_value, steps.ends(), gamma, 1, time_dim)


@drop_in
class TDLambdaEstimator(TemporalDifference, stock.TDLambdaEstimator):
    """TorchRL's `TDLambdaEstimator`, masked as `GAE` is."""

    _REWARD_EPS = 1e-4

    def _returns(self, steps: Steps) -> Tensor:
        reward, next_value, _, gamma, time_dim, _ = steps
        lmbda = self._coefficient("lmbda", reward)
        return lambda_returns(reward, next_value, steps.ends(), gamma, lmbda, time_dim)
