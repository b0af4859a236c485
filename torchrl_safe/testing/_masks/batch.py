"""The entries of a batch, and those among them that look like masks."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from ...masking._entries import Key, leaves
from ...masking._time import following
from .readers import Readers

# What the last part of a key says of its entry.
_ACTION_MASK = re.compile(r"action_?mask|^legal(_mask)?$|^(legal|valid|avail\w*)_(action|move)")
_VALIDITY_MASK = re.compile(r"(^|_)masks?$|^(is_)?(alive|valid)$")
_OTHER_MASK = re.compile("attention|sampler|pad|prompt|invalid|illegal|dead")
_MARKS_THE_MASKED = re.compile("pad|prompt|invalid|illegal|dead")
_NO_OBSERVATION = re.compile(
    "^(done|terminated|truncated|is_init|step_count|logits)$|reward|return|value$|recurrent_state"
)


@dataclass(eq=False)
class FoundMask:
    key: Key
    kind: str  # "actions", "padding", "agents", "turns", "tokens" or "other"
    keep: Tensor
    is_spare: bool = False  # the loss reads another in its place, so it says nothing of what counts


class Batch:
    """The dense entries, on the CPU. They may be the caller's own, so nothing writes into one."""

    def __init__(self, data: TensorDictBase, readers: Readers) -> None:
        self.data, self.readers, self.ndim = data, readers, data.batch_dims
        self.checks: dict[str, list[str]] = {}  # each question, and what it lacked
        self.entries: dict[Key, Tensor] = {}
        self.depths: dict[Key, int] = {}  # the batch dimensions of the tensordict around each
        self._hashes: dict[tuple[Key, int], Tensor] = {}
        for name in list(data.keys()):
            self._read(name)
        self.masks = [found for key in self.entries if (found := self._as_mask(key))]
        self._set_spares_aside()

    def can_tell(self, question: str, needs: dict[str, object]) -> bool:
        """Note a check. It can run if each of its `needs` is met."""
        self.checks[question] = [need for need, is_met in needs.items() if not is_met]
        return not self.checks[question]

    def masks_of(self, *kinds: str) -> list[FoundMask]:
        return [mask for mask in self.masks if mask.kind in kinds]

    @cached_property
    def observations(self) -> list[Key]:
        """The networks' inputs, or without any, whatever "next" holds too."""
        masks = [mask.key for mask in self.masks]
        keys = [k for k in self.entries if k not in masks and not _NO_OBSERVATION.search(k[-1])]
        paired = [key for key in keys if ("next", *key) in self.entries or key[-1] == "observation"]
        read = [key for key in keys if self.readers.is_input(key)]
        return read or [key for key in paired if key[0] != "next"]

    def hashed(self, key: Key, ndim: int) -> Tensor:
        if (key, ndim) not in self._hashes:
            self._hashes[key, ndim] = by_row(fingerprint, ndim, self.entries[key])
        return self._hashes[key, ndim]

    def digest(self) -> TensorDictBase:
        """The batch for the reader, which only compares observations: a hash stands for each."""
        digest, readers = TensorDict(batch_size=self.data.shape), self.readers
        unread = {mask.key: mask for mask in self.masks if mask.key not in readers.validity}
        for key, x in self.entries.items():
            for above in (key[:depth] for depth in range(1, len(key))):
                digest.setdefault(above, TensorDict(batch_size=self.data.get(above).shape))
            own = key[key[0] == "next" :]
            is_state = own in self.entries and ("next", *own) in self.entries
            is_signal = _NO_OBSERVATION.search(key[-1]) or own in readers.named()
            if is_state and not is_signal and per(x[:1], self.depths[key]).shape[-1] > 16:
                x = self.hashed(key, self.depths[key])
            digest[key] = x.bool() if readers.is_known and key in unread else x
        for done in (("done",), readers.key("done")):
            digest.setdefault(("next", *done), torch.zeros(*self.data.shape, 1, dtype=torch.bool))
        return digest.refine_names(*self.data.names)

    def find_turns(self, real: Tensor, time: int) -> None:
        """If just one agent counts at each step, and they swap within an episode, those are turns."""
        masks = [mask for mask in self.masks_of("agents") if not mask.is_spare]
        seats = [per(mask.keep, self.ndim) for mask in masks]
        if not masks or (real & (torch.cat(seats, -1).count_nonzero(-1) > 1)).any():
            return
        done = self.entries.get(("next", "done"), ~real)
        goes_on = real & ~per(done.bool(), self.ndim).all(-1)
        for mask, now in zip(masks, seats, strict=True):
            later = self.entries.get(("next", *mask.key), following(now, time))
            if (goes_on & (per(later.bool(), self.ndim) & ~now).any(-1)).any():
                for each in masks:
                    each.kind = "turns"

    def _read(self, name: str) -> None:
        try:
            found = leaves(self.data, [name])
        except RuntimeError:  # a tensorclass of ragged rows
            found = []
            self.can_tell(f"what {name!r} holds", {"dense entries": False})
        for key, x, holder, members in found:
            if members or x.is_nested or x.is_meta or x.layout != torch.strided:
                self.can_tell(f"what {quoted(key)} holds", {"dense entries": False})
            elif x.numel():
                self.entries[key], self.depths[key] = _plain(x.detach().cpu()), holder.batch_dims

    def _as_mask(self, key: Key) -> FoundMask | None:
        x, name, readers = self.entries[key], key[-1], self.readers
        if key in readers.validity:
            is_agents = True
        elif key[0] == "next":
            return None
        elif key in readers.switches or name == "present":
            return FoundMask(key, "other", x.bool())
        elif key == readers.key("pad_mask") or name.endswith("is_pad"):
            return FoundMask(key, "other", x == 0)
        elif key in readers.choices or _ACTION_MASK.search(name):
            return FoundMask(key, "actions" if x.ndim > self.ndim else "other", x.bool())
        elif name == "turn" and x.dtype == torch.bool and self.ndim < self.depths[key] == x.ndim:
            return FoundMask(key, "turns", x)
        elif not _VALIDITY_MASK.search(name):
            return None
        elif _OTHER_MASK.search(name) or key in readers.written:
            return FoundMask(key, "other", x == 0 if _MARKS_THE_MASKED.search(name) else x.bool())
        elif key in readers.inputs and name != "mask" and self.depths[key] == self.ndim:
            return FoundMask(key, "other", x.bool())
        else:
            is_finer = self.ndim < self.depths[key] < x.squeeze(-1).ndim  # what each agent sees
            is_agents = bool(re.search("alive|agent", name)) and not is_finer
        while x.ndim > self.depths[key] and x.shape[-1] == 1:
            x = x.squeeze(-1)
        tokens = self.entries.get(readers.key("tokens"))
        if x.ndim == self.ndim and x.shape != getattr(tokens, "shape", None):
            return FoundMask(key, "padding", x.bool())
        if "tokens" in readers.keys or any("tokens" in each for each in self.entries):
            return FoundMask(key, "tokens", x.bool())
        is_agents |= x.ndim == self.depths[key] and (*key[:-1], "action") in self.data.keys(True)
        return FoundMask(key, "agents" if is_agents else "other", x.bool())

    def _set_spares_aside(self) -> None:
        """Beside the one that the loss reads, a mask of another shape is for something else."""
        read = {(x.kind, x.key[:-1]): x for x in self.masks if x.key in self.readers.validity}
        for mask in self.masks:
            other = read.get((mask.kind, mask.key[:-1]))
            if other is not None and mask.key not in self.readers.validity:
                mask.is_spare = True
                mask.kind = mask.kind if mask.keep.shape == other.keep.shape else "other"


