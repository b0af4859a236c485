"""One part of an action, as a loss sees it."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import CompositeDistribution
from tensordict.utils import NestedKey
from torch import Tensor
from torch.distributions import Independent, kl_divergence
from torchrl import modules

from ..._compat import sample_with_log_prob
from ...data._keys import Key, path, require
from ...data._validity import Validity
from ...distributions import (
    MaskedCategorical,
    MaskedDistribution,
    MaskedMultiCategorical,
    MaskedSubset,
)
from ...distributions._adapt import as_masked, validates
from ...distributions._kl import masked_kl, subset_kl
from ...distributions._multi_categorical import multi_kl
from ...distributions._switched import harmless_action
from ...functional._checks import assert_async

_NO_ACTION = (
    "`action` is no whole number within the action space, at a step that counts. Store it as the "
    "actor wrote it, or leave that step out with `loss_mask_key`."
)
_DISCRETE = (modules.MaskedCategorical, MaskedMultiCategorical, MaskedSubset)


class Head:
    """One action's distribution. Its log-prob, entropy and KL are 0 where it does not act."""

    def __init__(self, dist: Any, valid: Validity) -> None:
        own_dims, self.switch, self.acting = len(dist.batch_shape), None, valid
        if isinstance(base := _unwrapped(dist), MaskedDistribution):
            dist, self.switch, self.acting = base.base_dist, base, valid.within(~base.empty)
        self.is_masked = isinstance(base := _unwrapped(dist), _DISCRETE)
        if self.is_masked:
            dist = as_masked(base) if isinstance(base, modules.MaskedCategorical) else base
            self.acting = self.acting.within(~dist.empty)
        self.dist, self.joint_dims = dist, len(dist.batch_shape) - own_dims
        self.may_rest = self.is_masked or self.switch is not None

    def log_prob(self, action: Tensor) -> Tensor:
        if self.is_masked and action.is_floating_point():  # the cast would round a fraction
            self.check_in_range(action.where(action.isfinite(), 0))
        # Ours take any index, unless they are asked to validate.
        if not self.is_masked or validates(self.dist):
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
        along = (action,) if isinstance(self.dist, MaskedSubset) else ()
        try:
            return self.acting.clear(self.dist.entropy(*along))
        except NotImplementedError:
            return None

    def sampled_entropy(self, samples: int, reparameterize: bool) -> Tensor:
        log_prob = sample_with_log_prob(self.dist, samples, reparameterize)[1]
        return self.acting.clear(-log_prob.mean(0))

    def kl_from(self, old: Head, action: Tensor, samples: int) -> Tensor:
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


def parts(dist: Any, key: NestedKey) -> list[tuple[Key, Any]]:
    """Each head's distribution, by its action's key: `key`, or the names in a composite."""
    return _within(dist, ()) if isinstance(dist, CompositeDistribution) else [(path(key), dist)]


def stored_action(data: TensorDictBase, key: Key) -> Tensor:
    return fixed(require(data, key, "action"), key)


def fixed(tensor: Tensor, key: NestedKey) -> Tensor:
    if tensor.requires_grad:
        raise RuntimeError(
            f"The stored entry {key!r} requires grad, but the loss treats it as fixed. "
            "Collect under torch.no_grad(), or detach it."
        )
    return tensor


def _within(dist: Any, key: Key) -> list[tuple[Key, Any]]:
    if not isinstance(dist, CompositeDistribution):
        return [(key, dist)]
    return [part for name, inner in dist.dists.items() for part in _within(inner, path(key, name))]


def _unwrapped(dist: Any) -> Any:
    return dist.base_dist if isinstance(dist, Independent) else dist
