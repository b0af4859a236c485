"""A batch's transitions as plain tensors, over which a recursion can run."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..functional._mask import widen
from ..masking._entries import require
from ..masking._reading import Reading
from ..masking._teams import UNEVEN_SUMS, UNLIKE_REWARDS, shared, teams_own
from ..masking._validity import either, pad_right, with_ndim


class Steps(NamedTuple):
    """Transitions in which nothing masked is left. All broadcast to the values, `[..., 1]`."""

    reward: Tensor
    next_value: Tensor  # 0 where nothing bootstraps
    gamma: Tensor
    batch: Reading
    is_shared: bool  # whether the sums run on for the absent, as the team's do

    @staticmethod
    def of(batch: Reading, gamma: Tensor, next_value: Tensor, value: Tensor | None = None) -> Steps:
        """Read the rewards, and keep the next values that count.

        Args:
            batch: The transitions.
            gamma: The discount of one step.
            next_value: `[*batch, 1]`, or `[*batch, agents, 1]`.
            value: The current values, from which one who comes back has its next value.
        """
        data, dims, next_value = batch.data, batch.data.batch_dims, widen(next_value)
        reward = _for_each_agent(
            widen(require(data, batch.key("reward"), "reward")), next_value, dims
        )
        if batch.lengths is not None:
            gamma = batch.discount(gamma, next_value.ndim).to(next_value.dtype)
            if gamma.shape[dims:].numel() > next_value.shape[dims:].numel():
                raise ValueError(UNEVEN_SUMS)
        there, has_agents = batch.bootstraps, next_value.ndim > dims + 1
        if not (has_agents and batch.is_team):
            is_shared = not has_agents and batch.is_team
            return Steps(
                batch.valid.clear(reward), there.clear(next_value), gamma, batch, is_shared
            )

        if value is not None and (later := batch.at_following_step) is not None:
            alive = batch.valid.spread_over(data)
            is_back, has_left = later & ~alive, alive & ~later
            next_value = there.keeping(is_back).clear(batch.at_next_state(value), next_value)
            # One who was truncated alone has no value at that step to cancel its next one.
            there = there.keeping(either(is_back, there.within(~has_left).keep))
        if batch.lengths is not None:
            teams_own(with_ndim(batch.lengths, next_value.ndim).float(), batch, UNEVEN_SUMS)
            gamma = shared(gamma, batch.valid, data) if gamma.shape[dims] > 1 else gamma
        reward = teams_own(reward, batch, UNLIKE_REWARDS)
        return Steps(reward, shared(there.clear(next_value), there, data), gamma, batch, True)

    def ends(self) -> Tensor:
        """Where a sum over the steps stops."""
        ends = self.batch.team_ends if self.is_shared else self.batch.ends
        if ends.shape != self.next_value.shape[: ends.ndim]:  # a value that the agents share
            ends = self.batch.team_ends
        return pad_right(ends, self.next_value.ndim)

    def of_the_team(self, x: Tensor) -> Tensor:
        """`x`, in which under a shared return an absent agent has the mean of the others."""
        return shared(x, self.batch.valid, self.batch.data) if self.is_shared else x


def _for_each_agent(reward: Tensor, value: Tensor, dims: int) -> Tensor:
    """`reward`, lined up with `value`. The team's, `[*batch, 1]`, is each agent's."""
    if reward.shape == value.shape:
        return reward
    spread = reward.unsqueeze(-2) if dims < reward.ndim == value.ndim - 1 else reward
    if spread.ndim > dims + 1 and spread.shape == (*value.shape[:-2], 1, value.shape[-1]):
        return spread
    raise ValueError(
        f"`reward` must have the shape of the values, {tuple(value.shape)}, or that without the "
        f"agents' dimension; found {tuple(reward.shape)}."
    )
