"""A batch's steps, each of its groups and its tokens, as the losses' own reader sees them."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...masking._entries import Key
from ...masking._reading import VALID, Reading
from ...masking._time import following, previous
from ...masking._validity import any_within, pad_right
from .batch import Batch, FoundMask, count, quoted
from .report import Finding


class View(Batch):
    """A batch in its parts. `read` raises what the reader raises."""

    def read(self) -> None:
        self.whole = self.digest()
        # The reader refuses an agent that is masked and not done. The symptoms tell why it is so.
        own_ends = [key for key in self.entries if key[0] != "next" and key[1:][-1:] == ("done",)]
        self.by_loss = self.readers.read(self.whole.exclude(*own_ends))
        self.time = self.by_loss.time_dim
        steps = Part(self, (), self.data.shape, "padding")
        self.find_turns(steps.real, self.time)
        kinds = self.masks_of("agents", "turns", "tokens")
        finer = {(_group_of(mask), mask.keep.shape): mask.kind for mask in kinds}
        for key, depth in self.depths.items():  # teams that have no mask
            if depth > self.ndim and key[-1] == "action":
                finer.setdefault((key[:-1], self.entries[key].shape[:depth]), "agents")
        homes = sorted(finer, key=lambda home: -len(home[0]))
        self.all_parts = [*[Part(self, *home, finer[home]) for home in homes], steps]
        self.steps, groups = steps, self.readers.groups() & {home[0][:1] for home in homes}
        self.parts = [x for x in self.all_parts if x.group[:1] in {(), *groups} or not groups]
        if teams := self.parts[:-1]:  # what they share counts as long as one of them does
            steps.counts = self.any_of([team.counts for team in teams])
            steps.bootstraps = steps.bootstraps & self.any_of([x.bootstraps for x in teams])

    def any_of(self, flags: list[Tensor]) -> Tensor:
        """`[*batch]`: the steps in which one of the `flags` is set for some agent."""
        return torch.stack([any_within(x, self.ndim) for x in flags]).any(0)

    def part_of(self, key: Key) -> Part:
        return next(part for part in self.all_parts if key in part.entries)


class Part:
    """The steps, a group's agents or the tokens. Each flag has one value for each of them."""

    def __init__(self, view: View, group: Key, shape: torch.Size, kind: str) -> None:
        self.view, self.group, self.shape, self.ndim = view, group, shape, len(shape)
        self.unit = {"tokens": "token", "padding": "step"}.get(kind, "position")
        self.name = f"the {quoted(group)} agents" if group else f"the {self.unit}s"
        homes = [group, *view.readers.agent_keys]
        self.entries = {
            key: x
            for key, x in view.entries.items()
            if x.shape[: self.ndim] == shape
            and any(key[key[0] == "next" :][: len(home)] == home for home in homes)
        }
        kinds = ("agents", "turns") if self.unit == "position" else (kind,)
        fitting = [x for x in view.masks_of(*kinds) if x.keep.shape == shape and not x.is_spare]
        own = [x for x in fitting if x.key in self.entries and _group_of(x) == group]
        own = own or [x for x in fitting if not _group_of(x)]
        self.masks = [mask for mask in own if mask.kind != "turns"]
        self.turns = next((mask for mask in own if mask.kind == "turns"), None)
        self.reading = reading = self._read(view.by_loss)
        self.real = self.spread(reading.steps.spread_over(reading.data))
        self.counts = self.spread(reading.valid.spread_over(reading.data))
        self.bootstraps = self.spread(reading.bootstraps.spread_over(reading.data))
        self.done, self.ends = ~self.spread(~reading.done), self.spread(reading.ends)
        self.stops = self.spread(reading.team_stops)

    def _read(self, by_loss: Reading) -> Reading:
        """Under the loss's keys. A mask that it misses is one finding, and then taken as read."""
        view, keys = self.view, by_loss.keys
        masks = [x.key for x in view.masks_of("padding") + self.masks if not x.is_spare]
        done = by_loss.key("done")[1:]
        if keys is None or (
            done[:-1] != self.group and view.depths.get(("next", *done), 0) > view.ndim
        ):
            has_own = self.group and ("next", *self.group, "done") in self.entries
            keys = _Flags(*[(*self.group, name) for name in _Flags._fields]) if has_own else None
        reading = Reading.of(by_loss.data, list(dict.fromkeys(masks)), keys)
        return replace(
            by_loss, keys=keys, masks=reading.masks, valid=reading.valid, steps=reading.steps
        )

    def spread(self, flag: Tensor) -> Tensor:
        return pad_right(any_within(flag, self.ndim), self.ndim).expand(self.shape)

    def following(self, x: Tensor) -> Tensor:
        return following(x, self.view.time)

    def previous(self, x: Tensor) -> Tensor:
        return previous(x, self.view.time)

    def later(self, mask: FoundMask) -> Tensor | None:
        """The same mask under "next"."""
        x = self.view.entries.get(("next", *mask.key))
        return None if x is None or x.numel() != mask.keep.numel() else x.reshape(mask.keep.shape)

    def finding(
        self, key: Key, where: Tensor, symptom: str, cause: str, is_certain: bool = False
    ) -> Finding:
        """`symptom` follows the entry's name, and has `{}` for how many positions, and the first."""
        number, first = count(where), where.flatten().view(torch.uint8).argmax()
        at = [int(index) for index in torch.unravel_index(first, where.shape)]
        places = f"{number:,} {self.unit}{'s, first' if number > 1 else ','} at {at}"
        message = f"{quoted(key)} {symptom.replace('{}', places, 1)}. Probable cause: {cause}"
        return Finding(key[0] if len(key) == 1 else key, is_certain, message, where)

    @cached_property
    def seen(self) -> list[Key]:
        """The observations that "next" holds too. Infos and the like stand in if there are none."""
        keys = [k for k in self.view.observations if self.entries.keys() >= {k, ("next", *k)}]
        return [key for key in keys if "observation" in key] or keys

    @cached_property
    def who(self) -> Tensor:
        agents = self.shape[self.view.ndim :]
        return torch.arange(agents.numel(), dtype=torch.int32).view(agents).expand(self.shape)

    @cached_property
    def states(self) -> tuple[Tensor, Tensor]:
        """A number for each observation and each next one. No two agents share any."""
        now = later = self.who
        for key in self.seen:
            now = self.view.hashed(key, self.ndim).add(now, alpha=1_000_003)
            later = self.view.hashed(("next", *key), self.ndim).add(later, alpha=1_000_003)
        return now, later

    @cached_property
    def moves(self) -> Tensor:
        return self.states[0] != self.states[1]

    @cached_property
    def meets(self) -> Tensor:
        """Where the following position starts from this one's next observation."""
        return (self.states[1] == self.following(self.states[0])) & self.following(self.real)

    @cached_property
    def chance(self) -> float:
        """How often two steps would meet if they were in no order."""
        now, later = (head(self.real, x)[:512] for x in self.states)
        return (
            count(later[:, None] == now)
            * self.who.shape[self.view.ndim :].numel()
            / max(len(now), 1) ** 2
        )

    def are_in_order(self, among: Tensor) -> bool:
        """Whether far more of these steps meet than chance would give."""
        steps = among & self.following(among) & self.moves
        number, met = count(steps), count(steps & self.meets)
        return met >= max(number / 3, (by_chance := number * self.chance) + 5 * by_chance**0.5 + 5)

    @cached_property
    def linked(self) -> Tensor:
        """The steps whose episode goes on in the following one. In a shuffled sample, none."""
        going = self.counts & ~self.stops & self.is_one_step
        return going & self.meets & self.are_in_order(going)

    @cached_property
    def enough(self) -> float:
        """How many linked steps show a symptom beyond doubt: a few may have met by chance."""
        return 2 + 3 * self.chance * count(self.counts & ~self.ends & ~self.meets) / max(
            1 - self.chance, 0.01
        )

    @cached_property
    def is_one_step(self) -> Tensor:
        lengths = self.reading.lengths
        return (
            self.real if lengths is None else self.spread(any_within(lengths == 1, self.view.ndim))
        )


class _Flags(NamedTuple):
    done: Key
    terminated: Key


def head(where: Tensor, x: Tensor) -> Tensor:
    """`x` at `where`, among the first 65,536 positions, which bounds the work of a sort."""
    return x.flatten(0, where.ndim - 1)[: 2**16][where.flatten()[: 2**16]]


def _group_of(mask: FoundMask) -> Key:
    """The team whose tensordict holds the mask, if any does."""
    return mask.key[:-1] if mask.kind in ("agents", "turns") and mask.key != VALID else ()
