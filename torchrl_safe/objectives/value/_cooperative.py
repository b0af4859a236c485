"""The option `cooperative`: whether an agent's return ends with it, or with its team."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tensordict import TensorDictBase
from torch import Tensor

from ...data._alignment import pad_right
from ...data._keys import path
from ...data._teams import at_following_step, at_next_state, is_over, shared, survivors, whole_team
from .._shared.rules import warn_once

if TYPE_CHECKING:
    from ._masked_estimator import Steps


def team_steps(estimator: Any, steps: Steps, data: TensorDictBase, value: Tensor | None) -> Steps:
    """Under `cooperative`, steps that go on for each agent until the team's episode ends."""
    reward, next_value, done, gamma, time_dim, valid = steps
    keys, dims = estimator.tensor_keys, data.batch_dims
    if valid.team is None:
        if valid.is_per_agent(data) and data.get(path("next", keys.reward)).ndim < reward.ndim:
            warn_unless_chosen(estimator)
        return steps
    if (dim := getattr(estimator, "agent_dim", dims)) % reward.ndim != dims:
        raise ValueError(
            f"`cooperative` needs the agents right after the batch size, {list(data.shape)}; "
            f"found agent_dim={dim} for values of shape {tuple(reward.shape)}."
        )
    valid = replace(valid, team=valid.team.along(time_dim))
    there = survivors(valid, data, keys)
    if value is not None and (later := at_following_step(valid, data, keys)) is not None:
        # One who comes back has no next value, but has a value at the following step.
        assert valid.keep is not None and there.keep is not None
        is_back = pad_right(later & ~valid.keep, there.keep.ndim)
        next_value = replace(valid, keep=is_back).clear(
            at_next_state(value, valid, data), next_value
        )
        there = replace(there, keep=there.keep | is_back)
    return steps._replace(
        reward=shared(reward, valid, data),
        next_value=shared(there.clear(next_value), there, data),
        done=pad_right(is_over(valid, data, keys), done.ndim).expand_as(done),
        gamma=shared(gamma, valid, data) if gamma.ndim > dims else gamma,
        valid=whole_team(valid, data),
    )


def warn_unless_chosen(estimator: Any) -> None:
    if estimator.cooperative is None:
        warn_once(
            estimator,
            "cooperative",
            "The agents share a reward, but each one's return ends at its death, so none is "
            "credited with what the team gets afterwards. Give the estimator, make_value_estimator "
            "or the BenchMARL config cooperative=True if they win or lose together, or else False.",
        )
