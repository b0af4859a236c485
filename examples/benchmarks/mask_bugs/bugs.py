"""Bugs as a user would make them. Each edits a copy of the steps, and may find nothing to edit."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from mask_bugs.batches import IDS, LAYOUTS, VALID, Game, Key, padded

Plant = Callable[[Game, TensorDictBase], TensorDictBase | None]

SEEN = "observation|pixels|board|hash"


class Bug(NamedTuple):
    plant: Plant
    entry: str  # a pattern for the name of the entry at fault
    cause: str  # and one for the cause
    layouts: tuple[str, ...] = tuple(LAYOUTS)
    lays_out: bool = False  # it gives the batch itself
    losses: Callable[[Game], list] | None = None


def fit(flag: Tensor, x: Tensor) -> Tensor:
    return flag.view(*flag.shape, *[1] * (x.ndim - flag.ndim))


def starts(steps: TensorDictBase) -> Tensor:
    return steps[IDS].diff(prepend=steps[IDS][:, :1] - 1) != 0


def before(steps: TensorDictBase, x: Tensor) -> Tensor:
    """`x` at the episode's previous step, or at its first."""
    return x.where(fit(starts(steps), x), x.roll(1, 1))


def each_action_mask(edit: Callable[..., None], game: Game, steps: TensorDictBase) -> None:
    for group in game.groups:
        if key := game.legal(group):
            edit(game, steps, key, group)


def invert(game: Game, steps: TensorDictBase, key: Key, group: Key) -> None:
    for side in (steps, steps["next"]):
        side[key] = ~side[key]


def after_the_move(game: Game, steps: TensorDictBase, key: Key, group: Key) -> None:
    """In a game of turns, that is the mover's mask once it has the move again."""
    later, acts = steps["next", key].clone(), game.acts(group, steps["next"])
    for time in reversed(range(steps.shape[1] - 1)) if game.turn(group) else ():
        waits = ~acts[:, time] & fit(~starts(steps)[:, time + 1], acts[:, time])
        later[:, time][waits] = later[:, time + 1][waits]
    steps[key] = later.where(game.acts(group, steps)[..., None], steps[key])


def ignore(game: Game, steps: TensorDictBase, key: Key, group: Key) -> None:
    steps[(*group, "action")].random_(steps[key].shape[-1])


def copy_to_next(game: Game, steps: TensorDictBase, key: Key, group: Key) -> None:
    steps["next", key] = steps[key].clone()


def fill_in(game: Game, steps: TensorDictBase, key: Key, group: Key) -> None:
    steps["next", key][(steps["next", "done"] & ~steps["next", "terminated"])[..., 0]] = True


def report(
    pick: Callable[[list], Tensor], game: Game, steps: TensorDictBase, key: Key, group: Key
) -> None:
    """The game reports what `pick` takes from an agent's masks so far, and the policy obeys."""
    shape, is_start = steps[key].shape, starts(steps)
    now, later = (x[key].view(*steps.shape, -1, shape[-1]) for x in (steps, steps["next"]))
    acts, arrives = (game.acts(group, x).view(now.shape[:-1]) for x in (steps, steps["next"]))
    for row, agent in torch.ones_like(acts[:, 0]).nonzero().tolist():
        for time in range(steps.shape[1]):
            at = row, time, agent
            if is_start[row, time]:
                masks = [now[at].clone()] if acts[at] else []
            elif acts[at]:
                now[at] = pick(masks)
            if arrives[at]:
                masks.append(later[at].clone())
                later[at] = pick(masks)
    action, legal = steps[(*group, "action")], steps[key]
    is_legal = legal.gather(-1, action.view(*shape[:-1], 1)).view_as(action)
    steps[(*group, "action")] = action.where(
        is_legal, (torch.rand(shape) + legal).argmax(-1).view_as(action)
    )


def each_life(edit: Callable[..., Tensor], game: Game, steps: TensorDictBase) -> None:
    """`edit` gives an agents' mask in place of each, in a game with deaths."""
    if game.lives and not all(steps[key].all() for key in game.lives):
        masks = {key: edit(game, steps, key) for key in game.lives}
        for key, (now, later) in masks.items():
            steps[key], steps["next", key] = now, later


def never_revived(game: Game, steps: TensorDictBase, key: Key) -> tuple[Tensor, Tensor]:
    alive = steps[key].cumprod(1).bool()
    return alive, alive & steps["next", key]


def team_at_first_death(game: Game, steps: TensorDictBase, key: Key) -> list[Tensor]:
    whole = [
        torch.cat([x[k] for k in game.lives], -1).all(-1, True) for x in (steps, steps["next"])
    ]
    return [x.expand_as(steps[key]).clone() for x in whole]


def without_lives(game: Game, steps: TensorDictBase) -> TensorDictBase | None:
    if not all(steps[key].all() for key in game.lives):
        return steps.exclude(*game.lives, *[("next", *key) for key in game.lives])
    return None


def copies_of_one_reward(game: Game, steps: TensorDictBase) -> None:
    for key in game.lives:
        if not steps[key].all() and game.reward(key[:-1]) != ("reward",):
            own = ("next", *key[:-1], "reward")
            steps[own] = torch.rand(*steps.shape, 1, 1).expand_as(steps[own]).clone()


def spoil(find: Callable[[Game, Key], Key], game: Game, steps: TensorDictBase) -> None:
    """A NaN in one step in fifty, so that a sample has some."""
    if (x := steps[find(game, game.groups[0])]).is_floating_point():
        x[:, 7::50] = torch.nan


