"""One call of a term, the same call on other rows, and the way back for what that gives."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torch import Size, Tensor

from ...data._containers import Place, mapped
from ...data._entries import leaves
from ...data._keys import Key
from ...data._selection import Selection
from . import loose_tensors
from .rules import Rules


@dataclass
class Call:
    """`term(*args, **kwargs)`, of whose arguments `data` is the batch."""

    term: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    data: TensorDictBase

    def run(self) -> Any:
        return self.term(*self.args, **self.kwargs)

    def arguments(self) -> dict[str, Any]:
        return dict(zip(self._names(), self.args, strict=False)) | self.kwargs

    def _names(self) -> list[str]:
        """Those of the positional arguments, if there are others than the batch."""
        count = len(self.args)
        known = list(inspect.signature(self.term).parameters) if count > 1 else []
        return (known + [""] * count)[:count]

    def on(self, inputs: TensorDictBase, rows: Selection, module: Any) -> Call:
        """The call on `inputs`, which are `rows` of the batch."""
        rules = module._mask_rules
        # TorchRL overwrites old priorities in place, which would go unnoticed.
        priority = getattr(getattr(module, "tensor_keys", None), "priority", None)
        for leaf in leaves(inputs, [] if priority is None else [priority]):
            leaf.replace(leaf.tensor.clone())

        def take(x: Tensor) -> Tensor:
            return rows.clear(rows.take(x)) if rules.is_foreign else rows.take(x)

        def taken(name: str, value: Any) -> Any:
            if value is self.data:
                return inputs
            if name not in rules.row_arguments:
                return value
            return mapped(lambda x, _: _on_rows(take, x, rows.batch, inputs.shape), value)

        args = tuple(map(taken, self._names(), self.args))
        return Call(self.term, args, {k: taken(k, x) for k, x in self.kwargs.items()}, inputs)

    def put_back(
        self, out: Any, inputs: TensorDictBase, written: list[Key], rows: Selection, rules: Rules
    ) -> Any:
        """`out` with each row in its place. What was `written` in `inputs` goes into the batch."""

        def put(x: Tensor) -> Tensor:
            return rows.put(rows.clear(x) if rules.is_foreign else x)

        def returned(x: Any, place: Place) -> Any:
            if x is inputs:
                return self.data
            name = place[-1] if place else None
            back = _on_rows(put, x, inputs.shape, rows.batch, partial(_row_dims, rules), name)
            return loose_tensors.vouch(back, rows.has_all(), made_from=x)

        for key in written:
            self.data.set(key, put(inputs.get(key)), inplace=self.data.is_locked)
        return mapped(returned, out)


def _row_dims(rules: Rules, name: Any) -> tuple[int, ...]:
    """Where an output's rows may begin. An ensemble's members come before them."""
    if name in rules.rowless_outputs:
        return ()
    return (1,) if name in rules.ensemble_outputs else (0, 1)


def _on_rows(
    change: Callable[[Tensor], Tensor],
    x: Any,
    old: Size,
    new: Size,
    dims: Callable[[Any], tuple[int, ...]] = lambda _: (0,),
    name: Any = None,
) -> Any:
    """Apply `change`, which turns `old` leading dimensions into `new`, if `x` has such rows."""
    if not isinstance(x, Tensor):
        size = new + x.shape[len(old) :] if x.shape[: len(old)] == old else x.shape
        return x.named_apply(lambda k, x: _on_rows(change, x, old, new, dims, k), batch_size=size)
    for dim in dims(name):
        if x.shape[dim : dim + len(old)] == old:
            return change(x.movedim(0, -1)).movedim(-1, 0) if dim else change(x)
    return x
