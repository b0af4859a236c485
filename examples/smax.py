"""Recurrent MAPPO, IPPO or QMIX on SMAX, whose units die in battle and win as a team."""

import sys
import warnings
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import torch
import tyro
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import SliceSampler
from torchrl.envs import InitTracker, TransformedEnv
from torchrl.modules import QMixer

import torchrl_safe as rl
from shared.checkpoints import load_weights
from shared.loops import OffPolicySettings, OnPolicySettings, train_off_policy, train_on_policy
from shared.networks import masked_actor
from shared.run import Report, parse
from shared.teams import team_env, win_rate

OBSERVATION, LEGAL, VALUE = (("agents", x) for x in ("observation", "action_mask", "state_value"))
EMBEDDING, FEATURES, ACTION = (("agents", key) for key in ("embedding", "features", "action"))
MEMORY = ("agents", "recurrent_state")


@dataclass(kw_only=True)
class Settings(OnPolicySettings, OffPolicySettings):
    algorithm: Literal["mappo", "ippo", "qmix"] = "mappo"
    env: Annotated[str, tyro.conf.arg(aliases=["--scenario"])] = "2s3z"
    """One of SMAX's scenarios, such as 3m, or "sacrifice", a tiny game that needs no JAX."""
    impl: Literal["safe"] = "safe"
    """TorchRL's own estimators end an agent's return at its death."""
    cooperative: bool = True
    """With --no-cooperative, an agent's return ends at its death. QMIX has only the team's."""
    frames: int = 1_000_000
    envs: int = 128
    frames_per_batch: int = 8192
    batch_size: int = 2048
    lr: float = 0.002
    max_grad_norm: float = 0.25
    """PPO only."""
    features: int = 64
    """The size of the GRU's state."""
    checkpoint_every: int = 100_000
    evaluate_every: int = 100_000
    games: int = 1024
    """The battles of the final evaluation."""
    updates_per_batch: int = 16
    """QMIX only, as are the next three."""
    polyak: float = 0.95
    slice_len: int = 16
    n_steps: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.algorithm == "qmix" and self.batch_size % self.slice_len:
            sys.exit(f"--batch-size must be a multiple of --slice-len, found {self.batch_size}.")


QMIX = replace(Settings(), algorithm="qmix", frames=400_000, batch_size=1024, frames_per_batch=4096)


class WinReport(Report):
    measure, entry = "win rate", "won"


def layer(inputs: int, outputs: int, gain: float = 2**0.5) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(linear.weight, gain)
    nn.init.zeros_(linear.bias)
    return linear


def agent_network(
    env: TransformedEnv, gru: rl.GRUModule, size: int, output: Any
) -> TensorDictSequential:
    """A number for each action. The agents share the weights, and each has a memory of its own."""
    inputs, actions = (env.observation_spec[key].shape[-1] for key in (OBSERVATION, LEGAL))
    embed = nn.Sequential(layer(inputs, size), nn.ReLU())
    head = nn.Sequential(layer(size, size), nn.ReLU(), layer(size, actions, gain=0.01))
    return TensorDictSequential(
        TensorDictModule(embed, [OBSERVATION], [EMBEDDING]),
        gru,
        TensorDictModule(head, [FEATURES], [output]),
        selected_out_keys=[output, ("next", *MEMORY)],
    )


def critic(env: TransformedEnv, is_central: bool) -> TensorDictModule:
    """Each agent's value: from the world's state for MAPPO, and from its own view for IPPO."""
    spec, key = env.observation_spec, "state" if is_central else OBSERVATION
    net = nn.Sequential(layer(spec[key].shape[-1], 128), nn.ReLU(), layer(128, 128), nn.ReLU())
    if is_central:  # one pass serves all the agents
        net.extend([layer(128, spec["agents"].shape[-1], gain=1), nn.Unflatten(-1, (-1, 1))])
    else:
        net.append(layer(128, 1, gain=1))
    return TensorDictModule(net, [key], [VALUE])


