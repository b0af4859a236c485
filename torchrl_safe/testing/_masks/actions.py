"""The symptoms of a wrong action mask. In a game of turns, only the mover's mask is judged."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ...masking._validity import pad_right
from .batch import FoundMask, by_row, count, fingerprint, per, quoted
from .parts import Part, View, head
from .readers import Choice
from .report import Finding

_RECOMPUTE = "Compute it after each step, and store it with the state that it is for."


def action_findings(view: View) -> Iterator[Finding | None]:
    """A fault that shows an earlier symptom often shows the later ones too."""
    for mask in view.masks_of("actions"):
        part, name = view.part_of(mask.key), quoted(mask.key)
        if part not in view.parts:
            continue
        is_list = (
            mask.key not in view.readers.choices
            and (head(part.counts, part.entries[mask.key]) > 1).any()
        )
        if is_list:
            view.can_tell(f"whether {name} lists indices", {"a loss": False})
            continue
        legal = Legal(mask, part)
        found = allows_nothing(legal) or forbidden(legal)
        if view.can_tell(f"what {name} is in the next state", {"'next' entries": legal.has_next}):
            yield filled_in(legal)
            found = found or out_of_step(legal) or frozen(legal) or stale(legal)
        yield found


class Legal:
    """An action mask, the positions that act under it, and those whose next state does."""

    def __init__(self, mask: FoundMask, part: Part) -> None:
        self.key, self.name, self.keep, self.part = mask.key, quoted(mask.key), mask.keep, part
        self.acts, self.arrives = part.counts, part.bootstraps & part.is_one_step
        later, turn = part.later(mask), part.turns and part.later(part.turns)
        if part.turns is not None:
            self.acts = self.acts & part.turns.keep
            self.arrives = self.arrives & (
                part.following(self.acts) if turn is None else turn.bool()
            )
        self.has_next, self.next = later is not None, mask.keep if later is None else later
        self.now, self.later = (
            by_row(lambda x: fingerprint(x.bool()), part.ndim, x) for x in (self.keep, self.next)
        )
        self.goes_on = self.arrives & ~part.done

    def at_last_turn(self, x: Tensor) -> Tensor:
        """`x` at each agent's latest move so far, or where its linked steps begin."""
        part, time = self.part, self.part.view.time
        if part.turns is None:
            return x
        steps = pad_right(torch.arange(part.shape[time]), part.ndim - time)
        latest = (steps * (self.acts | ~part.previous(part.linked))).cummax(time).values
        return x.gather(time, pad_right(latest, x.ndim).expand_as(x))

    def is_full(self, mask: Tensor) -> Tensor:
        return per(mask, self.part.ndim).all(-1).bool()


def allows_nothing(legal: Legal) -> Finding | None:
    """A few such states are sound, as a dead agent's are."""
    if count(legal.acts) < 100 or (legal.acts & per(legal.keep, legal.part.ndim).any(-1)).any():
        return None
    cause = "it is never filled in. True must mean legal."
    return legal.part.finding(legal.key, legal.acts, "allows no action at {}, which is all", cause)


def forbidden(legal: Legal) -> Finding | None:
    part, keep, time = legal.part, legal.keep, legal.part.view.time
    choice = part.view.readers.choices.get(legal.key, Choice((*legal.key[:-1], "action")))
    action, first = part.entries.get(choice.action), (0,) * part.ndim
    chosen = None if action is None else _chosen(action[first][None], keep[first][None], choice)
    needs = {"an action that fits its mask, or a loss that tells its heads": chosen is not None}
    if not part.view.can_tell(f"whether the actions obey {legal.name}", needs):
        return None

    def breaks(mask: Tensor) -> Tensor:
        return by_row(partial(_breaks, choice), part.ndim, action, mask) & legal.acts  # type: ignore[arg-type]

    def is_cured_by(mask: Tensor, among: Tensor) -> bool:
        return count(where & among) >= 5 and not (breaks(mask) & among).any()

    if not (where := breaks(keep)).any():
        return None
    before, is_copy = part.previous(part.linked), (legal.now == legal.later)[legal.goes_on].all()
    if is_cured_by(
        legal.at_last_turn(keep).roll(1, time),
        before & part.previous(legal.at_last_turn(legal.acts)),
    ) or (
        is_copy
        and legal.has_next
        and count(where & legal.goes_on) >= 5
        and len(head(legal.acts, legal.now).unique()) > 1
    ):
        cause = f"it is a step off, as the mask from after the move is. {_RECOMPUTE}"
    elif is_cured_by(~keep, legal.acts):
        cause = "it is inverted, or additive, for it allows none. True must mean legal."
    elif is_cured_by(keep.roll(-1, time), part.linked & part.following(legal.acts)):
        cause = f"it is a step off, for the following step's mask allows each. {_RECOMPUTE}"
    else:
        cause = (
            "the policy never got the mask, or random warm-up frames ignored it. Give the policy "
            "this key; for `init_random_frames`, add TorchRL's ActionMask transform."
        )
    is_certain = choice.nvec is not None or choice.is_subset or not (chosen.sum(-1) > 1).any()  # type: ignore[union-attr]
    return part.finding(legal.key, where, "forbids the stored action at {}", cause, is_certain)


def _breaks(choice: Choice, action: Tensor, legal: Tensor) -> Tensor:
    """A head with no legal action may hold any."""
    heads = legal.split(choice.sizes(legal), -1)
    acts = torch.cat([head.any(-1, True).expand_as(head) for head in heads], -1)
    return per(_chosen(action, legal, choice) & acts & ~legal, 1).any(-1)  # type: ignore[operator]


