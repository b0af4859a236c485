"""A policy as a loss sees it: one head or many, masked or not, summed to one term for each step."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    composite_lp_aggregate,
)
from tensordict.utils import NestedKey
from torch import Tensor
from torch.distributions import Independent, kl_divergence, transform_to
from torchrl import modules

from ..._compat import sample_with_log_prob
from ...data._entries import leaves
from ...data._keys import Key, path, require
from ...data._validity import Validity
from ...distributions import MaskedMultiCategorical
from ...distributions._adapt import as_masked, validates
from ...distributions._kl import masked_kl
from ...distributions._multi_categorical import multi_kl
from .parameters import holding


def action_mask_keys(actor: Any) -> list[NestedKey]:
    """The masks that `actor` reads from its input and gives to its distribution."""
    inputs = [path(key) for key in actor.in_keys]
    return [
        key
        for module in actor.modules()
        if isinstance(module, ProbabilisticTensorDictModule)
        for argument, key in zip(module.dist_keys, module.in_keys, strict=True)
        if path(argument)[-1] in ("mask", "indices") and path(key) in inputs
    ]


def distribution(actor: Any, params: Any, inputs: TensorDictBase, masks: list[NestedKey]) -> Any:
    """Run `actor` on `inputs`, into which it writes."""
    for key in masks:
        # The actor would pass None, which makes every action legal.
        remedy = "The actor reads it; for SAC, in 'next' as well."
        # TorchRL's distribution keeps its mask for the backward pass, and the caller may reuse it.
        inputs.set(key, require(inputs, key, "action mask", remedy).clone())
    with holding(actor, params):
        return actor.get_dist(inputs)


class Head:
    """One action's distribution. Its log-prob, entropy and KL are 0 where it does not act."""

    def __init__(self, dist: Any, valid: Validity) -> None:
        base = dist.base_dist if isinstance(dist, Independent) else dist
        self.is_masked = isinstance(base, modules.MaskedCategorical | MaskedMultiCategorical)
        self.joint_dims = 0
        self.acting = valid
        if self.is_masked:
            self.joint_dims = len(base.batch_shape) - len(dist.batch_shape)
            dist = base if isinstance(base, MaskedMultiCategorical) else as_masked(base)
            self.acting = valid.within(~dist.empty)
        self.dist = dist

    def log_prob(self, action: Tensor) -> Tensor:
        # Ours take any index, unless they are asked to validate.
        if self.acting.keep is not None and (not self.is_masked or validates(self.dist)):
            action = self.acting.clear(action, self._harmless(action))
        return self.acting.clear(self.dist.log_prob(action))

    def exact_entropy(self) -> Tensor | None:
        try:
            return self.acting.clear(self.dist.entropy())
        except NotImplementedError:
            return None

    def sampled_entropy(self, samples: int, reparameterize: bool) -> Tensor:
        log_prob = sample_with_log_prob(self.dist, samples, reparameterize)[1]
        return self.acting.clear(-log_prob.mean(0))

    def kl_from(self, old: Head, samples: int) -> Tensor:
        divergence: Any = kl_divergence
        if self.is_masked:  # calling ours directly spares torch.compile the registry's dispatch
            divergence = multi_kl if isinstance(self.dist, MaskedMultiCategorical) else masked_kl
        try:
            kl = divergence(old.dist, self.dist)
        except NotImplementedError:
            sample, log_prob = sample_with_log_prob(old.dist, samples, False)
            kl = (log_prob - self.dist.log_prob(sample)).mean(0)
        return self.acting.clear(kl)

    def _harmless(self, action: Tensor) -> Tensor:
        """An action of finite log-prob. Zero is not one under a Beta or a Gamma."""
        typical = getattr(self.dist, "deterministic_sample", None)
        if typical is None:
            try:
                typical = transform_to(self.dist.support)(torch.zeros_like(action))
            except NotImplementedError:  # the support is discrete, or not declared
                typical = self.dist.sample()
        return typical.detach().to(action.dtype)


class Policy:
    """The heads of an actor's distribution, and the steps at which any of them acts.

    `ndim` is the number of dimensions that keep a probability of their own.
    """

    def __init__(self, dist: Any, action_key: Any, valid: Validity, ndim: int) -> None:
        self.is_composite = isinstance(dist, CompositeDistribution)
        action_key = action_key[0] if isinstance(action_key, list) else action_key
        key = () if self.is_composite else path(action_key)
        self.heads = {name: Head(part, valid) for name, part in _parts(dist, key)}
        if not self.is_composite:
            valid.check_fits(self.heads[key].dist.batch_shape)
        self.ndim = ndim
        self.acting = self._any_acting(valid)

    def log_prob(self, data: TensorDictBase) -> Tensor:
        terms = []
        for key, head in self.heads.items():
            action = _stored(require(data, key, "action"), key)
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
        stored = leaves(data, keys)
        if any(leaf.members for leaf in stored):  # they stack, though the observations do not
            stored = leaves(data.select(*keys).contiguous(), keys)
        owners = [head.acting for head in self.heads.values()]
        if len(stored) != len(owners):
            owners = [self.acting] * len(stored)
        by_name = {suffixed(key, "_log_prob"): head.acting for key, head in self.heads.items()}
        return self._total(
            [
                by_name.get(leaf.key, owner).clear(_stored(leaf.tensor, leaf.key))
                for leaf, owner in zip(stored, owners, strict=True)
            ]
        )

    def entropy(self, samples: int) -> tuple[Tensor, TensorDictBase | None]:
        """The total, and each head's own if the policy reports them one by one.

        As in TorchRL, a head with neither a closed form nor `rsample` has every head sampled, and
        named after its log-prob.
        """
        exact = {key: head.exact_entropy() for key, head in self.heads.items()}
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

    def kl_from(self, old: Policy, samples: int) -> Tensor:
        return self._total([h.kl_from(old.heads[key], samples) for key, h in self.heads.items()])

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
        if not all(head.is_masked for head in heads):
            return valid
        # The totals of booleans are counts.
        count = self._sum([head.acting.keep.long() for head in heads])  # type: ignore[union-attr]
        return Validity(count > 0, group=valid.group)


def suffixed(key: Key, suffix: str) -> Key:
    return (*key[:-1], key[-1] + suffix)


def _parts(dist: Any, key: Key) -> list[tuple[Key, Any]]:
    if not isinstance(dist, CompositeDistribution):
        return [(key, dist)]
    return [part for name, inner in dist.dists.items() for part in _parts(inner, path(key, name))]


def _stored(tensor: Tensor, key: NestedKey) -> Tensor:
    if tensor.requires_grad:
        raise RuntimeError(
            f"The stored entry {key!r} requires grad, but the loss treats it as fixed. "
            "Collect under torch.no_grad(), or detach it."
        )
    return tensor
