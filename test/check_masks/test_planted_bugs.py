"""Each bug, planted as a user would make it, is named by its cause in at most three findings."""

import re

import pytest
import torch

import torchrl_safe as safe
from builders.collected import (
    ALIVE,
    TRAJECTORY,
    board_game,
    doors,
    dqn,
    foraging,
    joined,
    padded,
    ppo,
    sample,
    slices,
    taxi,
    tokens,
    zombies,
)
from support import MASK, NAN, stock
from torchrl_safe.envs import GymBatch
from torchrl_safe.testing import check_masks

LEGAL, AGENTS = "action_mask", ("agents",)
NEXT_LEGAL, TEAM_LEGAL, NEXT_DONE = ("next", LEGAL), ("agents", LEGAL), ("next", "done")


def changed(batch, key, change):
    """A copy, with `change` applied to the entry and to its counterpart under "next"."""
    batch = batch.clone()
    for holder in (batch, batch.get("next", {})):
        if holder.get(key, None) is not None:
            holder[key] = change(holder[key])
    return batch


def copied(batch, key, source):
    return batch.clone().set(key, batch[source].reshape(batch[key].shape))


def spoiled(batch, key, where):
    batch = batch.clone()
    batch[key][where] = NAN
    return batch


def late(masks):
    return masks[-2:][0]


def at_reset(masks):
    return masks[0]


