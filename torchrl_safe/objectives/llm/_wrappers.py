"""Reading TorchRL's language-model wrappers, and the ragged batches that they write."""

from __future__ import annotations

import copy
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.modules.distributions import LLMMaskedCategorical
from torchrl.modules.llm import LLMWrapperBase, TransformersWrapper

from ...masking._entries import require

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
        return _padded(rows, side, value).unflatten(0, data.batch_size)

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


def _padded(rows: list[Tensor], side: str, value: float) -> Tensor:
    """As `pad_sequence`, whose backward pass copies the whole batch once for each row."""
    width, pieces = max(map(len, rows)), []
    for row in rows:
        padding = row.new_full((), value).expand(width - len(row), *row.shape[1:])
        pieces += [padding, row] if side == "left" else [row, padding]
    return torch.cat(pieces).unflatten(0, (len(rows), width))


def unpads(actor: Any) -> bool:
    """Whether it returns ragged rows, without the tokens that their attention masks leave out."""
    return isinstance(actor, LLMWrapperBase) and not actor.pad_output


def predicted(attended: Tensor) -> Tensor:
    """The tokens after a row's first, which a wrapper scores from padding or from zeros."""
    return attended & (attended.cumsum(-1) > 1)


def run_actor(
    actor: Any, data: TensorDictBase, strategy: str, tokens_key: NestedKey, padder: Padder
) -> tuple[Tensor, Tensor, Tensor, TensorDictBase]:
    """The logits, the tokens that they score, those that a strategy keeps, and all that it wrote.

    The distribution's own methods are left alone: they read the masked logits, and copy them all.
    """
    if unpads(actor) and isinstance(data, TensorDict) and data.batch_dims:
        data = data.to_lazystack(0)  # only a stack has room for ragged logits
    dist, written = _distribution(actor, data, strategy)
    if not (isinstance(dist, LLMMaskedCategorical) and dist.position_level_masking):
        raise TypeError(
            "`actor_network` must be one of TorchRL's language-model wrappers, or have a "
            "`get_dist` that gives an LLMMaskedCategorical with a mask for each position; found "
            f"{type(actor if dist is None else dist).__name__}. TokenPPOLoss takes any other actor."
        )
    # Read only now, since a wrapper that tokenises a conversation writes its own tokens.
    tokens = padder.read(data, tokens_key, "action")
    is_wrapper = isinstance(actor, LLMWrapperBase)
    keep = predicted(dist.mask) if is_wrapper and strategy == "generic" else dist.mask
    if written is data or not unpads(actor):
        return dist.logits, tokens, keep, written
    del dist  # its logits went through `pad_sequence`
    return padder.read(written, "logits", "logits"), tokens, keep, written


def _distribution(actor: Any, data: TensorDictBase, strategy: str) -> tuple[Any, TensorDictBase]:
    """What TorchRL's own loss asks its actor for, and the outputs that it was made from."""
    method = f"_get_{strategy}_dist"
    if not hasattr(actor, method):
        dist = actor.get_dist(data, logits_key="logits") if hasattr(actor, "get_dist") else None
        return dist, data
    if not isinstance(actor, TransformersWrapper):
        return getattr(actor, method)(data), data
    # The wrapper returns the distribution alone, so a shallow copy of it notes its outputs.
    twin = copy.copy(actor)
    outputs: list[TensorDictBase] = []

    def forward(*args: Any, **kwargs: Any) -> TensorDictBase:
        outputs[:] = [type(actor).forward(twin, *args, **kwargs)]
        return outputs[0]

    twin.forward, twin.out_keys = forward, list(actor.out_keys)
    return getattr(twin, method)(data), outputs.pop()
