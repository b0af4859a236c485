"""A batch that has an entry for each of the reader's rules: no wait, one graph, any device."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase

import torchrl_safe as safe
from support import NAN, close
from watching import no_synchronisation

T, F = True, False
pytestmark = pytest.mark.usefixtures("device")


def two_episodes():
    """A collector's steps. The second agent dies in the first, which makes it change the ids."""
    alive = torch.tensor([[T, T], [T, F], [T, F], [T, T], [F, F]])
    over = torch.tensor([F, F, T, F, F])[:, None]
    stays = torch.tensor([[T, F], [T, F], [F, F], [T, T], [F, F]])
    seen = torch.arange(6.0)[:, None, None].expand(6, 2, 1)

    def agents(observation, mask, **more):
        observation = observation.masked_fill(~mask[..., None], NAN)
        return TensorDict(
            observation=observation, mask=mask, done=~mask[..., None], **more, batch_size=(5, 2)
        )

    later = {"agents": agents(seen[1:], stays, terminated=~stays[..., None])}
    later |= {"done": over, "terminated": over, "reward": torch.ones(5, 1)}
    collector = {"traj_ids": torch.arange(5), "mask": torch.tensor([T, T, T, T, F])}
    entries = {"agents": agents(seen[:-1], alive), "next": later, "collector": collector}
    return TensorDict(entries | {"is_init": over.roll(1, 0)}, [5])


class Counter(TensorDictModuleBase):
    """A memory without an RNN kernel. Its value is the number of steps that it has seen."""

    recurrent_mode = True
    in_keys = [("agents", "observation"), "count", "is_init"]  # noqa: RUF012
    out_keys = [("agents", "state_value"), ("next", "count")]  # noqa: RUF012

    def forward(self, data):
        stored, counts = data.get("count", torch.zeros(data.shape)), []
        for t in range(data.shape[-1]):
            starts = data["is_init"][..., t, 0] | (t == 0)
            counts.append(1 + torch.where(starts, stored[..., t], counts[-1] if t else 0))
        counts = torch.stack(counts, -1)
        value = counts[..., None, None] + 0 * data["agents", "observation"]
        return data.set(("agents", "state_value"), value).set(("next", "count"), counts)


def gae(critic=None, lmbda=1.0):
    estimator = safe.GAE(gamma=1.0, lmbda=lmbda, value_network=critic)
    estimator.set_keys(value=("agents", "state_value"))
    return estimator


def with_values_of_0(data):
    for step in (data, data["next"]):
        step["agents", "state_value"] = 0 * step["agents", "observation"]
    return data


RETURNS = [[3, 3], [2, 0], [1, 0], [1, 1], [0, 0]]


def test_nothing_waits_for_the_device(device):
    data, estimator = with_values_of_0(two_episodes()), gae().to(device)
    with no_synchronisation(device):
        found = estimator(data)["value_target"]
    close(found[..., 0], RETURNS)


def test_it_compiles_whole(pytestconfig):
    compiled = torch.compile(gae(), fullgraph=True, backend=pytestconfig.getoption("backend"))
    close(compiled(with_values_of_0(two_episodes()))["value_target"][..., 0], RETURNS)


def test_a_memory_restarts_at_the_episodes_end_alone_and_is_unrolled():
    data = gae(Counter(), lmbda=0.0)(two_episodes())
    close(data["agents", "state_value"][:, 0, 0], [1, 2, 3, 1, 0])
    close(data["value_target"][:, 0, 0], [1 + 2, 1 + 3, 1, 1 + 2, 0])