def padding(
    edit: Callable[[TensorDictBase], object], is_blank_kept: bool, game: Game, steps: TensorDictBase
) -> TensorDictBase | None:
    """Blank steps do no harm where an agents' mask says that nobody is alive in them."""
    edit(batch := padded(steps))
    return None if (is_blank_kept and game.lives) or padded(steps)[VALID].all() else batch


def joined(game: Game, steps: TensorDictBase) -> TensorDictBase:
    steps = steps.reshape(-1).exclude(IDS)
    return torch.cat([steps[start : start + 8] for start in torch.randint(len(steps) - 8, (64,))])


def until_all_are_done(game: Game, steps: TensorDictBase) -> TensorDictBase | None:
    batch = padded(steps)
    batch = batch[batch["next", "done"].flatten(1).any(1)]
    lengths = batch[VALID].sum(1, True)
    time = torch.arange(int(lengths.max())).minimum(lengths - 1)
    batch = batch[torch.arange(len(batch))[:, None], time].exclude("collector")
    return batch if lengths.min() < lengths.max() else None


def own_ends(game: Game, steps: TensorDictBase) -> Tensor | None:
    """Where an agent of TorchRL's wrapper is dead before its episode's end."""
    flags = [steps["next", x, "done"] for x in game.groups if x and game.has("next", *x, "done")]
    dead = torch.cat(flags, 2).flatten(2).any(2) & ~steps["next", "done"][..., 0] if flags else None
    return dead if dead is not None and dead.any() else None


def as_collected(game: Game, steps: TensorDictBase) -> TensorDictBase | None:
    return None if own_ends(game, steps) is None else padded(game.collected)


def done_on_any(game: Game, steps: TensorDictBase) -> TensorDictBase | None:
    if (dead := own_ends(game, steps)) is None:
        return None
    for name in ("done", "terminated"):
        steps["next", name][dead] = True
    return steps[starts(steps) | ~before(steps, dead)][None]


def actions(edit: Callable[..., None], cause: str) -> Bug:
    return Bug(partial(each_action_mask, edit), "mask", cause)


def lives(edit: Callable[..., object], cause: str) -> Bug:
    return Bug(partial(each_life, edit), "mask", cause)


def padding_bug(edit: Callable, entry: str, cause: str, is_blank_kept: bool = False) -> Bug:
    return Bug(partial(padding, edit, is_blank_kept), entry, cause, ("padded",), lays_out=True)


def shift(batch: TensorDictBase, by: int) -> None:
    batch[VALID] = batch[VALID].roll(by, 1).index_fill(1, torch.tensor(min(by, 0)), by > 0)


BUGS = {
    "action mask inverted": actions(invert, "inverted"),
    "action mask from after the move": actions(after_the_move, "a step off"),
    "action mask ignored": actions(ignore, "never got"),
    "action mask copied to the next state": actions(copy_to_next, "cop(y|ied)"),
    "action mask filled in at truncations": actions(fill_in, "filled it in"),
    "action mask a move late": actions(partial(report, lambda masks: masks[-2:][0]), "late|stale"),
    "action mask set at reset": actions(partial(report, lambda masks: masks[0]), "reset|set once"),
    "action mask unread": Bug(
        lambda game, steps: (
            steps if game.legal(game.groups[0]) and not game.needs_own_turns else None
        ),
        "mask",
        "does not read",
        losses=lambda game: game.losses(is_masked=False),
    ),
    "agents' mask missing": Bug(without_lives, "mask", "is missing"),
    "agents' mask inverted": lives(lambda _, x, key: (~x[key], ~x["next", key]), "inverted"),
    "agents' mask a step late": lives(lambda _, x, key: (before(x, x[key]), x[key]), "a step"),
    "agents' mask a step early": lives(lambda _, x, key: (x["next", key],) * 2, "a step"),
    "agents never revived": lives(never_revived, "never come back"),
    "team masked at its first death": lives(team_at_first_death, "first death"),
    "one reward, copied to each agent": Bug(
        copies_of_one_reward,
        "reward",
        "cooperative",
        losses=lambda game: replace(game, is_cooperative=False).losses(),
    ),
    "turn mask given to a loss": Bug(
        lambda game, steps: steps if game.needs_own_turns else None,
        "mask",
        "own_turns",
        losses=Game.losses,
    ),
    "NaN in observations": Bug(partial(spoil, Game.observation), SEEN, "NaN"),
    "NaN in rewards": Bug(
        partial(spoil, lambda game, x: ("next", *game.reward(x))), "reward", "NaN"
    ),
    "padding mask missing": padding_bug(lambda x: x.del_(VALID), "mask", "missing", True),
    "padding mask renamed": padding_bug(
        lambda x: x.rename_key_(VALID, "filled"), "filled", "", True
    ),
    "padding mask inverted": padding_bug(lambda x: x[VALID].logical_not_(), "mask", "inverted"),
    "padding mask a step late": padding_bug(partial(shift, by=1), "mask", "a step", True),
    "padding mask a step early": padding_bug(partial(shift, by=-1), "mask", "a step"),
    "slices joined without a mark": Bug(joined, SEEN, "joined", ("slices",), True),
    "last steps repeated": Bug(until_all_are_done, "done", "break_when_all", ("padded",), True),
    "trajectories cut at deaths": Bug(as_collected, "traj_ids", "wrapper", ("padded",), True),
    "episode ended by a death": Bug(done_on_any, "terminated", "wrapper"),
}
