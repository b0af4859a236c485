"""Generalised advantage estimation."""

from __future__ import annotations

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import value as stock

from .. import _compat
from ..functional._mask import Dims, Mask, widen
from ..functional._returns import generalized_advantages
from ..masking._entries import Key, require
from ..masking._reading import SHIFTED, Reading, agents_groups
from ..masking._rules import refuse_to_skip
from ..masking._signatures import drop_in
from ..masking._validity import pad_right
from ._estimator import Estimator
from ._steps import Steps


@drop_in
class GAE(Estimator, stock.GAE):
    """TorchRL's `GAE` (Schulman et al. 2016), for batches with padding anywhere.

    The last valid step before padding bootstraps from its own next observation. A terminated step
    never reads its next value. `average_gae` uses the valid steps alone. One scan serves whatever
    `vectorized` says.

    It takes TorchRL's arguments, the four that `PPOLoss` adds, and one more.

    Args:
        cooperative: Whether the agents share one return, which outlives each of them. An absent
            agent then has the mean value of those that are there. With False, each has a return
            of its own. None follows the reward: one without a dimension for the agents is the
            team's, and so is its return.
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
        value, next_value, batch = self._evaluate(data, params, target_params, time_dim)
        return batch.valid.clear(self._advantage(batch, value, next_value)[1])

    def _advantage(
        self, batch: Reading, value: Tensor, next_value: Tensor
    ) -> tuple[Tensor, Tensor]:
        steps = self._steps(batch, next_value, value)
        value, lmbda = steps.of_the_team(widen(value)), self._coefficient("lmbda", value)
        reward, next_value, gamma, *_ = (
            _without_resets(steps, value) if self.auto_reset_env else steps
        )
        advantage = generalized_advantages(
            reward, value, next_value, steps.ends(), gamma, lmbda, batch.time_dim
        ).to(value.dtype)
        target = advantage + value
        if self.average_gae:
            is_shifted = batch.data.get(SHIFTED, None) is not None
            correction = 0 if is_shifted and _compat.GAE_IS_BIASED_WHEN_SHIFTED else 1
            advantage = self._standardize(advantage, batch, 1e-4, self._pooled(value), correction)
        return advantage, target

    def _pooled(self, advantage: Tensor) -> Dims:
        """The dimensions over which `average_gae` standardises."""
        return None


@drop_in
class MultiAgentGAE(GAE, _compat.MultiAgentGAE):
    """TorchRL's `MultiAgentGAE`: `GAE` for per-agent values and a team's reward. Needs 0.13.

    The validity mask may have an entry for each agent.
    """

    def _mask_groups(self, data: TensorDictBase) -> list[Key]:
        """Its values are the agents', so if only one group has a mask, that is theirs."""
        if named := super()._mask_groups(data):
            return named
        groups = agents_groups(data)
        return groups if len(groups) == 1 else []

    def _steps(self, batch: Reading, next_value: Tensor, value: Tensor | None = None) -> Steps:
        ndim, dims = next_value.ndim, batch.data.batch_dims
        if batch.seams is not None and not -ndim < self.agent_dim < 0:
            raise refuse_to_skip("agent_dim", self.agent_dim)
        reward = require(batch.data, batch.key("reward"), "reward")
        is_elsewhere = self.agent_dim % ndim != (dims if batch.is_team else ndim - 2)
        if is_elsewhere and (batch.is_team or reward.ndim < ndim):
            raise ValueError(
                f"`cooperative` needs the agents right after the batch size, as does a team's "
                f"reward. That is "
                f"{list(batch.data.shape)}; found agent_dim={self.agent_dim} for values of shape "
                f"{tuple(next_value.shape)}."
            )
        return super()._steps(batch, next_value, value)

    def _pooled(self, advantage: Tensor) -> Dims:
        return [dim for dim in range(advantage.ndim) if dim != self.agent_dim % advantage.ndim]


def _without_resets(steps: Steps, value: Tensor) -> Steps:
    """The next observation is another episode's, so a truncated step's own value stands in."""
    batch = steps.batch
    if (truncated := batch.truncated) is None:
        truncated = require(batch.data, batch.key("truncated"), "truncated", "Add it.")
    own = steps.of_the_team(Mask(pad_right(truncated.clone(), value.ndim)).clear(value))
    going_on = batch.valid.within(~batch.done)
    going_on = going_on.of_steps(batch.data) if steps.is_shared else going_on
    return steps._replace(
        reward=steps.reward + steps.gamma * own, next_value=going_on.clear(steps.next_value)
    )
