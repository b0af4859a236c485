"""The symptoms of a wrong action mask."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .batch import Batch, FoundMask, Part, fingerprint, per, quoted
from .readers import Choice
from .report import Finding, finding


def action_findings(batch: Batch) -> Iterator[Finding | None]:
    """A fault that shows an earlier symptom often shows the later ones too."""
    for mask in batch.masks_of("actions"):
        part, found = batch.part_of(mask.key), None
        if (
            mask.key not in batch.readers.choices
            and (part.entries[mask.key][part.counts] > 1).any()
        ):
            batch.unjudged.append(f"{quoted(mask.key)}, which may list indices: it exceeds 1.")
            continue
        if found := allows_nothing(mask, part):
            yield found
            continue
        later = part.entries.get(("next", *mask.key))
        if later is not None and later.shape == mask.keep.shape:
            yield filled_in(mask, part, later != 0)
            now, then = (fingerprint(x, part.ndim) for x in (mask.keep, later != 0))
            symptoms = (out_of_step, frozen, stale)
            found = next(filter(None, (test(mask, part, now, then) for test in symptoms)), None)
        else:
            batch.unjudged.append(f"Whether {quoted(mask.key)} is stale: 'next' has none like it.")
        yield forbidden(mask, part) or found


def allows_nothing(mask: FoundMask, part: Part) -> Finding | None:
    """A few such states are sound, as a dead agent's are."""
    if part.counts.sum() < 100 or mask.keep[part.counts].any():
        return None
    text = "allows no action at {}, which is all. It is never filled in. True must mean legal."
    return finding(mask.key, part, part.counts, text)


def forbidden(mask: FoundMask, part: Part) -> Finding | None:
    choice = part.batch.readers.choices.get(mask.key, Choice((*mask.key[:-1], "action")))
    sizes = [mask.keep.shape[-1]] if choice.nvec is None else [int(n) for n in choice.nvec]
    if (chosen := _chosen(part.entries.get(choice.action), mask.keep, choice, sizes)) is None:
        part.batch.unjudged.append(
            f"Whether the actions obey {quoted(mask.key)}: no {quoted(choice.action)} fits it. "
            "The loss, if you pass it, tells the action's key and its heads."
        )
        return None

    def breaks(legal: Tensor) -> Tensor:
        """A head with no legal action may hold any."""
        acts = [head.any(-1, True).expand_as(head) for head in legal.split(sizes, -1)]
        return per(chosen & torch.cat(acts, -1) & ~legal, part.ndim).any(-1) & part.counts

    if not (where := breaks(mask.keep)).any():
        return None
    cause = (
        "The policy never got the mask, or random warm-up frames ignored it. Give the policy "
        "this key; for `init_random_frames`, add TorchRL's ActionMask transform."
    )
    for shift in (1, -1):
        is_linked = part.neighbours.roll(max(shift, 0), part.batch.time)
        remain = breaks(mask.keep.roll(shift, part.batch.time)) & is_linked
        if (where & is_linked).sum() >= 5 and not remain.any():
            cause = (
                f"Each is legal under the {'previous' if shift == 1 else 'following'} step's mask, "
                "so the masks are a step off. Store each with the state that it is for."
            )
    if where.sum() >= 5 and not breaks(~mask.keep).any():
        cause = "It allows none of them, so it is inverted, or additive. True must mean legal."
    is_certain = choice.nvec is not None or choice.is_subset or not (chosen.sum(-1) > 1).any()
    return finding(mask.key, part, where, f"forbids the stored action at {{}}. {cause}", is_certain)


def _chosen(
    action: Tensor | None, legal: Tensor, choice: Choice, sizes: list[int]
) -> Tensor | None:
    """The stored actions as booleans in the mask's shape, if they are in a known form."""
    rows = legal.shape[:-1]
    if action is None or action.shape[: len(rows)] != rows or sum(sizes) != legal.shape[-1]:
        return None
    if action.shape == legal.shape and not choice.is_subset:
        return action == 1
    picks = per(action, len(rows)).unsqueeze(-1)
    if choice.is_subset:
        return (picks == torch.arange(sizes[0])).any(-2)
    if picks.shape[-2] != len(sizes):
        return None
    heads = [pick == torch.arange(n) for pick, n in zip(picks.unbind(-2), sizes, strict=True)]
    if choice.uses is not None:
        is_used = (heads[0].unsqueeze(-1) & torch.as_tensor(choice.uses).bool().cpu()).any(-2)
        heads = [head & is_used[..., index, None] for index, head in enumerate(heads)]
    return torch.cat(heads, -1)


