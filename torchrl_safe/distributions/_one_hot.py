"""The masked categorical distribution, with actions as one-hot vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import constraints
from torchrl import modules
from torchrl.modules.distributions import ReparamGradientStrategy

from .._public import public
from ..functional._logits import best, perturbed
from ._arguments import OMITTED
from ._categorical import MaskedCategorical


@public
class MaskedOneHotCategorical(MaskedCategorical, modules.MaskedOneHotCategorical):
    """`MaskedCategorical` whose samples, modes and `log_prob` arguments are one-hot.

    It takes the arguments of `MaskedCategorical`, and one more.

    Args:
        grad_method: How `rsample` gets its gradient: from the probabilities (`PassThrough`), or
            from a Gumbel-softmax (`RelaxedOneHot`).
    """

    def __init__(
        self,
        logits: Tensor | None = None,
        probs: Tensor | None = None,
        mask: Tensor | None = OMITTED,
        indices: Tensor | None = OMITTED,
        neg_inf: float = -math.inf,
        padding_value: int | None = None,
        grad_method: ReparamGradientStrategy = ReparamGradientStrategy.PassThrough,
        *,
        floor: float | None = None,
        temperature: float = 1.0,
        validate_args: bool | None = False,
    ) -> None:
        if not isinstance(grad_method, ReparamGradientStrategy):
            raise ValueError(
                f"`grad_method` must be one of {list(ReparamGradientStrategy)}, "
                f"found {grad_method!r}."
            )
        self.grad_method = grad_method
        super().__init__(
            logits,
            probs,
            mask=mask,
            indices=indices,
            neg_inf=neg_inf,
            padding_value=padding_value,
            floor=floor,
            temperature=temperature,
            validate_args=validate_args,
        )

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.one_hot

    def rsample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """An exactly one-hot sample in the logits' dtype, with a straight-through gradient."""
        shape = () if sample_shape is None else tuple(sample_shape)
        if self.grad_method is ReparamGradientStrategy.PassThrough or self.temperature == 0:
            hard, soft = self.sample(shape), self._spread(self.probs)
        else:
            soft = self._spread(perturbed(self._log_probs, shape).softmax(-1))
            hard = self._encode(best(soft))
        return (hard + (soft - soft.detach())).to(self._input_dtype)

    def _spread(self, listed: Tensor) -> Tensor:
        """Lay values out over all the actions."""
        if self._actions is None:
            return listed
        full = listed.new_zeros(*listed.shape[:-1], self.num_samples)
        return full.scatter_add(-1, self._actions.expand_as(listed), listed)

    def _encode(self, actions: Tensor) -> Tensor:
        blank = actions.new_zeros(*actions.shape, self.num_samples)
        return blank.scatter(-1, actions.unsqueeze(-1), 1)

    def _decode(self, value: Tensor) -> Tensor:
        if value.shape[-1:] != (self.num_samples,):
            raise ValueError(
                f"One-hot actions need a last dimension of {self.num_samples}, found shape "
                f"{tuple(value.shape)}. Indices need MaskedCategorical."
            )
        return (value.byte() if value.dtype == torch.bool else value).argmax(-1)
