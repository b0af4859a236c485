"""A batch as the symptoms see it: its masks, and the steps, agents or tokens that they cover."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ...masking._entries import Key, leaves, path
from ...masking._reading import VALID
from ...masking._time import following
from ...masking._validity import any_within, pad_right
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
        self.time = data.names.index("time") if "time" in data.names else self.ndim - 1
        self.unjudged: list[str] = []
        self.entries: dict[Key, Tensor] = {}
        self.depths: dict[Key, int] = {}  # the batch dimensions of the tensordict around each
        for name in list(data.keys()):
            self._read(name)
        self.masks = [found for key in self.entries if (found := self._as_mask(key))]
        self._set_spares_aside()
        self.steps = Part(self, (), torch.ones(data.shape, dtype=torch.bool), "padding")
        self.parts = [*self._finer_parts(), self.steps]
        if masked := [part for part in self.parts[:-1] if part.masks]:
            self._join(masked)

    def masks_of(self, *kinds: str) -> list[FoundMask]:
        return [mask for mask in self.masks if mask.kind in kinds]

    def part_of(self, key: Key) -> Part:
        return next(part for part in self.parts if key in part.entries)

    @cached_property
    def observations(self) -> list[Key]:
        """The networks' inputs, or without any, whatever "next" holds too."""
        masks = [mask.key for mask in self.masks]
        keys = [k for k in self.entries if k not in masks and not _NO_OBSERVATION.search(k[-1])]
        paired = [key for key in keys if ("next", *key) in self.entries or key[-1] == "observation"]
        read = [key for key in keys if self.readers.is_input(key)]
        return read or [key for key in paired if key[0] != "next"]

    def _read(self, name: str) -> None:
        try:
            found = leaves(self.data, [name])
        except RuntimeError:  # a tensorclass of ragged rows
            found = []
            self.unjudged.append(f"{name!r}, which is ragged.")
        for key, x, holder, members in found:
            if members or x.is_nested or x.is_meta or x.layout != torch.strided:
                self.unjudged.append(f"{quoted(key)}, which is not one dense tensor.")
            elif x.numel():
                self.entries[key], self.depths[key] = _plain(x.detach().cpu()), holder.batch_dims

    def _as_mask(self, key: Key) -> FoundMask | None:
        x, name, readers = self.entries[key], key[-1], self.readers
        if key in readers.validity:
            is_agents = True
        elif key in readers.switches or (key[0] != "next" and name == "present"):
            return FoundMask(key, "other", x != 0)
        elif key == readers.key("pad_mask") or (key[0] != "next" and name.endswith("is_pad")):
            return FoundMask(key, "other", x == 0)
        elif key in readers.choices or (key[0] != "next" and _ACTION_MASK.search(name)):
            return FoundMask(key, "actions" if x.ndim > self.ndim else "other", x != 0)
        elif key[0] == "next" or not _VALIDITY_MASK.search(name):
            return None
        elif _OTHER_MASK.search(name) or key in readers.written:
            return FoundMask(key, "other", x == 0 if _MARKS_THE_MASKED.search(name) else x != 0)
        elif key in readers.inputs and name != "mask" and self.depths[key] == self.ndim:
            return FoundMask(key, "other", x != 0)
        else:
            is_finer = self.ndim < self.depths[key] < x.squeeze(-1).ndim  # what each agent sees
            is_agents = bool(re.search("alive|agent", name)) and not is_finer
        while x.ndim > self.depths[key] and x.shape[-1] == 1:
            x = x.squeeze(-1)
        tokens = self.entries.get(readers.key("tokens"))
        if x.ndim == self.ndim and x.shape != getattr(tokens, "shape", None):
            return FoundMask(key, "padding", x != 0)
        if "tokens" in readers.keys or any("tokens" in each for each in self.entries):
            return FoundMask(key, "tokens", x != 0)
        is_agents |= x.ndim == self.depths[key] and (*key[:-1], "action") in self.data.keys(True)
        return FoundMask(key, "agents" if is_agents else "other", x != 0)

    def _set_spares_aside(self) -> None:
        """Beside the one that the loss reads, a mask of another shape is for something else."""
        read = {(x.kind, x.key[:-1]): x for x in self.masks if x.key in self.readers.validity}
        for mask in self.masks:
            other = read.get((mask.kind, mask.key[:-1]))
            if other is not None and mask.key not in self.readers.validity:
                mask.is_spare = True
                mask.kind = mask.kind if mask.keep.shape == other.keep.shape else "other"

    def _finer_parts(self) -> list[Part]:
        found = {
            (_group_of(mask), mask.keep.shape): mask.kind
            for mask in self.masks_of("agents", "tokens")
        }
        for key, depth in self.depths.items():  # teams that have no mask
            if depth > self.ndim and key[-1] == "action":
                found.setdefault((key[:-1], self.entries[key].shape[:depth]), "agents")
        return [
            Part(self, group, pad_right(self.steps.counts, len(shape)).expand(shape), kind)
            for (group, shape), kind in sorted(found.items(), key=lambda item: -len(item[0][0]))
        ]

    def _join(self, parts: list[Part]) -> None:
        """A step counts while one agent does. If just one does, and they swap, those are turns."""
        present = sum(per(part.counts, self.ndim).sum(-1) for part in parts)
        if len(parts) == len(self.parts) - 1:
            self.steps.counts = self.steps.counts & (present > 0)
        swaps = sum(int((part.deaths & ~part.done).sum()) for part in parts)
        if swaps >= 3 and (self.steps.counts <= (present == 1)).all():
            for mask in self.masks_of("agents"):
                mask.kind = "turns"


