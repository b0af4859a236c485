"""A policy as a loss sees it: one head or many, masked or not, summed to one term for each step."""

from __future__ import annotations

import functools
import operator
from typing import Any, TypeAlias

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution, composite_lp_aggregate
from tensordict.utils import NestedKey
from torch import Tensor
from torch.distributions import (
    Categorical,
    Distribution,
    Independent,
    OneHotCategorical,
    kl_divergence,
)
from torchrl import modules

from .._compat import sample_with_log_prob
from ..distributions import (
    MaskedCategorical,
    MaskedDistribution,
    MaskedMultiCategorical,
    MaskedSubset,
)
from ..distributions._adapt import as_masked
from ..distributions._kl import masked_kl, subset_kl
from ..distributions._multi_categorical import multi_kl
from ..distributions._switched import harmless_action
from ..functional._checks import assert_async
from ..masking._entries import Key, leaves, listed, path, require
from ..masking._validity import Validity

ActionKey: TypeAlias = NestedKey | list[NestedKey]

_NO_ACTION = (
    "`action` is no whole number within the action space, at a step that counts. Store it as the "
    "actor wrote it, or leave that step out with `loss_mask_key`."
)
_DISCRETE = (modules.MaskedCategorical, MaskedMultiCategorical, MaskedSubset)


class Head:
    """One action's distribution. Its log-prob, entropy and KL are 0 where it does not act."""

    def __init__(self, dist: Distribution, valid: Validity) -> None:
        own_dims, self.switch, self.acting = len(dist.batch_shape), None, valid
        if isinstance(base := _unwrapped(dist), MaskedDistribution):
            dist, self.switch, self.acting = base.base_dist, base, valid.within(~base.empty)
        self.is_masked = isinstance(base := _unwrapped(dist), _DISCRETE)
        self.dist: Any = dist
        if self.is_masked:
            is_ours = isinstance(base, MaskedCategorical | MaskedMultiCategorical | MaskedSubset)
            self.dist = base if is_ours else as_masked(base)
            self.acting = self.acting.within(~self.dist.empty)
        self.joint_dims = len(self.dist.batch_shape) - own_dims
        self.may_rest = self.is_masked or self.switch is not None

    def log_prob(self, action: Tensor) -> Tensor:
        """That of a stored action, in the distribution's batch shape."""
        if self.is_masked and action.is_floating_point():  # the cast would round a fraction
            self.check_in_range(action.where(action.isfinite(), 0))
        # Ours take any index, unless they are asked to validate.
        if not self.is_masked or self.dist._validate_args:
            action = self._harmless(action)
        return self.acting.clear(self.dist.log_prob(action))

    def check_in_range(self, action: Tensor) -> None:
        """An index that is no action would get the floor, as if it were an illegal one."""
        if isinstance(self.dist, MaskedCategorical) and not self.dist.support.event_dim:
            is_action = action == action.long().clamp(0, self.dist.num_samples - 1)
            assert_async(self.acting.clear(is_action, True), _NO_ACTION)

    def as_drawn(self, action: Tensor) -> Tensor:
        """A stored action for a later head to read: where it is masked, what a draw gives."""
        action = self._harmless(action)
        if isinstance(self.dist, MaskedSubset):
            action = self.dist._trimmed(action)
        return action if self.switch is None else self.switch._zeroed(action)

    def exact_entropy(self, action: Tensor) -> Tensor | None:
        """None if it has no closed form. A subset's is taken along the stored `action`."""
        along = (action,) if isinstance(self.dist, MaskedSubset) else ()
        try:
            return self.acting.clear(self.dist.entropy(*along))
        except NotImplementedError:
            return None

    def sampled_entropy(self, samples: int, reparameterize: bool) -> Tensor:
        """`−log π(a)`, averaged over that many draws."""
        log_prob = sample_with_log_prob(self.dist, samples, reparameterize)[1]
        return self.acting.clear(-log_prob.mean(0))

    def kl_from(self, old: Head, action: Tensor, samples: int) -> Tensor:
        """KL(old ‖ this): exact if it has a closed form, and else from that many `samples`."""
        if isinstance(self.dist, MaskedSubset):
            return self.acting.clear(subset_kl(old.dist, self.dist, action))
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
        if self.acting.keep is None:
            return action
        return self.acting.clear(action, harmless_action(self.dist, action))


class Policy:
    """The heads of an actor's distribution, and the steps at which any of them acts.

    `ndim` is the number of dimensions that keep a probability of their own.
    """

    def __init__(
        self, dist: Distribution, action_key: ActionKey, valid: Validity, ndim: int
    ) -> None:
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
        """The joint log-prob of the actions stored in `data`, with `ndim` dimensions."""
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
        """KL(old ‖ this), summed over the heads, along the actions stored in `data`."""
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
        return valid.keeping(count > 0)


def suffixed(key: Key, suffix: str) -> Key:
    """`key`, with `suffix` on its last name."""
    return (*key[:-1], key[-1] + suffix)


def parts(dist: Distribution, key: NestedKey) -> list[tuple[Key, Distribution]]:
    """Each head's distribution, by its action's key: `key`, or the names in a composite."""
    return _within(dist, ()) if isinstance(dist, CompositeDistribution) else [(path(key), dist)]


def is_discrete(kind: object) -> bool:
    """Whether a `distribution_class`, or a `partial` of one, chooses among actions."""
    kind = getattr(kind, "func", kind)
    return isinstance(kind, type) and issubclass(kind, (Categorical, OneHotCategorical, *_DISCRETE))


def stored_action(data: TensorDictBase, key: Key) -> Tensor:
    """The action that the collector stored at `key`."""
    return fixed(require(data, key, "action"), key)


def fixed(tensor: Tensor, key: NestedKey) -> Tensor:
    """`tensor`, the stored entry at `key`, which must have no gradient."""
    if tensor.requires_grad:
        raise RuntimeError(
            f"The stored entry {key!r} requires grad, but the loss treats it as fixed. "
            "Collect under torch.no_grad(), or detach it."
        )
    return tensor


def _within(dist: Distribution, key: Key) -> list[tuple[Key, Distribution]]:
    if not isinstance(dist, CompositeDistribution):
        return [(key, dist)]
    return [part for name, inner in dist.dists.items() for part in _within(inner, path(key, name))]


def _unwrapped(dist: Distribution) -> Distribution:
    return dist.base_dist if isinstance(dist, Independent) else dist
