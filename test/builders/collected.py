"""Batches from TorchRL's own collectors and wrappers, with the losses that would train on them."""

import copy
import functools
import warnings

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.butterfly.knights_archers_zombies import knights_archers_zombies
from pettingzoo.classic.tictactoe import tictactoe
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch import nn
from torch.distributions import Categorical
from torchrl.collectors import Collector
from torchrl.collectors.utils import split_trajectories
from torchrl.data import (
    Binary,
    LazyTensorStorage,
    RandomSampler,
    SliceSampler,
    TensorDictReplayBuffer,
)
from torchrl.envs import GymWrapper, MarlGroupMapType, PettingZooWrapper, default_info_dict_reader

import torchrl_safe as safe
from builders.networks import masked_actor, reads, sampler
from shared.games import foraging_env

TRAJECTORY, ALIVE = ("collector", "traj_ids"), ("agents", "mask")


def collect(env, policy, frames, seed, **options):
    torch.manual_seed(seed)
    env.set_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sizes = {"frames_per_batch": frames, "total_frames": frames}
        return next(iter(Collector(env, policy, trust_policy=True, **sizes, **options)))


def legal_moves(*groups):
    def play(state):
        for group in groups or [()]:
            mask = state[(*group, "action_mask")]
            state[(*group, "action")] = (torch.rand(mask.shape) + (mask != 0)).argmax(-1)
        return state

    return play


class Reporting(gymnasium.Wrapper):
    """Episodes of 8 to 40 steps. It reports what `report` picks from the episode's true masks."""

    def __init__(self, name, report):
        super().__init__(gymnasium.make(name))
        self.report = report

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        self.masks, self.length = [], self.np_random.integers(8, 41)
        return observation, self.told(info)

    def step(self, action):
        observation, reward, terminated, _, info = self.env.step(int(action))
        return observation, reward, terminated, len(self.masks) >= self.length, self.told(info)

    def told(self, info):
        self.masks.append(info.get("action_mask"))
        return {"action_mask": self.report(self.masks)} if "action_mask" in info else {}


@functools.cache
def taxi(seed=0, report=lambda masks: masks[-1], frames=1000, **options):
    env = GymWrapper(Reporting("Taxi-v4", report), categorical_action_encoding=True)
    spec = {"action_mask": Binary(6, dtype=torch.int8)}
    env = env.set_info_dict_reader(default_info_dict_reader(["action_mask"], spec=spec))
    return collect(env, legal_moves(), frames, seed, **options)


@functools.cache
def frozen_lake(seed=0):
    """Its first state, its first action and most rewards are 0, so real steps look blank."""
    env = GymWrapper(Reporting("FrozenLake-v1", None), categorical_action_encoding=True)
    return collect(env, None, 400, seed)


@functools.cache
def foraging(seed=0, name="Foraging-5x5-2p-1f-v3"):
    return collect(foraging_env(name, 8, seed), legal_moves(("agents",)), 800, seed)


def near_sighted_foraging(seed=0):
    """An agent does not see all that its mask depends on."""
    return foraging(seed, "Foraging-2s-8x8-2p-2f-v3")


