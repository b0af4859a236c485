"""The symptoms of a wrong action mask. In a game of turns, only the mover's mask is judged."""

import torch
from torch import Tensor

from ...masking._validity import pad_right
from .batch import FoundMask, by_row, count, fingerprint, per
from .parts import Part, head
from .readers import Choice
from .report import Verdict, finding

_FORBIDS = "forbids the stored action at {}. Probably "
_CURE = "Compute it after each step, and store it with the state that it is for."


class Legal:
    """An action mask, the positions that act under it, and those whose next state does."""

    def __init__(self, mask: FoundMask, part: Part) -> None:
        self.key, self.part = mask.key, part
        self.keep, self.next = masks = mask.keep, part.later(mask, mask.keep)
        is_told = ("next", *mask.key) in part.entries and part.reading.lengths is None
        self.acts, self.arrives = part.counts, part.bootstraps & is_told
        if part.turns is not None:
            self.acts = self.acts & part.turns.keep
            self.arrives &= part.later(part.turns, part.following(self.acts)).bool()
        self.now, self.later = (fingerprint(x, part.ndim, torch.bool) for x in masks)
        self.goes_on, self.changes = self.arrives & ~part.done, self.now != self.later
        self.has_earlier = part.previous(part.linked & self.at_last_turn(self.acts))

    def at_last_turn(self, x: Tensor) -> Tensor:
        """`x` at each agent's latest move so far, or where its linked steps begin."""
        if (part := self.part).turns is None:
            return x
        steps = pad_right(torch.arange(part.shape[part.view.time]), part.ndim - part.view.time)
        latest = (steps * (self.acts | ~part.previous(part.linked))).cummax(part.view.time).values
        return x.gather(part.view.time, pad_right(latest, x.ndim).expand_as(x))


def forbidden_actions(legal: Legal) -> Verdict:
    part, keep, acts = legal.part, legal.keep, legal.acts
    choice = part.view.readers.choices.get(legal.key, Choice((*legal.key[:-1], "action")))
    choice = choice._replace(nvec=[*map(int, choice.nvec)] or [keep.shape[-1]])
    action, first = part.entries.get(choice.action, keep[..., :0]), (0,) * part.ndim
    if (chosen := _chosen(action[first][None], keep[first][None], choice)) is None:
        return "actions that fit the mask, or a loss that tells their heads"

    def is_illegal(action: Tensor, mask: Tensor) -> Tensor:
        """A head with no legal action may hold any."""
        heads = [head.any(-1, True) & ~head for head in mask.split(choice.nvec, -1)]
        return per(torch.cat(heads, -1) & _chosen(action, mask, choice), 1).any(-1)  # type: ignore[operator]

    def is_cured_by(mask: Tensor, among: Tensor) -> bool:
        remain = by_row(is_illegal, part.ndim, action, mask) & acts & among
        return count(where & among) >= 5 and not remain.any()

    if not (where := by_row(is_illegal, part.ndim, action, keep) & acts).any():
        return None
    is_next = legal.goes_on.any() and not (legal.goes_on & legal.changes).any()
    is_next &= count(where) >= 5 and len(head(acts, legal.now).unique()) > 2
    if is_next or is_cured_by(part.previous(legal.at_last_turn(keep)), legal.has_earlier):
        cause = f"it is a step off, as the mask from after the move is. {_CURE}"
    elif count(head(acts, keep)) > 2 * keep.shape[-1] and is_cured_by(~keep, acts):
        cause = "it is inverted, or additive. True must mean legal."
        cause += " Or it is from after the move: steps in order would tell." * bool(part.lack)
    elif is_cured_by(part.following(keep), part.linked & part.following(acts)):
        cause = f"it is a step off, for the following step's mask allows each. {_CURE}"
    else:
        cause = "the policy never got the mask, or random warm-up frames ignored it. Give the "
        cause += "policy this key; for `init_random_frames`, add TorchRL's ActionMask transform."
    is_sure = len(choice.nvec) > 1 or choice.is_subset or not (chosen.sum(-1) > 1).any()
    return finding(legal.key, where, _FORBIDS + cause, is_sure=is_sure)


def _chosen(action: Tensor, legal: Tensor, choice: Choice) -> Tensor | None:
    """The stored actions as booleans in the mask's shape, if they are in a known form."""
    rows, sizes = legal.shape[:-1], choice.nvec
    if action.shape[: len(rows)] != rows or sum(sizes) != legal.shape[-1] or not action.numel():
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


def filled_in_truncations(legal: Legal) -> Verdict:
    part, cut = legal.part, legal.arrives & legal.part.done
    is_full = per(legal.next, part.ndim).all(-1).bool()
    share = (count(is_full & legal.goes_on) + 1) / (count(legal.goes_on) + 2)
    if (cut & ~is_full).any():
        return None
    if share > 0.25 or share ** count(part.view.any_of([cut])) > 1e-4:
        return "more truncations"
    text = "allows every action after each truncation, and seldom elsewhere: at {}. Probably "
    text += "TorchRL's PettingZoo wrapper filled it in. PettingZooBatch keeps the last state's own."
    return finding(("next", *legal.key), cut, text)


