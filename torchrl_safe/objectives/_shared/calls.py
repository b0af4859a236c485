"""One call of a loss's term, and the same call on other rows."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tensordict import TensorDictBase
from torch import Size, Tensor

from ...data._entries import leaves
from ...data._selection import stacked
from .terms import mapped

Change = Callable[[Tensor], Tensor]


@dataclass
class Call:
    """`method(module, *args, **kwargs)`, of whose arguments `data` is the batch."""

    module: Any
    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    data: Any

    def run(self) -> Any:
        return self.method(self.module, *self.args, **self.kwargs)

    def option(self, name: str) -> Any:
        if len(self.args) < 2:
            return self.kwargs.get(name)
        names = list(inspect.signature(self.method).parameters)[1:]
        return (dict(zip(names, self.args, strict=False)) | self.kwargs).get(name)

    def through(
        self, inputs: TensorDictBase, take: Change, put: Change, run: Callable[[Call], Any]
    ) -> Any:
        """`run` the call on `inputs`, a copy of the batch that may have other rows.

        Other arguments that have a value for each row go through `take`. What is returned or
        written for each row comes back through `put`.
        """
        outer, inner = self.data.batch_size, inputs.batch_size
        # Or the old priorities would be overwritten in place, and the new ones go unnoticed.
        priority = getattr(getattr(self.module, "tensor_keys", None), "priority", None)
        inputs = stacked(inputs if priority is None else inputs.exclude(priority))
        before = {(leaf.key, leaf.members): leaf.tensor for leaf in leaves(inputs)}

        def taken(x: Any, _: Any) -> Any:
            return inputs if x is self.data else _on_rows(take, x, outer, inner, lambda _: (0,))

        args, kwargs = mapped(taken, (self.args, self.kwargs))
        out = run(replace(self, args=args, kwargs=kwargs, data=inputs))

        written = [x.key for x in leaves(inputs) if x.tensor is not before.get((x.key, x.members))]
        for key in dict.fromkeys(written):
            self.data.set(key, put(inputs.get(key)), inplace=self.data.is_locked)

        def returned(x: Any, name: Any) -> Any:
            return (
                self.data if x is inputs else _on_rows(put, x, inner, outer, self._row_dims, name)
            )

        return mapped(returned, out)

    def _row_dims(self, name: Any) -> tuple[int, ...]:
        """Where an output's rows may begin. An ensemble's members come before them."""
        return (1,) if name in self.module._ensemble_outputs else (0, 1)


def _on_rows(
    change: Change, x: Any, old: Size, new: Size, dims: Callable[[Any], Any], name: Any = None
) -> Any:
    """Apply `change`, which turns `old` leading dimensions into `new`, if `x` has such rows."""
    if not isinstance(x, Tensor):
        batch = new + x.shape[len(old) :] if x.shape[: len(old)] == old else x.shape
        return x.named_apply(
            lambda name, x: _on_rows(change, x, old, new, dims, name), batch_size=batch
        )
    for dim in dims(name):
        if x.shape[dim : dim + len(old)] == old:
            return change(x.movedim(0, -1)).movedim(-1, 0) if dim else change(x)
    return x
