"""A policy as PPO sees it: one head or many, masked or not, summed to one term for each step."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, composite_lp_aggregate
from tensordict.utils import NestedKey
from torch import Tensor
from torch.distributions import Independent, kl_divergence, transform_to
from torchrl import modules

from ..distributions._adapt import as_masked
from ..distributions._kl import masked_kl
from ._compat import sample_with_log_prob
from ._validity import Validity, leaves, path, require


class Head:
    """One action's distribution. Its log-prob and KL are 0 where it does not act."""

    def __init__(self, dist: Any, valid: Validity) -> None:
        base = dist.base_dist if isinstance(dist, Independent) else dist
        self.is_masked = isinstance(base, modules.MaskedCategorical)
        self.joint_dims = 0
        self.acting = valid
        if self.is_masked:
            self.joint_dims = len(base.batch_shape) - len(dist.batch_shape)
            dist = as_masked(base)
            self.acting = valid.within(~dist.empty)
        self.dist = dist

    def log_prob(self, action: Tensor) -> Tensor:
        # Ours takes any index, unless it is asked to validate.
        if self.acting.keep is not None and (not self.is_masked or self.dist._validate_args):
            action = self.acting.clear(action, self._harmless(action))
        return self.acting.clear(self.dist.log_prob(action))

    def entropy(self, samples: int) -> Tensor:
        try:
            entropy = self.dist.entropy()
        except NotImplementedError:
            entropy = -sample_with_log_prob(self.dist, samples, self.dist.has_rsample)[1].mean(0)
        return entropy

    def kl_from(self, old: Head, samples: int) -> Tensor:
        # Calling ours directly spares torch.compile the registry's dispatch.
        divergence = masked_kl if self.is_masked else kl_divergence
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

    `ndim` is the number of dimensions that keep a probability ratio of their own.
    """

    def __init__(self, dist: Any, action_key: NestedKey, valid: Validity, ndim: int) -> None:
        self.is_composite = isinstance(dist, CompositeDistribution)
        parts = _parts(dist, () if self.is_composite else path(action_key))
        self.heads = {key: Head(part, valid) for key, part in parts}
        if not self.is_composite:
            valid.check_fits(self.heads[path(action_key)].dist.batch_shape)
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
        owners = [head.acting for head in self.heads.values()]
        if len(stored) != len(owners):
            owners = [self.acting] * len(stored)
        by_name = {_suffixed(key, "_log_prob"): head.acting for key, head in self.heads.items()}
        return self._total(
            [
                by_name.get(key, owner).clear(_stored(log_prob, key))
                for (key, log_prob), owner in zip(stored, owners, strict=True)
            ]
        )

    def entropy(self, samples: int) -> tuple[Tensor, TensorDictBase | None]:
        """The total, and each head's own if the policy reports them one by one."""
        each = {}
        for key, head in self.heads.items():
            entropy, is_summed = head.entropy(samples), self.is_composite or head.joint_dims
            each[key] = head.acting.clear(entropy) if is_summed else entropy
        total = self._total(list(each.values()))
        if not self.is_composite or composite_lp_aggregate():
            return total, None
        named = {_suffixed(key, "_entropy"): entropy for key, entropy in each.items()}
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
        return Validity(count > 0, valid.group)


def _parts(dist: Any, key: tuple[str, ...]) -> list[tuple[tuple[str, ...], Any]]:
    if not isinstance(dist, CompositeDistribution):
        return [(key, dist)]
    return [part for name, inner in dist.dists.items() for part in _parts(inner, path(key, name))]


def _suffixed(key: tuple[str, ...], suffix: str) -> tuple[str, ...]:
    return (*key[:-1], key[-1] + suffix)


def _stored(tensor: Tensor, key: NestedKey) -> Tensor:
    if tensor.requires_grad:
        raise RuntimeError(
            f"The stored entry {key!r} requires grad, but PPO treats it as fixed. "
            "Collect under torch.no_grad(), or detach it."
        )
    return tensor
