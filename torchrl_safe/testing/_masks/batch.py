"""The entries of a batch, and those among them that look like masks."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from ...masking._entries import Key, leaves
from .readers import Readers

# What the last part of a key says of its entry.
_ACTION_MASK = re.compile(r"action_?mask|^legal(_mask)?$|^(legal|valid|avail\w*)_(action|move)")
_ANY_MASK = re.compile(r"(^|_)masks?$|^(is_)?(alive|valid)$|^present$")
_OTHER = re.compile("attention|sampler|present")
_MARKS_THE_MASKED = re.compile("(pad|prompt|invalid|illegal|dead).*_masks?$|is_pad$")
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

    def __init__(self, given: TensorDictBase, loss: object) -> None:
        self.data, self.ndim = TensorDict(batch_size=given.shape), given.batch_dims
        self.unread: list[Key] = []
        for name in list(given.keys()):
            try:
                found = leaves(given, [name])
            except RuntimeError:  # a tensorclass of ragged rows
                found, self.unread = [], [*self.unread, (name,)]
            for key, x, _, members in found:
                if members or x.is_nested or x.is_meta or x.is_sparse or not x.numel():
                    self.unread += [key] * (key not in self.unread)
                    continue
                for above in (key[:depth] for depth in range(1, len(key))):
                    self.data.setdefault(above, TensorDict(batch_size=given.get(above).shape))
                self.data[key] = _plain(x.detach().cpu())
        self.data.refine_names(*given.names)
        self.entries = entries = {x.key: x.tensor for x in leaves(self.data)}
        self.depths = {x.key: x.holder.batch_dims for x in leaves(self.data)}
        self.readers = readers = Readers(loss, self.data)
        self.masks = [*filter(None, map(self._as_mask, entries))]
        read = {(x.kind, x.key[:-1]): x for x in self.masks if x.key in readers.validity}
        for mask in self.masks:
            if (other := read.get((mask.kind, mask.key[:-1]))) and mask.key not in readers.validity:
                mask.is_spare = True
                mask.kind = mask.kind if mask.keep.shape == other.keep.shape else "other"
        # The observations are the networks' inputs, or without any, whatever "next" holds too.
        named = [*(x.key for x in self.masks), *readers.keys.values()]
        keys = [k for k in entries if k[0] != "next" and not _NO_OBSERVATION.search(k[-1])]
        keys = [key for key in keys if key not in named]
        paired = [k for k in keys if ("next", *k) in entries or k[-1] == "observation"]
        self.observations = [*filter(readers.is_input, keys)] or paired
        self.hashed = cache(lambda key, ndim: fingerprint(entries[key], ndim))

    def masks_of(self, *kinds: str) -> list[FoundMask]:
        return [mask for mask in self.masks if mask.kind in kinds and not mask.is_spare]

    def digest(self) -> TensorDictBase:
        """The batch for the reader, which only compares observations: a hash stands for each."""
        digest, readers = self.data.copy(), self.readers
        for key in self.entries:
            if "observation" in key or key[key[0] == "next" :] in self.observations:
                digest[key] = self.hashed(key, self.depths[key])
        for mask in self.masks_of("padding", "agents", "tokens"):
            is_read = mask.key in readers.validity or not readers.is_known
            digest[mask.key] = self.entries[mask.key] if is_read else mask.keep
        for done in (("done",), readers.keys.get("done", ("done",))):
            digest.setdefault(("next", *done), torch.zeros(*self.data.shape, 1, dtype=torch.bool))
        return digest

    def _as_mask(self, key: Key) -> FoundMask | None:
        x, name, readers, depth = self.entries[key], key[-1], self.readers, self.depths[key]
        is_input = key in readers.inputs and name != "mask" and depth == self.ndim
        is_finer = self.ndim < depth < x.squeeze(-1).ndim  # as whom each agent sees is
        is_agents = key in readers.validity or (re.search("alive|agent", name) and not is_finer)
        if key not in readers.validity:
            if key[0] == "next":
                return None
            if key in readers.choices or _ACTION_MASK.search(name):
                if key not in readers.choices and x.max() > 1:  # it lists indices
                    self.unread.append(key)
                    return None
                return FoundMask(key, "actions" if x.ndim > self.ndim else "other", x.bool())
            if name == "turn" and x.dtype == torch.bool and self.ndim < depth == x.ndim:
                return FoundMask(key, "turns", x)
            if key == readers.keys.get("pad_mask") or _MARKS_THE_MASKED.search(name):
                return FoundMask(key, "other", x == 0)
            if not (key in readers.switches or _ANY_MASK.search(name)):
                return None
            if key in (*readers.switches, *readers.written) or is_input or _OTHER.search(name):
                return FoundMask(key, "other", x.bool())
        while x.ndim > depth and x.shape[-1] == 1:
            x = x.squeeze(-1)
        tokens = self.entries.get(readers.keys.get("tokens", ("tokens",)))
        if x.ndim == self.ndim and x.shape != getattr(tokens, "shape", None):
            return FoundMask(key, "padding", x.bool())
        if "tokens" in readers.keys or any("tokens" in each for each in self.entries):
            return FoundMask(key, "tokens", x.bool())
        has_actions = x.ndim == depth and (*key[:-1], "action") in self.data.keys(True)
        return FoundMask(key, "agents" if is_agents or has_actions else "other", x.bool())


def _plain(x: Tensor) -> Tensor:
    """PyTorch has few operations for float8, and for unsigned integers of more than a byte."""
    if x.is_floating_point():
        return x.float() if x.itemsize == 1 else x
    return x.long() if x.itemsize > 1 and not x.dtype.is_signed else x


def fingerprint(x: Tensor, ndim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A hash of the bits at each position, once they have that `dtype`."""
    word = torch.int32 if (dtype or x.dtype).itemsize >= 4 else torch.uint8
    width = x.shape[ndim:].numel() * (dtype or x.dtype).itemsize // word.itemsize
    weights = torch.randint(2**62, (width,), generator=torch.Generator().manual_seed(0))

    def of(rows: Tensor) -> Tensor:
        words = rows.to(dtype).flatten().clone(memory_format=torch.contiguous_format).view(word)
        return ((words.view(-1, width) * weights).sum(-1) >> 32).int()

    return by_row(of, ndim, x)


def by_row(function: Callable[..., Tensor], ndim: int, *tensors: Tensor) -> Tensor:
    """One value for each position, from `[positions, ...]` in pieces that need little memory."""
    shape, rows = tensors[0].shape[:ndim], [x.flatten(0, ndim - 1) for x in tensors]
    out = function(*[x[:1] for x in rows]).new_empty(shape.numel())
    size = 1 + 2**16 // max(x[0].numel() for x in rows)
    for place, *pieces in zip(*[x.split(size) for x in (out, *rows)], strict=True):
        place.copy_(function(*pieces))
    return out.view(shape)


def per(x: Tensor, ndim: int) -> Tensor:
    """`x` with one flat row for each position of its first `ndim` dimensions."""
    return x.reshape(*x.shape[:ndim], -1)


def count(where: Tensor) -> int:
    return int(where.count_nonzero())