def now_and_then(masks):
    return masks[(len(masks) - 1) // 3 * 3]


def uniform(batch, key, actions):
    return batch.clone().set(key, torch.randint_like(batch[key], actions))


def one_hot(batch):
    return changed(batch, "action", lambda x: torch.nn.functional.one_hot(x, 6))


def inverse_of_done(batch):
    return batch.clone().set(MASK, ~batch["next", "done"][..., 0])


def equal_rewards(batch):
    shared = torch.rand(*batch.shape, 1, 1).expand_as(batch["next", "agents", "reward"])
    return batch.clone().set(("next", "agents", "reward"), shared)


def blank_dead(rollout):
    batch = rollout.exclude(("agents", "done"), ("agents", "terminated")).clone()
    for name in ("observation", "action", "reward"):
        for state in (batch, batch["next"]):
            if name in state["agents"]:
                state["agents", name][~rollout[ALIVE]] = 0
    return batch


def invert(x):
    return x == 0


def additive(x):
    return torch.where(x != 0, 0, -torch.inf)


def shift(steps):
    return lambda x: x.roll(steps, -1).index_fill(-1, torch.tensor(min(steps, 0)), False)


def team_dqn(**options):
    return dqn(group=AGENTS, mask=None, **options)


# The batch and the loss, the entry at fault, and the words for the cause.
BUGS = {
    "inverted action mask": (lambda s: (changed(taxi(s), LEGAL, invert), ppo()), LEGAL, "inverted"),
    "inverted, in a replay sample of one-hot actions": (
        lambda s: (one_hot(sample(changed(taxi(s), LEGAL, invert), 32)), None),
        LEGAL,
        "inverted",
    ),
    "inverted, for a team": (
        lambda s: (changed(foraging(s), TEAM_LEGAL, invert), ppo(stock, AGENTS)),
        TEAM_LEGAL,
        "inverted",
    ),
    "additive action mask": (
        lambda s: (changed(taxi(s), LEGAL, additive), None),
        LEGAL,
        "additive",
    ),
    "action mask stored a step early": (
        lambda s: (copied(taxi(s), LEGAL, NEXT_LEGAL), ppo()),
        LEGAL,
        "a step off, as the mask from after the move",
    ),
    "action mask stored a step late": (
        lambda s: (changed(taxi(s), LEGAL, lambda x: x.roll(1, 0)), dqn()),
        LEGAL,
        "a step off, for the following",
    ),
    "random warm-up frames": (
        lambda s: (taxi(s, frames=50, init_random_frames=50), dqn()),
        LEGAL,
        "init_random_frames",
    ),
    "a policy without the mask": (
        lambda s: (uniform(foraging(s), ("agents", "action"), 6), ppo(safe, AGENTS, False)),
        TEAM_LEGAL,
        "policy never got the mask",
    ),
    "Q-values without the mask": (
        lambda s: (taxi(s), dqn(stock, mask=None)),
        LEGAL,
        "action_mask_key",
    ),
    "next mask copied": (
        lambda s: (copied(taxi(s), NEXT_LEGAL, LEGAL), dqn()),
        NEXT_LEGAL,
        "copied",
    ),
    "next mask copied, in slices": (
        lambda s: (slices(copied(foraging(s), ("next", TEAM_LEGAL), TEAM_LEGAL), 256), None),
        ("next", *TEAM_LEGAL),
        "copied",
    ),
    "next mask copied, in a replay sample": (
        lambda s: (sample(copied(taxi(s), NEXT_LEGAL, LEGAL), 256), dqn()),
        LEGAL,
        "copied to 'next'",
    ),
    "the environment's mask is late": (lambda s: (taxi(s, late), ppo()), LEGAL, "a step late"),
    "the environment's mask is stale": (lambda s: (taxi(s, now_and_then), None), LEGAL, "stale"),
    "a mask set at reset": (lambda s: (padded(taxi(s, at_reset)), ppo()), LEGAL, "at reset only"),
    "PettingZoo's mask after a truncation": (
        lambda s: (doors(s), None),
        ("next", "agent", LEGAL),
        "PettingZoo wrapper.*PettingZooBatch",
    ),
    "padding mask under a name that could mean either": (
        lambda s: (padded(taxi(s)).rename_key_(MASK, "padding_mask"), ppo()),
        "padding_mask",
        "nothing reads it",
    ),
    "action mask under an unusual name": (
        lambda s: (taxi(s).clone().rename_key_(LEGAL, "mask"), dqn(mask=None)),
        "mask",
        "does not read it.*action_mask_key",
    ),
    "padding under TorchRL's estimator": (
        lambda s: (padded(taxi(s)), stock.GAE(gamma=0.9, lmbda=0.9, value_network=None)),
        MASK,
        "GAE does not read it",
    ),
    "padding mask dropped": (lambda s: (padded(taxi(s)).exclude(MASK), ppo()), MASK, "is missing"),
    "padding mask dropped by a buffer": (
        lambda s: (sample(padded(taxi(s)).exclude(MASK), 64), None),
        MASK,
        "is missing",
    ),
    "inverted padding mask": (
        lambda s: (changed(padded(taxi(s)), MASK, invert), ppo()),
        MASK,
        "inverted",
    ),
    "inverted, with no padding": (
        lambda s: (taxi(s).clone().set(MASK, torch.zeros(1000)), ppo()),
        MASK,
        "inverted",
    ),
    "padding mask a step late": (
        lambda s: (changed(padded(taxi(s)), MASK, shift(1)), ppo()),
        MASK,
        "a step off",
    ),
    "padding mask a step early": (
        lambda s: (changed(padded(taxi(s)), MASK, shift(-1)), ppo()),
        MASK,
        "a step early",
    ),
    "done as a padding mask": (lambda s: (inverse_of_done(taxi(s)), None), MASK, "a step early"),
    "NaN in an observation": (
        lambda s: (spoiled(foraging(s), ("agents", "observation"), (3, 7)), ppo(safe, AGENTS)),
        ("agents", "observation"),
        r"NaN or infinite at 2 positions, first at \[3, 7, 0\]",
    ),
    "NaN in a reward": (
        lambda s: (spoiled(taxi(s), ("next", "reward"), 5), dqn()),
        ("next", "reward"),
        "NaN",
    ),
    "inverted agents' mask": (
        lambda s: (changed(zombies(s), ALIVE, invert), team_dqn(loss_mask_key=ALIVE)),
        ALIVE,
        "inverted",
    ),
    "agents' mask a step late": (
        lambda s: (changed(zombies(s), ALIVE, lambda x: x | x.roll(1, 0)), None),
        ALIVE,
        "a step off",
    ),
    "agents' mask a step early": (
        lambda s: (copied(zombies(s), ALIVE, ("next", ALIVE)), None),
        ALIVE,
        "previous step's next mask.*a step off",
    ),
    "a turn mask as a validity mask": (
        lambda s: (board_game(s), ppo(safe, ("player_1",), loss_mask_key=("player_1", "mask"))),
        ("player_1", "mask"),
        "turn mask.*own_turns",
    ),
    "equal rewards after a death": (
        lambda s: (equal_rewards(zombies(s)), team_dqn(loss_mask_key=ALIVE)),
        ("next", "agents", "reward"),
        "cooperative=True",
    ),
    "inverted token mask": (
        lambda s: (changed(tokens(s), "mask", invert), safe.TokenPPOLoss()),
        "mask",
        "inverted",
    ),
    "token mask a step late": (
        lambda s: (changed(tokens(s), "mask", shift(1)), None),
        "mask",
        "a step off",
    ),
    "token mask a step late, in a batch of tokens": (
        lambda s: (
            changed(tokens(s), "mask", shift(1)).exclude("advantage").auto_batch_size_(),
            None,
        ),
        "mask",
        "a step off",
    ),
    "token mask under another key": (
        lambda s: (
            copied(tokens(s), "mask", "attention_mask").set("response_mask", tokens(s)["mask"]),
            safe.TokenPPOLoss(),
        ),
        "response_mask",
        "does not read it",
    ),
    "ignored labels count": (
        lambda s: (tokens(s).clone().set("labels", torch.full((64, 24), -100)), None),
        "mask",
        "negative",
    ),
    "inverted token mask, beside the one that it was made from": (
        lambda s: (
            changed(tokens(s), "mask", invert).set("completion_mask", tokens(s)["mask"]),
            safe.TokenPPOLoss(),
        ),
        "mask",
        "inverted",
    ),
    "NaN where another token mask is False": (
        lambda s: (
            spoiled(tokens(s), "old_log_prob", (2, 8)).set("sampler_mask", ~tokens(s)["mask"]),
            safe.TokenPPOLoss(),
        ),
        "old_log_prob",
        "NaN",
    ),
    "a named mask that the batch lacks": (
        lambda s: (taxi(s), ppo(loss_mask_key="valid")),
        "valid",
        "is missing.*Correct the key",
    ),
    "action mask dropped by a buffer": (
        lambda s: (taxi(s).exclude(LEGAL, NEXT_LEGAL), ppo()),
        LEGAL,
        "is missing",
    ),
    "an action mask that is never filled in": (
        lambda s: (changed(taxi(s), LEGAL, torch.zeros_like), ppo()),
        LEGAL,
        "allows no action",
    ),
    "additive padding mask": (
        lambda s: (changed(padded(taxi(s)), MASK, additive), ppo()),
        MASK,
        "additive",
    ),
    "blank dead agents, and no mask": (
        lambda s: (blank_dead(zombies(s)).exclude(ALIVE, ("next", *ALIVE)), None),
        ALIVE,
        "is missing.*dead agents",
    ),
    "inverted agents' mask, with flags under next alone": (
        lambda s: (changed(blank_dead(zombies(s)), ALIVE, invert), None),
        ALIVE,
        "inverted",
    ),
    "NaN in a log-prob": (
        lambda s: (spoiled(tokens(s), "old_log_prob", (2, 8)), safe.TokenPPOLoss()),
        "old_log_prob",
        "NaN or infinite at 1 position,",
    ),
    "a misspelt action mask": (lambda s: (taxi(s), dqn(mask="legal")), "legal", "is missing"),
    "no done": (lambda s: (taxi(s).exclude(NEXT_DONE), dqn()), NEXT_DONE, "is missing"),
    "a mask that does not line up": (
        lambda s: (zombies(s).clone().set(MASK, torch.ones(140, 3)), team_dqn()),
        ALIVE,
        "refused.*does not line up",
    ),
    "an agents' mask under another name": (
        lambda s: (zombies(s).clone().rename_key_(ALIVE, ("agents", "alive")), team_dqn()),
        ("agents", "alive"),
        "does not read it",
    ),
    "an agent that waits in a game without turns": (
        lambda s: (zombies(s)[:3].clone().set(ALIVE, torch.eye(4)[:3] == 0), team_dqn()),
        ALIVE,
        "refused.*waiting",
    ),
    "a padding mask called filled": (
        lambda s: (padded(taxi(s)).rename_key_(MASK, "filled"), ppo()),
        "filled",
        "loss_mask_key='filled'",
    ),
    "an action mask that never forbids": (
        lambda s: (changed(taxi(s), LEGAL, torch.ones_like), ppo()),
        LEGAL,
        "forbids no action.*set once",
    ),
    "slices from a plain buffer": (
        lambda s: (joined(taxi(s), 200), ppo()),
        ("next", "observation"),
        "nothing marks an end.*ReplayBuffer",
    ),
    "break_when_all_done": (lambda s: (until_all_are_done(s), None), NEXT_DONE, "all_done"),
    "a collector's ids after a death": (
        lambda s: (zombies(s, True), None),
        TRAJECTORY,
        "after a death.*PettingZooBatch",
    ),
    "episodes split by those ids": (
        lambda s: (padded(zombies(s, True)), team_dqn()),
        TRAJECTORY,
        "after a death.*PettingZooBatch",
    ),
    "the wrapper's default done_on_any": (
        lambda s: (zombies(s, True, done_on_any=True), team_dqn()),
        ("next", "terminated"),
        "while others live.*PettingZooBatch",
    ),
}


def until_all_are_done(seed):
    torch.manual_seed(seed)
    env = GymBatch("FrozenLake-v1", 16, seed=seed)
    return env.rollout(100, break_when_any_done=False, break_when_all_done=True)


def is_named(report, key, cause):
    named = [x for x in report.findings if x.key == key and re.search(cause, x.message)]
    return bool(named) and len(report.findings) <= 3


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_named_by_its_cause(name):
    plant, key, cause = BUGS[name]
    report = check_masks(*plant(0))
    assert is_named(report, key, cause), report
    assert len(str(report).splitlines()) <= 24
