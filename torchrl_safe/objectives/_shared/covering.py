"""The promise for code that knows nothing of masks: safe data in, and clean results out."""

from __future__ import annotations

import contextlib
import warnings
from collections import namedtuple
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from ...data._alignment import any_within, pad_right
from ...data._entries import leaves
from ...data._keys import path
from ...data._recurrence import under_vmap
from ...data._selection import stacked
from ...data._time import VALID
from ...data._validity import Validity
from ...functional._checks import assert_async
from ...functional._graph import graph_leaves
from ...functional._mask import Mask
from .calls import Call
from .mask_options import MaskKey, MaskOptions
from .parameters import overriding
from .skipping import Skipping
from .terms import NEEDS_THE_BATCH, mapped

# The entries that a loss combines with each agent's term. No network decides whose they are.
_OF_THE_TERMS = ["action", "reward", "done", "terminated", "priority_weight"]
_OF_THE_TERMS += ["advantage", "value_target", "value"]
_Keys = namedtuple("_Keys", _OF_THE_TERMS)  # type: ignore[misc]


class _Absent:
    """Hides an inherited property, since its name may be the covered loss's own."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        raise AttributeError


class _Default(str):
    """Can be told from the same text, passed on purpose."""


_AUTO = _Default("auto")


class Covering(Skipping):
    """Comes before any loss in the bases, and prepares each call of its terms."""

    _fill = "skip"
    _is_fill_chosen = False
    # Whether the loss takes each of its means under the entry `VALID`.
    _reads_mask = False
    # Whether a terminal next state is only there to be bootstrapped from.
    _bootstraps = True
    _row_arguments: tuple[str, ...] = ()
    group = _Absent()

    def __init__(
        self,
        *args: Any,
        loss_mask_key: MaskKey = _AUTO,
        fill: str | None = None,
        agent_keys: list[NestedKey] | None = None,
        **kwargs: Any,
    ) -> None:
        super(MaskOptions, self).__init__(*args, **kwargs)
        self._guessed = []
        # What is not passed stays as the loss's own constructor has set it.
        if loss_mask_key is not _AUTO:
            self.loss_mask_key = loss_mask_key
        if agent_keys is not None:
            self.agent_keys = agent_keys
        if fill is not None:
            self.fill = fill

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "fill":
            self._is_fill_chosen = True

    def _prepares_calls(self) -> bool:
        return True

    def _call_without_batch(self, call: Call) -> Any:
        has_data = any(isinstance(x, Tensor | dict) for x in (*call.args, *call.kwargs.values()))
        if has_data and self._was_unmasked is not None:
            assert_async(self._was_unmasked, NEEDS_THE_BATCH.format(name=call.method.__name__))
        return call.run()

    def _check_can_skip(self, data: TensorDictBase) -> None:
        super()._check_can_skip(data)
        if data.batch_dims > 1 and not self._is_fill_chosen:
            self._is_fill_chosen = True
            warnings.warn(
                f"{self._title()} flattens a batch of size {list(data.batch_size)} to skip its "
                "masked rows, which is wrong for a network that attends along time. Pass "
                'fill="skip" if yours does not, or else fill="zeros" or "copy".',
                stacklevel=2,
            )

    def _call_in_place(self, call: Call, valid: Validity, is_empty: bool = False) -> Any:
        valid = self._with_terms_for_each_agent(valid, call.data)
        if valid.keep is not None and not is_empty:
            self._check_reads_mask(valid.keep.ndim > call.data.batch_dims)
        networks = self._tensordict_networks()
        run = partial(under_vmap, networks, Call.run)
        clear = partial(_cleared, valid.keep, call.data.batch_dims)
        inputs = self._prepared(call.data, valid, networks)
        options = self._hand_over_mask(inputs, valid)
        with overriding(self, _given=valid, **options), _kept(self.buffers() if is_empty else ()):
            out = call.through(inputs, clear, clear, run)
        self._was_unmasked = None if valid.keep is None else valid.keep.all()
        if valid.keep is None:
            return out
        return _each_tensor(
            _zero_with_zero_gradients if is_empty else Mask(valid.keep.any()).clear, out
        )

    def _prepared(
        self, data: TensorDictBase, valid: Validity, networks: list[Any]
    ) -> TensorDictBase:
        """A copy with every masked row filled, and with harmless terminal states."""
        keys = self._usual_keys()
        inputs = valid.inputs(stacked(data), *networks, keys=list(data.keys()))
        ends = [inputs.get(path("next", key), None) for key in (keys.done, keys.terminated)]
        if all(flag is None for flag in ends):
            return inputs
        inputs = valid.with_boolean_ends(inputs, keys)
        if self._bootstraps:
            entries = _float_states(inputs, keys.reward)
            later = valid.next_inputs(
                inputs, keys, *networks, clamp_indices=self._has_estimator(), also=entries
            )
            inputs.set("next", later)
        if self._has_masked_estimator():  # which is told of the gaps
            return inputs
        time_dim = self._time_dim_of(inputs, None) if valid.seams is None else 0
        return valid.truncated_at_gaps(inputs, keys, time_dim)

    def _hand_over_mask(self, inputs: TensorDictBase, valid: Validity) -> dict[str, Any]:
        """Write what the loss needs to reduce under the mask; return the options that it needs."""
        if self._reads_mask:
            device = leaves(inputs)[0].tensor.device
            every = torch.ones(inputs.batch_size, dtype=torch.bool, device=device)
            inputs.set(VALID, valid.within(every).keep)
        return {"_loss_mask_key": VALID if self._reads_mask else None}

    def _check_reads_mask(self, is_per_agent: bool) -> None:
        if not self._reads_mask:
            raise ValueError(
                f"{self._refusal(is_per_agent)} If the loss takes each of its means under the "
                f"entry {VALID}, say so with masked(..., reads_mask=True)."
            )

    def _refusal(self, is_per_agent: bool) -> str:
        if is_per_agent:
            return (
                f"{self._title()} would count masked agents, since it can only skip whole steps. "
                "Make the agents a batch dimension, or give it a mask for each step."
            )
        return f'{self._title()} would count the rows of fill={self._fill!r}. Pass fill="skip".'

    def _with_terms_for_each_agent(self, valid: Validity, data: TensorDictBase) -> Validity:
        if valid.keep is None or valid.keep.ndim <= data.batch_dims:
            return valid
        named = [key for key in self._usual_keys() if isinstance(key, str | tuple)]
        found = leaves(data, named) + leaves(data, [path("next", key) for key in named])
        own = [leaf.key for leaf in found if leaf.lines_up_with(valid.keep)]
        return replace(valid, owners=valid.owners.also_per_agent(own))

    def _usual_keys(self) -> Any:
        keys = getattr(self, "tensor_keys", None)
        return _Keys(*[getattr(keys, name, name) for name in _OF_THE_TERMS])

    def _title(self) -> str:
        return type(self).__name__

    def _has_estimator(self) -> bool:
        return False

    def _has_masked_estimator(self) -> bool:
        return False


@contextlib.contextmanager
def _kept(buffers: Iterable[Tensor]) -> Iterator[None]:
    """Running statistics must not learn from a batch of stand-ins."""
    before = [(buffer, buffer.clone()) for buffer in buffers]
    yield
    for buffer, values in before:
        buffer.data.copy_(values)


def _float_states(data: TensorDictBase, reward_key: NestedKey) -> list[NestedKey]:
    """The floats that both steps have. A network that is no tensordict module may read any."""
    later = [leaf.key for leaf in leaves(data.get("next")) if leaf.tensor.is_floating_point()]
    rewards = ("reward", path(reward_key)[-1])
    return [leaf.key for leaf in leaves(data, later) if leaf.key[-1] not in rewards]


def _cleared(keep: Tensor | None, batch_dims: int, x: Tensor) -> Tensor:
    if keep is None:
        return x
    if x.shape[batch_dims : keep.ndim] != keep.shape[batch_dims:]:
        keep = any_within(keep, batch_dims)
    return Mask(pad_right(keep, x.ndim)).clear(x)


def _each_tensor(change: Any, out: Any) -> Any:
    return mapped(lambda x, _: change(x) if isinstance(x, Tensor) else x.apply(change), out)


def _zero_with_zero_gradients(x: Tensor) -> Tensor:
    """Past the loss's own graph, which may hold NaN where nothing real went in."""
    sources = graph_leaves([x]) if x.requires_grad else []
    return torch.zeros_like(x) + sum(source.flatten()[:0].sum().to(x) for source in sources)
