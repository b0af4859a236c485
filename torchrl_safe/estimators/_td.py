"""Temporal-difference targets."""

from __future__ import annotations

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import value as stock

from ..functional._returns import lambda_returns
from ..masking._calls import call, unmasked
from ..masking._entries import path, require
from ..masking._inputs import next_inputs
from ..masking._reading import NOTE, Reading
from ..masking._signatures import drop_in
from ..networks._unrolling import unrolled
from ._estimator import Estimator
from ._steps import Steps

# The rest of the batch, for an estimator whose loss hands it little more than "next".
CARRIED = ("next", NOTE + "carried")


class TemporalDifference(Estimator):
    """A subclass writes `_returns`."""

    _REWARD_EPS = 1e-5

    @unmasked  # unless a network runs, no row needs to be skipped
    def value_estimate(
        self,
        tensordict: TensorDictBase,
        target_params: TensorDictBase | None = None,
        next_value: Tensor | None = None,
        time_dim: int | None = None,
    ) -> Tensor:
        """The value target alone, 0 where masked."""
        if (carried := tensordict.get(CARRIED, None)) is not None:
            tensordict = carried.copy().update(tensordict.exclude(CARRIED))
        if next_value is None and self.value_network is not None:
            options = {"params": target_params, "time_dim": time_dim}
            return call(self, self._estimate, (tensordict,), options)
        if next_value is None:
            next_value = require(tensordict, path("next", self.tensor_keys.value), "value")
        batch = self._reading(tensordict, time_dim)
        return batch.valid.clear(self._target(batch, next_value))

    def _estimate(
        self, data: TensorDictBase, params: TensorDictBase | None, time_dim: int | None
    ) -> Tensor:
        batch, network = self._reading(data, time_dim), self.value_network
        later = unrolled(next_inputs(batch, network), batch, network, params)
        next_value = self._next_value(data.copy().set("next", later), params, {})
        return batch.valid.clear(self._target(batch, next_value))

    def _advantage(
        self, batch: Reading, value: Tensor, next_value: Tensor
    ) -> tuple[Tensor, Tensor]:
        target = self._target(batch, next_value, value)
        return target - value, target

    def _target(self, batch: Reading, next_value: Tensor, value: Tensor | None = None) -> Tensor:
        steps = self._steps(batch, next_value, value)
        if self.average_rewards:
            reward = self._standardize(steps.reward.expand_as(next_value), batch, self._REWARD_EPS)
            steps = steps._replace(reward=steps.of_the_team(reward))
        return self._returns(steps)

    def _returns(self, steps: Steps) -> Tensor:
        """The value target at each step."""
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
        reward, next_value, gamma, batch, _ = steps
        return lambda_returns(reward, next_value, steps.ends(), gamma, 1, batch.time_dim)


@drop_in
class TDLambdaEstimator(TemporalDifference, stock.TDLambdaEstimator):
    """TorchRL's `TDLambdaEstimator`, masked as `GAE` is."""

    _REWARD_EPS = 1e-4

    def _returns(self, steps: Steps) -> Tensor:
        reward, next_value, gamma, batch, _ = steps
        lmbda = self._coefficient("lmbda", reward)
        return lambda_returns(reward, next_value, steps.ends(), gamma, lmbda, batch.time_dim)
