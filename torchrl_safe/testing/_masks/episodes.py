"""The symptoms of returns that end in the wrong place, or are credited to the wrong agents."""

import torch
from torchrl.objectives.multiagent import QMixerLoss

from ...masking._reading import TRAJECTORY_IDS
from .batch import count, per
from .parts import Part
from .report import Verdict, finding

_WRAPPER = "Probably that is TorchRL's PettingZoo wrapper. Use PettingZooBatch in its place."


def repeated_last_steps(part: Part) -> Verdict:
    """An episode of one step may be the same as the last, but not every time."""
    over = part.counts & part.spread(part.view.steps.done)
    ends = over & part.following(part.counts)
    is_copy = [x == part.following(x) for x in (part.state(), part.state("next"))]
    if (ends & ~(part.following(over) & is_copy[0] & is_copy[1])).any():
        return None
    where = part.previous(ends) & (ends & part.previous(part.linked)).any()
    text = "ends an episode again, with the same step, at {}. Probably the rollout had "
    text += "`break_when_all_done`. Pass break_when_any_done=False alone, or mask the copies."
    return finding(("next", "done"), where, text, least=2) or part.lack


def unmarked_ends(part: Part) -> Verdict:
    text = "is not the following step's, and nothing marks an end, at {}. Probably these are joined"
    text += " rollouts, or a plain ReplayBuffer's slices. Keep the ids, or set 'done' at each cut."
    return part.lack or finding(("next", *part.seen[0]), part.breaks, text)


def cuts_at_deaths(part: Part) -> Verdict:
    """Our losses mend a rollout whose ids have changed, but not one that was split by them."""
    view, steps = part.view, part.view.steps
    flags = [x.entries.get(("next", *x.group, "done")) for x in view.all_parts[:-1]]
    has_dead = view.any_of([x.bool() for x in flags if x is not None]) & steps.real
    if not (where := has_dead & steps.counts & ~steps.done).any():  # no episode outlasts a death
        over = steps.real & steps.done & ~steps.spread(~steps.reading.terminated)
        lives = ~per(part.entries[("next", *part.group, "done")], part.ndim).all(-1).bool()
        where = part.counts & lives & part.spread(over) & ~(over & ~has_dead).any()
        text = f"ends the episode at a death, while others live at {{}}. {_WRAPPER}"
        return finding(("next", "terminated"), where, text, least=4)
    key = next((key for key in TRAJECTORY_IDS if key in view.entries), None)
    if key is None or part.lack:
        return part.lack
    ids, goes_on = view.entries[key].reshape(steps.shape), where & steps.following(steps.real)
    is_sound = (goes_on & ((ids == steps.following(ids)) | view.readers.is_ours)).any()
    text = f"ends a trajectory at each step after a death: at {{}}. {_WRAPPER}"
    return finding(key, where & ~is_sound, text, least=3)


def uncredited_sacrifices(part: Part) -> Verdict:
    """A mixer has one return for the team anyway."""
    view, reading, key = part.view, part.reading, part.reading.key("reward")
    alive, reward = per(part.counts, view.ndim), part.entries.get(key, torch.empty(0))
    is_chosen = reading.cooperative is not None or isinstance(view.readers.loss, QMixerLoss)
    if is_chosen or reading.is_team or reward.numel() != alive.numel():
        return None
    if not (part.counts & ~part.bootstraps & ~part.spread(view.steps.done)).any():
        return "deaths"
    reward, several = reward.reshape(alive.shape).float(), alive.count_nonzero(-1) > 1
    low, high = reward.where(alive, torch.inf).amin(-1), reward.where(alive, -torch.inf).amax(-1)
    # A bonus for staying alive is equal too, but constant.
    is_shared = (low == high)[several].all() and count(high[several].diff()) >= 3
    text = "is the same for all, and goes on after a death at {}. Probably nobody is credited for "
    text += "a sacrifice. Pass cooperative=True to the estimator, or False for a return for each."
    return finding(key, alive.any(-1) & ~alive.all(-1) & (high != 0) & is_shared, text)
