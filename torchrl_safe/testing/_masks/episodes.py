"""The symptoms of returns that end in the wrong place, or are credited to the wrong agents."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ...masking._reading import TRAJECTORY_IDS, VALID
from .batch import count, per
from .parts import Part, View
from .report import Finding

_WRAPPER = "TorchRL's PettingZoo wrapper, {}. Use torchrl_safe.envs.PettingZooBatch."


def episode_findings(view: View) -> Iterator[Finding | None]:
    """These are the whole batch's, so the first group that shows one speaks for all."""
    parts = [part for part in view.parts[:-1] if part.unit == "position"] or view.parts[-1:]
    if ("next",) in {key[:1] for key in view.entries}:
        for symptom in (repeats, unmarked_end, falls_apart, ends_early, uncredited):
            yield next(filter(None, map(symptom, parts)), None)


def repeats(part: Part) -> Finding | None:
    """An episode of one step may be the same as the last, but not every time."""
    steps, (now, later) = part.view.steps, part.states
    over = part.counts & part.spread(steps.done)
    ends = over & part.following(part.counts)
    again = (
        ends
        & part.following(over)
        & (now == part.following(now))
        & (later == part.following(later))
    )
    if not part.view.can_tell("whether a last step repeats", {"observations": part.seen}):
        return None
    if (
        count(again) < 2
        or not torch.equal(again, ends)
        or not (again & part.previous(part.linked & part.moves)).any()
    ):
        return None
    cause = (
        "a rollout with `break_when_all_done`, which repeats it until all are done. Pass "
        f"break_when_any_done=False in its place, or mask the copies with {VALID}."
    )
    return part.finding(
        ("next", "done"),
        part.previous(again),
        "ends an episode again, with the same step, at {}",
        cause,
    )


def unmarked_end(part: Part) -> Finding | None:
    """A one-step target reads its own row alone, and is none the worse."""
    if not part.view.readers.follows_time(part.view.data) or part.reading.lengths is not None:
        return None
    if not part.view.can_tell("whether each end is marked", {"steps in order": part.linked.any()}):
        return None
    if not (where := part.counts & ~part.ends & part.following(part.counts) & ~part.meets).any():
        return None
    cause = (
        "slices from a plain ReplayBuffer, or rollouts that were joined, so a return runs from one "
        "into the next. Keep the trajectory ids, or set 'done' and 'truncated' at each cut."
    )
    symptom = "is not the following step's, and nothing marks an end, at {}"
    return part.finding(("next", *part.seen[0]), where, symptom, cause)


def _own_ends(view: View) -> Tensor | None:
    """`[*batch]`: where some agent's own `done` is set, if the groups have any."""
    keys = [("next", *part.group, "done") for part in view.all_parts if part.group]
    flags = [view.entries[key].bool() for key in keys if key in view.entries]
    return view.any_of(flags) if flags else None


def falls_apart(part: Part) -> Finding | None:
    """Our losses mend a rollout whose ids have changed, but not one that was split by them."""
    view, steps = part.view, part.view.steps
    key = next((key for key in TRAJECTORY_IDS if key in view.entries), None)
    if key is None or (own := _own_ends(view)) is None:
        return None
    ids, where = view.entries[key].reshape(steps.shape), steps.counts & own & ~steps.done
    needs = {"steps in order": part.linked.any()}
    if not view.can_tell("whether a death cuts a trajectory", needs) or count(where) < 3:
        return None
    goes_on = steps.following(steps.real)
    if (where & goes_on & (ids == steps.following(ids))).any():
        return None
    if view.readers.is_ours and count(where & goes_on) > 0:
        return None
    cause = _WRAPPER.format("whose agents' own flags a collector takes for the episode's")
    return steps.finding(key, where, "ends a trajectory after a death, at {}", cause)


def ends_early(part: Part) -> Finding | None:
    view, steps, own = part.view, part.view.steps, part.entries.get(("next", *part.group, "done"))
    if not part.group or own is None or (anyones := _own_ends(view)) is None:
        return None
    view.can_tell("whether a death ends the episode", {})
    over = steps.real & steps.reading.terminated.view(*steps.shape, -1).all(-1)
    where = part.counts & part.spread(over) & ~per(own, part.ndim).all(-1).bool()
    if (
        count(view.any_of([where])) < 2
        or (over & ~anyones).any()
        or (steps.real & anyones & ~steps.done).any()
    ):
        return None
    cause = _WRAPPER.format("which by default ends it at the first death")
    return part.finding(
        ("next", "terminated"), where, "ends the episode while agents live, at {}", cause
    )


def uncredited(part: Part) -> Finding | None:
    """A mixer has one return for the team anyway."""
    view, reading, key = part.view, part.reading, part.reading.key("reward")
    is_open = view.readers.is_ours and reading.cooperative is None and not view.readers.has_mixer
    if not (is_open and part.masks and key in part.entries and view.readers.bootstraps(view.data)):
        return None
    alive, reward = per(part.counts, view.ndim), per(part.entries[key], view.ndim).float()
    if part is view.steps or reading.is_team or reward.shape != alive.shape:
        return None
    low = reward.where(alive, torch.inf).amin(-1)
    high, several = reward.where(alive, -torch.inf).amax(-1), alive.count_nonzero(-1) > 1
    where = alive.any(-1) & (alive != alive.flatten(0, -2).any(0)).any(-1) & (high != 0)
    deaths = part.counts & ~part.bootstraps & ~part.spread(view.steps.done)
    # A bonus for staying alive is equal too, but constant.
    needs = {"deaths": deaths.any(), "rewards that vary": count(high[several].diff()) >= 3}
    if (
        not view.can_tell("whether a sacrifice is credited", needs)
        or (several & (low != high)).any()
        or not where.any()
    ):
        return None
    cause = (
        "`cooperative` is not set, so nobody is credited for a sacrifice. Pass cooperative=True to "
        "the estimator if the agents share one return, and False if each has its own."
    )
    return view.steps.finding(
        key, where, "is the same for all, and goes on after a death at {}", cause
    )
