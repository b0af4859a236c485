"""`fill="skip"`: a module's terms get a flat batch of the rows that count."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor, nn
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from ...data._keys import path
from ...data._recurrence import run_along_time
from ...data._selection import Selection, stacked
from ...data._validity import Validity
from .calls import Call
from .mask_options import AUTO_KEYS, MaskOptions
from .parameters import overriding
from .terms import cover_terms

_HOLDERS = (LossModule, ValueEstimatorBase)


class Skipping(MaskOptions):
    """Each term of a subclass is covered: it need know nothing of this fill."""

    _fills = ("zeros", "copy", "skip")
    # During a call whose data has been prepared, what counts in it.
    _given: Validity | None = None
    # Whether the last call had nothing masked, for a term that is then given no tensordict.
    _was_unmasked: Tensor | None = None
    # The outputs whose first dimension runs over an ensemble, and whose second over the rows.
    _ensemble_outputs: tuple[str, ...] = ()
    # The outputs that have no rows, even if they happen to be as long. A tuple's go by position.
    _pooled_outputs: tuple[str | int, ...] = ()
    # The arguments besides the batch that have a value for each row.
    _row_arguments: tuple[str, ...] = ("next_value", "log_prob")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cover_terms(cls, list(vars(cls)))

    def _validity(self, data: TensorDictBase) -> Validity:
        return super()._validity(data) if self._given is None else self._given

    def _prepares_calls(self) -> bool:
        """Whether a term needs `_call_term`. Under the other fills, ours mask for themselves."""
        return self._fill == "skip"

    def _call_term(self, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        given = (*args, *kwargs.values())
        batches = [x for x in given if is_tensor_collection(x)]
        if not batches and any(isinstance(x, dict) and self._has_mask(x) for x in given):
            raise TypeError(
                f"`{method.__name__}` got a dict that holds a mask, and can only mask a "
                "tensordict. Pass TensorDict(batch, batch_size=...)."
            )
        if not batches and method.__name__ == "forward":
            return self._forward_from_tensors(*args, **kwargs)
        if not batches:
            return self._call_without_batch(Call(self, method, args, kwargs, None))
        call = Call(self, method, args, kwargs, self._batch_among(batches))
        valid = self._validity(call.data)
        if self._fill == "skip" and valid.keep is not None:
            return self._call_skipping(call, valid)
        return self._call_in_place(call, valid)

    def _batch_among(self, batches: list[TensorDictBase]) -> TensorDictBase:
        """The one with a mask, or else the first."""
        masked = [data for data in batches if self._has_mask(data)] if len(batches) > 1 else []
        if any(data is not masked[0] for data in masked):
            raise ValueError(
                f"A term can mask one batch, found {len(masked)} that have a mask. Give each a "
                "call of its own, or put them into one tensordict under one mask."
            )
        return (masked or batches)[0]

    def _has_mask(self, data: Any) -> bool:
        usual = AUTO_KEYS if self._loss_mask_key is not None else ()
        keys = [*usual, *self._named_mask_keys()]
        if isinstance(data, dict):
            return any(key in data or path(key)[0] in data for key in keys)
        return any(data.get(key, None) is not None for key in keys)

    @dispatch
    def _forward_from_tensors(self, tensordict: TensorDictBase, **options: Any) -> Any:
        return self.forward(tensordict, **options)

    def _call_without_batch(self, call: Call) -> Any:
        return call.run()

    def _call_in_place(self, call: Call, valid: Validity, is_empty: bool = False) -> Any:
        """Run a term on data whose rows stay as they are."""
        with overriding(self, _given=valid):
            return call.run()

    def _call_skipping(self, call: Call, valid: Validity) -> Any:
        data = call.data
        assert valid.keep is not None
        if not (data.batch_dims or valid.keep.ndim):  # a single step
            is_empty = not valid.keep
            valid = replace(valid, fill="copy") if is_empty else replace(valid, keep=None)
            return self._call_in_place(call, valid, is_empty)
        if not data.batch_dims:
            raise ValueError(
                'fill="skip" needs the rows as batch dimensions, found a tensordict of batch size '
                "[]. Set its `batch_size`."
            )
        self._check_can_skip(data)
        rows = Selection(
            valid, data.batch_size, self._time_dim_of(data, call.arguments().get("time_dim"))
        )
        run = partial(self._call_in_place, valid=rows.valid, is_empty=rows.is_empty)
        if rows.is_whole:
            return run(call)
        is_recurrent = data.get("is_init", None) is not None and self._is_recurrent()
        out = call.through(rows.take_steps(stacked(data), is_recurrent), rows.take, rows.put, run)
        if rows.size < data.numel():
            self._was_unmasked = torch.zeros((), dtype=torch.bool, device="cpu")
        return out

    def _is_flattened(self) -> bool:
        return self._given is not None and self._given.seams is not None

    def _check_can_skip(self, data: TensorDictBase) -> None:
        """Refuse an option that needs the batch's shape."""

    def _time_dim_of(self, data: TensorDictBase, time_dim: int | None) -> int:
        return data.names.index("time") if "time" in data.names else data.batch_dims - 1

    def _is_recurrent(self) -> bool:
        """Whether a state runs from row to row."""
        return run_along_time(self._tensordict_networks())

    def _tensordict_networks(self) -> list[TensorDictModuleBase]:
        return _networks_within(self)


def _networks_within(module: nn.Module) -> list[TensorDictModuleBase]:
    """The outermost ones. An estimator's is no child, nor is one that has `<name>_params`."""
    parts: list[Any] = [module.value_network] if isinstance(module, ValueEstimatorBase) else []
    for name, child in module._modules.items():
        if not isinstance(child, TensorDictBase):
            parts.append(child)
        elif not name.startswith("target_"):
            parts.append(getattr(module, name.removesuffix("_params"), None))
    found = []
    for part in parts:
        if isinstance(part, TensorDictModuleBase) and not isinstance(part, _HOLDERS):
            found.append(part)
        elif isinstance(part, nn.Module) and not isinstance(part, TensorDictBase):
            found += _networks_within(part)
    return found


def refuse_to_skip(option: str, value: object) -> ValueError:
    return ValueError(
        f'`{option}={value!r}` needs the shape of the batch, which fill="skip" flattens. '
        'Pass fill="zeros" or "copy", or do without that option.'
    )
