"""The symptoms of a wrong padding, agent or token mask."""

import re

import torch
from torch import Tensor

from ...masking._entries import Key
from ...masking._reading import VALID
from .batch import by_row, count, per
from .parts import Part
from .report import Verdict, finding, quoted

_ATTENTION = re.compile("(all_|response_|completion_)?attention_mask")
INVERTED = "Probably it is inverted. True must mean 'counts'."


def blank_rows(part: Part) -> Verdict:
    """Zeros may be a real state, as in FrozenLake. Other steps then start or end there too."""
    view, done = part.view, (*part.group, "done")
    legal = [mask.key for mask in view.masks_of("actions") if mask.key in part.entries]
    if not (seen := [key for key in view.observations if key in part.entries]):
        return "observations"
    seen += [] if part.is_team else legal
    starts, ends = _is_zero(part, seen), _is_zero(part, seen, "next")
    ends &= bool(part.seen) or not part.is_team or ~part.following(~starts)  # without a "next"
    if part.is_team:  # the dead still act, may share a reward, and have one legal action at most
        is_blank = starts & ends & (bool(legal) | (part.real & ~starts).any(part.steps_dims))
        for x in (part.entries[key] for key in legal):
            is_blank &= by_row(lambda rows: per(rows, 1).count_nonzero(-1) <= 1, part.ndim, x)
        is_blank &= part.spread(view.any_of([part.real & ~(starts & ends)]))
        is_state = starts & ~ends
    else:
        stored = [key for key in part.entries if key[-1] in ("action", "reward")]
        is_blank = starts & ends & _is_zero(part, stored) & ~part.done
        is_state = ~is_blank & (starts | (ends & ~part.done & bool(part.seen)))
    is_void = is_blank & ~((is_state & part.counts).any() | is_blank.all())
    if part.entries.keys() >= {done, ("next", *done)}:  # some data sets copy "next" to the root
        was, now = (per(part.entries[x], part.ndim).all(-1).bool() for x in (done, ("next", *done)))
        is_void |= was & now & (part.real & now & ~was).any()
    is_plain = (part.is_team and part.masks) or (legal and part.seen)
    if count(where := part.counts & is_void) < (1 if is_plain else 3):
        return None
    return _wrongly_kept(part, where, is_void, "dead agents" if part.is_team else "blank padding")


def _is_zero(part: Part, keys: list[Key], *when: str) -> Tensor:
    found = torch.ones_like(part.real)
    for key in part.entries.keys() & [(*when, *key) for key in keys]:
        found &= ~by_row(lambda x: per(x, 1).any(-1).bool(), part.ndim, part.entries[key])
    return found


def _wrongly_kept(part: Part, where: Tensor, is_void: Tensor, what: str) -> Verdict:
    if part.masks:
        cause = "Probably it is a step off. Pad and shift it with the data."
        cause = cause if (part.counts & ~is_void).any() else INVERTED
        return finding(part.masks[0].key, where, f"keeps {what} at {{}}. {cause}")
    for key, x in part.entries.items():
        is_flag = x.numel() == where.numel() and not x.is_floating_point() and key[0] != "next"
        if is_flag and not (part.real & (x.view_as(where) != ~is_void)).any():
            text = f"is False for the {what} at {{}}, and nothing reads it. Probably it is their "
            return finding(key, where, f"{text}mask. Pass loss_mask_key={quoted(key)}.")
    text = f"is missing, so the loss gets {what} at {{}}. Probably "
    if not part.is_team:
        return finding(VALID, where, f"{text}it was dropped. Keep it, in a replay buffer too.")
    text += "deaths have no mask, as in TorchRL's SMACv2 wrapper. Store who is alive here."
    return finding((*part.group, "mask"), where, text)


def padded_tokens(part: Part) -> Verdict:
    alike = {key: x for key, x in part.entries.items() if x.shape == part.shape}
    attention = {key: x == 0 for key, x in alike.items() if _ATTENTION.fullmatch(key[-1])}
    ids = {key: x < 0 for key, x in alike.items() if key[-1] in ("tokens", "labels")}
    for key, is_padding in (attention | ids).items():
        if (where := part.counts & is_padding).any():
            what = f"{'a negative id' if key in ids else 'padding'} of {quoted(key)}"
            is_inverted = count(where) == count(is_padding) > 3 and not part.counts.all()
            return _wrongly_kept(part, where, part.counts & is_inverted, what)
    return None if attention else "an 'attention_mask'"


def dropped_last_steps(part: Part) -> Verdict:
    """Padding may hold anything, but seldom just the step that ends an episode or a life."""
    key, cure = part.masks[0].key, "Keep each step in which an action was taken."
    if part.is_team and (later := part.reading.next_mask) is not None and not part.breaks.any():
        where = part.previous(part.linked & (later != part.following(part.counts)))
        text = f"is not the previous step's next mask at {{}}. Probably it is a step off. {cure}"
        return finding(key, where, text, least=2, is_sure=True) or part.lack
    edges = part.counts & ~part.done & part.following(~part.masks[0].keep)
    edges &= part.following(part.real) | (not part.is_team)
    where = part.previous(edges & part.meets) & part.done
    text = "drops the last step of an episode or a life at {}. Probably it is a step early. "
    return part.lack or finding(key, where, text + cure, least=max(3, count(edges) // 2))


def dropped_agents(part: Part) -> Verdict:
    """The dead may go on observing, but not where others are blank, nor once all are dead."""
    view, masked = part.view, part.real & ~part.counts
    goes_on, teams = ~part.spread(view.steps.done), view.all_parts[:-1]
    starts, ends = _is_zero(part, part.seen), _is_zero(part, part.seen, "next")
    where = masked & ~starts & ~ends & part.counts.any(part.steps_dims)
    if not (masked & starts & ends).any():
        where &= ~part.spread(view.any_of([x.counts for x in teams]))
    cause = "the whole team is masked at its first death. Mask each agent at its own."
    text, key = "drops agents that play on at {}. Probably ", part.masks[0].key
    if not part.are_in_order(where & goes_on):
        left = part.counts & ~part.bootstraps & goes_on & ~ends
        some_stay = (left & part.spread(view.any_of([x.bootstraps for x in teams]))).any()
        least = max(6, count(view.any_of([left])) * 3 // 2)
        return finding(key, left & ~some_stay, text + cause, least) or part.lack
    if not (part.previous(part.counts & part.meets & goes_on) & where).any():
        cause = "it is set once, so the dead never come back. Set it again at each reset."
    return finding(key, where, text + cause)
