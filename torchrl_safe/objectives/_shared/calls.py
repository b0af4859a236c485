"""One call of a loss's term, and the same call on other rows."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tensordict import TensorDictBase
from torch import Size, Tensor

from ...data._entries import leaves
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

    def arguments(self) -> dict[str, Any]:
        return dict(zip(self._names(), self.args, strict=False)) | self.kwargs

    def _names(self) -> list[str]:
        """Those of the positional arguments, if there are others than the batch."""
        count = len(self.args)
        known = list(inspect.signature(self.method).parameters)[1:] if count > 1 else []
        return (known + [""] * count)[:count]

    def through(
        self, inputs: TensorDictBase, take: Change, put: Change, run: Callable[[Call], Any]
    ) -> Any:
        """`run` the call on `inputs`, a `stacked` copy of the batch that may have other rows.

        The module's `_row_arguments` go through `take`. What is returned or
        written for each row comes back through `put`.
        """
        outer, inner = self.data.batch_size, inputs.batch_size
        before = {(leaf.key, leaf.members): leaf.tensor for leaf in leaves(inputs)}
        # TorchRL overwrites old priorities in place, which would go unnoticed.
        priority = getattr(getattr(self.module, "tensor_keys", None), "priority", None)
        for leaf in leaves(inputs, [] if priority is None else [priority]):
            leaf.replace(leaf.tensor.clone())

        def taken(name: str, value: Any) -> Any:
            if value is self.data:
                return inputs
            if name not in self.module._row_arguments:
                return value
            return mapped(lambda x, _: _on_rows(take, x, outer, inner, lambda _: (0,)), value)

        args = tuple(map(taken, self._names(), self.args))
        kwargs = {name: taken(name, value) for name, value in self.kwargs.items()}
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
        if name in self.module._pooled_outputs:
            return ()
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
