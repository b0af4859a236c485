"""What one call knows. It is kept by the thread that makes the call, and never by the module."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...data._entries import leaves
from ...data._keys import Key
from ...data._time import VALID
from ...data._validity import Validity

# Where TorchRL cannot take a mask, it is given one as the weights of prioritised replay.
MASK_AS_WEIGHTS = ("mask_as_weights",)


class Frame:
    """`module` is at work on `batch`, which was prepared from `given`. In it, `valid` counts."""

    def __init__(
        self, module: Any, given: TensorDictBase, batch: TensorDictBase, valid: Validity
    ) -> None:
        self.module, self.given, self.valid, self.shape = module, given, valid, batch.shape
        self.tensors = {(leaf.key, leaf.members): leaf.tensor for leaf in leaves(batch)}

    def serves(self, module: Any) -> bool:
        return module is self.module or module is getattr(self.module, "_value_estimator", None)

    def is_of(self, data: TensorDictBase) -> bool:
        """Whether `data` is the batch, or was made from it by `copy`, `select` or the like."""
        if data is self.given or data.shape != self.shape:
            return False
        return any(leaf.tensor is x for leaf in leaves(data) for x in self.tensors.values())

    def handed_masks(self) -> dict[Key, Tensor]:
        """The entries under which foreign code reduces."""
        keys = (VALID, MASK_AS_WEIGHTS) if self.module._mask_rules.reads_mask else ()
        return {key: self.tensors[key, ()] for key in keys if (key, ()) in self.tensors}

    def keep_in(self, data: TensorDictBase) -> Tensor:
        """What counts in a batch of this size that lacks the mask: as here, if it is a clone."""
        assert self.valid.keep is not None
        keep, is_clone = self.valid.keep, self.valid.keep.new_ones(())
        given = {(x.key, x.members): x.tensor for x in leaves(data) if not x.tensor.is_nested}
        pairs = [(x, self.tensors[key]) for key, x in given.items() if key in self.tensors]
        for x, own in pairs:
            is_clone = is_clone & (x.shape == own.shape and ((x == own) | x.isnan()).all())
        # Whatever was made from stand-ins must not count on another rank.
        return keep | ~((is_clone & bool(pairs)) | ~keep.any())

    def take_marks_out(self, data: TensorDictBase) -> Tensor | None:
        """Undo the marks at the gaps if `data` has this batch's flags, as a clone of it has.

        Returns the seams, which are all False if it has others.
        """
        flags = {
            key: x
            for (key, _), x in self.tensors.items()
            if any(x is each for pair in self.valid.marked for each in pair)
            and getattr(data.get(key, None), "shape", None) == x.shape
        }
        if not flags or data.shape != self.shape:
            return None
        is_clone = torch.stack([(data.get(key) == x).all() for key, x in flags.items()]).all()
        for key, x in flags.items():
            data.set(key, torch.where(is_clone, self.valid.unmarked(x), data.get(key)))
        return None if self.valid.seams is None else self.valid.seams & is_clone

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


def running(module: Any) -> Frame | None:
    """The innermost call of `module`, or of the loss whose estimator it is."""
    for frame in _thread.frames:
        if frame.serves(module):
            return frame
    return None


def frame_of(module: Any, data: TensorDictBase) -> Frame | None:
    """That call, if it has prepared `data`. A batch with a mask of its own is another batch."""
    known = None if torch.compiler.is_compiling() or not _handed_on else _handed_on.get(data)
    for frame in _thread.frames if known is None else (known, *_thread.frames):
        if frame.serves(module) and (frame is known or frame.is_of(data)):
            # What the call's own estimator has dropped is for the terms to mask.
            is_same = frame.news(data, module._mask_keys(data)) in ([], [("shifted_valid",)])
            return frame if is_same else None
    return None
