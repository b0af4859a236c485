"""A policy as a loss sees it: one head or many, masked or not, summed to one term for each step."""

from __future__ import annotations

import functools
import operator
from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    composite_lp_aggregate,
)
from tensordict.utils import NestedKey
from torch import Tensor

from ...data._entries import leaves
from ...data._keys import Key, listed, path, require
from ...data._validity import Validity
from .chain import Chain
from .head import Head, fixed, parts, stored_action
from .parameters import holding


def samplers(actor: Any) -> list[Any]:
    """The modules of `actor` that build a distribution."""
    return [part for part in actor.modules() if isinstance(part, ProbabilisticTensorDictModule)]


def action_mask_keys(actor: Any) -> list[NestedKey]:
    """The masks that `actor` reads from its input and gives to its distribution."""
    inputs = [path(key) for key in actor.in_keys]
    return [
        key
        for module in samplers(actor)
        for argument, key in zip(module.dist_keys, module.in_keys, strict=True)
        if path(argument)[-1] in ("mask", "indices") and path(key) in inputs
    ]


def distribution(
    actor: Any,
    params: Any,
    inputs: TensorDictBase,
    masks: list[NestedKey],
    scored: tuple[Any, Validity] | None = None,
) -> Any:
    """Run `actor` on `inputs`, into which it writes.

    `scored` gives the keys of the stored actions that will be scored, and where they count.
    """
    for key in masks:
        # The actor would pass None, which makes every action legal.
        remedy = "The actor reads it; for SAC, in 'next' as well."
        # TorchRL's distribution keeps its mask for the backward pass, and the caller may reuse it.
        inputs.set(key, require(inputs, key, "action mask", remedy).clone())
    with holding(actor, params):
        if scored is not None and (chain := Chain.of(actor, scored[0])) is not None:
            return chain.get_dist(inputs, scored[1])
        return actor.get_dist(inputs)


class Policy:
    """The heads of an actor's distribution, and the steps at which any of them acts.

    `ndim` is the number of dimensions that keep a probability of their own.
    """

    def __init__(self, dist: Any, action_key: Any, valid: Validity, ndim: int) -> None:
        self.is_composite = isinstance(dist, CompositeDistribution)
        action_key, *others = listed(action_key)
        if others and not self.is_composite:
            raise ValueError(
                f"The loss scores the actions {[action_key, *others]}, but the actor gives one "
                "distribution. Chain its heads in a ProbabilisticTensorDictSequential, and not "
                "inside a module of your own."
            )
        self.heads = {name: Head(part, valid) for name, part in parts(dist, action_key)}
        if not self.is_composite:
            valid.check_fits(self.heads[path(action_key)].dist.batch_shape)
        self.ndim = ndim
        self.acting = self._any_acting(valid)

    def log_prob(self, data: TensorDictBase) -> Tensor:
        terms = []
        for key, head in self.heads.items():
            action = stored_action(data, key)
            terms.append(head.log_prob(action))
            if not self.is_composite and terms[0].ndim - head.joint_dims != self.ndim:
                raise ValueError(
                    f"The actions at {key} have shape {tuple(action.shape)} and give log-probs of "
                    f"shape {tuple(terms[0].shape)}, but the stored log-probs have {self.ndim} "
                    "dimensions. Store both as the actor wrote them, and use a one-hot "
                    "distribution for one-hot actions."
                )
        return self._total(terms)

    def stored_log_prob(self, data: TensorDictBase, keys: list[NestedKey]) -> Tensor:
        """The log-probs that the collector stored: a joint one, or one for each head."""
        if len({path(key) for key in keys}) < len(keys):
            raise ValueError(
                f"The heads write their log-probs to {keys}, so one overwrites another. Give each "
                "head a `log_prob_key` of its own, or turn `composite_lp_aggregate` off."
            )
        stored = leaves(data, keys)
        if any(leaf.members for leaf in stored):  # they stack, though the observations do not
            stored = leaves(data.select(*keys).contiguous(), keys)
        owners = [head.acting for head in self.heads.values()]
        if len(stored) != len(owners):
            owners = [self.acting] * len(stored)
        by_name = {suffixed(key, "_log_prob"): head.acting for key, head in self.heads.items()}
        return self._total(
            [
                by_name.get(leaf.key, owner).clear(fixed(leaf.tensor, leaf.key))
                for leaf, owner in zip(stored, owners, strict=True)
            ]
        )

    def entropy(self, data: TensorDictBase, samples: int) -> tuple[Tensor, TensorDictBase | None]:
        """The total, and each head's own if the policy reports them one by one.

        As in TorchRL, a head with neither a closed form nor `rsample` has every head sampled, and
        named after its log-prob.
        """
        exact = {key: head.exact_entropy(data.get(key)) for key, head in self.heads.items()}
        is_by_head = all(exact[k] is not None or h.dist.has_rsample for k, h in self.heads.items())
        each = {}
        for key, head in self.heads.items():
            entropy = exact[key] if is_by_head else None
            each[key] = head.sampled_entropy(samples, is_by_head) if entropy is None else entropy
        total = self._total(list(each.values()))
        if not self.is_composite or composite_lp_aggregate():
            return total, None
        suffix = "_entropy" if is_by_head else "_log_prob"
        named = {suffixed(key, suffix): entropy for key, entropy in each.items()}
        return total, TensorDict(named, total.shape)

    def kl_from(self, old: Policy, data: TensorDictBase, samples: int) -> Tensor:
        heads = self.heads.items()
        return self._total([h.kl_from(old.heads[key], data.get(key), samples) for key, h in heads])

    def _total(self, terms: list[Tensor]) -> Tensor:
        total = self._sum(terms)
        # A head that agents share is broadcast to those that are masked.
        return total if len(terms) == 1 else self.acting.clear(total)

    def _sum(self, terms: list[Tensor]) -> Tensor:
        folded = [x.flatten(self.ndim).sum(-1) if x.ndim > self.ndim else x for x in terms]
        return functools.reduce(operator.add, folded)

    def _any_acting(self, valid: Validity) -> Validity:
        heads = list(self.heads.values())
        if len(heads) == 1:
            return heads[0].acting
        if not all(head.may_rest for head in heads):
            return valid
        # The totals of booleans are counts.
        count = self._sum([head.acting.keep.long() for head in heads])  # type: ignore[union-attr]
        return Validity(count > 0, None, valid.group, valid.fill, valid.seams, owners=valid.owners)


def suffixed(key: Key, suffix: str) -> Key:
    return (*key[:-1], key[-1] + suffix)
