"""Reading TorchRL's language-model wrappers, and the ragged batches that they write."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchrl.modules.distributions import LLMMaskedCategorical
from torchrl.modules.llm import LLMWrapperBase

from ...data._keys import require

ATTENTION, ASSISTANT = ("masks", "all_attention_mask"), ("masks", "all_assistant_mask")
STRATEGIES = ("sft", "rlhf", "generic")


def entry(data: TensorDictBase, key: NestedKey) -> Any:
    """A tensor, a list of rows if they are ragged, or None."""
    try:
        return data.get(key, None)
    except RuntimeError:  # asking for a list at once warns wherever the entry is dense
        return data.get(key, as_list=True)


class Padder:
    """Reads the entries of one batch as dense tensors. Ragged ones must agree in their lengths."""

    def __init__(self) -> None:
        self._first: tuple[str, list[int]] | None = None

    def read(
        self, data: TensorDictBase, key: NestedKey, role: str, side: str = "left", value: float = 0
    ) -> Tensor:
        found = entry(data, key)
        rows = require(data, key, role) if found is None else found
        if isinstance(rows, Tensor) and not rows.is_nested:
            return rows
        for _ in range(data.batch_dims - 1):
            rows = [row for part in rows for row in part]
        rows = list(rows)
        if len({row.shape for row in rows}) == 1:
            return torch.stack(rows).unflatten(0, data.batch_size)
        self._check(role, [len(row) for row in rows])
        dense = pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)
        return dense.unflatten(0, data.batch_size)

    def masks(self, data: TensorDictBase, keys: list[NestedKey]) -> TensorDictBase:
        """Those of the validity masks at `keys` that `data` has."""
        found = [key for key in keys if entry(data, key) is not None]
        masks = {key: self.read(data, key, "loss_mask_key") for key in found}
        return TensorDict(masks, data.batch_size)

    def _check(self, role: str, lengths: list[int]) -> None:
        self._first = other, expected = self._first or (role, lengths)
        if lengths != expected:
            raise ValueError(
                f"The rows of `{role}` have the lengths {lengths}, but those of `{other}` have "
                f"{expected}. Compute both on the same tokens, the prompt's included."
            )


def predicted(attended: Tensor) -> Tensor:
    """The tokens after a row's first, which a wrapper scores from padding or from zeros."""
    return attended & (attended.cumsum(-1) > 1)


def run_actor(
    actor: Any, data: TensorDictBase, strategy: str, tokens_key: NestedKey, padder: Padder
) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, the tokens that they score, and which of those a masking strategy keeps.

    The distribution's own methods are left alone: they read the masked logits, and copy them all.
    """
    is_wrapper = isinstance(actor, LLMWrapperBase)
    if is_wrapper and not actor.pad_output and isinstance(data, TensorDict) and data.batch_dims:
        data = data.to_lazystack(0)  # only a stack has room for ragged logits
    if hasattr(actor, f"_get_{strategy}_dist"):  # what TorchRL's own loss asks its actor for
        dist = getattr(actor, f"_get_{strategy}_dist")(data)
    else:
        dist = actor.get_dist(data, logits_key="logits") if hasattr(actor, "get_dist") else None
    if not (isinstance(dist, LLMMaskedCategorical) and dist.position_level_masking):
        raise TypeError(
            "`actor_network` must be one of TorchRL's language-model wrappers, or have a "
            "`get_dist` that gives an LLMMaskedCategorical with a mask for each position; found "
            f"{type(actor if dist is None else dist).__name__}. TokenPPOLoss takes any other actor."
        )
    # Read only now, since a wrapper that tokenises a conversation writes its own tokens.
    tokens = padder.read(data, tokens_key, "action")
    keep = predicted(dist.mask) if is_wrapper and strategy == "generic" else dist.mask
    return dist.logits, tokens, keep
