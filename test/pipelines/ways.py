"""How a batch gets from its source to a loss, by TorchRL's own tools and their defaults."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torchrl.collectors.utils import split_trajectories
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

import torchrl_safe as safe

GAMMA, LMBDA = 0.9, 0.8
SLICE, SLICES, N_STEPS = 3, 12, 3


@dataclass(frozen=True)
class Way:
    """The arguments of `played`, what is then done to the batch, and what that makes of it."""

    copies: int | None = None
    collector: tuple | None = None
    then: Callable = lambda data, source: data
    is_sliced: bool = False  # into slices of SLICE steps, laid end to end
    is_shuffled: bool = False
    n_steps: int = 1
    since: int = 11  # the TorchRL that has it


def _sampled(data, size, sampler=None):
    torch.manual_seed(0)
    storage = LazyTensorStorage(data.numel())
    buffer = TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=size)
    buffer.extend(data)
    return buffer.sample()


def _slices(**options):
    def sample(data, source):
        sampler = SliceSampler(slice_len=SLICE, end_key=("next", "done"), **options)
        return _sampled(data, SLICE * SLICES, sampler)

    return sample


def _permuted(data, source):
    return data[torch.randperm(len(data), generator=torch.Generator().manual_seed(0))]


def _multi_step(data, source):
    keys = source.keys
    return safe.MultiStep(GAMMA, N_STEPS, reward_keys=[keys["reward"]], done_key=keys["done"])(data)


WAYS = {
    "rollout": Way(),
    "collector": Way(collector=()),
    "collector_of_two": Way(2, ()),
    "flattened": Way(2, (), lambda data, _: data.reshape(-1)),
    # Under done_on_any=False this makes a row of each step after a death. Each then bootstraps.
    "split_trajs": Way(2, (("split_trajs", True),)),
    "split_trajectories": Way(then=lambda data, _: split_trajectories(data)),
    "slices": Way(then=_slices(), is_sliced=True),
    "padded_slices": Way(
        then=_slices(strict_length=False, pad_output=True), is_sliced=True, since=13
    ),
    "replay_sample": Way(None, (), lambda data, _: _sampled(data, 32), is_shuffled=True),
    "permuted_rollout": Way(then=_permuted, is_shuffled=True),
    "multi_step": Way(2, (), _multi_step, n_steps=N_STEPS),
}
