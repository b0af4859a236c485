"""`check_masks`: which checks a batch gets, and the symptoms that lie between it and its loss."""

import re
from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection, is_tensorclass, unravel_key
from torch import Tensor

from ...masking._entries import Key, listed
from ...masking._validity import any_within, both
from . import actions, episodes, validity
from .batch import FoundMask, by_row, count, per
from .parts import Part, View
from .report import Finding, MaskReport, Verdict, finding, quoted

_TRAINED_ON = "^next/.*reward$|^(?!next/).*(action|advantage|_target|log_prob|objective_weight)$"
Check = tuple[str, Verdict]


def check_masks(batch: TensorDictBase, loss: Callable | None = None) -> MaskReport:
    """Look in one batch for masks that are stale, inverted, a step off or never read.

    It runs no network, and changes neither argument. What it cannot judge is in the report, and
    so is the error of a loss that would refuse the batch.

    Args:
        batch: A rollout, padded episodes, slices, a replay sample or tokens. Steps in order show
            the most. Time is the dimension of that name, or else the last batch dimension.
        loss: A loss or an estimator, ours or TorchRL's, which tells what reads each mask, and
            which group to judge. Without one, masks are known by their names and taken as read.
    """
    if not is_tensor_collection(batch):
        cure = "For a dict of tensors, pass TensorDict(batch, batch_size=...)."
        raise TypeError(f"`batch` must be a tensordict, found {type(batch).__name__}. {cure}")
    if loss is not None and (is_tensor_collection(loss) or not callable(loss)):
        raise TypeError(f"`loss` must be a loss or an estimator, found {type(loss).__name__}.")
    if min(batch.batch_size, default=0) < 1:  # a ragged dimension has size -1
        return _report([], [(f"a batch of size {list(batch.shape)}", "rows of steps")])
    data = batch.to_tensordict(retain_none=False) if is_tensorclass(batch) else batch
    with torch.device("cpu"):
        view = View(data, loss)
        if refused := _refusal(view, view.read):
            return _report(refused, [("the masks", "a batch that the loss can read")])
        checks = list(_checks(view) if view.steps.counts.any() else _run((), view, nothing_kept))
        found = {x.key: x for _, x in checks if isinstance(x, Finding)}  # groups may share an entry
        read = partial(view.readers.read, view.whole)
        return _report([*found.values()] or _refusal(view, read), checks, view)


def _run(key: Key, subject: Any, *symptoms: Callable[[Any], Verdict]) -> Iterator[Check]:
    """A fault that shows one symptom often shows the later ones too, so those are left out."""
    for symptom in symptoms:
        name = symptom.__name__.replace("_", " ") + (f" of {quoted(key)}" if key else "")
        yield name, (verdict := symptom(subject))
        if isinstance(verdict, Finding):
            break


def _checks(view: View) -> Iterator[Check]:
    readers = view.readers
    yield from _run((), view, unread_masks)
    for part in view.parts:
        drops = [validity.dropped_agents] * part.is_team + [validity.dropped_last_steps]
        if part.masks and part.masks[0].kind == "tokens":
            yield from _run((), part, validity.padded_tokens)
        elif view.observations:
            yield from _run(part.group, part, validity.blank_rows, *drops * bool(part.masks))
        if part.seen and (part.is_team or not view.parts[0].is_team):
            has_own_flags = ("next", *part.group, "done") in part.entries
            ends = [episodes.unmarked_ends] * (readers.follows_time or not readers.is_known)
            ends += [episodes.cuts_at_deaths] * (part.is_team and has_own_flags)
            yield from _run(part.group, part, episodes.repeated_last_steps, *ends)
        if part.is_team and part.masks and readers.is_ours and readers.bootstraps:
            yield from _run(part.group, part, episodes.uncredited_sacrifices)
    for mask in view.masks_of("actions"):
        if (part := view.part_of(mask.key)) in view.parts:
            late = actions.wrong_next_mask, actions.mask_set_once, actions.stale_mask
            legal = actions.Legal(mask, part)
            yield from _run(mask.key, legal, actions.forbidden_actions, *late)
            yield from _run(mask.key, legal, actions.filled_in_truncations)
    yield from _run((), view, values_that_are_not_finite)
    yield from ((quoted(key), "dense masks and entries") for key in view.unread)


