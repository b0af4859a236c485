"""Which positions of each input the mask covers."""

from __future__ import annotations

import itertools
import warnings
from typing import Any

from tensordict import TensorDict, is_tensor_collection
from torch import Tensor

from ..data._alignment import any_within, fit, pad_right
from ..data._entries import Leaf
from ..data._keys import Key
from ..data._validity import Validity
from ..functional._checks import broadcasts_to
from ._containers import arrays_in


def line_up(inputs: Any, given: dict[Key, Leaf], mask_keys: list[Key]) -> dict[Key, Tensor]:
    """For each input that has a masked position, what counts along its leading dimensions."""
    data = _holder_of_masks(inputs, given, mask_keys)
    valid = Validity()
    for key in mask_keys:
        valid = valid.within_entry(data, key)
    assert valid.keep is not None
    mask = pad_right(valid.keep, max(data.get(key).ndim for key in mask_keys))

    keeps = {}
    passed_over = [f"'{'/'.join(key)}'" for key in arrays_in(inputs)]
    for key, leaf in given.items():
        if leaf.key in mask_keys:
            continue
        x, is_whole = leaf.tensor, True
        keep = valid.keep_for_leaf(leaf, valid.keep.ndim)  # with no agents merged
        if data is inputs and _batch_sizes_decide(valid, leaf, keep, data.batch_dims):
            keep = valid.keep_for_leaf(leaf, data.batch_dims)
        else:
            keep, is_whole = _by_shape(keep, keep if leaf.members else mask, _shape(x))
        if not is_whole:
            passed_over.append(f"'{'/'.join(key)}' {_shape(x)}")
        if not fit(keep, _shape(x)[:1] if x.is_nested else x.shape).all() and x.numel():
            keeps[key] = keep
    if passed_over:
        warnings.warn(
            f"Not audited: {', '.join(passed_over)}. An input must be a torch.Tensor that lines up "
            f"with the mask, {tuple(mask.shape)}; of another, only rows that are masked whole are "
            "filled. Shift or reshape it inside `fn`, or let `fn` close over it.",
            stacklevel=3,
        )
    if not keeps:
        raise ValueError(
            f"The mask, of shape {tuple(mask.shape)}, masks no position of any input, so there is "
            "nothing to audit. Pass a padded batch (0 means masked) that lines up with it."
        )
    return keeps


def _holder_of_masks(inputs: Any, given: dict[Key, Leaf], mask_keys: list[Key]) -> Any:
    """A tensordict with the masks in it."""
    tensors = {leaf.key: leaf.tensor for leaf in given.values()}
    missing = ["/".join(key) for key in mask_keys if key not in tensors]
    if missing or not mask_keys:
        raise KeyError(
            f"`mask_key` must name a torch.Tensor in `inputs`, or list several, of "
            f"{['/'.join(key) for key in tensors]}; found {missing}."
        )
    if is_tensor_collection(inputs):
        return inputs
    return TensorDict({key: tensors[key] for key in mask_keys}, [])


def _batch_sizes_decide(valid: Validity, leaf: Leaf, keep: Tensor, batch_dims: int) -> bool:
    """Whether the layout tells what an entry is. Where a loss would have to guess, the audit
    takes the reading that masks more: beyond the batch size, a mask may be for tokens too.
    """
    assert valid.keep is not None
    if valid.keep.ndim <= batch_dims:
        return True
    is_outside_the_group = valid.in_group and leaf.holder.batch_dims < keep.ndim
    return is_outside_the_group and (leaf.tensor.is_nested or leaf.tensor.ndim == keep.ndim)


def _by_shape(keep: Tensor, mask: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, bool]:
    """`keep` from the left, or else `mask` by broadcasting; and whether that left nothing out."""
    if shape[: keep.ndim] == keep.shape:
        return keep, True
    if -1 not in shape and broadcasts_to(mask.shape, shape):
        return mask.reshape((1,) * (len(shape) - mask.ndim) + mask.shape), True
    pairs = zip(keep.shape, shape, strict=False)
    common = len(list(itertools.takewhile(lambda sizes: sizes[0] == sizes[1], pairs)))
    is_whole = all(size == 1 for size in shape[common : keep.ndim])
    return any_within(keep, common) if common else keep.new_ones(()), is_whole


def _shape(x: Tensor) -> tuple[int, ...]:
    """A nested tensor's rows have no one size, which -1 stands for."""
    return (x.size(0), -1) if x.is_nested else tuple(x.shape)
