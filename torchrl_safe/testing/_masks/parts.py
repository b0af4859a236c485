"""A batch's steps, each of its groups and its tokens, as the losses' own reader sees them."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial, reduce
from types import SimpleNamespace

import torch
from torch import Tensor

from ...masking._entries import Key
from ...masking._reading import VALID, Reading
from ...masking._time import following, previous
from ...masking._validity import any_within, pad_right
from .batch import Batch, FoundMask, count, per


class View(Batch):
    def read(self) -> None:
        """Set `steps`, `all_parts` and the `parts` that the loss trains, or raise as it would."""
        self.whole = self.digest()
        # The reader refuses an agent that is masked and not done. The symptoms tell why it is so.
        flags = [key for key in self.entries if key[0] != "next" and key[1:][-1:] == ("done",)]
        self.by_loss = self.readers.read(self.whole.exclude(*flags))
        self.time = self.by_loss.time_dim
        self.steps = steps = Part(self, (), self.data.shape, "padding")
        self._find_turns(self.masks_of("agents"))
        masks = self.masks_of("agents", "turns", "tokens")
        kinds = {(_group_of(mask), mask.keep.shape): mask.kind for mask in masks}
        for key, depth in self.depths.items():  # teams that have no mask
            if depth > self.ndim and key[-1] == "action":
                kinds.setdefault((key[:-1], self.entries[key].shape[:depth]), "agents")
        finer = [Part(self, *x, kinds[x]) for x in sorted(kinds, key=lambda x: -len(x[0]))]
        named = {x[:1] for x in (*self.readers.actions, self.by_loss.key("reward")[1:]) if x[1:]}
        teams = [x for x in finer if x.group[:1] in ((), *named)] or finer
        self.all_parts, self.parts = [*finer, steps], [*teams, steps]
        if teams:  # what they share counts as long as one of them does
            steps.counts = self.any_of([team.counts for team in teams])
            steps.bootstraps = steps.bootstraps & self.any_of([x.bootstraps for x in teams])

    def _find_turns(self, masks: list[FoundMask]) -> None:
        """If just one agent counts at each step, and they swap in an episode, those are turns."""
        steps, goes_on = self.steps, self.steps.real & ~self.steps.done
        joins = [steps.later(x, steps.following(x.keep)).bool() & ~x.keep for x in masks]
        if masks and (self.any_of(joins) & goes_on).any():
            present = sum(per(mask.keep, self.ndim).count_nonzero(-1) for mask in masks)
            for mask in () if (steps.real & (present > 1)).any() else masks:
                mask.kind = "turns"

    def any_of(self, flags: list[Tensor]) -> Tensor:
        """`[*batch]`: the steps in which one of the `flags` is set for some agent."""
        return reduce(torch.logical_or, [any_within(x, self.ndim) for x in flags])

    def part_of(self, key: Key) -> Part:
        return next(part for part in self.all_parts if key in part.entries)


class Part:
    """The steps, a group's agents or the tokens. Each flag has one value for each of them."""

    def __init__(self, view: View, group: Key, shape: torch.Size, kind: str) -> None:
        self.view, self.group, self.shape, self.ndim = view, group, shape, len(shape)
        self.is_team, data = kind in ("agents", "turns"), view.whole
        self.following, self.previous = (partial(x, dim=view.time) for x in (following, previous))
        homes = [group, *(view.by_loss.valid.owners.listed or () if not group else ())]
        self.entries = {
            key: x
            for key, x in view.entries.items()
            if x.shape[: self.ndim] == shape
            and any(key[key[0] == "next" :][: len(home)] == home for home in homes)
        }
        masks = view.masks_of(*(("agents", "turns") if self.is_team else (kind,)))
        masks = [x for x in masks if x.keep.shape == shape and _group_of(x) in (group, ())]
        self.masks = [mask for mask in masks if mask.kind != "turns"]
        self.turns = next((mask for mask in masks if mask.kind == "turns"), None)
        self.reading = reading = self._read(view.by_loss)
        read = reading.steps, reading.valid, reading.bootstraps
        self.real, self.counts, self.bootstraps = (self.spread(x.spread_over(data)) for x in read)
        self.done, self.ends = ~self.spread(~reading.done), self.spread(reading.ends)
        self.steps_dims, agents = tuple(range(view.ndim)), shape[view.ndim :]
        self.who = torch.arange(agents.numel(), dtype=torch.int32).view(agents).expand(shape)
        paired = [key for key in view.observations if self.entries.keys() >= {key, ("next", *key)}]
        self.seen = [key for key in paired if "observation" in key] or paired

    def _read(self, loss: Reading) -> Reading:
        """Under the loss's keys. A mask that it misses is one finding, and then taken as read."""
        view, keys, done = self.view, loss.keys, loss.key("done")
        if keys is None or (done[1:-1] != self.group and view.depths.get(done, 0) > view.ndim):
            own = SimpleNamespace(**{x: (*self.group, x) for x in ("done", "terminated")})
            keys = own if ("next", *own.done) in view.entries else None
        masks = list(dict.fromkeys(x.key for x in view.masks_of("padding") + self.masks))
        read = Reading.of(loss.data, masks, keys)
        return replace(loss, keys=keys, masks=masks, valid=read.valid, steps=read.steps)

    def spread(self, flag: Tensor) -> Tensor:
        return pad_right(any_within(flag, self.ndim), self.ndim).expand(self.shape)

    def later(self, mask: FoundMask, default: Tensor) -> Tensor:
        """The same mask under "next"."""
        x = self.view.entries.get(("next", *mask.key), default)
        return x.reshape(mask.keep.shape) if x.numel() == mask.keep.numel() else default

    def state(self, *when: str) -> Tensor:
        """A number for each observation, or each "next" one. No two agents share any."""
        hashes = [self.view.hashed((*when, *key), self.ndim) for key in self.seen]
        hashes += [self.who] * (self.is_team or not hashes)
        return reduce(lambda x, y: y.add(x, alpha=1_000_003), hashes)

    @cached_property
    def meets(self) -> Tensor:
        """Where the following position starts from this one's next observation."""
        return self.state("next") == self.following(self.state())

    def are_in_order(self, among: Tensor) -> bool:
        """Whether far more of these steps meet than would if they were shuffled."""
        states = self.state(), self.state("next")
        steps = among & self.following(among) & torch.ne(*states)
        now, later, who = (head(steps, x)[:512] for x in (*states, self.who))
        usual = count(steps) * count(later[:, None] == now) / (count(who[:, None] == who) + 1)
        return count(steps & self.meets) >= max(count(steps) / 3, usual + 5 * usual**0.5 + 5)

    @cached_property
    def linked(self) -> Tensor:
        """The steps whose episode goes on in the following one. In a shuffled sample, none."""
        going = self.counts & ~self.spread(self.reading.team_stops) & self.following(self.real)
        return going & self.meets & (self.reading.lengths is None and self.are_in_order(going))

    @property
    def lack(self) -> str | None:
        return None if self.linked.any() else "steps in order"

    @cached_property
    def breaks(self) -> Tensor:
        """Where a return runs on into a step that starts from another state."""
        return self.following(self.counts) & ~self.ends & ~self.meets


def head(where: Tensor, x: Tensor) -> Tensor:
    """`x` at `where`, among the first 65,536 positions, which bounds the work of a sort."""
    return x.flatten(0, where.ndim - 1)[: 2**16][where.flatten()[: 2**16]]


def _group_of(mask: FoundMask) -> Key:
    """The team whose tensordict holds the mask, if any does."""
    return mask.key[:-1] if mask.kind in ("agents", "turns") and mask.key != VALID else ()
