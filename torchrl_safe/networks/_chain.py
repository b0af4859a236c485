"""An actor whose later heads depend on what its earlier ones drew.

TorchRL's `get_dist` draws the earlier actions anew, and so gives the later heads of another action
than the one that was stored. Here each head is handed the stored one.
"""

from __future__ import annotations

from typing import NamedTuple

from tensordict import TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictSequential,
)
from tensordict.utils import NestedKey
from torch import nn
from torch.distributions import Distribution

from ..masking._entries import Key, listed, path
from ..masking._inputs import Network
from ..masking._validity import Validity
from ._policy import ActionKey, Head, is_discrete, parts, stored_action


class Chain(NamedTuple):
    """The modules of an actor, in the order in which they run."""

    steps: list[Network]
    actions: list[Key]  # the parts that are scored, in the order of the loss's keys

    @staticmethod
    def of(actor: Network, action_key: ActionKey) -> Chain | None:
        """None for an actor with one head, or with a `get_dist` of its own."""
        if not hasattr(type(actor), "get_dist"):  # a wrapper, such as a compiled module
            actor = getattr(actor.get_dist, "__self__", actor)
        if getattr(type(actor), "get_dist", None) is not ProbabilisticTensorDictSequential.get_dist:
            return None
        named = listed(action_key)
        named = [*named, *actor.dist_sample_keys] if actor.return_composite else named
        chain = Chain(_flattened(actor), [path(key) for key in named])
        heads = [index for index, step in enumerate(chain.steps) if chain._is_kept(step)]
        if len(heads) < 2:
            return None
        remedy = "Write a later head's mask or features under a new key."
        _refuse_overwriting(actor.in_keys, chain.steps[heads[0] + 1 :], remedy)
        return chain

    @property
    def dist_params_keys(self) -> list[NestedKey]:
        """The entries from which the heads build their distributions."""
        return [key for step in self.steps if self._is_head(step) for key in step.in_keys]

    def get_dist(self, inputs: TensorDictBase, valid: Validity) -> Distribution:
        """Run the modules on `inputs`, into which they write."""
        dists = {}
        for step in self.steps:
            if not self._is_kept(step):
                inputs = step(inputs)
                continue
            for key, dist in parts(step.get_dist(inputs), step.dist_sample_keys[0]):
                inputs.set(key, Head(dist, valid).as_drawn(stored_action(inputs, key)))
                dists[key] = dist
        return self._joint(dists, inputs)

    def build_dist_from_params(self, params: TensorDictBase) -> Distribution:
        """The distribution at parameters that the actor wrote earlier."""
        dists: dict[Key, Distribution] = {}
        for index, step in enumerate(self.steps):
            if self._is_head(step):
                remedy = "The KL penalty needs each head's own. Give each head keys of its own."
                _refuse_overwriting(step.in_keys, self.steps[index + 1 :], remedy)
                dists.update(parts(step.get_dist(params), step.dist_sample_keys[0]))
        return self._joint(dists, params)

    def _is_head(self, step: Network) -> bool:
        """Whether its draw is scored, or given a log-prob."""
        return isinstance(step, ProbabilisticTensorDictModule) and (
            step.return_log_prob
            or any(_is_under(path(key), self.actions) for key in step.dist_sample_keys)
        )

    def _is_kept(self, step: Network) -> bool:
        """Whether later modules get its stored draw. Continuous noise is drawn anew."""
        kind = getattr(step, "distribution_class", None)
        return self._is_head(step) or is_discrete(kind)

    def _joint(self, dists: dict[Key, Distribution], data: TensorDictBase) -> Distribution:
        scored = {
            key: dists[key] for name in self.actions for key in dists if _is_under(key, [name])
        }
        for name in self.actions:
            if not any(_is_under(key, [name]) for key in scored):
                raise KeyError(
                    f"No head of the actor draws the `action` entry {name!r}; they draw "
                    f"{list(dists)}. Name those with set_keys(action=[...])."
                )
        return CompositeDistribution.from_distributions(data, scored)


def _flattened(module: Network) -> list[Network]:
    """A sequence without a head in it stays whole, and runs by its own `forward`."""
    if not isinstance(module, TensorDictSequential):
        return [module]
    inner = module.module.values() if isinstance(module.module, nn.ModuleDict) else module.module
    steps = [step for child in inner for step in _flattened(child)]
    has_head = any(isinstance(step, ProbabilisticTensorDictModule) for step in steps)
    return steps if has_head else [module]


def _is_under(key: Key, names: list[Key]) -> bool:
    return any(key[: len(name)] == name for name in names)


def _refuse_overwriting(keys: list[NestedKey], later: list[Network], remedy: str) -> None:
    read = [path(key) for key in keys]
    lost = [key for step in later for key in step.out_keys if _is_under(path(key), read)]
    if lost:
        raise ValueError(
            f"`actor_network` overwrites {lost} after a head has drawn, so the stored data no "
            f"longer holds what that head saw. {remedy}"
        )