def _plain(x: Tensor) -> Tensor:
    """PyTorch has few operations for float8, and for unsigned integers of more than a byte."""
    if x.is_floating_point():
        return x.float() if x.itemsize == 1 else x
    return x.long() if x.itemsize > 1 and not x.dtype.is_signed else x


def per(x: Tensor, ndim: int) -> Tensor:
    """`x` with one flat row for each position of its first `ndim` dimensions."""
    return x.reshape(*x.shape[:ndim], -1)


def by_row(function: Callable[..., Tensor], ndim: int, *tensors: Tensor) -> Tensor:
    """One value for each position, from `[positions, ...]` in pieces that need little memory."""
    shape = tensors[0].shape[:ndim]
    size = 1 + 2**17 * shape.numel() // max(x.numel() for x in tensors)
    pieces = zip(*[x.flatten(0, ndim - 1).split(size) for x in tensors], strict=True)
    return torch.cat([function(*piece) for piece in pieces]).view(shape)


def fingerprint(rows: Tensor) -> Tensor:
    """A hash of each row's bits."""
    words = per(rows, 1).clone(memory_format=torch.contiguous_format)
    words = words.flatten().view(torch.int32 if rows.itemsize >= 4 else torch.uint8)
    return ((words.view(len(rows), -1) * _weights(len(words) // len(rows))).sum(-1) >> 32).int()


@lru_cache(4)
def _weights(width: int) -> Tensor:
    return torch.randint(2**62, (width,), generator=torch.Generator().manual_seed(0))


def count(where: Tensor) -> int:
    return int(where.count_nonzero())


def quoted(key: Key) -> str:
    return repr(key[0] if len(key) == 1 else key)
