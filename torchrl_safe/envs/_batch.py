"""What the environments share: arrays with a row for each copy, behind TorchRL's interface."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase

if TYPE_CHECKING:
    from ._actions import Actions

Key = tuple[str, ...]
ENDS: tuple[Key, ...] = (("done",), ("terminated",), ("truncated",))


class Batch(EnvBase):
    """A subclass declares its entries, and keeps `_arrays` up to date in `_restart` and `_play`."""

    def __init__(self, num_envs: int, device: torch.device | str | None, extra: str) -> None:
        library = "gymnasium" if extra == "gym" else extra
        if find_spec(library) is None:
            raise ModuleNotFoundError(
                f"{type(self).__name__} needs {library}, which is not installed. "
                f'Run `pip install "torchrl_safe[{extra}]"`.',
                name=library,
            )
        if not isinstance(num_envs, Integral) or num_envs < 1:
            raise ValueError(f"`num_envs` must be a positive integer, found {num_envs!r}.")
        super().__init__(batch_size=(int(num_envs),), device=device)

    def _declare(
        self,
        actions: Mapping[Key, Actions],
        observations: Mapping[Key, TensorSpec],
        rewarded: Iterable[Key],
    ) -> None:
        """Set the specs, and make a blank array for each entry.

        Args:
            actions: Each group's actions, under the group's key. That is `()` without groups.
            observations: The specs of one copy's entries.
            rewarded: The groups that get a reward, with `()` for the whole team.
        """
        self._actions = actions
        self._shapes = {(): ()} | {group: each.shape for group, each in actions.items()}
        rewards = {(*group, "reward"): floats(*self._shapes[group], 1) for group in rewarded}
        ends = {key: flags(1) for key in ENDS}
        self.observation_spec = self._composite(observations)
        self.reward_spec = self._composite(rewards)
        self.done_spec = self._composite(ends)
        self.action_spec = self._composite(
            {(*group, "action"): each.spec for group, each in actions.items()}
        )
        specs = {**observations, **rewards, **ends}
        self._arrays = {
            key: torch.zeros(*self.batch_size, *spec.shape, dtype=spec.dtype, device="cpu").numpy()
            for key, spec in specs.items()
        }
        self._rewards = list(rewards)
        self._after_reset, self._after_step = _tree([*observations, *ENDS]), _tree(specs)

    def _restart(self, wanted: np.ndarray) -> None:
        """Start a new episode in the copies where `wanted` is True."""
        raise NotImplementedError

    def _play(self, actions: Mapping[Key, np.ndarray], wanted: np.ndarray) -> None:
        """Take a step in the copies where `wanted` is True, given each group's actions."""
        raise NotImplementedError

    def _set_seed(self, seed: int | None) -> None:
        self._random = np.random.default_rng(seed)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        self._restart(self._wanted(tensordict, "_reset"))
        return self._publish(self._after_reset)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = {group: self._chosen(tensordict, group) for group in self._actions}
        wanted = self._wanted(tensordict, "_step")
        self._play(actions, wanted)
        if not wanted.all():
            for key in self._rewards:
                self._arrays[key] = self._arrays[key].copy()
                self._arrays[key][~wanted] = 0
        return self._publish(self._after_step)

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Write a random legal action for each agent. The environment's seed decides which."""
        out = self.full_action_spec.zero() if tensordict is None else tensordict
        for group, actions in self._actions.items():
            key = (*group, "action_mask")
            given = out.get(key, None)
            legal = self._arrays.get(key) if given is None else given.numpy(force=True)
            drawn = actions.draw(self._random, self.batch_size[0], legal)
            if group and group[0] not in out:
                out.set(group, self.full_action_spec[group].zero())
            out.set((*group, "action"), torch.from_numpy(drawn))
        return out

    def _wanted(self, tensordict: TensorDictBase | None, key: str) -> np.ndarray:
        wanted = None if tensordict is None else tensordict.get(key, None)
        if wanted is None:
            return np.ones(self.batch_size, bool)
        return wanted.numpy(force=True).reshape(self.batch_size).astype(bool)

    def _chosen(self, tensordict: TensorDictBase, group: Key) -> np.ndarray:
        key, spec = (*group, "action"), self._actions[group].spec
        action, shape = tensordict.get(key, None), (*self.batch_size, *spec.shape)
        if action is None or action.shape != shape:
            found = "none" if action is None else f"shape {tuple(action.shape)}"
            raise ValueError(
                f"The policy must write {key} with shape {shape}, found {found}. "
                "A discrete action is an index, not a one-hot vector."
            )
        return action.to(spec.dtype).numpy(force=True)

    def _composite(self, specs: Mapping[Key, TensorSpec]) -> Composite:
        def build(tree: dict, shape: tuple[int, ...]) -> Composite:
            entries = {
                name: build(node, shape or self._shapes.get((name,), ()))
                if isinstance(node, dict)
                else specs[node]
                for name, node in tree.items()
            }
            return Composite(entries, shape=shape)

        one = build(_tree(specs), ())
        return one.expand(self.batch_size).clone()

    def _publish(self, tree: dict, shape: tuple[int, ...] = ()) -> TensorDictBase:
        entries = {
            name: self._publish(node, shape or self._shapes.get((name,), ()))
            if isinstance(node, dict)
            else torch.from_numpy(np.array(self._arrays[node]))
            for name, node in tree.items()
        }
        return TensorDict(entries, (*self.batch_size, *shape), device=self.device)


def flags(*shape: int) -> TensorSpec:
    return Categorical(2, shape, dtype=torch.bool, device="cpu")


def floats(*shape: int) -> TensorSpec:
    return Unbounded(shape, dtype=float_dtype(), device="cpu")


def float_dtype() -> torch.dtype:
    """torch's default, but no half precision, which would round the rewards."""
    return torch.promote_types(torch.get_default_dtype(), torch.float32)


def _tree(keys: Iterable[Key]) -> dict:
    """Nested dicts, with each whole key as its own leaf."""
    tree: dict = {}
    for key in keys:
        node = tree
        for name in key[:-1]:
            node = node.setdefault(name, {})
        node[key[-1]] = key
    return tree