def _refusal(view: View, read: Callable[[], object]) -> list[Finding]:
    """An entry that the loss lacks, or what its reader says. A mask below 0 is the one at fault."""
    readers, text = view.readers, "Correct the key, or keep the entry, in a replay buffer too."
    done = [("next", *readers.keys.get("done", ("done",)))] * readers.bootstraps
    for key in (*readers.validity, *readers.choices, *done):
        if key not in (*readers.written, *view.unread) and key not in view.data.keys(True):
            return [Finding(unravel_key(key), True, f"{quoted(key)} is missing. {text}")]
    try:
        read()
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        keys = [x.key for kind in ("agents", "tokens", "padding") for x in view.masks_of(kind)]
        key = max(keys, key=lambda key: bool(view.entries[key].min() < 0), default=("next", "done"))
        return [Finding(unravel_key(key), True, f"{quoted(key)} is refused by a loss. {error}")]
    return []


def nothing_kept(view: View) -> Verdict:
    """A small batch may be all padding."""
    masks = view.masks_of("padding", "agents", "tokens")
    key = min(masks, key=lambda mask: (mask.keep.any(), mask.kind != "padding")).key
    text = f"keeps nothing, and drops {{}}. {validity.INVERTED}"
    return finding(key, ~view.steps.counts, text, least=100) or "steps that count"


def unread_masks(view: View) -> Verdict:
    """A mask that would remove some of what the loss counts, and turns that pass for lives."""
    if not (readers := view.readers).is_known:
        return "a loss" if readers.loss is None else "a loss of ours or TorchRL's"
    for mask in (x for x in view.masks if view.part_of(x.key) in view.parts):
        part = view.part_of(mask.key)
        if mask.kind == "turns" and (mask.key in readers.validity or mask.key[-1] != "turn"):
            text = "keeps one agent at a time, and drops {}. Probably it is a turn mask, and no "
            text += "validity mask. Give the loss what `own_turns` makes of each player's steps."
            return finding(mask.key, part.real & ~mask.keep, text)
        if mask.kind != "turns" and (cure := _cure_for_unread(view, mask)):
            keep, by_loss = per(mask.keep, part.ndim), view.by_loss.valid.spread_over(view.data)
            counted = part.spread(by_loss) if mask in part.masks else part.counts
            # One that keeps none of what counts is another mask's inverse, or another player's.
            if (where := counted & ~keep.all(-1)).any() and (counted & keep.any(-1)).any():
                text = f"masks something at {{}}. {readers.name} does not read it. {cure}"
                return finding(mask.key, where, text)
    return None


def _cure_for_unread(view: View, mask: FoundMask) -> str | None:
    readers, key = view.readers, quoted(mask.key)
    is_for_steps = mask.kind != "other" or mask.keep.ndim == view.ndim
    if mask.kind == "actions" or not is_for_steps:
        is_context = re.search("attention|prompt", mask.key[-1])
        cure = "If it is for actions, make it the distribution's 'mask', or the `action_mask_key`."
        return cure if readers.actions and not (readers.of(mask.key) or is_context) else None
    if mask.key in readers.validity or (readers.of(mask.key) and mask.kind in ("tokens", "other")):
        return None
    named = listed(getattr(readers.loss, "loss_mask_key", None)) if readers.validity else []
    cure = f"loss_mask_key={[*named, unravel_key(mask.key)] if named else key}."
    return f"Pass {cure}" if readers.is_ours else f"Use torchrl_safe's, with {cure}"