def _chosen(action: Tensor, legal: Tensor, choice: Choice) -> Tensor | None:
    """The stored actions as booleans in the mask's shape, if they are in a known form."""
    rows, sizes = legal.shape[:-1], choice.sizes(legal)
    if action.shape[: len(rows)] != rows or sum(sizes) != legal.shape[-1]:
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


def filled_in(legal: Legal) -> Finding | None:
    part, is_full = legal.part, legal.is_full(legal.next)
    cut, others = legal.arrives & part.done, legal.goes_on
    share = (count(is_full & others) + 1) / (count(others) + 2)
    cuts, question = (
        count(part.view.any_of([cut])),
        f"whether {legal.name} holds after a truncation",
    )
    if not part.view.can_tell(
        question, {"more truncations": (cut & ~is_full).any() or share**cuts < 1e-4}
    ):
        return None
    if (cut & ~is_full).any() or share > 0.25:
        return None
    cause = (
        "a wrapper filled it in, as TorchRL's PettingZoo wrapper does, so Q-learning and SAC "
        "bootstrap from illegal actions. PettingZooBatch stores the last state's own mask."
    )
    symptom = "allows every action after each truncation, and seldom elsewhere: at {}"
    return part.finding(("next", *legal.key), cut, symptom, cause)


def out_of_step(legal: Legal) -> Finding | None:
    part = legal.part
    among = part.linked & legal.arrives & part.following(legal.acts)
    question = f"whether the next {legal.name} is the following step's"
    where = among & (legal.later != part.following(legal.now))
    if (
        not part.view.can_tell(question, {"steps in order": among.any()})
        or count(where) < part.enough
    ):
        return None
    is_copy = not (where & (legal.later != legal.now)).any()
    cause = "one of the two was copied, or is a step off" if is_copy else "one is out of date"
    symptom = "is not the following step's mask at {}"
    return part.finding(("next", *legal.key), where, symptom, f"{cause}. {_RECOMPUTE}", True)


def frozen(legal: Legal) -> Finding | None:
    """A mask may change just once in an episode, so this takes several."""
    part, moves = legal.part, legal.goes_on & legal.part.moves
    is_sliced = ("index",) in part.view.entries and part.linked.any()  # each slice is truncated
    ends = part.view.any_of([part.counts & part.done & ~(part.bootstraps & is_sliced)])
    clashes = _clashes(head(moves, part.states[1]), head(moves, legal.later))
    is_telling = count(moves) >= 100 and (count(ends) >= 6 or len(clashes) >= 3)
    if not part.view.can_tell(
        f"whether {legal.name} is set only once", {"more episodes": is_telling}
    ):
        return None
    masks, who = head(legal.acts, legal.now), head(legal.acts, part.who)
    kinds = len((masks + who).unique()) / max(len(who.unique()), 1)  # for each agent
    if not (legal.acts & ~legal.is_full(legal.keep)).any():
        return part.finding(
            legal.key,
            legal.acts,
            "forbids nothing at {}, which is all",
            f"it is set once, or a step off. {_RECOMPUTE}",
        )
    is_fixed = part.turns is not None and len(masks.unique()) == 1
    pairs = [
        (legal.now, moves),
        (legal.at_last_turn(legal.now), moves & legal.at_last_turn(legal.acts)),
    ]
    for before, among in (
        pairs if kinds >= 3 or is_fixed or (kinds > 1 and part.linked.any()) else ()
    ):
        if count(among) >= 50 and not (among & (before != legal.later)).any():
            cause = (
                f"it is set at reset only, or 'next' holds a copy of the current one. {_RECOMPUTE}"
            )
            return part.finding(legal.key, among, "changes at none of {}", cause)
    if kinds == 1:
        part.view.can_tell(f"why {legal.name} never changes", {"a mask that varies": False})
    return None


def stale(legal: Legal) -> Finding | None:
    """An observation may hide what the mask depends on, so a delay must also explain the masks."""
    part, among, (before, after) = legal.part, legal.goes_on, legal.part.states
    question, masks = f"whether {legal.name} is stale", legal.later
    has_moved = among & legal.at_last_turn(legal.acts)
    is_fresh = has_moved & (legal.at_last_turn(legal.now) != masks)
    clashes = _clashes(head(among, after), head(among, masks))
    late = f"it is a step late, for the previous observation decides it. {_RECOMPUTE}"
    for cause, states, rows in (
        (late, before, among),
        (late, legal.at_last_turn(before), has_moved),
        (
            f"it is stale, for it is right only when it has just changed. {_RECOMPUTE}",
            after,
            is_fresh,
        ),
    ):
        states, decided = head(rows, states), head(rows, masks)
        is_telling = len(clashes) >= 5 and _repeated(states) >= 10 and len(decided.unique()) >= 3
        if is_telling and not len(_clashes(states, decided)):
            where = among & torch.isin(after, clashes)
            return part.finding(legal.key, where, "varies for one observation at {}", cause)
    needs = {
        "observations that repeat": _repeated(head(among, after)) >= 10,
        "observations that decide the mask": len(clashes) < 5,
    }
    part.view.can_tell(question, needs)
    return None


def _repeated(states: Tensor) -> int:
    return count(states.unique(return_counts=True)[1] > 1)


def _clashes(states: Tensor, masks: Tensor) -> Tensor:
    """The states that come with more than one mask."""
    states, order = states.sort()
    return states[1:][(states.diff() == 0) & (masks[order].diff() != 0)].unique()
