"""Value estimators in which nothing at a masked step reaches a valid one."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import value as stock
from torchrl.objectives.value import functional as returns

from ..functional._mask import Dims, Mask
from . import _compat
from ._estimator_core import MaskedEstimator, Steps
from ._validity import Validity, path


class _TemporalDifference(MaskedEstimator):
    _REWARD_EPS = 1e-5

    def value_estimate(
        self,
        tensordict: TensorDictBase,
        target_params: TensorDictBase | None = None,
        next_value: Tensor | None = None,
        time_dim: int | None = None,
    ) -> Tensor:
        valid = self._validity(tensordict)
        if next_value is None:
            keys = [path("next", key) for key in getattr(self.value_network, "in_keys", ())]
            next_value = self._next_value(self._cleared(tensordict, valid, keys), target_params, {})
        return self._target(tensordict, valid, next_value, time_dim)

    def _advantage(
        self,
        data: TensorDictBase,
        valid: Validity,
        value: Tensor,
        next_value: Tensor,
        time_dim: int | None,
    ) -> tuple[Tensor, Tensor]:
        target = self._target(data, valid, next_value, time_dim)
        return target - value, target

    def _target(
        self, data: TensorDictBase, valid: Validity, next_value: Tensor, time_dim: int | None
    ) -> Tensor:
        steps = self._steps(data, valid, next_value, time_dim)
        if self.average_rewards:
            reward = self._standardize(steps.reward, data, valid, self._REWARD_EPS)
            steps = steps._replace(reward=reward)
        return self._returns(steps)

    def _returns(self, steps: Steps) -> Tensor:
        raise NotImplementedError


class TD0Estimator(_TemporalDifference, stock.TD0Estimator):
    def _returns(self, steps: Steps) -> Tensor:
        return steps.reward + steps.gamma * steps.next_value


class TD1Estimator(_TemporalDifference, stock.TD1Estimator):
    def _returns(self, steps: Steps) -> Tensor:
        gamma, reward, next_value, done, terminated, time_dim = steps
        return returns.vec_td1_return_estimate(
            gamma, next_value, reward, done, terminated, time_dim=time_dim
        )


class TDLambdaEstimator(_TemporalDifference, stock.TDLambdaEstimator):
    _REWARD_EPS = 1e-4

    def _returns(self, steps: Steps) -> Tensor:
        gamma, reward, next_value, done, terminated, time_dim = steps
        recursion = (
            returns.vec_td_lambda_return_estimate
            if self.vectorized
            else returns.td_lambda_return_estimate
        )
        lmbda = self.lmbda.to(reward.device)
        return recursion(gamma, lmbda, next_value, reward, done, terminated, time_dim=time_dim)


class GAE(MaskedEstimator, stock.GAE):
    """TorchRL's `GAE` (Schulman et al. 2016), for batches with padding anywhere.

    The last valid step before padding bootstraps from its own next observation. A terminated step
    never reads its next value. `average_gae` uses the valid steps alone.

    It takes TorchRL's arguments, and `loss_mask_key` and `group` as `PPOLoss` does.
    """

    def value_estimate(
        self,
        tensordict: TensorDictBase,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
        time_dim: int | None = None,
    ) -> Tensor:
        """The value target alone."""
        data = tensordict.copy()
        value, next_value, valid = self._evaluate(data, params, target_params, time_dim)
        return valid.clear(self._advantage(data, valid, value, next_value, time_dim)[1])

    def _advantage(
        self,
        data: TensorDictBase,
        valid: Validity,
        value: Tensor,
        next_value: Tensor,
        time_dim: int | None,
    ) -> tuple[Tensor, Tensor]:
        gamma, reward, next_value, done, terminated, time_dim = self._steps(
            data, valid, next_value, time_dim
        )
        if self.auto_reset_env:
            # The next observation is another episode's, so a truncated step's own value stands in.
            truncated = self._per_agent(data.get(("next", "truncated")), value)
            reward = reward + gamma * Mask(truncated).clear(value)
            ended = self._per_agent(data.get(path("next", self.tensor_keys.done)), value)
            next_value = Mask(~ended).clear(next_value)
        recursion = (
            returns.vec_generalized_advantage_estimate
            if self.vectorized
            else returns.generalized_advantage_estimate
        )
        lmbda = self.lmbda.to(reward.device)
        advantage, target = recursion(
            gamma, lmbda, value, next_value, reward, done, terminated, time_dim=time_dim
        )
        if self.average_gae:
            advantage = self._standardize(advantage, data, valid, 1e-4, self._pooled(advantage))
        return advantage, target

    def _pooled(self, advantage: Tensor) -> Dims:
        return None


class MultiAgentGAE(GAE, _compat.MultiAgentGAE):
    """TorchRL's `MultiAgentGAE`: `GAE` for per-agent values and a team's reward. Needs 0.15.

    The validity mask may have an entry for each agent.
    """

    def _per_agent(self, signal: Tensor, value: Tensor) -> Tensor:
        return self._broadcast_to_agents(signal, value, self.agent_dim)

    def _pooled(self, advantage: Tensor) -> Dims:
        return [dim for dim in range(advantage.ndim) if dim != self.agent_dim % advantage.ndim]


_OURS = {
    stock.TD0Estimator: TD0Estimator,
    stock.TD1Estimator: TD1Estimator,
    stock.TDLambdaEstimator: TDLambdaEstimator,
    stock.GAE: GAE,
    _compat.MultiAgentGAE: MultiAgentGAE,
}


def upgrade(estimator: Any) -> None:
    """Turn an estimator that TorchRL has just built into its masked subclass, options and all."""
    estimator.__class__ = _OURS.get(type(estimator), type(estimator))
