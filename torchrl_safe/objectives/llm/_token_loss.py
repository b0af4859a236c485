"""The base of the token-level losses: what their actor gets in a row that is masked whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from ...functional._distributed import Group
from ...functional._mask import Mask
from ...masking._entries import leaves
from ...masking._inputs import by_row, filled
from ...masking._options import BatchModule
from ...masking._reading import MaskKey
from ...masking._rules import Rules
from ...masking._validity import Validity, any_within, pad_right


class TokenLoss(BatchModule):
    """Comes before a loss module in the bases. A subclass writes `forward`."""

    _fill = "copy"
    _mask_rules = Rules(has_tokens=True)

    def __init__(
        self,
        *args: Any,
        loss_mask_key: MaskKey = "auto",
        fill: Literal["zeros", "copy"] = "copy",
        group: Group = None,
        **kwargs: Any,
    ) -> None:
        if "agent_keys" in kwargs:
            raise TypeError(f"{type(self).__name__} has no `agent_keys`, since it has no agents.")
        super().__init__(*args, loss_mask_key=loss_mask_key, fill=fill, group=group, **kwargs)

    def _actor_keys(self) -> list[NestedKey]:
        return getattr(self.actor_network, "in_keys", [])


def without_masked_rows(
    data: TensorDictBase, valid: Validity, row_dims: int, keys: Sequence[NestedKey]
) -> TensorDictBase:
    """A shallow copy of `data`, with `keys` filled in the rows that `valid` masks whole.

    In any other row, a masked token may be context for one that counts.
    """
    if valid.keep is None:
        return data.copy()
    rows = replace(valid, keep=any_within(valid.keep, row_dims))
    inputs = filled(data, rows, keys)
    if valid.fill == "copy":
        # With no row to copy, integers were given 0, which as an attention mask can make NaN.
        for leaf in leaves(inputs, keys):
            keep = rows.keep_for_leaf(leaf, data.batch_dims)
            leaf.replace(by_row(_ones_unless, leaf.tensor, keep.any().expand_as(keep)))
    return inputs


def _ones_unless(x: Tensor, keep: Tensor) -> Tensor:
    return Mask(pad_right(keep, x.ndim)).clear(x, 1)
