"""Which positions of each input the mask covers."""

from __future__ import annotations

import functools
import itertools
import operator
import warnings
from typing import Any

from tensordict import TensorDict, is_tensor_collection
from torch import Tensor

from ..functional._checks import broadcasts_to
from ..masking._entries import Key, Leaf
from ..masking._reading import Reading
from ..masking._validity import Owners, Validity, any_within, either, fit, pad_right
from ._containers import arrays_in


def line_up(
    inputs: Any,
    given: dict[Key, Leaf],
    mask_keys: list[Key],
    agent_keys: list[Key] | None,
    is_loss: bool,
) -> dict[Key, Tensor]:
    """For each input that has a masked position, what counts along its leading dimensions.

    To a loss, a row with no agent is masked whole. To other code it may just have no units.
    """
    data = _holder_of_masks(inputs, given, mask_keys)
    for listed in agent_keys or ():
        if not any(
            listed in (x.key[: len(listed)], x.key[1:][: len(listed)]) for x in given.values()
        ):
            raise KeyError(f"`agent_keys` names {listed}, which is not in `inputs`.")
    valid = Validity(owners=Owners(None if agent_keys is None else tuple(agent_keys)))
    for key in mask_keys:
        valid = valid.within_entry(data, key)
    assert valid.keep is not None
    mask = pad_right(valid.keep, max(data.get(key).ndim for key in mask_keys))

    each = [Validity().within_entry(data, key).keep for key in mask_keys]
    row_dims = data.batch_dims or valid.keep.ndim - 1
    rows = [pad_right(x, row_dims) for x in each if x is not None and x.ndim <= row_dims]

    keeps, shared = {}, []
    hands_over = _hand_overs(data, mask_keys) if is_loss else None
    passed_over = [f"'{'/'.join(key)}'" for key in arrays_in(inputs)]
    for key, leaf in given.items():
        if leaf.key in mask_keys:
            continue
        x, is_whole = leaf.tensor, True
        if data is inputs and valid.keep.ndim <= data.batch_dims:
            keep = leaf.part_of(valid.keep)
        elif agent_keys is not None and not (
            is_loss or valid.owners.is_per_agent(leaf, valid.keep)
        ):
            if not rows:
                shared.append(f"'{'/'.join(key)}'")
                continue
            keep = leaf.part_of(functools.reduce(operator.and_, rows))
            keep, is_whole = _by_shape(keep, keep, _shape(x))
        elif valid.owners.listed is not None:
            keep = valid.keep_for_leaf(leaf, row_dims)
        else:
            # Where a loss would guess, take the reading that masks more: it may be for tokens.
            keep = leaf.part_of(valid.keep)
            keep, is_whole = _by_shape(keep, keep if leaf.members else mask, _shape(x))
        if hands_over is not None and key[0] == "next" and keep.ndim > hands_over.ndim:
            keep = either(keep, hands_over)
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
    if shared and not any_within(valid.keep, row_dims).all():
        warnings.warn(
            f"Not audited: {', '.join(shared)}, in the rows where nothing in `agent_keys` counts. "
            "List a mask for the rows in `mask_key` too, to say whether those are padding.",
            stacklevel=3,
        )
    if not keeps:
        raise ValueError(
            f"The mask, of shape {tuple(mask.shape)}, masks no position of any input, so there is "
            "nothing to audit. Pass a padded batch (0 means masked) that lines up with it."
        )
    return keeps


def _hand_overs(data: Any, mask_keys: list[Key]) -> Tensor | None:
    """The steps after which a team's value is that of agents who are masked in them."""
    if data.get(("next", "done"), None) is None:
        return None
    batch = Reading.of(data, mask_keys, named=mask_keys)
    batch.cooperative = True
    return batch.hands_over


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
