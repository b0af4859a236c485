"""Games in which a team shares its reward and its members die, as batched TorchRL environments."""

import sys
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type


class View(NamedTuple):
    """What there is to see in each copy of a game."""

    observation: Tensor  # [copies, agents, features]
    action_mask: Tensor  # [copies, agents, actions]
    alive: Tensor  # [copies, agents]
    state: Tensor  # [copies, features], for a critic or a mixer


class Outcome(NamedTuple):
    """What a step brought the team, in each copy of a game."""

    reward: Tensor
    won: Tensor
    terminated: Tensor
    truncated: Tensor


class TeamEnv(EnvBase):
    """The agents' entries lie under "agents". The reward and the end flags are the team's.

    `game` has the methods of `Sacrifice`.
    """

    def __init__(self, game: Any, count: int, seed: int, device: str = "cpu") -> None:
        super().__init__(batch_size=(count,), device=device)
        self.game = game
        self._set_seed(seed)
        view = game.view()
        team, actions = view.alive.shape, view.action_mask.shape[-1]
        flag = Binary(1, (count, 1), dtype=torch.bool)
        agents = Composite(
            observation=Unbounded(view.observation.shape),
            action_mask=Binary(actions, (*team, actions), dtype=torch.bool),
            alive=Categorical(2, team, dtype=torch.bool),
            shape=team,
        )
        self.observation_spec = Composite(
            agents=agents,
            state=Unbounded(view.state.shape),
            won=Unbounded((count, 1)),
            shape=(count,),
        )
        self.action_spec = Composite(
            agents=Composite(action=Categorical(actions, team), shape=team), shape=(count,)
        )
        self.reward_spec = Unbounded((count, 1))
        self.done_spec = Composite(terminated=flag, truncated=flag.clone(), shape=(count,))

    def _observe(self, **more: Tensor) -> TensorDictBase:
        own = self.game.view()._asdict()
        entries = {"state": own.pop("state"), "agents": TensorDict(own, own["alive"].shape)}
        entries |= {key: x.unsqueeze(-1) for key, x in more.items()}
        return TensorDict(entries, self.batch_size, device=self.device)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        everywhere = torch.ones(*self.batch_size, 1, dtype=torch.bool)
        wanted = everywhere if tensordict is None else tensordict.get("_reset", everywhere)
        self.game.restart(wanted.squeeze(-1).cpu())
        return self._observe(won=torch.zeros(self.batch_size))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        reward, won, terminated, truncated = self.game.play(tensordict["agents", "action"].cpu())
        ends = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        return self._observe(reward=reward, won=won.float(), **ends)

    def _set_seed(self, seed: int | None) -> None:
        self.game.seed(seed)


class Sacrifice:
    """A game of two steps that two agents win only if one gives itself up.

    One of them, drawn at random, may do so in the first step. The other may then strike, which
    wins 1 for the team. Any other ending pays 0.2.
    """

    WAIT, GIVE_UP, STRIKE = range(3)

    def __init__(self, count: int) -> None:
        self.generator = torch.Generator()
        self.is_late = torch.zeros(count, 1, dtype=torch.bool)
        self.is_chosen = torch.zeros(count, 2, dtype=torch.bool)
        self.alive = torch.ones(count, 2, dtype=torch.bool)

    def seed(self, seed: int) -> None:
        self.generator.manual_seed(seed)

    def restart(self, wanted: Tensor) -> None:
        wanted = wanted.unsqueeze(-1)
        chosen = torch.randint(2, wanted.shape, generator=self.generator) == torch.arange(2)
        self.is_chosen = chosen.where(wanted, self.is_chosen)
        self.is_late, self.alive = self.is_late & ~wanted, self.alive | wanted

    def play(self, action: Tensor) -> Outcome:
        is_over, won = self.is_late.squeeze(-1), (self.alive & (action == self.STRIKE)).any(-1)
        self.is_late = torch.ones_like(self.is_late)
        self.alive = self.alive & (action != self.GIVE_UP)
        return Outcome(torch.where(won, 1, 0.2 * is_over), won, is_over, torch.zeros_like(won))

    def view(self) -> View:
        is_alone = self.alive & ~self.alive.flip(-1)
        legal = torch.stack([self.alive, self.alive & self.is_chosen & ~self.is_late, is_alone], -1)
        seen = torch.stack([self.is_late.expand(-1, 2), self.is_chosen, is_alone], -1).float()
        return View(seen, legal, self.alive, seen.flatten(1))


def make_game(scenario: str, count: int) -> Any:
    if scenario == "sacrifice":
        return Sacrifice(count)
    try:
        from .battles import Battles  # only these need JAX
    except ModuleNotFoundError as error:
        sys.exit(
            f"--scenario {scenario} needs JaxMARL ({error}). Run `make smax`, or install it with "
            '`pip install ".[smax]"`. --scenario sacrifice needs neither.'
        )
    return Battles(scenario, count)


@torch.no_grad()
def win_rate(env: EnvBase, policy: Any, episodes: int, *, greedy: bool) -> float:
    """Over at least `episodes`. Each copy plays as many, or short episodes would weigh more."""
    rounds = -(-episodes // env.batch_size.numel())
    played = wins = torch.zeros(*env.batch_size, 1, device=env.device)
    state = env.reset()
    with set_exploration_type(ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM):
        while (played < rounds).any():
            step, state = env.step_and_maybe_reset(policy(state))
            wins = wins + step["next", "won"] * (played < rounds)
            played = played + step["next", "done"]
    return wins.mean().item() / rounds
