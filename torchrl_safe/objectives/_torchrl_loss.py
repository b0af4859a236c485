"""The base of the drop-ins that run TorchRL's code, and hand it the mask as it reads one."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from .. import _compat
from ..estimators._estimator import Estimator
from ..estimators._td import CARRIED
from ..functional._mask import Mask
from ..masking._inputs import in_keys
from ..masking._pooling import refuse_group
from ..masking._reading import NOTE, SHIFTED, VALID, Reading, priority_weight
from ..masking._rules import Rules
from ..networks._unrolling import missing_states, unrolled
from ._masked import ForeignLoss, would_count

RULES = Rules(is_foreign=True, reads_mask=True)
# Where TorchRL cannot take a mask, it is given one as the weights of prioritised replay.
_MASK_AS_WEIGHTS = NOTE + "weights"


class TorchRLLoss(ForeignLoss):
    """Under a static fill, or a mask for each agent, TorchRL reduces under the mask itself.

    Older versions cannot, but some losses there take priority weights, which serve as a mask.
    """

    _mask_rules = RULES
    _masks_since = (0, 14)  # the first TorchRL in which it takes each mean under its mask
    _takes_weights = False
    _selects_for_estimator = False  # and so hands it little more of the batch than "next"
    _next_actor: str | None = None  # the parameters with which it acts in the next state

    def _batch_statistic(self) -> str | None:
        """What the loss takes over the whole batch, whatever its mask."""
        return None

    def _takes_own_means(self) -> bool:
        can_mask = self._masks_since <= _compat.VERSION or self._takes_weights
        return can_mask and self._batch_statistic() is None

    def _hand_over_mask(self, batch: Reading, is_empty: bool) -> None:
        data, valid, cause = batch.data, batch.valid, self._batch_statistic()
        if cause is not None and valid.group is not None:
            raise refuse_group(self, cause)
        if self._next_actor is not None:
            self._complete_next_states(batch)
        data.exclude(VALID, SHIFTED, inplace=True)  # which some versions read in any case
        if valid.keep is not None and not (is_empty or self._takes_own_means()):
            if cause is not None:
                raise ValueError(f"{would_count(self, batch)} The cause is {cause}.")
            cure = f"Or upgrade to TorchRL 0.{self._masks_since[1]}."
            raise NotImplementedError(f"{would_count(self, batch)} {cure}")
        if valid.keep is not None:
            super()._hand_over_mask(batch, is_empty)
        if valid.keep is not None and self._takes_weights and self._masks_since > _compat.VERSION:
            like = data.get(batch.key("reward")).squeeze(-1)
            like = like if like.ndim >= valid.keep.ndim else valid.keep.to(like.dtype)
            stored = priority_weight(self, data)
            weight = valid.clear(torch.ones_like(like) if stored is None else stored)
            # TorchRL divides by their sum.
            data.set(_MASK_AS_WEIGHTS, Mask(valid.keep.any()).clear(weight, 1))
        if self._selects_for_estimator:
            self._carry_to_estimator(batch)

    def _complete_next_states(self, batch: Reading) -> None:
        """Unroll the actor where no state was stored. Each critic would need its own."""
        if missing := missing_states(batch, self.qvalue_network):
            raise KeyError(
                f"{type(self).__name__} starts its recurrent critics' targets from the states "
                f"{missing} under 'next', which the batch lacks. Run a critic as you collect, so "
                "that they are stored, or let the critics read the features of the actor's memory."
            )
        if missing_states(batch, self.actor_network):
            params, later = getattr(self, str(self._next_actor)), batch.data.get("next")
            batch.data.set("next", unrolled(later, batch, self.actor_network, params))

    def _carry_to_estimator(self, batch: Reading) -> None:
        """Our estimator finds the rest of the batch under "next"."""
        if isinstance(self.value_estimator, Estimator):
            data, network = batch.data, self.value_estimator.value_network
            states = [] if batch.data.get("is_init", None) is None else in_keys([network])
            data.set(CARRIED, data.select(*batch.entries(), *states, strict=False).copy())
        elif batch.lengths is not None:
            raise ValueError(
                f"{type(self).__name__} hides the lengths of n-step data from its estimator, a "
                f"{type(self.value_estimator).__name__}. Derive that from one of torchrl_safe's."
            )

    def _loss_mask_keys(self) -> tuple[NestedKey, ...]:
        return VALID, SHIFTED[0]  # the second is what its own estimator may write

    def _maybe_get_priority_weight(self, tensordict: TensorDictBase) -> Tensor | None:
        return tensordict.get(_MASK_AS_WEIGHTS, priority_weight(self, tensordict))
