"""Generalised advantage estimation."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import value as stock

from ... import _compat
from ...data._teams import shared
from ...data._validity import Validity
from ...functional._mask import Dims, Mask, widen
from ...functional._returns import generalized_advantages
from .._shared.rules import refuse_to_skip
from .._shared.signatures import drop_in
from ._masked_estimator import MaskedEstimator, Steps


@drop_in
class GAE(MaskedEstimator, stock.GAE):
    """TorchRL's `GAE` (Schulman et al. 2016), for batches with padding anywhere.

    The last valid step before padding bootstraps from its own next observation. A terminated step
    never reads its next value. `average_gae` uses the valid steps alone. One scan serves whatever
    `vectorized` says.

    It takes TorchRL's arguments, the four that `PPOLoss` adds, and one more.

    Args:
        cooperative: Whether the agents share one return, which outlives each of them. An absent
            agent then has the mean reward and value of those that are there. With False, each has
            a return of its own. None is False, and warns once where agents that have a mask share
            a reward.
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
        steps = self._steps(data, valid, next_value, time_dim, value)
        reward, next_value, done, gamma, time_dim, _ = steps
        value, lmbda = shared(widen(value), valid, data), self._coefficient("lmbda", reward)
        if self.auto_reset_env:
            # The next observation is another episode's, so a truncated step's own value stands in.
            truncated = self._per_agent(self._flag(data, valid, "truncated").clone(), value)
            reward = reward + gamma * shared(Mask(truncated).clear(value), valid, data)
            next_value = Mask(~done).clear(next_value)
        advantage = generalized_advantages(
            reward, value, next_value, steps.ends(), gamma, lmbda, time_dim
        )
        advantage = advantage.to(value.dtype)
        target = advantage + value
        if self.average_gae:
            is_shifted = data.get("shifted_valid", None) is not None
            correction = 0 if is_shifted and _compat.GAE_IS_BIASED_WHEN_SHIFTED else 1
            dims = self._pooled(advantage)
            advantage = self._standardize(advantage, data, valid, 1e-4, dims, correction)
        return advantage, target

    def _pooled(self, advantage: Tensor) -> Dims:
        return None


@drop_in
class MultiAgentGAE(GAE, _compat.MultiAgentGAE):
    """TorchRL's `MultiAgentGAE`: `GAE` for per-agent values and a team's reward. Needs 0.13.

    The validity mask may have an entry for each agent.
    """

    def _steps(
        self, data: TensorDictBase, valid: Validity, next_value: Tensor, *rest: Any
    ) -> Steps:
        if valid.seams is not None and not -next_value.ndim < self.agent_dim < 0:
            raise refuse_to_skip("agent_dim", self.agent_dim)
        return super()._steps(data, valid, next_value, *rest)

    def _per_agent(self, signal: Tensor, value: Tensor) -> Tensor:
        return self._broadcast_to_agents(signal, value, self.agent_dim)

    def _pooled(self, advantage: Tensor) -> Dims:
        return [dim for dim in range(advantage.ndim) if dim != self.agent_dim % advantage.ndim]
