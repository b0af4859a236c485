"""The audit itself: fill each input's masked positions, and compare with a clean run."""

from __future__ import annotations

import math
import textwrap
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from ..masking._entries import Key, path
from ..masking._inputs import by_row, made_finite, replaced
from ..masking._validity import pad_right
from ._containers import agree, dense, leaves_in
from ._illegal import IllegalOutputs
from ._positions import line_up
from ._reach import modules_of
from ._trial import GRADIENTS, INPUT, STATE, Trial, input_name, written_name

_PLACES_SHOWN = 3
Results = dict[str, Tensor]


@dataclass(frozen=True)
class Leak:
    """One finding of the audit.

    Attributes:
        input: The entry that was filled, with `/` between nested names.
        value: What its masked positions were filled with.
        reached: The output, gradient, entry or state that changed, or the error that was raised.
    """

    input: str
    value: float
    reached: str

    def __str__(self) -> str:
        return f"{self.value} at the masked positions of '{self.input}' reaches {self.reached}"


class _Leaks(list[Leak]):
    """A list that prints one line for each input, as one cause reaches many places."""

    def __str__(self) -> str:
        lines = []
        for name in dict.fromkeys(leak.input for leak in self):
            first, *others = [leak for leak in self if leak.input == name]
            places = [x for x in dict.fromkeys(x.reached for x in others) if x != first.reached]
            if len(places) > _PLACES_SHOWN:
                places[_PLACES_SHOWN - 1 :] = [f"{len(places) - _PLACES_SHOWN + 1} more places"]
            lines.append(f"{first}; also reached: {', '.join(places)}" if places else str(first))
        return "\n".join(lines) or "[]"

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # a pickle must not name a private class


def find_leaks(
    fn: Callable[[Any], Any],
    inputs: Mapping[Any, Any] | TensorDictBase,
    mask_key: NestedKey | list[NestedKey] | None = None,
    *,
    agent_keys: list[NestedKey] | None = None,
    outputs: Mapping[NestedKey, NestedKey] | None = None,
) -> list[Leak]:
    """Fill the masked positions of each input in turn, and report whatever changes.

    Floats are filled with NaN, ±inf, huge and ordinary values, integers with ids in and out of
    range, and booleans with both values. Each run is compared exactly with a clean one: its
    outputs, the gradients of all parameters and float inputs, what it writes into `inputs`, and
    the state that it keeps: parameters, buffers and plain attributes.

    Every run starts from the same random state, on copies of the inputs. Afterwards that state is
    as it was, and so is the state that `fn` keeps. Printed, the list has one line for each input.

    Args:
        fn: Called as `fn(inputs)`. It returns tensors or numbers, alone or in containers.
        inputs: A tensordict or a dict of tensors. The mask lines up with each from the left, or
            failing that broadcasts to it. Let `fn` close over whatever the mask does not govern.
        mask_key: The validity mask in `inputs`, or a list of several that must all hold; 0 means
            masked. With `outputs` it may be left out.
        agent_keys: Under a mask for each agent, the inputs that have a part for each, as for a
            loss. If `fn` is one or calls one, they are its own by default.
        outputs: For each entry that a tensordict module writes with a value for each action, its
            action mask, as in `{"logits": "action_mask"}`. Those values are filled too, at the
            illegal actions, as the module returns them.

    Raises:
        ValueError: If the audit could prove nothing: no position is masked, two clean runs
            differ, or a clean run is NaN and no leak explains it. If a network that fails on zeros
            is the cause, the message says so.
    """
    if torch.is_inference_mode_enabled():
        raise ValueError("The audit needs gradients. Call it outside torch.inference_mode().")
    mask_keys = (
        [path(key) for key in (mask_key if isinstance(mask_key, list) else [mask_key])]
        if mask_key
        else []
    )
    given = leaves_in(inputs)
    masks = {key for key, leaf in given.items() if leaf.key in mask_keys}
    losses = [x for x in (fn, *modules_of(fn).values()) if hasattr(x, "agent_keys")]
    agent_keys = losses[0].agent_keys if agent_keys is None and losses else agent_keys
    owned = None if agent_keys is None else [path(key) for key in agent_keys]
    keeps = (
        line_up(inputs, given, mask_keys, owned, bool(losses)) if mask_keys or not outputs else {}
    )
    clean = {key: leaf.tensor for key, leaf in given.items()}
    for key, keep in keeps.items():  # NaN that is there already would hide the effect of any other
        if clean[key].is_floating_point():
            clean[key] = by_row(partial(made_finite, fill="zeros"), clean[key], keep)
    trial = Trial(fn, inputs, clean, masks)
    expected = trial.run({})
    unsteady = _unsteady_state(expected, trial.run({}))
    if trial.unread:
        warnings.warn(
            f"Not audited: {'; '.join(trial.unread)}. Return the tensors that it stands for.",
            stacklevel=2,
        )

    leaks = _Leaks()
    for key, keep in keeps.items():
        for value in _poisons(clean[key]):
            run = partial(trial.run, {key: _fill(clean[key], keep, value)})
            reached = _reached(run, expected, partial(_without_poison, key=key, keep=keep))
            leaks += [Leak("/".join(key), value, at) for at in reached if at not in unsteady]
    for name, action_mask_key in (outputs or {}).items():
        illegal = IllegalOutputs(name, action_mask_key, inputs, trial.modules.values())
        leaks += _leaks_from(illegal, trial, unsteady)
    if not leaks:
        _check_not_blind(trial, expected, keeps, masks)
    return leaks


