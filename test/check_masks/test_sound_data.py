"""Sound data gives no finding, in any layout, at any size, with anything in its padding."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors.utils import split_trajectories

import torchrl_safe as safe
from builders.collected import (
    ALIVE,
    board_game,
    dqn,
    first_player,
    foraging,
    frozen_lake,
    joined,
    near_sighted_foraging,
    padded,
    ppo,
    sample,
    slices,
    taxi,
    tokens,
    zombies,
)
from support import IS_OLD, MASK, NAN, stock
from torchrl_safe.testing import check_masks

AGENTS = ("agents",)
SIZES = (1, 4, 30, 200, 1000)


def hidden_taxi(seed):
    """It sees only where it is, while its mask depends on the passenger too."""
    batch = taxi(seed).clone()
    for state in (batch, batch["next"]):
        state["observation"] //= 20
    return batch


def blind_taxi(seed):
    batch = taxi(seed).clone()
    for state in (batch, batch["next"]):
        state["observation"].zero_()
    return batch


TASKS = {
    "Taxi": (taxi, ppo),
    "Taxi, partly seen": (hidden_taxi, dqn),
    "Taxi, unseen": (blind_taxi, dqn),
    "Taxi in n steps": (lambda s: safe.MultiStep(0.9, 3)(hidden_taxi(s)), lambda: dqn(gamma=0.9)),
    "FrozenLake": (frozen_lake, lambda: dqn(mask=None)),
    "Foraging": (foraging, lambda: ppo(safe if IS_OLD else stock, AGENTS)),
    "Foraging, partly seen": (near_sighted_foraging, lambda: ppo(safe, AGENTS)),
    "tic-tac-toe": (board_game, lambda: None),
    "tic-tac-toe, own turns": (first_player, lambda: ppo(safe, ("player_1",))),
    "zombies": (zombies, lambda: dqn(safe, AGENTS, None, loss_mask_key=ALIVE)),
}


def window(rollout, size):
    length = -(-size // rollout.shape[:-1].numel())
    start = torch.randint(max(rollout.shape[-1] - length, 0) + 1, ())
    return rollout[..., start : start + length]


def real(rollout):
    return rollout[rollout[MASK]] if MASK in rollout.keys(True) else rollout


LAYOUTS = {
    "rollout": window,
    "padded episodes": lambda x, size: padded(window(real(x), size)),
    "slices": lambda x, size: slices(real(x), size),
    "shuffled": sample,
    "shuffled with padding": lambda x, size: sample(padded(real(x)), size),
}
if not IS_OLD:
    LAYOUTS["padded slices"] = lambda x, size: slices(real(x), size, pad_output=True)


FILLS = {
    "as it is": lambda x: x,
    "zeros": torch.zeros_like,
    "poison": lambda x: torch.full_like(x, NAN if x.is_floating_point() else -100),
    "noise": lambda x: torch.randint(3, x.shape).to(x.dtype),
    "other steps": lambda x: x[torch.randperm(len(x))].flip(min(1, x.ndim - 1)),
}


def filled(batch, fill):
    """Every entry but the masks themselves, wherever those say that nothing counts."""
    batch = batch.clone()
    for mask_key, home in ((ALIVE, "agents"), (MASK, None)):
        keep = batch.get(mask_key, None)
        for key, x in list(batch.items(True, True)) if keep is not None else ():
            if key != mask_key and (home is None or home in key):
                batch[key] = x.where(
                    keep.reshape(keep.shape + (1,) * (x.ndim - keep.ndim)), fill(x)
                )
    return batch


def sound_batches(task, seed):
    """Each layout at each size. The fills, and a loss or none, take turns."""
    rollout, loss = TASKS[task][0](seed), TASKS[task][1]()
    torch.manual_seed(seed)
    for layout, arrange in LAYOUTS.items():
        for size in SIZES:
            fill = list(FILLS)[torch.randint(len(FILLS), ())]
            batch = filled(arrange(rollout, size), FILLS[fill])
            yield f"{layout}, {size}, {fill}", batch, loss if torch.rand(()) < 0.7 else None


@pytest.mark.parametrize("task", TASKS)
def test_sound_steps(task):
    for name, batch, loss in sound_batches(task, 0):
        report = check_masks(batch, loss)
        assert not report.findings, f"{name}\n{report}"


@pytest.mark.parametrize("fill", FILLS)
def test_sound_tokens(fill):
    for seed, rows in enumerate(SIZES):
        batch = tokens(seed, rows).clone()
        for key in ("tokens", "old_log_prob"):
            batch[key] = batch[key].where(batch["mask"], FILLS[fill](batch[key]))
        by_token = batch.exclude("advantage").auto_batch_size_()
        for data, loss in ((batch, safe.TokenPPOLoss()), (batch, None), (by_token, None)):
            assert not check_masks(data, loss).findings


def with_entries(batch, entries):
    return batch.clone().update(entries)


def dead_are_nan(mask_key):
    batch = zombies().clone()
    batch["agents", "observation"][~batch[ALIVE]] = NAN
    return batch.exclude(("next", *ALIVE)).rename_key_(ALIVE, mask_key)


def death_told_by_the_following_step():
    batch, loss = zombies().exclude(("next", *ALIVE)).clone(), dqn(safe, AGENTS, None)
    batch["next", "agents", "observation"][:-1][~batch[ALIVE][1:]] = NAN
    for name in ("done", "terminated"):
        batch["next", "agents", name] = batch["next", name][:, None].expand(-1, 4, 1)
    loss.loss_mask_key = ALIVE
    loss.set_keys(value=("agents", "chosen_action_value"))
    loss.make_value_estimator(cooperative=True)
    return batch[None], loss


def always_forbidden():
    batch = taxi().clone()
    for state in (batch, batch["next"]):
        state["action_mask"] = torch.arange(7).expand(1000, 7) < 6
    return batch


def weighted_by(key):
    loss = safe.TokenPPOLoss()
    loss.set_keys(objective_weight=key)
    return with_entries(tokens(), {key: torch.rand(64, 24) < 0.5}), loss


def read_by_the_critic(key, size):
    critic = TensorDictModule(torch.nn.Linear(1, 1), ["observation", key], ["state_value"])
    loss = safe.ClipPPOLoss(ppo().actor_network, critic)
    return with_entries(taxi(), {key: torch.rand(1000, size) < 0.7}), loss


OTHER_LAYOUTS = {
    "unmarked slices, for a one-step target": lambda: (joined(taxi(), 200), dqn()),
    "a collector's ids after a death, which our losses mend": lambda: (
        zombies(0, True),
        dqn(safe, AGENTS, None),
    ),
    "a split rollout's own mask": lambda: (split_trajectories(taxi().exclude("collector")), ppo()),
    "a team's reward after a death": lambda: (
        with_entries(zombies(), {("next", "reward"): torch.rand(140, 1)}),
        safe.GAE(gamma=0.9, lmbda=0.9, value_network=None, loss_mask_key=ALIVE),
    ),
    "an action that a task always forbids": lambda: (always_forbidden(), ppo()),
    "an agents' mask at the root": lambda: (dead_are_nan("alive"), None),
    "an agents' mask as the collector's": lambda: (dead_are_nan(MASK), dqn(safe, AGENTS, None)),
    "a death under cooperative": death_told_by_the_following_step,
    "whom each agent sees": lambda: (
        with_entries(zombies(), {("agents", "other_agents_mask"): torch.rand(140, 4, 3) < 0.7}),
        None,
    ),
    "a token mask before its shift": lambda: (
        with_entries(tokens(), {"assistant_mask": torch.rand(64, 25) < 0.7}),
        safe.TokenPPOLoss(),
    ),
    "prompts as wide as the answers": lambda: (
        with_entries(tokens(), {"prompt_attention_mask": ~tokens()["mask"]}),
        safe.TokenPPOLoss(),
    ),
    "a filter on the objective": lambda: weighted_by("entropy_mask"),
    "units that a network reads": lambda: read_by_the_critic("agent_mask", 4),
    "a flag that a network reads": lambda: read_by_the_critic("target_mask", 1),
    "rare dtypes": lambda: (
        with_entries(
            taxi(),
            {
                "action": taxi()["action"].to(torch.uint16),
                "action_mask": taxi()["action_mask"].to(torch.uint32),
                "advantage": torch.ones(1000, 1).to(torch.float8_e4m3fn),
            },
        ),
        None,
    ),
}


@pytest.mark.parametrize("name", OTHER_LAYOUTS)
def test_other_sound_layouts(name):
    report = check_masks(*OTHER_LAYOUTS[name]())
    assert not report.findings, report