def wrong_next_mask(legal: Legal) -> Verdict:
    part, among = legal.part, legal.arrives & legal.part.following(legal.acts)
    if not (among & part.linked).any() or part.breaks.any():
        return "steps in order"
    where = among & part.linked & (legal.later != part.following(legal.now))
    cause = "is out of date" if (where & legal.changes).any() else "was copied, or is a step off"
    text = f"is not the following step's mask at {{}}. Probably one {cause}. {_CURE}"
    return finding(("next", *legal.key), where, text, is_sure=True, least=2)


def mask_set_once(legal: Legal) -> Verdict:
    """A mask may change just once in an episode, so this takes several."""
    part, acts, after = legal.part, legal.acts, legal.part.state("next")
    moves = legal.goes_on & (part.state() != after)
    is_sliced = ("index",) in part.view.entries and part.linked.any()  # each slice is truncated
    ends = count(part.view.any_of([part.counts & part.done & ~(part.bootstraps & is_sliced)]))
    if count(moves) < 100 or (ends < 6 and len(_clashes(moves, after, legal.later)) < 3):
        return "more episodes"
    masks, rows = head(acts, legal.now), per(legal.keep, part.ndim)
    for word, is_so in (("forbids", rows.all(-1)), ("allows", ~rows.any(-1))):
        if not (acts & ~is_so).any():
            text = f"{word} no action at {{}}, which is all. Probably it is set once. {_CURE}"
            return finding(legal.key, acts, text)
    kinds = len((masks + head(acts, part.who)).unique()) / len(head(acts, part.who).unique())
    # A task may forbid the same actions throughout, but hardly a game of turns.
    if kinds == 1 and (len(masks.unique()) > 1 or not (part.turns or ("turn",) in part.entries)):
        return "a mask that varies"
    has_moved = moves & legal.at_last_turn(acts)
    for before, among in ((legal.now, moves), (legal.at_last_turn(legal.now), has_moved)):
        is_telling = count(among) >= 50 and (not 1 < kinds < 3 or part.linked.any())
        if is_telling and not (among & (before != legal.later)).any():
            text = "changes at none of {}. Probably it is set at reset only, or copied to 'next'. "
            return finding(legal.key, among, text + _CURE)
    return None


def stale_mask(legal: Legal) -> Verdict:
    """An observation may hide what the mask depends on, so a delay must also explain the masks."""
    part, among, masks, after = legal.part, legal.goes_on, legal.later, legal.part.state("next")
    clashes, has_moved = _clashes(among, after, masks), among & legal.at_last_turn(legal.acts)
    is_fresh = has_moved & (legal.at_last_turn(legal.now) != masks)
    for cause, states, rows in (
        ("a step late", part.state(), among),
        ("a move late", legal.at_last_turn(part.state()), has_moved),
        ("stale, for it is right only when it has just changed", after, is_fresh),
    ):
        is_telling = len(clashes) >= 5 and _repeated(rows, states) >= 10
        is_telling = is_telling and len(head(rows, masks).unique()) >= 3
        if is_telling and not len(_clashes(rows, states, masks)):
            text = f"varies for one observation at {{}}. Probably it is {cause}. {_CURE}"
            return finding(legal.key, among & torch.isin(after, clashes), text)
    # A late mask repeats the first of each episode, whatever the observations are.
    first = legal.at_last_turn(legal.acts & ~legal.has_earlier)
    second = legal.at_last_turn(part.previous(first) & legal.has_earlier)
    rates = [count(is_fresh & x) / max(count(has_moved & x), 10) for x in (first, second, ~first)]
    if count(has_moved & first) >= 10 and rates[0] < 0.1 and min(rates[1:]) > 0.75:
        text = "changes at most moves, but not at the first: at {}. Probably it is a move late. "
        return finding(legal.key, has_moved & first, text + _CURE)
    vectors = [key for key in part.seen if 1 < part.entries[key].shape[part.ndim :].numel() <= 1024]
    if not vectors or count(has_moved) < 100 or count(is_fresh) < 10 or legal.keep.shape[-1] > 1024:
        return None if _repeated(among, after) >= 10 > len(clashes) else "more telling observations"
    seen = legal.at_last_turn(part.entries[vectors[0]]), part.entries[("next", *vectors[0])]
    before, own = (_misfit(head(has_moved, x), head(has_moved, legal.next).bool()) for x in seen)
    text = "fits the previous observation far better than its own at {}. Probably it is late. "
    return finding(legal.key, is_fresh & (before < own / 2 - 2), text + _CURE)


@torch.autocast("cpu", enabled=False)
def _misfit(observations: Tensor, masks: Tensor) -> float:
    """The squared error of a ridge regression, on each row as if that had been left out."""
    x, y = (per(each[:2048], 1).float() for each in (observations, masks))
    x, y = (x - x.mean(0)) / (x.std(0) + 1e-6), y - y.mean(0)
    fit = torch.linalg.solve_ex(x.T @ x + torch.eye(x.shape[1], dtype=x.dtype), x.T).result
    return float(((y - x @ (fit @ y)) / (1 - (x * fit.T).sum(1, True))).clamp(-1, 1).square().sum())


def _repeated(among: Tensor, states: Tensor) -> int:
    return count(head(among, states).unique(return_counts=True)[1] > 1)


def _clashes(among: Tensor, states: Tensor, masks: Tensor) -> Tensor:
    """The states that come with more than one mask."""
    states, order = head(among, states).sort()
    return states[1:][(states.diff() == 0) & (head(among, masks)[order].diff() != 0)].unique()