def values_that_are_not_finite(view: View) -> Verdict:
    """One finding for all entries, since a NaN spreads from one to the next."""
    if "mask" not in view.readers.keys and ("tokens", "full") in view.entries:
        return "a mask for the tokens"
    states = [*view.observations, *[("next", *key) for key in view.observations]]
    results = [key for key in view.entries if re.search(_TRAINED_ON, "/".join(key))]
    for key in (key for key in states + results if key in view.entries):
        x, part = view.entries[key], view.part_of(key)
        if part in view.parts and x.is_floating_point() and not x.sum().isfinite():
            if key in results and part is view.steps:  # MAPPO's advantage lies outside the group
                part = next(each for each in view.parts if x.shape[: each.ndim] == each.shape)
            among = part.bootstraps if key[0] == "next" and key in states else part.counts
            if (where := among & by_row(_is_broken, part.ndim, x, *_excuses(part, key, x))).any():
                text = "is NaN or infinite at {}. Fix its source, or if that is padding, the mask."
                return finding(key, where, text, is_sure=True)
    return None


def _is_broken(x: Tensor, *keeps: Tensor) -> Tensor:
    return per(reduce(both, keeps, ~x.isfinite()), 1).any(-1)


def _excuses(part: Part, key: Key, x: Tensor) -> list[Tensor]:
    """A network may have a mask of its own, and a state with no legal action trains no policy."""
    view, keeps = part.view, []
    is_for_policy = view.readers.is_greedy or re.search("^action$|log_prob|advantage", key[-1])
    for mask in () if view.masks_of("tokens") else view.masks_of("other", "actions"):
        keep = part.later(mask, mask.keep).bool() if key[1:] in view.observations else mask.keep
        if mask.kind == "other":
            keeps.append(keep)
        elif is_for_policy:
            keeps += [keep.any(-1), any_within(keep, view.ndim)]
    fitting = [keep for keep in keeps if x.shape[: keep.ndim] == keep.shape]
    return [keep if keep.ndim > part.ndim else part.spread(keep) for keep in fitting]


def _report(found: list[Finding], checks: list[Check], view: View | None = None) -> MaskReport:
    lacks = [(name, need) for name, need in checks if isinstance(need, str)]
    verdict = f"{len(checks) - len(lacks)} of {len(checks)} checks could run, with "
    verdict += f"{len(found) or 'no'} finding{'s' * (len(found) != 1)}."
    verdict += f" The others need {'; '.join(dict.fromkeys(x for _, x in lacks))}." * bool(lacks)
    unjudged = [f"{name}, for want of {need}." for name, need in lacks]
    table = [_row(view, mask) for mask in view.masks] if view else []
    return MaskReport(found, unjudged, table, _layers(view, found) if view else {}, verdict)


def _row(view: View, mask: FoundMask) -> tuple[str, str, str, str]:
    part = view.part_of(mask.key)
    among = part.counts if mask.kind in ("actions", "other") else part.real | (part is view.steps)
    among = among & part.turns.keep if part.turns and mask.kind == "actions" else among
    keep = per(mask.keep, part.ndim)
    share = count(keep & among[..., None]) / max(count(among) * keep.shape[-1], 1)
    reader = view.readers.of(mask.key) or ("nothing" if view.readers.is_known else "unknown")
    return quoted(mask.key), mask.kind, f"{share:.1%}", reader


def _layers(view: View, findings: list[Finding]) -> dict[str, Tensor]:
    """What the picture shows, as `[rows, time]`. For tokens, its columns are those."""
    base, teams = next(x for x in view.parts if not x.is_team), [x for x in view.parts if x.is_team]
    marks = {
        "counts": [base.counts],
        "some agents masked": [~x.counts & x.spread(base.counts) for x in teams],
        "episode's end": [base.counts & base.done],
        "death": [x.counts & ~x.bootstraps & ~x.spread(base.done) for x in teams],
        "finding": [each.where for each in findings if each.where is not None],
    }
    time, blank = view.time if base is view.steps else -1, torch.zeros_like(base.counts)
    layers = {name: reduce(or_, map(base.spread, flags), blank) for name, flags in marks.items()}
    return {name: x.movedim(time, -1).reshape(-1, x.shape[time]) for name, x in layers.items()}