def wrapped(game, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return PettingZooWrapper(game, use_mask=True, categorical_actions=True, **options)


@functools.cache
def board_game(seed=0):
    players = legal_moves(("player_1",), ("player_2",))
    return collect(wrapped(tictactoe.env()), players, 200, seed)


def first_player(seed=0):
    keys = {f"{name}_key": ("player_1", name) for name in ("reward", "done", "terminated")}
    return safe.own_turns(board_game(seed), ("player_1", "mask"), **keys)


@functools.cache
def zombies(seed=0, as_collected=False, done_on_any=False):
    """Two of the four agents back off the field, and die. A collector's ids then fall apart."""
    game = knights_archers_zombies.parallel_env(
        max_cycles=14, max_zombies=1, max_arrows=1, line_death=True
    )
    env = wrapped(game, done_on_any=done_on_any, group_map=MarlGroupMapType.ALL_IN_ONE_GROUP)

    def reckless(state):
        action = torch.randint(2, 6, (4,))
        action[::2] = 1
        return state.set(("agents", "action"), action)

    batch = collect(env, reckless, 140, seed)
    ends = batch["next", "done"].flatten()
    return batch if as_collected else batch.set(TRAJECTORY, ends.cumsum(0) - ends.long())


class Doors(ParallelEnv):
    """Two agents, for each of which one door of three is shut. It is truncated after five steps."""

    possible_agents = ("agent_0", "agent_1")
    SEEN = spaces.Dict(observation=spaces.Box(0, 1, (3,)), action_mask=spaces.MultiBinary(3))

    def observation_space(self, agent):
        return copy.deepcopy(self.SEEN)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return self.look(), self.each({})

    def step(self, actions):
        self.steps += 1
        is_over = self.steps == 5
        self.agents = [] if is_over else self.agents
        return self.look(), self.each(0.0), self.each(False), self.each(is_over), self.each({})

    def look(self):
        masks = {agent: (torch.randperm(3) > 0).numpy() for agent in self.possible_agents}
        return {
            agent: {"observation": mask.astype(np.float32), "action_mask": mask.astype(np.int8)}
            for agent, mask in masks.items()
        }

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)


def doors(seed=0):
    return collect(wrapped(Doors()), legal_moves(("agent",)), 40, seed)


@functools.cache
def tokens(seed=0, rows=64):
    """Prompts padded on the left, and responses on the right, as a sampler returns them."""
    torch.manual_seed(seed)
    places, start, end = (
        torch.arange(24),
        torch.randint(6, (rows, 1)),
        torch.randint(9, 25, (rows, 1)),
    )
    attention, mask = (places >= start) & (places < end), (places >= 8) & (places < end)
    return TensorDict(
        tokens=torch.randint(1, 50, (rows, 24)) * attention,
        attention_mask=attention.long(),
        prompt_mask=attention & ~mask,
        mask=mask,
        old_log_prob=-torch.rand(rows, 24) * attention,
        advantage=torch.randn(rows, 1),
        batch_size=rows,
    )


def padded(rollout):
    return split_trajectories(rollout.clone(), prefix="collector")


def joined(rollout, size):
    """Slices of five steps, with nothing to tell one from the next."""
    steps = rollout.flatten().exclude(TRAJECTORY)
    return torch.cat([steps[at : at + 5] for at in torch.randint(len(steps), (1 + size // 5,))])


def sample(rollout, size, kind=RandomSampler, **options):
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(rollout.numel()), sampler=kind(**options), batch_size=size
    )
    buffer.extend(rollout.flatten())
    return buffer.sample()


def slices(rollout, size, **options):
    options = {"slice_len": 4, "traj_key": TRAJECTORY, "strict_length": False} | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sample(rollout, 4 * -(-size // 4), SliceSampler, **options)


def ppo(library=safe, group=(), is_masked=True, **options):
    """`check_masks` runs no network, so their sizes do not matter."""
    observation = (*group, "observation")
    actor = masked_actor(library, group=group)
    if not is_masked:
        logits = reads(nn.Linear(1, 1), observation, "logits")
        actor = sampler(logits, Categorical, ["logits"], out_keys=[(*group, "action")])
    return library.ClipPPOLoss(actor, reads(nn.Linear(1, 1), observation, "state_value"), **options)


def dqn(library=safe, group=(), mask="action_mask", gamma=None, **options):
    action, values, chosen = (
        (*group, x) for x in ("action", "action_value", "chosen_action_value")
    )
    key = mask and (*group, mask)
    network = TensorDictSequential(
        reads(nn.Linear(1, 1), (*group, "observation"), values),
        library.QValueModule(
            "categorical", values, action_mask_key=key, out_keys=[action, values, chosen]
        ),
    )
    loss = library.DQNLoss(network, action_space="categorical", **options)
    if group:
        loss.set_keys(action=action, **{x: (*group, x) for x in ("reward", "done", "terminated")})
    if gamma:
        loss.make_value_estimator(gamma=gamma)
    return loss
