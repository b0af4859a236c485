"""The symptoms of a wrong padding, agent or token mask."""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from ...masking._entries import Key
from ...masking._reading import VALID
from .batch import by_row, count, per, quoted
from .parts import Part, View
from .report import Finding

_ATTENTION = re.compile("(all_|response_|completion_)?attention_mask")
_INVERTED = "it is inverted. True must mean 'counts'."


def validity_findings(view: View) -> Iterator[Finding | None]:
    if not view.steps.counts.any():
        yield keeps_nothing(view)
        return
    for part in view.parts:
        if part.unit == "token":
            yield padded_tokens(part)
        else:
            yield (
                blank(part)
                or after_the_end(part)
                or last_dropped(part)
                or dropped(part)
                or out_of_step(part)
            )


def keeps_nothing(view: View) -> Finding | None:
    """A small batch may be all padding."""
    steps, masks = view.steps, view.masks_of("padding", "agents", "tokens")
    if not view.can_tell("why nothing counts", {"more steps": steps.shape.numel() >= 100}):
        return None
    mask = min(masks, key=lambda mask: (mask.keep.any(), mask.kind != "padding"))
    return steps.finding(mask.key, ~steps.counts, "keeps nothing, and drops {}", _INVERTED)


def _is_zero(part: Part, keys: list[Key]) -> Tensor:
    found = part.real
    for key in part.entries.keys() & keys:
        found = found & ~by_row(lambda x: per(x, 1).any(-1).bool(), part.ndim, part.entries[key])
    return found


def blank(part: Part) -> Finding | None:
    """Zeros may be a real state, as in FrozenLake. Other steps then start or end there too."""
    view, is_team = part.view, part is not part.view.steps
    legal = [mask for mask in view.masks_of("actions") if mask.key in part.entries]
    seen = [key for key in view.observations if key in part.entries]
    if not view.can_tell(f"whether blank ones count among {part.name}", {"observations": seen}):
        return None
    seen += [] if is_team else [mask.key for mask in legal]
    starts, ends = _is_zero(part, seen), _is_zero(part, [("next", *key) for key in seen])
    if is_team:  # the dead still act, may share a reward, and have one legal action at most
        is_blank, is_state = starts & ends, starts & ~ends
        for mask in legal:
            is_blank = is_blank & by_row(lambda x: per(x, 1).sum(-1) <= 1, part.ndim, mask.keep)
        is_known = bool(legal) | (~starts & part.real).flatten(0, view.ndim - 1).any(0)
        where = is_blank & is_known & part.spread(view.any_of([part.real & ~is_blank]))
    else:
        stored = [key for key in part.entries if key[-1] in ("action", "reward")]
        where = is_blank = starts & ends & _is_zero(part, stored) & ~part.done
        is_state = ~is_blank & (starts | (ends & ~part.done & bool(part.seen)))
    where = where & part.counts
    if (
        (is_state & part.counts).any()
        or is_blank.all()
        or count(where) < (1 if legal and part.seen else 3)
    ):
        return None
    return _wrongly_kept(part, where, "blank agents" if is_team else "blank padding", is_blank)


def after_the_end(part: Part) -> Finding | None:
    """Some data sets copy the next flags to the root, where they then say nothing."""
    if (flag := part.entries.get((*part.group, "done"))) is None:
        return None
    was_done = per(flag, part.ndim).all(-1).bool()
    done = part.entries.get(("next", *part.group, "done"), part.done)
    done = per(done, part.ndim).all(-1).bool()
    where = part.counts & was_done & done
    if count(where) < 3 or not (part.real & done & ~was_done).any():
        return None
    return _wrongly_kept(part, where, "states that are already done", was_done)


