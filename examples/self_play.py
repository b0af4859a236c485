"""PPO or SAC by self-play on PettingZoo's tic-tac-toe or Connect Four, with one policy."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn

from shared.checkpoints import load_weights
from shared.envs import episode_returns, logit_count
from shared.export import Exportable, export
from shared.games import board_games
from shared.loops import OffPolicySettings, OnPolicySettings, train_off_policy, train_on_policy
from shared.networks import masked_actor, network
from shared.run import Report, library, parse
from torchrl_safe import own_turns


@dataclass(kw_only=True)
class Settings(OnPolicySettings, OffPolicySettings, Exportable):
    algorithm: Literal["ppo", "sac"] = "ppo"
    env: Literal["tictactoe", "connect_four"] = "tictactoe"
    frames: int = 240_000
    """How many moves to train on."""
    envs: int = 128
    frames_per_batch: int = 4096
    batch_size: int = 512
    lr: float = 3e-3
    gamma: float = 0.95
    """The discount from one of a player's turns to its next."""
    hidden: tuple[int, ...] = (128, 128)
    updates_per_batch: int = 50
    """SAC only."""
    alpha: float = 0.2
    """The weight of the entropy. It keeps the opponent varied, so that many positions are seen."""
    games: int = 2000
    """Games in each seat against a random opponent, after training."""


SAC = Settings(algorithm="sac", frames=200_000, batch_size=256, lr=2e-3, polyak=0.95)


def by_seat(batch: TensorDictBase) -> TensorDictBase:
    """From `[game, time]` moves to each seat's own transitions, `[seat, game, time]`."""
    turns = own_turns(batch, ("player", "turn")).transpose(0, 1)
    turns["next", "reward"] = turns["next", "player", "reward"]
    return turns.exclude("player", ("next", "player"))


def against_random(settings: Settings, actor: Any, seat: int) -> torch.Tensor:
    """The greedy policy's result in each game: 1, 0 or -1."""

    def play(state: TensorDictBase) -> TensorDictBase:
        at_random = torch.rand(state["action_mask"].shape, device=settings.device)
        at_random = at_random.where(state["action_mask"], -1).argmax(-1)
        is_own_turn = state["player", "turn"][:, seat]
        return state.set("action", actor(state)["action"].where(is_own_turn, at_random))

    torch.manual_seed(10_000 + seat)
    games = board_games(settings.env, settings.games, 0, settings.device)
    return episode_returns(games, play) * (1 if seat == 0 else -1)


def main(settings: Settings, rl: Any) -> None:
    env = board_games(settings.env, settings.envs, settings.seed, settings.device)
    actions = logit_count(env)
    logits = network(env, actions, settings.hidden, nn.ReLU)
    actor = masked_actor(logits, rl.MaskedCategorical).to(settings.device)

    def critic(name: str, outputs: int) -> TensorDictModule:
        net = network(env, outputs, settings.hidden, nn.ReLU).to(settings.device)
        return TensorDictModule(net, ["observation"], [name])

    if settings.algorithm == "ppo":
        values = critic("state_value", 1)
        estimator = rl.GAE(gamma=settings.gamma, lmbda=0.8, value_network=values)
        loss = rl.ClipPPOLoss(actor, values, entropy_coeff=settings.alpha)
    else:
        loss = rl.DiscreteSACLoss(
            actor,
            critic("action_value", actions),
            action_space="categorical",
            num_actions=actions,
            loss_function="l2",
            alpha_init=settings.alpha,
            fixed_alpha=True,
        )
        loss.make_value_estimator(gamma=settings.gamma)

    def score() -> torch.Tensor:
        brief = replace(settings, games=min(settings.games, 100))
        return torch.cat([against_random(brief, actor, seat) for seat in range(2)])

    if settings.evaluate:
        load_weights(loss, settings.evaluate)
    elif settings.algorithm == "ppo":
        train_on_policy(
            env, actor, estimator, loss, settings, Report("ppo", settings, score), by_seat
        )
    else:
        train_off_policy(env, actor, loss, settings, Report("sac", settings, score), by_seat)
    export(actor, env, settings.export)

    for seat, name in enumerate(("first", "second")):
        results = against_random(settings, actor, seat)
        won, drawn, lost = ((results == result).float().mean() for result in (1, 0, -1))
        print(f"{name} player: {won:.1%} won, {drawn:.1%} drawn, {lost:.1%} lost")


if __name__ == "__main__":
    chosen = parse(Settings(), SAC, by=("algorithm",))
    main(chosen, library(chosen.impl))