def ppo(env: TransformedEnv, gru: rl.GRUModule, settings: Settings) -> tuple[Any, Any, Any]:
    """The policy, its loss, and the function that trains them."""
    logits = agent_network(env, gru, settings.features, ("agents", "logits"))
    actor = masked_actor(logits, rl.MaskedCategorical, "agents").to(settings.device)
    values = critic(env, is_central=settings.algorithm == "mappo").to(settings.device)
    gae = rl.MultiAgentGAE(
        gamma=settings.gamma,
        lmbda=0.95,
        value_network=values,
        cooperative=settings.cooperative,
    )
    gae.set_keys(value=VALUE)
    loss = rl.MAPPOLoss(
        actor,
        values,
        clip_value=0.2,
        entropy_bonus=False,
        loss_critic_type="l2",
        critic_coeff=0.25,
        normalize_advantage_exclude_dims=(),
    )
    loss.set_keys(action=ACTION, value=VALUE)

    def estimate(batch: TensorDictBase) -> TensorDictBase:
        return gae(batch).exclude("next")

    def train(report: Report) -> None:
        train_on_policy(env, actor, estimate, loss, settings, report, keep_rows=True)

    return actor, loss, train


def qmix(env: TransformedEnv, gru: rl.GRUModule, settings: Settings) -> tuple[Any, Any, Any]:
    """As `ppo`. It learns from slices of a replay buffer, which start from their stored memory."""
    values, chosen = ("agents", "action_value"), ("agents", "chosen_action_value")
    choose = rl.QValueModule(
        "categorical", values, action_mask_key=LEGAL, out_keys=[ACTION, values, chosen]
    )
    actor = TensorDictSequential(agent_network(env, gru, settings.features, values), choose)
    actor, spec = actor.to(settings.device), env.observation_spec_unbatched
    mixer = QMixer(spec["state"].shape, 32, spec["agents"].shape[0], settings.device)
    mix = TensorDictModule(mixer, [chosen, "state"], ["chosen_action_value"])
    loss = rl.QMixerLoss(actor, mix, action_space="categorical", double_dqn=True)
    loss.make_value_estimator(gamma=settings.gamma)
    explore = rl.EGreedyModule(
        env.full_action_spec_unbatched[ACTION],
        eps_end=0.02,
        annealing_num_steps=settings.frames // 5,
        action_key=ACTION,
        action_mask_key=LEGAL,
        device=settings.device,
    )
    warnings.filterwarnings("ignore", "SliceSampler returned a short")  # as episodes are
    slices = SliceSampler(
        slice_len=settings.slice_len,
        traj_key=("collector", "traj_ids"),
        strict_length=False,
        cache_values=True,
    )

    def train(report: Report) -> None:
        explorer = TensorDictSequential(actor, explore)
        n_steps = rl.MultiStep(settings.gamma, settings.n_steps)
        train_off_policy(
            env, explorer, loss, settings, report, n_steps, explore, slices, capacity=60_000
        )

    return actor, loss, train


def environment(settings: Settings, gru: rl.GRUModule) -> TransformedEnv:
    env = team_env(settings.env, settings.envs, settings.seed, settings.device)
    return env.append_transform(InitTracker()).append_transform(gru.make_tensordict_primer())


def main(settings: Settings) -> None:
    size = settings.features
    gru = rl.GRUModule(
        size, size, in_keys=[EMBEDDING, MEMORY, "is_init"], out_keys=[FEATURES, ("next", *MEMORY)]
    )
    env, trial = environment(settings, gru), environment(settings, gru)
    actor, loss, train = (qmix if settings.algorithm == "qmix" else ppo)(env, gru, settings)

    def score(games: int = settings.envs) -> torch.Tensor:
        trial.set_seed(10_000)
        return torch.tensor(win_rate(trial, actor, games, greedy=True))

    if settings.evaluate:
        load_weights(loss, settings.evaluate)
    else:
        train(WinReport(settings.algorithm, settings, score))
    print(f"win rate: {score(settings.games):.2f}")


if __name__ == "__main__":
    main(parse(Settings(), QMIX, by=("algorithm",)))