class Part:
    """The steps of a batch, a team's agents or the tokens, and the entries that go with them."""

    def __init__(self, batch: Batch, group: Key, real: Tensor, kind: str) -> None:
        self.batch, self.group, self.real, self.ndim = batch, group, real, real.ndim
        self.unit = {"agents": "position", "tokens": "token", "padding": "step"}[kind]
        homes = [group, *batch.readers.agent_keys]
        self.entries = {
            key: x
            for key, x in batch.entries.items()
            if x.shape[: self.ndim] == real.shape
            and any(key[key[0] == "next" :][: len(home)] == home for home in homes)
        }
        masks = [mask for mask in batch.masks_of(kind) if not mask.is_spare]
        loose = [mask for mask in masks if not _group_of(mask) and mask.keep.shape == real.shape]
        self.masks = [mask for mask in masks if mask.key in self.entries] or loose
        agents = real.shape[batch.ndim :]
        self.who = torch.arange(agents.numel()).reshape(agents).expand_as(real)
        self.counts = real
        for mask in self.masks:
            self.counts = self.counts & pad_right(any_within(mask.keep, self.ndim), self.ndim)

    def following(self, x: Tensor) -> Tensor:
        return following(x, self.batch.time)

    def flag(self, name: str, *when: str) -> Tensor:
        """Where a flag of the agent's, or of the whole team's, is set."""
        found = torch.zeros_like(self.counts)
        for key in {(name,), (*self.group, name), self.batch.readers.key(name)}:
            if (x := self.batch.entries.get(key := path(when, key))) is not None:
                ndim = self.ndim if key in self.entries else self.batch.ndim
                found = found | pad_right(per(x != 0, ndim).all(-1), self.ndim)
        return found

    @cached_property
    def done(self) -> Tensor:
        return self.flag("done", "next") | self.flag("terminated", "next")

    @cached_property
    def terminated(self) -> Tensor:
        is_told = any(key[0] == "next" and "terminated" in key[-1] for key in self.batch.entries)
        return self.flag("terminated", "next") if is_told else self.done

    @cached_property
    def stays(self) -> Tensor:
        """Who counts in the next state, as far as the masks under "next" say."""
        found = torch.ones_like(self.counts)
        for mask in self.masks:
            later = self.batch.entries.get(("next", *mask.key))
            if later is not None and later.shape[: self.ndim] == found.shape:
                found = found & per(later != 0, self.ndim).any(-1)
        return found

    @cached_property
    def deaths(self) -> Tensor:
        """The steps after which an agent no longer counts, while its team plays on."""
        is_gone = ~self.stays | (self.meets & self.following(self.real & ~self.counts))
        return (
            self.counts & (self.terminated | is_gone) & pad_right(~self.batch.steps.done, self.ndim)
        )

    @cached_property
    def goes_on(self) -> Tensor:
        """The steps that count, and whose "next" is one step later in the same episode."""
        found = self.counts & ~self.done & self.stays
        if (steps := self.batch.entries.get(("steps_to_next_obs",))) is not None:
            found = found & pad_right(per(steps == 1, self.batch.ndim).all(-1), self.ndim)
        return found

    @cached_property
    def states(self) -> tuple[Tensor, Tensor]:
        """A number for each observation and each next one. No two agents share any."""
        now = later = self.who
        for key in self.batch.observations:
            if key in self.entries and ("next", *key) in self.entries:
                now = now * 1_000_003 + fingerprint(self.entries[key], self.ndim)
                later = later * 1_000_003 + fingerprint(self.entries[path("next", key)], self.ndim)
        return now, later

    @cached_property
    def meets(self) -> Tensor:
        """Where the following position starts from this one's next observation."""
        now, later = self.states
        return (later == self.following(now)) & self.following(torch.ones_like(self.counts))

    @cached_property
    def neighbours(self) -> Tensor:
        """The steps that their successor follows. In a shuffled sample there are none."""
        found = self.goes_on & self.following(self.counts) & self.meets
        return found & (found.sum() >= self.coincidences + 5)

    @cached_property
    def coincidences(self) -> float:
        """Three times as many steps as would meet by chance, if they were in no order."""
        shares = self.states[0][self.counts].unique(return_counts=True)[1] / self.counts.sum()
        chance = min(float(shares.square().sum() * (self.who.max() + 1)), 0.999)
        apart = int((self.counts & self.following(self.counts) & ~self.meets).sum())
        return 3 * (apart + 1) * chance / (1 - chance)


