"""A distribution of any kind, switched off row by row."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, kl_divergence, register_kl, transform_to
from torchrl import modules

from .._public import public
from ..functional._checks import assert_async, broadcasts_to
from ..functional._mask import as_bool


@public
class MaskedDistribution(Distribution):
    """Switches a head of any kind off in the rows that do not use it.

    Where `mask` is 0, the parameters and the action may hold anything. The log-prob, the entropy
    and the KL are 0 there, and so are samples, modes and means.

    Args:
        distribution_class: Is called with `parameters`. Bind a tensor that does not broadcast with
            the others, or a `mask` for the head itself, with `functools.partial`.
        mask: Non-zero where the head is used. It lines up with the head's batch shape from the
            left, so `[batch]` and `[batch, 1]` both fit parameters of shape `[batch, features]`.
        **parameters: The head's arguments.

    Attributes:
        base_dist: The head, with harmless parameters in the rows that are off.
        empty: Which rows are off.
    """

    arg_constraints = {}  # noqa: RUF012 - torch declares it for instances

    def __init__(
        self, distribution_class: Callable[..., Distribution], *, mask: Tensor, **parameters: Any
    ) -> None:
        if mask is None:
            raise TypeError(
                "`mask` must be a tensor, found None. An actor passes None for an entry that the "
                "tensordict lacks: check the name in its `in_keys`."
            )
        if not callable(distribution_class):
            raise TypeError(
                f"`distribution_class` must be a class, found {distribution_class!r}. Pass the "
                "class, and its parameters as keywords, so that they can be cleared first."
            )
        is_on = as_bool(mask)
        self.base_dist = base = distribution_class(
            **_cleared(parameters, is_on, distribution_class)
        )
        self.empty = ~_lined_up(is_on, base.batch_shape).expand(base.batch_shape)
        self.has_rsample = base.has_rsample
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.base_dist.support

    @property
    def logits(self) -> Tensor:
        """Those of a discrete head; 0 where it is off."""
        return self._zeroed(self.base_dist.logits)  # type: ignore[attr-defined]

    @property
    def probs(self) -> Tensor:
        """Those of a discrete head; 0 where it is off."""
        return self._zeroed(self.base_dist.probs)  # type: ignore[attr-defined]

    @property
    def mode(self) -> Tensor:
        return self._zeroed(self.base_dist.mode)

    @property
    def mean(self) -> Tensor:
        return self._zeroed(self.base_dist.mean)

    @property
    def deterministic_sample(self) -> Tensor:
        typical = getattr(self.base_dist, "deterministic_sample", None)
        if typical is not None:
            return self._zeroed(typical)
        return self.mode if self.support.is_discrete else self.mean

    def sample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        shape = torch.Size(sample_shape or ())
        return self._zeroed(self.base_dist.sample(shape), len(shape))

    def rsample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        shape = torch.Size(sample_shape or ())
        return self._zeroed(self.base_dist.rsample(shape), len(shape))

    def log_prob(self, value: Tensor) -> Tensor:
        # TorchRL's one-hot distributions declare no event shape.
        one_hot = modules.OneHotCategorical | modules.MaskedOneHotCategorical
        event_dims = 1 if isinstance(self.base_dist, one_hot) else len(self._event_shape)
        is_off = _padded(self.empty, self.empty.ndim + event_dims)
        value = torch.where(is_off, harmless_action(self.base_dist, value), value)
        return torch.where(self.empty, 0, self.base_dist.log_prob(value))

    def entropy(self) -> Tensor:
        return self._zeroed(self.base_dist.entropy())

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> MaskedDistribution:
        """The same distribution, repeated over a larger batch."""
        new = copy.copy(self)
        new._batch_shape = torch.Size(batch_shape)
        new.base_dist = self.base_dist.expand(new._batch_shape)
        new.empty = self.empty.expand(new._batch_shape)
        return new

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist!r})"

    def _zeroed(self, x: Tensor, sample_dims: int = 0) -> Tensor:
        return torch.where(_padded(self.empty, x.ndim - sample_dims), x.new_zeros(()), x)


@register_kl(MaskedDistribution, MaskedDistribution)
def _switched_kl(p: MaskedDistribution, q: MaskedDistribution) -> Tensor:
    assert_async(p.empty == q.empty, "`p` and `q` must have the same `mask`, found two masks.")
    return torch.where(p.empty, 0, kl_divergence(p.base_dist, q.base_dist))


def harmless_action(dist: Any, like: Tensor) -> Tensor:
    """An action of finite log-prob. Zero is not one under a Beta or a Gamma."""
    typical = getattr(dist, "deterministic_sample", None)
    if typical is None:
        try:
            typical = transform_to(dist.support)(torch.zeros_like(like))
        except NotImplementedError:  # the support is discrete, or not declared
            typical = dist.sample()
    return typical.detach().to(like.dtype)


def _cleared(parameters: dict[str, Any], is_on: Tensor, build: Any) -> dict[str, Any]:
    """The parameters, with valid values where the head is off. Booleans are always valid."""
    declared = getattr(getattr(build, "func", build), "arg_constraints", None)
    declared = declared if isinstance(declared, dict) else {}
    tensors = {
        name: (x, declared.get(name, constraints.positive))
        for name, x in parameters.items()
        if isinstance(x, Tensor) and x.dtype != torch.bool
    }
    shapes = [x.shape[: x.ndim - rule.event_dim] for x, rule in tensors.values()]
    is_on = _lined_up(is_on, torch.broadcast_shapes(*shapes))
    stand_ins = {name: _stand_in(x, rule) for name, (x, rule) in tensors.items()}
    # No constraint says that `low` stays below `high`. One that is a number cannot be replaced.
    given = getattr(build, "keywords", {}) | parameters
    if "low" in tensors:
        high = 1 if "high" in tensors else given.get("high", 1)
        stand_ins["low"] = _like(high - 1, stand_ins["low"]).clamp_max(-1)
    elif "high" in tensors:
        stand_ins["high"] = _like(given.get("low", 0) + 1, stand_ins["high"]).clamp_min(1)
    return parameters | {
        name: torch.where(_padded(is_on, is_on.ndim + rule.event_dim), x, stand_ins[name])
        for name, (x, rule) in tensors.items()
    }


def _like(bound: Any, x: Tensor) -> Tensor:
    return torch.as_tensor(bound).to(x) if hasattr(bound, "shape") else x.new_full((), bound)


def _stand_in(x: Tensor, rule: constraints.Constraint) -> Tensor:
    is_vague = isinstance(rule, type(constraints.dependent))
    if is_vague or rule.is_discrete or not x.is_floating_point():
        return x.new_ones(())
    return transform_to(rule)(x.new_zeros(x.shape[x.ndim - rule.event_dim :]))


def _lined_up(mask: Tensor, shape: Sequence[int]) -> Tensor:
    fitted = mask
    while fitted.ndim > len(shape) and fitted.shape[-1] == 1:
        fitted = fitted.squeeze(-1)
    fitted = _padded(fitted, len(shape))
    if not broadcasts_to(fitted.shape, shape):
        raise ValueError(
            f"`mask` has shape {tuple(mask.shape)}, but must line up from the left with the "
            f"head's rows, {tuple(shape)}. Give it one entry for each row."
        )
    return fitted


def _padded(mask: Tensor, ndim: int) -> Tensor:
    return mask[(..., *[None] * (ndim - mask.ndim))]