def out_of_step(mask: FoundMask, part: Part, now: Tensor, later: Tensor) -> Finding | None:
    if not part.neighbours.any():
        part.batch.unjudged.append(
            f"Whether the next {quoted(mask.key)} is the following step's: too few steps are in "
            "order. A rollout shows that."
        )
    where = part.neighbours & (later != part.following(now))
    if where.sum() < part.coincidences + 3:
        return None
    is_copy = (later == now)[where].all()
    cause = "It was copied from the current one" if is_copy else "One of the two is out of date"
    text = f"is not the following step's mask at {{}}. {cause}. Store the next state's own."
    return finding(("next", *mask.key), part, where, text, is_certain=True)


def frozen(mask: FoundMask, part: Part, now: Tensor, later: Tensor) -> Finding | None:
    """A task may fix its legal actions for each episode, so this takes many steps."""
    moves = part.goes_on & (part.states[0] != part.states[1])
    if moves.sum() < 100 or (now != later)[part.goes_on].any():
        return None
    clashing = _with_several(part.states[1][moves], later[moves]).unique()
    has_episodes = part.neighbours.any() and (part.counts & part.done).sum() >= 8
    kinds = len((now + part.who)[moves].unique()) / len(part.who[moves].unique())  # for each agent
    if kinds < 2 or not (len(clashing) >= 3 or (has_episodes and kinds >= 3)):
        return None
    text = (
        "differs between episodes, but changes at none of {}. It is set at reset only, or 'next' "
        "holds a copy of the current one. Compute it after each step."
    )
    return finding(mask.key, part, moves, text)


def stale(mask: FoundMask, part: Part, now: Tensor, later: Tensor) -> Finding | None:
    """An observation may hide what the mask depends on, so a delay must also explain the masks."""
    (before, after), goes_on = part.states, part.goes_on
    clashing = _with_several(after[goes_on], later[goes_on])
    if _repeated(after[goes_on]) < 10:
        is_summed = ("steps_to_next_obs",) in part.batch.entries
        cause = "check it before MultiStep" if is_summed else "few observations repeat"
        part.batch.unjudged.append(f"Whether {quoted(mask.key)} is stale: {cause}.")
    if len(clashing.unique()) < 5:
        return None
    is_fresh = goes_on & (now != later)
    for cause, states, among in (
        ("The previous observation decides it, so it is a step late", before, goes_on),
        ("It is right only when it has just changed, so it is stale", after, is_fresh),
    ):
        is_telling = _repeated(states[among]) >= 10 and len(later[among].unique()) >= 3
        if is_telling and not len(_with_several(states[among], later[among])):
            text = f"varies for one observation at {{}}. {cause}. Compute it after each step."
            return finding(mask.key, part, goes_on & torch.isin(after, clashing), text)
    part.batch.unjudged.append(
        f"Why one observation has several masks in {quoted(mask.key)}. That is sound only if the "
        "mask depends on something that the observation leaves out."
    )
    return None


def _repeated(states: Tensor) -> int:
    return int((states.unique(return_counts=True)[1] > 1).sum())


def _with_several(states: Tensor, masks: Tensor) -> Tensor:
    """The states that come with more than one mask, some of them repeatedly."""
    states, order = states.sort()
    return states[1:][(states.diff() == 0) & (masks[order].diff() != 0)]


def filled_in(mask: FoundMask, part: Part, later: Tensor) -> Finding | None:
    is_full = per(later, part.ndim).all(-1)
    cut, others = part.counts & part.done & ~part.terminated, part.counts & ~part.done
    share = float((is_full[others].sum() + 1) / (others.sum() + 2))
    cuts = int(per(cut, part.batch.ndim).any(-1).sum())
    if not is_full[cut].all() or share > 0.25 or share**cuts > 1e-4:
        return None
    text = (
        "allows every action after each truncation, and seldom elsewhere: at {}. A wrapper filled "
        "it in, as TorchRL's PettingZoo wrapper does, so Q-learning and SAC bootstrap from illegal "
        "actions. Store the last state's own mask: docs/multi-agent.md has a wrapper for that."
    )
    return finding(("next", *mask.key), part, cut, text)
