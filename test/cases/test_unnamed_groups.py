"""Values for each agent that lie outside the agents' group."""

import pytest
import torch
from tensordict import TensorDict

import torchrl_safe as safe
from support import NAN, close, since

OPTIONS = {"gamma": 1.0, "lmbda": 1.0, "value_network": None}


def one_dies():
    alive = torch.tensor([[True, True], [True, False]])
    value = torch.zeros(2, 2, 1).masked_fill(~alive[..., None], NAN)
    later = {"reward": torch.ones(2, 1), "done": torch.tensor([[False], [True]])}
    agents = TensorDict(mask=alive, batch_size=(2, 2))
    later["state_value"] = value.roll(-1, 0)
    return TensorDict(agents=agents, state_value=value, next=later, batch_size=2)


def test_gae_asks_whether_the_groups_mask_is_theirs():
    with pytest.raises(ValueError, match=r"loss_mask_key=\('agents', 'mask'\)"):
        safe.GAE(**OPTIONS)(one_dies())


@since(13)
def test_multi_agent_gae_reads_the_only_groups_mask():
    close(safe.MultiAgentGAE(**OPTIONS)(one_dies())["advantage"][..., 0], [[2, 2], [1, 0]])