def _wrongly_kept(
    part: Part, where: Tensor, what: str, is_void: Tensor, is_certain: bool = False
) -> Finding:
    """`where` counts, and is among the positions that hold nothing."""
    if part.masks:
        is_inverted = not (part.counts & ~is_void).any()
        cause = _INVERTED if is_inverted else "it is a step off. Pad and shift it with the data."
        return part.finding(part.masks[0].key, where, f"keeps {what} at {{}}", cause, is_certain)
    for key, x in part.entries.items():
        is_flag = (
            x.numel() == where.numel()
            and key[0] != "next"
            and key not in part.view.observations[:1]
        )
        if is_flag and torch.equal((x == 1).view_as(where) & part.real, part.real & ~is_void):
            cause = f"it is their mask, and nothing reads it. Pass loss_mask_key={quoted(key)}."
            return part.finding(key, where, f"is False just for the {what} at {{}}", cause)
    if part is part.view.steps:
        cause = "it was dropped. Keep the mask that came with the padding, in a replay buffer too."
        return part.finding(VALID, where, f"is missing, and the loss gets {what} at {{}}", cause)
    cause = (
        "deaths have no mask, as in TorchRL's SMACv2 wrapper. Store who is alive under this key."
    )
    return part.finding(
        (*part.group, "mask"), where, f"is missing, and the loss gets {what} at {{}}", cause
    )


def padded_tokens(part: Part) -> Finding | None:
    alike = {key: x for key, x in part.entries.items() if x.shape == part.shape}
    attention = {key: x == 0 for key, x in alike.items() if _ATTENTION.fullmatch(key[-1])}
    part.view.can_tell("whether padded tokens count", {"an 'attention_mask'": attention})
    ids = {key: x < 0 for key, x in alike.items() if key[-1] in ("tokens", "labels")}
    for key, is_padding in (attention | ids).items():
        if (where := part.counts & is_padding).any():
            what = f"{'a negative id' if key in ids else 'padding'} of {quoted(key)}"
            is_inverted = count(where) == count(is_padding) > 3 and not part.counts.all()
            return _wrongly_kept(
                part, where, what, part.counts if is_inverted else where & False, True
            )
    return None


def last_dropped(part: Part) -> Finding | None:
    """Padding may hold anything, but seldom just the step that ends the episode."""
    for mask in part.masks:
        question = f"whether {quoted(mask.key)} drops real steps"
        if part.view.can_tell(question, {"steps in order": part.linked.any()}):
            edges = part.counts & part.following(~mask.keep) & ~part.done
            edges = edges if part is part.view.steps else edges & part.following(part.real)
            where = part.previous(edges & part.meets) & part.done
            if count(where) >= max(3, count(edges) / 2) and (
                part is part.view.steps or part.later(mask) is None
            ):
                cause = "it is a step early, as `~done` is. Keep each step in which an action was taken."
                return part.finding(
                    mask.key, where, "drops the last step of an episode or a life at {}", cause
                )
    return None


def dropped(part: Part) -> Finding | None:
    """The dead may go on observing, but not where others are blank, nor once all are dead."""
    if part is part.view.steps or not part.masks:
        return None
    view, masked = part.view, part.real & ~part.counts
    starts, ends = (
        _is_zero(part, [(*when, *key) for key in part.seen]) for when in ((), ("next",))
    )
    where = masked & ~starts & ~ends & part.counts.flatten(0, view.ndim - 1).any(0)
    if not (masked & starts & ends).any():
        where = where & ~part.spread(view.any_of([x.counts for x in view.all_parts[:-1]]))
    if not part.are_in_order(where & ~part.spread(view.steps.done)):
        return None
    cause = (
        "the whole team is masked at its first death. Mask each agent at its own."
        if (part.previous(part.counts & part.meets & ~part.spread(view.steps.done)) & where).any()
        else "it is set once, so the dead never come back. Set it again at each reset."
    )
    return part.finding(part.masks[0].key, where, "drops agents that play on at {}", cause)


def out_of_step(part: Part) -> Finding | None:
    if part is part.view.steps or (later := part.reading.next_mask) is None:
        return None
    where, key = part.linked & (later != part.following(part.counts)), part.masks[0].key
    if count(where) < part.enough:
        return None
    early = "early" if (later & where).any() else "late"
    cause = f"it is a step {early}. An agent counts in each step that it starts alive."
    return part.finding(
        key, part.previous(where), "is not the previous step's next mask at {}", cause, True
    )
