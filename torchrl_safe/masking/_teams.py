"""The return that a team shares. The agents lie along the first dimension after the batch's."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..functional._checks import assert_async
from ..functional._mask import Mask
from ._reading import STEPS, Reading
from ._validity import Validity

UNLIKE_REWARDS = (
    "`cooperative=True` needs one reward for the team, but those of the living agents differ, so "
    "an agent could gain by dying. Give PettingZooBatch `team_reward='sum'`, or sum by hand: "
    "masked_sum(reward, mask.unsqueeze(-1), -2). If each plays for itself, pass cooperative=False."
)
UNEVEN_SUMS = (
    f"A team's return needs one {STEPS!r} for the team, but the agents' differ, as when a sum "
    "stops at a death. Give MultiStep the team's reward first, and its `done`."
)


def shared(x: Tensor, there: Validity, data: TensorDictBase) -> Tensor:
    """`x`, `[*batch, agents, ...]`, in which the absent have the mean of those `there`, or 0."""
    if not there.is_per_agent(data) or x.ndim <= data.batch_dims:
        return there.clear(x)
    return there.clear(x, there.on_this_rank(x).mean(x, data.batch_dims, keepdim=True))


def teams_own(x: Tensor, batch: Reading, complaint: str) -> Tensor:
    """The one value of which the living agents hold copies in `x`, for each agent.

    Copies that differ are refused with `complaint`. A NaN among them is passed on.
    """
    dims, living = batch.data.batch_dims, Mask(batch.valid.keep_for(x))
    if x.ndim <= dims + 1 or x.shape[dims] == 1:
        return living.clear(x)
    top = living.max(x, dims, keepdim=True)
    assert_async(living.clear(torch.isclose(x, top) | top.isnan(), True), complaint)
    return shared(x, batch.valid, batch.data)
