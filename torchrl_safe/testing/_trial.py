"""The audit's runs: each from the same state, with everything that it produced by name."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from tensordict import LazyStackedTensorDict
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..masking._entries import Key
from ._containers import agree, leaves_in, readings, unreadable_in, with_tensors
from ._gradients import gradients
from ._reach import holders_of, modules_of
from ._state import Snapshot, same_randomness

# How the names of some results begin.
GRADIENTS = ("the gradient of", "the .grad of")
INPUT = "input"
STATE = "state"


def input_name(key: Key) -> str:
    return _name(INPUT, key)


def written_name(key: Key) -> str:
    return _name("written entry", key)


class Trial:
    def __init__(
        self, fn: Callable[[Any], Any], inputs: Any, clean: dict[Key, Tensor], masks: set[Key]
    ) -> None:
        self.fn, self.inputs, self.clean = fn, inputs, clean
        self.modules = modules_of(fn)
        self.unread: list[str] = []  # the outputs that cannot be compared
        self.parameters = {
            f"parameter '{name}'": x
            for prefix, module in self.modules.items()
            for name, x in module.named_parameters(prefix)
        }
        if lazy := [name for name, x in self.parameters.items() if is_lazy(x)]:
            raise ValueError(f"The {lazy[0]} is still lazy. Call `fn` once first.")
        self.state = Snapshot(holders_of(fn, self.modules))
        floats = {key for key, x in clean.items() if x.is_floating_point()} - masks
        # Some inputs may not require grad: TorchRL refuses that of a stored log-prob, for one.
        self.differentiated = floats
        if not self.works_with({}, floats):
            self.differentiated = {key for key in floats if self.works_with({}, {key})}

    def run(
        self, replacements: dict[Key, Tensor], differentiated: Any = None, context: Any = None
    ) -> dict[str, Tensor]:
        """`context` surrounds the call of `fn`."""
        wanted = self.differentiated if differentiated is None else differentiated
        sources = {
            key: x.detach().requires_grad_(key in wanted)
            for key, x in (self.clean | replacements).items()
        }
        named = {input_name(key): x for key, x in sources.items()} | self.parameters

        with same_randomness(), self.state.restored(), torch.enable_grad():
            with context or contextlib.nullcontext():
                products, entries = self._call(sources)
            results = products | gradients(list(products.values()), named)
            # `fn` may have gone backward itself, or taken a step.
            results |= {f"the .grad of {k}": x.grad for k, x in named.items() if x.grad is not None}
            results |= entries | self._kept()
            return {name: x.detach().clone() for name, x in results.items()}

    def works_with(self, replacements: dict[Key, Tensor], differentiated: set[Key]) -> bool:
        try:
            self.run(replacements, differentiated)
        except RuntimeError:
            return False
        return True

    def _call(self, sources: dict[Key, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """What `fn` returns, or failing that what it adds; and all the entries that it leaves."""
        passed = {key: x.clone() for key, x in sources.items()}
        data = with_tensors(self.inputs, passed)
        before = readings(data) | sources
        returned = self.fn(data)
        outputs = {_name("output", k): x for k, x in _news(returned, passed).items()}
        unread = unreadable_in(returned).items() - unreadable_in(self.inputs).items()
        self.unread = sorted(f"{_name('output', key)}, a {kind}" for key, kind in unread)
        after, news = readings(data), _news(data, passed)
        written = {k: x for k, x in news.items() if k in passed or not agree(x, before.get(k))}
        if not (outputs or written) and all(agree(x, before[key]) for key, x in after.items()):
            raise ValueError(
                "`fn` must return a tensor or a number to compare, or write one into its inputs; "
                "found none."
            )
        added = {written_name(key): x for key, x in written.items()}
        # An input that is still in its place may have been overwritten there.
        entries = {input_name(key): x for key, x in after.items() if key not in written}
        return outputs or added, added | entries

    def _kept(self) -> dict[str, Tensor]:
        """The parameters and buffers, and any other state that has changed."""
        kept: dict[str, Tensor] = dict(self.parameters)
        for prefix, module in self.modules.items():
            kept |= {f"buffer '{name}'": x for name, x in module.named_buffers(prefix)}
        known = {id(x) for x in kept.values()}
        changes = self.state.changes().items()
        return kept | {f"{STATE} '{name}'": x for name, x in changes if id(x) not in known}


def _name(kind: str, key: Key) -> str:
    return f"{kind} '{'/'.join(key)}'" if key else f"the {kind}"


def _news(value: Any, passed: dict[Key, Tensor]) -> dict[Key, Tensor]:
    """What `value` holds, but for the inputs that are still where they were put."""
    news = readings(value)
    for key, leaf in leaves_in(value).items():
        is_restacked = isinstance(leaf.holder, LazyStackedTensorDict)  # at every read
        if leaf.tensor is passed.get(key) or (is_restacked and agree(leaf.tensor, passed.get(key))):
            del news[key]
    return news
