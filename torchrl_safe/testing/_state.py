"""The state that a run may change: what became of it, and putting it back."""

from __future__ import annotations

import contextlib
import random
import sys
from collections import deque
from collections.abc import Iterator
from operator import is_not
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ._containers import agree, readings
from ._reach import Variable, joined, slots


class Snapshot:
    """The present contents of some named tensors, arrays and containers."""

    def __init__(self, holders: list[tuple[str, Any]]) -> None:
        self.tensors = [
            (name, x, x.detach().clone())
            for name, x in holders
            if isinstance(x, Tensor) and not (x.is_meta or is_lazy(x))
        ]
        self.grads = [(x, x.grad) for _, x, _ in self.tensors if x.is_leaf]
        self.arrays = [(name, x, x.copy()) for name, x in holders if _is_numpy(x)]
        self.containers = [
            (name, x, slots(x), dict(x) if isinstance(x, dict) else None)
            for name, x in holders
            if isinstance(x, dict | list | deque | Variable)
        ]

    def changes(self) -> dict[str, Tensor]:
        """The new values of what has been overwritten, rebound or added."""
        new = [(name, x) for name, x, old in self.tensors if not agree(x, old)]
        new += [(name, x) for name, x, old in self.arrays if x.tobytes() != old.tobytes()]
        for name, container, old, _ in self._changed_containers():
            now = slots(container).items()
            new += [(joined(name, k), x) for k, x in now if k not in old or x is not old[k]]
        return {
            ".".join((name, *key)): x for name, value in new for key, x in readings(value).items()
        }

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Run without the tensors' `.grad`, and then put everything back."""
        for x, _ in self.grads:
            x.grad = None
        try:
            yield
        finally:
            self._restore()

    def _changed_containers(self) -> Iterator[tuple[str, Any, dict[str, Any], Any]]:
        for name, container, old, table in self.containers:
            if container or old:  # most are a module's empty tables of hooks
                now = slots(container)
                if list(now) != list(old) or any(map(is_not, now.values(), old.values())):
                    yield name, container, old, table

    def _restore(self) -> None:
        for _, container, items, table in self._changed_containers():
            if isinstance(container, Variable):
                container.cell_contents = items.get("")
            elif isinstance(container, dict):
                container.clear()
                container.update(table)
            else:
                container.clear()
                container.extend(items.values())
        for _, array, old in self.arrays:
            if array.tobytes() != old.tobytes():
                array[...] = old
        for _, x, old in self.tensors:
            if not agree(x, old):  # an expanded tensor, which cannot be written, agrees
                x.data.copy_(old)
        for x, grad in self.grads:
            if not x.is_leaf:  # updated in place from something that requires grad
                x.detach_()
            x.grad = grad


def _is_numpy(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


@contextlib.contextmanager
def same_randomness() -> Iterator[None]:
    numpy_random = sys.modules.get("numpy.random")
    python_state, numpy_state = random.getstate(), numpy_random and numpy_random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python_state)
        if numpy_random:
            numpy_random.set_state(numpy_state)