def assert_no_leak(
    fn: Callable[[Any], Any],
    inputs: Mapping[Any, Any] | TensorDictBase,
    mask_key: NestedKey | list[NestedKey] | None = None,
    *,
    agent_keys: list[NestedKey] | None = None,
    outputs: Mapping[NestedKey, NestedKey] | None = None,
) -> None:
    """Raise an `AssertionError` that lists what `find_leaks` finds, if it finds anything."""
    if leaks := find_leaks(fn, inputs, mask_key, agent_keys=agent_keys, outputs=outputs):
        raise AssertionError(f"Masked data leaks:\n{textwrap.indent(str(leaks), '  ')}")


def _reached(
    run: Callable[[], Results], expected: Results, read: Callable[[Results], Results]
) -> list[str]:
    try:
        return _differences(read(expected), read(run()))
    except Exception as error:  # a crash on masked data is a leak too
        return [f"an error ({type(error).__name__}: {' '.join(str(error).split())[:200]})"]


def _leaks_from(illegal: IllegalOutputs, trial: Trial, unsteady: list[str]) -> list[Leak]:
    """The output itself may be left in the inputs, where it has not leaked."""
    name, leaks = "/".join(illegal.key), []
    expected = trial.run({}, context=illegal.filled_with(None))
    for value in _poisons(torch.empty(0)):
        run = partial(trial.run, {}, context=illegal.filled_with(value))
        reached = [at for at in _reached(run, expected, dict) if at not in unsteady]
        leaks += [Leak(name, value, at) for at in reached if at != written_name(illegal.key)]
    if not (leaks or illegal.has_filled):
        raise ValueError(
            f"No illegal action was found in '{name}', so there is nothing to audit. Pass a batch "
            "that has some, to a function that runs the module which writes it."
        )
    return leaks


def _unsteady_state(first: Results, second: Results) -> list[str]:
    """The state that differs between two clean runs, as a timer does. Nothing else may."""
    unsteady = _differences(first, second)
    if others := [name for name in unsteady if not name.startswith(STATE)]:
        raise ValueError(
            f"Two runs of `fn` on the same inputs differ in {others[0]}. "
            "Seed its own generators, and reset any state that it keeps."
        )
    if unsteady:
        warnings.warn(
            f"Not audited: {', '.join(unsteady)}. Two runs on the same inputs differ there.",
            stacklevel=3,
        )
    return unsteady


def _check_not_blind(
    trial: Trial, expected: Results, keeps: dict[Key, Tensor], masks: set[Key]
) -> None:
    """Refuse a clean run whose NaN would hide a leak, and name the cause if it is the zeros."""
    if keeps and (broken := _broken_gradients(expected)):
        # With copies that count in place of the masked rows, no network is given zeros.
        copy = partial(replaced, fill="copy")
        unmasked = {key: by_row(copy, trial.clean[key], keep) for key, keep in keeps.items()}
        unmasked |= {key: torch.ones_like(trial.clean[key]) for key in masks}
        if trial.works_with(unmasked, trial.differentiated) and not _broken_gradients(
            trial.run(unmasked)
        ):
            raise ValueError(
                f"The clean run is NaN or infinite in {broken[0]}, and only while rows are masked. "
                "Most likely a network fails on the zeros that stand in for them, as x / x.norm() "
                'does, or attention with every key masked. Pass fill="copy" to the loss or '
                "estimator; in your own code, fill those rows with a copy of one that counts."
            )
    for name, x in expected.items():
        if not name.startswith((STATE, INPUT)) and dense(x).isnan().any():
            raise ValueError(
                f"The clean run is NaN in {name}, which hides any leak. Fix that first."
            )


def _broken_gradients(results: Results) -> list[str]:
    gradients = {name: x for name, x in results.items() if name.startswith(GRADIENTS)}
    return [name for name, x in gradients.items() if not dense(x).isfinite().all()]


def _fill(x: Tensor, keep: Tensor, value: float) -> Tensor:
    return by_row(lambda x, keep: x.masked_fill(~pad_right(keep, x.ndim), value), x, keep)


def _without_poison(results: Results, key: Key, keep: Tensor) -> Results:
    """What stays where it was put has not leaked."""
    name = input_name(key)
    return results | {name: _fill(results[name], keep, 0)} if name in results else results


def _poisons(x: Tensor) -> tuple[float, ...]:
    if x.dtype == torch.bool:
        return (True, False)
    if x.is_floating_point():
        huge = min(1e30, torch.finfo(x.dtype).max)
        return (math.nan, math.inf, -math.inf, huge, -huge, 0.0, 1.5, -1.5)
    limits = torch.iinfo(x.dtype)
    return (min(limits.max, 2**31 - 1), max(limits.min, -100), 0, 1)


def _differences(expected: Results, found: Results) -> list[str]:
    return [name for name in expected | found if not agree(expected.get(name), found.get(name))]
