"""A synthetic masked task, and any library's losses on it from the same weights."""

from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import modules, objectives
from torchrl.envs import ExplorationType

INPUTS, ACTIONS = 32, 16
AGENTS = 2
TEAM_KEYS = {key: f"team_{key}" for key in ("reward", "done", "terminated")}
LOSSES = ("DiscreteSACLoss", "PPOLoss", "ClipPPOLoss", "KLPENPPOLoss", "MAPPOLoss", "IPPOLoss")
LOSSES += ("A2CLoss", "DQNLoss", "QMixerLoss")


def mlp(outputs: int, width: int) -> nn.Module:
    return modules.MLP(INPUTS, outputs, num_cells=[width, width], activation_class=nn.ReLU)


def random_mask(*shape: int, legal: float = 0.5) -> torch.Tensor:
    """At least one action of each row is legal."""
    mask = torch.rand(shape) < legal
    return mask.scatter(-1, torch.randint(shape[-1], (*shape[:-1], 1)), True)


def build_actor(library: Any, width: int, **distribution_options: Any) -> Any:
    torch.manual_seed(0)
    return modules.ProbabilisticActor(
        TensorDictModule(mlp(ACTIONS, width), ["observation"], ["logits"]),
        in_keys={"logits": "logits", "mask": "action_mask"},
        distribution_class=(library or modules).MaskedCategorical,
        distribution_kwargs=distribution_options,
        default_interaction_type=ExplorationType.RANDOM,
        return_log_prob=True,
    )


def build_loss(name: str, library: Any, width: int, **distribution_options: Any) -> Any:
    """`library` is `torchrl_safe`, or None for TorchRL."""
    actor = build_actor(library, width, **distribution_options)
    home = library or (objectives if hasattr(objectives, name) else objectives.multiagent)
    if "PPO" in name or name == "A2CLoss":
        critic = TensorDictModule(mlp(1, width), ["observation"], ["state_value"])
        options = {"normalize_advantage": True} if "PPO" in name else {}
        if name == "KLPENPPOLoss":
            # Doubling at every step on fixed batches takes beta to 2^52, and the loss to where
            # neighbouring float64 numbers are 0.01 apart.
            options |= {"increment": 1.02, "decrement": 0.98}
        return getattr(home, name)(actor, critic, **options)
    critic = TensorDictModule(mlp(ACTIONS, width), ["observation"], ["action_value"])
    space = {"action_space": "categorical"}
    greedy = modules.QValueActor(critic, action_mask_key="action_mask", **space)
    if name == "DiscreteSACLoss":
        loss = home.DiscreteSACLoss(actor, critic, target_entropy=1.0, **space)
    elif name == "DQNLoss":
        loss = home.DQNLoss(greedy, **space)
    else:
        net = modules.QMixer((AGENTS, INPUTS), 32, AGENTS, torch.get_default_device())
        mixer = TensorDictModule(net, ["chosen_action_value", "observation"], ["team_value"])
        layout = {"agent_keys": ["observation", "action_mask"]} if library else {}
        loss = home.QMixerLoss(greedy, mixer, **space, **layout)
        loss.set_keys(action="action", action_value="action_value", global_value="team_value")
        loss.set_keys(local_value="chosen_action_value", **TEAM_KEYS)
    loss.make_value_estimator(gamma=0.99)
    loss.updater = objectives.SoftUpdate(loss, eps=0.995)
    return loss


@torch.no_grad()
def record_batch(actor: Any, shape: tuple[int, ...], legal: float = 0.5) -> TensorDict:
    """Random states, `actor`'s actions in them, and rewards that depend on both."""

    def state() -> dict[str, torch.Tensor]:
        observation = torch.randn(*shape, INPUTS)
        return {
            "observation": observation,
            "action_mask": random_mask(*shape, ACTIONS, legal=legal),
        }

    batch = actor(TensorDict(state(), shape))
    reward = batch["observation"].gather(-1, batch["action"].unsqueeze(-1))
    terminated = torch.rand(*shape, 1) < 0.05
    batch["next"] = state() | {"reward": reward, "terminated": terminated, "done": terminated}
    return batch.update({"advantage": reward, "value_target": reward + torch.randn_like(reward)})


def record_team_batch(actor: Any, rows: int, legal: float = 0.5) -> TensorDict:
    """`[rows, AGENTS]` entries in a batch of `rows`. The team's outcome is its first agent's."""
    batch = record_batch(actor, (rows, AGENTS), legal)
    batch.batch_size = batch["next"].batch_size = (rows,)
    for key, team_key in TEAM_KEYS.items():
        batch["next", team_key] = batch["next", key][:, 0].clone()
    return batch


def total(losses: TensorDict) -> torch.Tensor:
    return sum(value for name, value in losses.items() if name.startswith("loss"))
