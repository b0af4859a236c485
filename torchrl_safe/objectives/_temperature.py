"""`alpha_loss`, the one term that takes a value for each row beside its batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from tensordict import TensorDictBase
from torch import Tensor

from ..masking._calls import call, caller_of
from ..masking._reading import LOG_PROB, Reading
from ._objective import Objective

Result = TypeVar("Result")


class Tempered(Objective):
    """A loss that learns the weight of its entropy bonus."""

    _has_met_a_mask = False

    def _reading(self, data: TensorDictBase, time_dim: int | None = None) -> Reading:
        batch = super()._reading(data, time_dim)
        if not self._has_met_a_mask and self._has_masks(batch):
            self._has_met_a_mask = True
        return batch

    def _has_masks(self, batch: Reading) -> bool:
        """Whether bare log-probs of this batch would give a wrong `alpha_loss`."""
        return batch.valid.keep is not None or batch.is_prepared

    def _check_nothing_was_masked(self) -> None:
        """Within a call of this loss, the log-probs are of rows that it has prepared."""
        if self._has_met_a_mask and caller_of(self) is None:
            raise TypeError(
                "`alpha_loss` got no `tensordict`, and this loss has met a mask, so it cannot tell "
                "which log-probs count. Pass their batch as well."
            )

    def _on_rows(
        self, term: Callable[[TensorDictBase], Result], log_prob: Tensor, data: TensorDictBase
    ) -> Result:
        """`term`, on the batch with `log_prob` as its entry `LOG_PROB`, masked as any other is."""
        return call(self, term, (data.copy().set(LOG_PROB, log_prob),), {})
