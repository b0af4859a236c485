"""What one call knows. It is kept by the thread that makes the call, and never by the module."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch.utils.weak import WeakIdKeyDictionary

from ...data._entries import leaves
from ...data._validity import Validity


class Frame:
    """`module` is at work on a prepared batch, in which `valid` counts."""

    def __init__(self, module: Any, batch: TensorDictBase, valid: Validity) -> None:
        self.module, self.valid = module, valid
        self.tensors = {(leaf.key, leaf.members): leaf.tensor for leaf in leaves(batch)}

    def serves(self, module: Any) -> bool:
        return module is self.module or module is getattr(self.module, "_value_estimator", None)

    def is_of(self, data: TensorDictBase) -> bool:
        """Whether `data` is the batch, or was made from it by `copy`, `select` or the like."""
        return any(leaf.tensor is x for leaf in leaves(data) for x in self.tensors.values())

    def news(self, data: TensorDictBase, keys: list[NestedKey] | None = None) -> list[Any]:
        """The keys of the entries that were set after the batch was prepared."""
        found = leaves(data, keys)
        new = [x.key for x in found if x.tensor is not self.tensors.get((x.key, x.members))]
        return list(dict.fromkeys(new))


class _Thread(threading.local):
    frames: tuple[Frame, ...] = ()


_thread = _Thread()
# Activation checkpointing calls a term again once its caller has returned, on the same tensordict.
_handed_on = WeakIdKeyDictionary()


@contextlib.contextmanager
def entered(frame: Frame, data: TensorDictBase) -> Iterator[None]:
    if not torch.compiler.is_compiling():
        _handed_on[data] = frame
    outer = _thread.frames
    _thread.frames = (frame, *outer)
    try:
        yield
    finally:
        _thread.frames = outer


def is_running(module: Any) -> bool:
    return any(frame.serves(module) for frame in _thread.frames)


def frame_of(module: Any, data: TensorDictBase) -> Frame | None:
    """The call of `module`, or of the loss whose estimator it is, that has prepared `data`."""
    known = None if torch.compiler.is_compiling() or not _handed_on else _handed_on.get(data)
    if known is not None and known.serves(module):
        return known
    for frame in _thread.frames:
        if frame.serves(module) and frame.is_of(data):
            return frame
    return None
