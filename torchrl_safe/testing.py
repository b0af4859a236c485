"""An audit of any function or loss module: does what sits under its mask reach anything?"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from tensordict.utils import NestedKey
from torch import Tensor

from ._trial import Key, Trial, tensors_in
from .data._alignment import pad_right
from .data._keys import path
from .functional._checks import broadcasts_to, sizes_clash
from .functional._mask import as_bool

__all__ = ["Leak", "assert_no_leak", "find_leaks"]

_SHOWN_FOR_EACH_INPUT = 6


@dataclass(frozen=True)
class Leak:
    """One finding of the audit.

    Attributes:
        input: The entry that was filled, with `/` between nested names.
        value: What its masked positions were filled with.
        reached: The output, gradient or buffer that changed, or the error that was raised.
    """

    input: str
    value: float
    reached: str

    def __str__(self) -> str:
        return f"{self.value} at the masked positions of '{self.input}' reaches {self.reached}"


def find_leaks(
    fn: Callable[[Any], Any], inputs: Mapping[Any, Any] | TensorDictBase, mask_key: NestedKey
) -> list[Leak]:
    """Fill the masked positions of each input in turn, and report whatever changes.

    Floats are filled with NaN, ±inf, huge and ordinary values, integers with ids in and out of
    range, and booleans with both values. Each run is compared exactly with a clean one: its
    outputs, the gradients of all parameters and float inputs, the modules' parameters and buffers,
    and what a loss module writes back.

    Every run starts from the same random state, on copies of the inputs. Afterwards that state is
    as it was, and so are the modules that `fn` is or refers to.

    Args:
        fn: Called as `fn(inputs)`. It returns tensors or numbers, alone or in containers.
        inputs: A tensordict or a dict of tensors. The mask lines up with each from the left, or
            failing that broadcasts to it. Let `fn` close over whatever the mask does not govern.
        mask_key: The validity mask in `inputs`; 0 means masked.

    Raises:
        ValueError: If the audit could prove nothing: no position is masked, two clean runs
            differ, or a clean run is NaN and no leak explains it.
    """
    if torch.is_inference_mode_enabled():
        raise ValueError("The audit needs gradients. Call it outside torch.inference_mode().")
    given = dict(tensors_in(inputs))
    masked = _masked_positions(inputs, given, path(mask_key))
    # NaN that is there already would hide the effect of any other.
    clean = given | {
        k: given[k].masked_fill(m & ~given[k].isfinite(), 0) for k, m in masked.items()
    }
    trial = Trial(fn, inputs, clean, path(mask_key))
    expected = trial.run({})
    if unsteady := _differences(expected, trial.run({})):
        raise ValueError(
            f"Two runs of `fn` on the same inputs differ in {unsteady[0]}. "
            "Seed its own generators, and reset any state that it keeps."
        )

    leaks = []
    for key, positions in masked.items():
        for value in _poisons(given[key]):
            try:
                found = trial.run({key: clean[key].masked_fill(positions, value)})
                reached = _differences(expected, found)
            except Exception as error:  # a crash on masked data is a leak too
                reached = [f"an error ({type(error).__name__}: {str(error)[:200]})"]
            leaks += [Leak("/".join(key), value, place) for place in reached]
    if not leaks and (blind := [name for name, x in expected.items() if x.isnan().any()]):
        raise ValueError(
            f"The clean run is NaN in {blind[0]}, which hides any leak. Fix that first."
        )
    return leaks


def assert_no_leak(
    fn: Callable[[Any], Any], inputs: Mapping[Any, Any] | TensorDictBase, mask_key: NestedKey
) -> None:
    """Raise an `AssertionError` that lists what `find_leaks` finds, if it finds anything."""
    leaks = find_leaks(fn, inputs, mask_key)
    lines = []
    for name in dict.fromkeys(leak.input for leak in leaks):
        # Each place once, with the first value that reached it.
        places = {leak.reached: leak for leak in reversed(leaks) if leak.input == name}
        found = sorted(places.values(), key=leaks.index)
        lines += [f"  {leak}" for leak in found[:_SHOWN_FOR_EACH_INPUT]]
        if len(found) > _SHOWN_FOR_EACH_INPUT:
            lines.append(f"  ... and {len(found) - _SHOWN_FOR_EACH_INPUT} more places")
    if lines:
        raise AssertionError("\n".join(["Masked data leaks:", *lines]))


def _masked_positions(inputs: Any, given: dict[Key, Tensor], mask_key: Key) -> dict[Key, Tensor]:
    if mask_key not in given:
        raise KeyError(
            f"`mask_key` must name a torch.Tensor in `inputs`, one of "
            f"{['/'.join(key) for key in given]}; found {'/'.join(mask_key)!r}."
        )
    keep = as_bool(given[mask_key])
    positions, passed_over = {}, _foreign_arrays(inputs)
    for key, x in given.items():
        shared_dims = _shared_dims(inputs, mask_key, key, x)
        fitted = _fit(keep, x, shared_dims)
        if key != mask_key and fitted is not None and not fitted.expand_as(x).all():
            positions[key] = ~fitted
        elif shared_dims is None and _clashes(keep, x):
            passed_over.append(f"'{'/'.join(key)}' {tuple(x.shape)}")
    if passed_over:
        warnings.warn(
            f"Not audited: {', '.join(passed_over)}. An input must be a torch.Tensor that lines up "
            f"with the mask, {tuple(keep.shape)}. Shift both alike, or let `fn` close over it.",
            stacklevel=3,
        )
    if not positions:
        raise ValueError(
            f"The mask, of shape {tuple(keep.shape)}, masks no position of any input, so there is "
            "nothing to audit. Pass a padded batch (0 means masked) that lines up with it."
        )
    return positions


def _foreign_arrays(inputs: Any) -> list[str]:
    entries = () if is_tensor_collection(inputs) else inputs.items()
    return [repr(k) for k, x in entries if hasattr(x, "__array__") and not isinstance(x, Tensor)]


def _clashes(keep: Tensor, x: Tensor) -> bool:
    """Whether `x` has as many dimensions as the mask, and still cannot be lined up with it."""
    differs = sizes_clash(keep.shape, x.shape)
    return differs and x.ndim >= keep.ndim and not broadcasts_to(keep.shape, x.shape)


def _shared_dims(inputs: Any, mask_key: Key, key: Key, x: Tensor) -> int | None:
    """The batch dimensions, if `x` is a vector that the agents share, whatever its length."""
    if not is_tensor_collection(inputs) or len(mask_key) == 1:
        return None
    group_dims = inputs.get(mask_key[:-1]).batch_dims
    own_dims = inputs.get(key[:-1]).batch_dims if key[:-1] else inputs.batch_dims
    return inputs.batch_dims if own_dims < group_dims == x.ndim else None


def _fit(keep: Tensor, x: Tensor, shared_dims: int | None) -> Tensor | None:
    rows = keep
    while rows.ndim > 1 and rows.shape[-1] == 1:
        rows = rows.squeeze(-1)
    common = 0
    while common < min(rows.ndim, x.ndim) and rows.shape[common] == x.shape[common]:
        common += 1
    if shared_dims is not None:
        common = shared_dims
    elif common < rows.ndim and broadcasts_to(keep.shape, x.shape):
        return keep
    if common == 0:
        return None
    return pad_right(rows.reshape(*rows.shape[:common], -1).any(-1), x.ndim)


def _poisons(x: Tensor) -> tuple[float, ...]:
    if x.dtype == torch.bool:
        return (True, False)
    if x.is_floating_point():
        huge = min(1e30, torch.finfo(x.dtype).max)
        return (math.nan, math.inf, -math.inf, huge, -huge, 0.0, 1.5, -1.5)
    limits = torch.iinfo(x.dtype)
    return (min(limits.max, 2**31 - 1), max(limits.min, -100), 0, 1)


def _differences(expected: dict[str, Tensor], found: dict[str, Tensor]) -> list[str]:
    def agree(a: Tensor | None, b: Tensor | None) -> bool:
        if a is None or b is None or a.shape != b.shape:
            return False
        return bool(((a == b) | (a.isnan() & b.isnan())).all())

    return [name for name in expected | found if not agree(expected.get(name), found.get(name))]