def _group_of(mask: FoundMask) -> Key:
    """The team whose tensordict holds the mask, if any does."""
    return mask.key[:-1] if mask.kind == "agents" and mask.key != VALID else ()


def _plain(x: Tensor) -> Tensor:
    """PyTorch has few operations for float8, and for unsigned integers of more than a byte."""
    if x.is_floating_point():
        return x.float() if x.itemsize == 1 else x
    return x.long() if x.itemsize > 1 and not x.dtype.is_signed else x


def per(x: Tensor, ndim: int) -> Tensor:
    """`x` with one flat row for each position of its first `ndim` dimensions."""
    return x.reshape(*x.shape[:ndim], -1)


def fingerprint(x: Tensor, ndim: int) -> Tensor:
    """A hash of each position's bits, in pieces, so that images need little memory."""
    rows = per(x, ndim).flatten(0, -2)
    word = torch.int32 if x.element_size() >= 4 else torch.uint8
    width = rows.shape[1] * x.element_size() // word.itemsize
    weights = torch.randint(2**62, (width,), generator=torch.Generator().manual_seed(0))
    pieces = (piece.flatten() for piece in rows.split(1 + 2**18 // width))
    words = (piece.clone(memory_format=torch.contiguous_format).view(word) for piece in pieces)
    sums = [(piece.view(-1, width) * weights).sum(-1) for piece in words]
    return torch.cat(sums).reshape(x.shape[:ndim])


def quoted(key: Key) -> str:
    return repr(key[0] if len(key) == 1 else key)
