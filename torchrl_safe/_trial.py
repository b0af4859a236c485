"""The audit's runs: each from the same state, with everything that it produced by name."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from tensordict import is_tensor_collection
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchrl.objectives import LossModule

from ._reach import modules_of
from .data._entries import leaves
from .data._keys import path

Key = tuple[str, ...]


class Trial:
    def __init__(
        self, fn: Callable[[Any], Any], inputs: Any, clean: dict[Key, Tensor], mask_key: Key
    ) -> None:
        self.fn, self.inputs, self.clean = fn, inputs, clean
        self.modules = modules_of(fn)
        for prefix, module in self.modules.items():
            if lazy := [name for name, p in module.named_parameters(prefix) if is_lazy(p)]:
                raise ValueError(f"Parameter '{lazy[0]}' is still lazy. Call `fn` once first.")
        floats = {key for key, x in clean.items() if x.is_floating_point() and key != mask_key}
        # Some inputs may not require grad: TorchRL refuses that of a stored log-prob, for one.
        self.differentiated = floats
        if not self._works_with(floats):
            self.differentiated = {key for key in floats if self._works_with({key})}

    def run(self, replacements: dict[Key, Tensor], differentiated: Any = None) -> dict[str, Tensor]:
        wanted = self.differentiated if differentiated is None else differentiated
        sources = {
            key: x.detach().requires_grad_(key in wanted)
            for key, x in (self.clean | replacements).items()
        }
        parameters = {
            f"parameter '{name}'": x
            for prefix, module in self.modules.items()
            for name, x in module.named_parameters(prefix)
        }
        named = {f"input '{'/'.join(key)}'": x for key, x in sources.items()} | parameters

        with _same_randomness(), _restoring(self.modules), torch.enable_grad():
            passed = {key: x.clone() for key, x in sources.items()}
            data = _with_tensors(self.inputs, passed)
            outputs = _news("output", self.fn(data), passed)
            if not outputs:
                raise ValueError("`fn` must return a tensor or a number to compare, found none.")
            results = outputs | _gradients(list(outputs.values()), named)
            # `fn` may have gone backward itself, or taken a step.
            results |= {f"the .grad of {k}": x.grad for k, x in named.items() if x.grad is not None}
            results |= parameters
            if isinstance(self.fn, LossModule):
                results |= _news("written entry", data, passed)
            for prefix, module in self.modules.items():
                results |= {f"buffer '{name}'": x for name, x in module.named_buffers(prefix)}
            return {name: x.detach().to_dense().clone() for name, x in results.items()}

    def _works_with(self, differentiated: set[Key]) -> bool:
        try:
            self.run({}, differentiated)
        except RuntimeError:
            return False
        return True


def tensors_in(
    value: Any, key: Key = (), with_numbers: bool = False
) -> Iterator[tuple[Key, Tensor]]:
    if isinstance(value, Tensor):
        yield key, value
    elif is_tensor_collection(value):
        yield from ((key + leaf.key, leaf.tensor) for leaf in leaves(value))
    elif isinstance(value, Mapping | tuple | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, key + _as_key(name), with_numbers)
    elif _is_record(value):
        yield from tensors_in(_fields(value), key, with_numbers)
    elif with_numbers and isinstance(value, numbers.Real):
        yield key, torch.tensor(float(value), dtype=torch.float64)
    elif with_numbers and hasattr(value, "__array__"):
        yield key, torch.as_tensor(value)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value))


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _as_key(name: Any) -> Key:
    return path(name) if isinstance(name, tuple) else (str(name),)


def _with_tensors(value: Any, tensors: dict[Key, Tensor], key: Key = ()) -> Any:
    """A copy of a container, with `tensors` in place of its own."""
    if isinstance(value, Tensor):
        return tensors[key]
    if is_tensor_collection(value):
        value = value.contiguous().copy()  # a lazy stack gives a new tensor at every read
        for inner, _ in list(tensors_in(value)):
            value.set(inner, tensors[key + inner])
    elif isinstance(value, Mapping):
        return {name: _with_tensors(x, tensors, key + _as_key(name)) for name, x in value.items()}
    elif isinstance(value, tuple | list):
        items = [_with_tensors(x, tensors, key + _as_key(index)) for index, x in enumerate(value)]
        return getattr(value, "_make", type(value))(items)  # a named tuple has _make
    elif _is_record(value):
        return dataclasses.replace(value, **_with_tensors(_fields(value), tensors, key))
    return value


def _news(kind: str, value: Any, passed: dict[Key, Tensor]) -> dict[str, Tensor]:
    """The tensors of `value`, but for the inputs that are still where they were put."""
    return {
        f"{kind} '{'/'.join(key)}'" if key else f"the {kind}": x
        for key, x in tensors_in(value, with_numbers=True)
        if passed.get(key) is not x
    }


def _gradients(outputs: list[Tensor], known: dict[str, Tensor]) -> dict[str, Tensor]:
    outputs = [x for x in outputs if x.requires_grad]
    if not outputs:
        return {}
    # Uneven weights, because a plain sum can be constant, as that of a softmax is.
    generator = torch.Generator().manual_seed(0)
    weights = [(torch.rand(x.shape, generator=generator) + 0.5).to(x) for x in outputs]
    sources = _graph_leaves(outputs)
    try:
        grads = torch.autograd.grad(outputs, sources, weights, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        # As a RuntimeError it would pass for an input that cannot be differentiated.
        if "use_reentrant" in str(error) or "a second time" in str(error):
            raise ValueError(
                "The audit cannot differentiate what `fn` returns. Checkpoint with "
                "use_reentrant=False, and if `fn` calls backward(), detach its outputs."
            ) from error
        raise
    names, named = {id(x): name for name, x in known.items()}, {}
    for index, (source, grad) in enumerate(zip(sources, grads, strict=True)):
        name = names.get(id(source), f"parameter {index}, of shape {tuple(source.shape)}")
        named[f"the gradient of {name}"] = torch.zeros_like(source) if grad is None else grad
    return named


def _graph_leaves(outputs: list[Tensor]) -> list[Tensor]:
    """Every tensor that a backward pass would reach, whoever owns it."""
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(x).node for x in outputs]
    seen, found = set(), []
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            pending += [child for child, _ in node.next_functions]
    return found


@contextlib.contextmanager
def _restoring(modules: dict[str, nn.Module]) -> Iterator[None]:
    parts = [part for module in modules.values() for part in module.modules()]
    tables: list[Any] = [t for m in parts for t in (vars(m), m._parameters, m._buffers, m._modules)]
    tensors = [x for m in parts for x in (*m._parameters.values(), *m._buffers.values())]
    saved_tables = [dict(table) for table in tables]
    saved = [
        (x, x.detach().clone(), x.grad if x.is_leaf else None) for x in tensors if x is not None
    ]
    for x, _, grad in saved:
        if grad is not None:
            x.grad = None
    try:
        yield
    finally:
        for table, contents in zip(tables, saved_tables, strict=True):
            table.clear()
            table.update(contents)
        for x, value, grad in reversed(saved):
            if not torch.equal(x, value):  # an expanded tensor, which cannot be written, is equal
                x.data.copy_(value)
            x.grad = grad


@contextlib.contextmanager
def _same_randomness() -> Iterator[None]:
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
