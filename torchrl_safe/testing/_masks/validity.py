"""The symptoms of a wrong padding, agent or token mask."""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from ...masking._entries import Key
from ...masking._reading import VALID
from ...masking._validity import any_within, pad_right
from .batch import Batch, Part, per, quoted
from .report import Finding, finding

_ATTENTION = re.compile("(all_|response_|completion_)?attention_mask")


def validity_findings(batch: Batch) -> Iterator[Finding | None]:
    if found := additive(batch):
        yield found
        return
    if not batch.steps.counts.any():
        yield keeps_nothing(batch)
        return
    for part in batch.parts:
        if part.unit == "token":
            yield padded_tokens(part)
        elif part.masks or part is batch.steps:
            yield blank(part) or after_the_end(part) or last_dropped(part)
        else:
            yield blank(part)


def additive(batch: Batch) -> Finding | None:
    for part in batch.parts:
        for mask in part.masks:
            x = per(batch.entries[mask.key], part.ndim)
            if (where := part.real & (x < 0).any(-1)).any() and not (x > 0).any():
                text = "is negative at {}. It is additive. Store `mask == 0`: True must count."
                return finding(mask.key, part, where, text, is_certain=True)
    return None


def keeps_nothing(batch: Batch) -> Finding | None:
    steps = batch.steps
    moves = steps.states[0] != steps.states[1]
    if (steps.meets & moves).sum() < max(20, 2 / 3 * int(moves.sum())):
        batch.unjudged.append("The data, since the masks keep none of it. Is one inverted?")
        return None
    mask = min(batch.masks_of("padding", "agents", "tokens"), key=lambda mask: mask.keep.sum())
    text = "keeps nothing, and drops {}. It is inverted: True must mean 'counts'."
    return finding(mask.key, steps, steps.meets & moves, text)


def blank(part: Part) -> Finding | None:
    """Zeros may be a real state, as in FrozenLake. Other steps then start or end there too."""
    batch, is_team = part.batch, part is not part.batch.steps
    legal = [mask.key for mask in batch.masks_of("actions") if mask.key in part.entries]
    seen = [key for key in batch.observations if key in part.entries]
    stored = [key for key in part.entries if key[-1] in ("action", "reward")]

    def is_zero(keys: list[Key]) -> Tensor:
        found = torch.ones_like(part.counts)
        for key in part.entries.keys() & keys:
            found = found & ~per(part.entries[key], part.ndim).any(-1).bool()
        return found

    starts, ends = is_zero(seen + legal), is_zero([("next", *key) for key in seen + legal])
    is_blank = starts & ends & is_zero(stored) & (~part.done | is_team)  # the dead stay done
    where, real = part.counts & is_blank, part.counts & ~is_blank
    if is_team and not part.masks:  # whole steps are the padding mask's business
        where = where & pad_right(any_within(real, batch.ndim), part.ndim)
    has_next = any(("next", *key) in part.entries for key in seen)
    is_state = (real & (starts | (ends & part.goes_on & has_next))).any()
    if not seen or is_state or is_blank.all() or where.sum() < (1 if legal and has_next else 3):
        return None
    if is_team and not part.masks:
        text = "is missing, so blank agents count at {}. Store who is alive, as `loss_mask_key`."
        return finding((*part.group, "mask"), part, where, text)
    if not part.masks:
        text = (
            "is missing, so blank padding counts at {}. Keep the mask "
            'that split_trajectories(..., prefix="collector") writes, in a replay buffer too.'
        )
        return finding(VALID, part, where, text)
    return _wrongly_kept(part, where, "blank padding", is_inverted=not real.any())


def after_the_end(part: Part) -> Finding | None:
    """Some data sets copy the next flags to the root, where they then say nothing."""
    was_done = part.flag("done")
    where = part.counts & was_done & part.done
    if where.sum() < 3 or not (part.real & part.done & ~was_done).any():
        return None
    if not part.masks:
        text = "is missing, so ended episodes count at {}. Set it to the inverse of 'done'."
        return finding(VALID, part, where, text)
    is_inverted = torch.equal(where, part.counts)
    return _wrongly_kept(part, where, "a state that is already done", is_inverted)


def padded_tokens(part: Part) -> Finding | None:
    alike = {key: x for key, x in part.entries.items() if x.shape == part.counts.shape}
    attention = {key: x == 0 for key, x in alike.items() if _ATTENTION.fullmatch(key[-1])}
    if not attention:
        part.batch.unjudged.append("Whether padding counts: no 'attention_mask' fits the tokens.")
    ids = {key: x < 0 for key, x in alike.items() if key[-1] in ("tokens", "labels")}
    for key, is_padding in (attention | ids).items():
        if (where := part.counts & is_padding).any():
            what = f"{'a negative id' if key in ids else 'padding'} of {quoted(key)}"
            is_inverted = bool(where.sum() == is_padding.sum() > 3) and not part.counts.all()
            return _wrongly_kept(part, where, what, is_inverted, is_certain=True)
    return None


def _wrongly_kept(
    part: Part, where: Tensor, what: str, is_inverted: bool, is_certain: bool = False
) -> Finding:
    cause = (
        "It is inverted: True must mean 'counts'."
        if is_inverted
        else "It is a step off, or out of date. Pad and shift it together with the data."
    )
    return finding(part.masks[0].key, part, where, f"keeps {what} at {{}}. {cause}", is_certain)


def last_dropped(part: Part) -> Finding | None:
    """Padding may hold anything, but seldom just the step that ends the episode."""
    for mask in part.masks:
        edges = part.counts & part.following(part.real & ~any_within(mask.keep, part.ndim))
        dropped = edges & ~part.done & part.meets & part.following(part.done)
        if part.neighbours.any() and dropped.sum() >= max(3, 0.75 * int(edges.sum())):
            text = (
                "drops the last step of an episode or a life at {}. It is a step early, as "
                "the inverse of ('next', 'done') is. Keep each step in which an action was taken."
            )
            return finding(mask.key, part, dropped.roll(1, part.batch.time), text)
    return None
