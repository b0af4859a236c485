"""The one reader of a batch: what counts, where a return ends, and what bootstraps.

Flags and masks are booleans without TorchRL's trailing dimension: `[*batch]` if they are the
team's, and `[*batch, agents]` if each agent has its own. A team's holds for each of its agents.
Each is worked out when it is first asked for, and a rule whose entry is missing costs nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor

from ..functional._checks import assert_async
from ._entries import Key, Leaf, leaves, listed, path, require
from ._time import following
from ._validity import Owners, Validity, any_within, both, either, pad_right, with_ndim

MaskKey: TypeAlias = NestedKey | list[NestedKey] | None

VALID, SHIFTED = ("collector", "mask"), ("shifted_valid",)
TRAJECTORY_IDS = (("collector", "traj_ids"), ("traj_ids",))  # a collector's, or a split rollout's
# What `MultiStep` adds: how many rewards it summed, their discount, and whether that was several.
STEPS, DISCOUNT, OVERLAPS = "steps_to_next_obs", "gamma", "nonterminal"

# The notes in which a prepared batch says what its preparation would otherwise hide.
NOTE = "_safe_"
PREPARED = NOTE + "prepared"  # its masked rows have been replaced
SKIPPED = NOTE + "skipped"  # it is flat, and has only the steps that count
SEAMS = NOTE + "seams"  # which rows are then not followed by their next step
FOLLOWING = NOTE + "following"  # who is there at the following step
MARKS = NOTE + "marks/"  # before a `done` key: where it was set only to mark a gap
LOG_PROB = "_log_prob_of_alpha_loss"  # an argument of that term, while it rides in its batch

_WAITING = (
    "An agent is out of its group's 'mask' while its own 'done' is False, so it is waiting for its "
    "turn, and is not dead. Pass each player's `own_turns(batch, (group, 'mask'))`. If the mask "
    "does mark deaths, name it as `loss_mask_key`."
)


Value = TypeVar("Value")


class _once(Generic[Value]):
    """`functools.cached_property` without its lock, which torch.compile cannot enter."""

    def __init__(self, method: Callable[[Reading], Value]) -> None:
        self.method, self.name, self.__doc__ = method, method.__name__, method.__doc__

    def __get__(self, batch: Reading, owner: type | None = None) -> Value:
        setattr(batch, self.name, value := self.method(batch))
        return value


def mask_keys(data: TensorDictBase, given: MaskKey, groups: Iterable[Key] | None) -> list[Key]:
    """The validity masks that `loss_mask_key` stands for in `data`.

    Args:
        data: The batch.
        given: `loss_mask_key`. What it names is listed even if `data` lacks it.
        groups: The nested tensordicts that hold the action, the value or the reward. None leaves
            every entry called `"mask"` alone, as for tokens.
    """
    if given is None:
        return []
    names, is_auto = set(data.keys()), "auto" in listed(given)
    named = [path(key) for key in listed(given) if key != "auto"]
    usual = [key for key in (VALID, SHIFTED)[: 1 + is_auto] if key[0] in names]
    found: list[Key] = [key for key in usual if data.get(key, None) is not None]
    if is_auto and groups is not None:
        found += [("mask",)] if "mask" in names and _is_split_rollout(data) else []
        found += [(*group, "mask") for group in groups if _has_agents_mask(data, group)]
    return list(dict.fromkeys(found + named))


@dataclass(eq=False)
class Reading:
    """A batch, as one call reads it. `Reading.of` makes one.

    Attributes:
        data: The batch.
        keys: The `tensor_keys` of a loss or an estimator. What it does not name has its usual key.
        masks: The keys of the validity masks.
        valid: The steps or agents that count.
        steps: The steps that are no padding, whoever is alive in them.
        cooperative: Whether the agents share one return. None follows the reward.
        time: The dimension along which time runs, if it is not the usual one.
        is_ordered: Whether a flat batch is known to be in order of time.
    """

    data: TensorDictBase
    keys: object
    masks: list[Key]
    valid: Validity
    steps: Validity
    cooperative: bool | None = None
    time: int | None = None
    is_ordered: bool = False

    @staticmethod
    def of(
        data: TensorDictBase,
        masks: list[Key],
        keys: object = None,
        *,
        named: Sequence[Key] = (),
        start: Validity | None = None,
    ) -> Reading:
        """Read `masks`, as `mask_keys` lists them. Those that the user has `named` mark no turns.

        `start` masks nothing, and has the ranks and the `agent_keys` to go by.
        """
        valid = steps = Validity() if start is None else start
        for key in masks:
            entry = data.get(key)
            if _is_team_of_one(data, key, entry, keys):
                valid = valid.within(valid.as_flag(entry, key).clone())
                continue
            before, valid = valid, valid.within_entry(data, key)
            if not valid.is_per_agent(data):
                steps = valid
            elif entry.shape[data.batch_dims :].numel() == 1 and before.is_per_agent(data):
                steps = steps.within(any_within(valid.as_flag(entry, key), data.batch_dims))
        if valid.is_per_agent(data):
            valid.owners = Owners(valid.owners.listed, _own_entries(data, keys), must_ask=True)
            for key in masks:
                if key not in named:
                    _refuse_turns(data, key, steps)
        return Reading(data, keys, masks, valid, steps)

    def within(self, valid: Validity) -> Reading:
        """The same batch, in which only `valid` counts."""
        return self if valid is self.valid else self.on(self.data, valid)

    def on(self, data: TensorDictBase, valid: Validity | None = None) -> Reading:
        """The reading of a copy of the batch, in which the same counts, or else `valid`."""
        settings = self.cooperative, self.time, self.is_ordered
        valid = self.valid if valid is None else valid
        batch = Reading(data, self.keys, self.masks, valid, self.steps, *settings)
        batch.seams = self.seams
        return batch

    def entries(self) -> list[NestedKey]:
        """The keys outside "next" that it may read, whether or not the batch has them."""
        notes = [key for key in self.data.keys() if key.startswith(NOTE)]  # noqa: SIM118
        n_step = [getattr(self.keys, STEPS, STEPS), DISCOUNT, OVERLAPS]
        return [*self.masks, VALID, *TRAJECTORY_IDS, "is_init", *n_step, *notes]

    def key(self, name: str) -> Key:
        """The key under "next" of `"reward"`, `"done"`, `"terminated"` or `"truncated"`."""
        if name == "truncated":
            return (*self.key("done")[:-1], name)
        return path("next", getattr(self.keys, name, name))

    def flag(self, key: Key) -> Tensor | None:
        """The entry at `key` as booleans, as it was before any gap was marked in it."""
        if (entry := self.data.get(key, None)) is None:
            return None
        flag = self.valid.as_flag(entry, key)
        if key[-1] != "terminated" and self.is_prepared:
            done = (*key[:-1], "done") if key[-1] == "truncated" else key
            if (marks := self.data.get(MARKS + "/".join(done), None)) is not None:
                flag = both(flag, ~marks)
        return flag.squeeze(-1) if flag.ndim > self.data.batch_dims else flag

    @_once
    def is_prepared(self) -> bool:
        """Whether an outer call has skipped or filled its rows."""
        return self.data.get(PREPARED, None) is not None

    @_once
    def seams(self) -> Tensor | None:
        """If rows were skipped, those whose successor is not their next step."""
        return self.data.get(SEAMS, None)

    @_once
    def time_dim(self) -> int:
        """The one that was given, or the one named "time", or else the last."""
        if self.time is not None and self.seams is None:
            return self.time + self.data.batch_dims if self.time < 0 else self.time
        names = self.data.names
        return names.index("time") if "time" in names else self.data.batch_dims - 1

    @property
    def may_be_shuffled(self) -> bool:
        """Whether it is flat, and bears the signs of a rollout, a collector or a replay buffer."""
        signs = (self.data.get(key, None) for key in (*TRAJECTORY_IDS, "index"))
        is_collected = "time" in self.data.names or any(x is not None for x in signs)
        return self.data.batch_dims == 1 and is_collected

    # ---- What bootstraps

    @_once
    def done(self) -> Tensor:
        """The `done` that the keys name."""
        if (done := self.flag(self.key("done"))) is None:
            return require(self.data, self.key("done"), "done")
        return done

    @_once
    def terminated(self) -> Tensor:
        """The `terminated` that the keys name, or without one `done & ~truncated`."""
        if (terminated := self.flag(self.key("terminated"))) is not None:
            return terminated
        return self.done if self.truncated is None else both(self.done, ~self.truncated)

    @_once
    def truncated(self) -> Tensor | None:
        """The `truncated` beside that `done`, or else the episode's, if the batch has either."""
        own = self.flag(self.key("truncated"))
        return self.flag(("next", "truncated")) if own is None else own

    @_once
    def bootstraps(self) -> Validity:
        """The steps or agents that count, and whose next state has a value."""
        key = self.key("terminated")
        key = key if self.data.get(key, None) is not None else self.key("done")
        goes_on = ~self.terminated
        if self.lengths is not None and not self.is_team:
            goes_on = either(goes_on, self._truncated_alone)
        return self.staying.within_mask_at(goes_on, self.data, key)

    @_once
    def staying(self) -> Validity:
        """The agents that count and have not left by the next state, and those who take over."""
        if self.taking_over is None:
            return self._not_gone
        return self._not_gone.keeping(either(self.taking_over, self._not_gone.keep))

    @_once
    def _not_gone(self) -> Validity:
        """The agents that count, and are in the next state or were truncated."""
        if not self.valid.is_per_agent(self.data):
            return self.valid
        there = self.next_mask
        if self.is_team and (later := self.at_following_step) is not None:
            there = later if there is None else there & later
        if there is None:
            return self.valid
        return self.valid.within(either(there, self._truncated_agents(there)))

    @_once
    def hands_over(self) -> Tensor | None:
        """`[*batch]`: where all who share a return leave, and yet it is not terminated."""
        if self._not_gone is self.valid or not self.is_team or self.next_mask is None:
            return None
        alive, staying = self.valid.spread_over(self.data), self._not_gone.spread_over(self.data)
        dims = self.data.batch_dims
        return any_within(both(alive, ~self.terminated), dims) & ~any_within(staying, dims)

    @_once
    def taking_over(self) -> Tensor | None:
        """Those who join there. They are masked now, but only they have the team's next value."""
        if self.hands_over is None or self.next_mask is None:
            return None
        return both(self.hands_over, self.next_mask & ~self.valid.spread_over(self.data))

    @_once
    def valid_next(self) -> Validity:
        """Those whose next state is no masked position: who counts, and who takes over."""
        if self.taking_over is None:
            return self.valid
        return self.valid.keeping(either(self.taking_over, self.valid.keep))

    @_once
    def next_mask(self) -> Tensor | None:
        """Who is in the agents' masks under "next", if the batch has any."""
        there, shape = None, self.valid.spread_over(self.data).shape
        for key in self.masks:
            mask = self.data.get(("next", *key), None)
            if mask is not None and mask.shape in (shape, (*shape, 1)):
                mask = self.valid.as_flag(mask, ("next", *key)).reshape(shape)
                there = mask if there is None else there & mask
        return there

    def _truncated_agents(self, there: Tensor) -> Tensor:
        """Those whom a time limit removed. Their group's flags tell, or else the team's."""
        if self._truncated_alone is not None:
            return self._truncated_alone
        dims = self.data.batch_dims
        terminated, truncated, done = map(self._own_flag, ("terminated", "truncated", "done"))
        if truncated is None:
            truncated = self.done if done is None else done
            # PettingZoo's mask loses everyone at a time limit. One that keeps some names the dead.
            is_over = ~any_within(self.valid.within(~truncated).spread_over(self.data), dims)
            keeps_some = any_within(self.valid.clear(there), dims)
            truncated = both(truncated, ~(is_over & keeps_some))
        return both(truncated, ~(self.terminated if terminated is None else terminated))

    @_once
    def _truncated_alone(self) -> Tensor | None:
        """The agents' `truncated`, if it is their only flag.

        It outranks the team's `terminated`, which after an n-step sum may be that of a later step.
        """
        is_only = self.valid.is_per_agent(self.data) and self._own_flag("terminated") is None
        return self._own_flag("truncated") if is_only else None

    def _own_flag(self, name: str) -> Tensor | None:
        """The flag of that name under "next", if there is one for each agent."""
        group = [(), *[key[:-1] for key in self.masks if key[:-1] and key != VALID]][-1]
        flags = (self.flag(key) for key in (("next", *group, name), self.key(name)))
        shape = self.valid.spread_over(self.data).shape
        return next((x for x in flags if x is not None and x.shape == shape), None)

    # ---- Teams

    @_once
    def is_team(self) -> bool:
        """Whether the agents share one return, by `cooperative`, or else by the reward."""
        if self.cooperative is not None:
            return self.cooperative
        dims, agents = self.data.batch_dims, self.valid.keep
        if not self.valid.is_per_agent(self.data):
            agents = self.data.get(self.key("terminated"), self.data.get(self.key("done"), None))
            if agents is None or agents.ndim < dims + 2:
                return False
        reward = self.data.get(self.key("reward"), None)
        assert agents is not None
        return reward is not None and not has_agents(reward, dims, agents.shape[dims])

    @_once
    def at_following_step(self) -> Tensor | None:
        """Who counts at the step that starts from each one's next state; `[*batch, agents]`.

        Where the batch does not have that step, they are those who count now.
        """
        data, dims, alive = self.data, self.data.batch_dims, self.valid.spread_over(self.data)
        if (noted := data.get(FOLLOWING, None)) is not None and noted.shape == alive.shape:
            return noted
        if not self.valid.is_per_agent(data) or (dims < 2 and not self.is_ordered) or not dims:
            return None
        later, is_known = self.at_next_state(alive), self.steps.spread_over(data)
        is_known = self.at_next_state(is_known) & ~self.last_summed(self.team_stops)
        if self.next_mask is not None:  # a step with nobody in it may just be padding
            is_known = is_known & any_within(later, dims)
        return torch.where(pad_right(is_known, alive.ndim), later, alive)

    def at_next_state(self, x: Tensor) -> Tensor:
        """`x`, `[*batch, ...]`, at the step that starts from each one's next state; else 0."""
        return self.last_summed(following(x, self.time_dim))

    def last_summed(self, x: Tensor) -> Tensor:
        """`x`, `[*batch, ...]`, at the last step of each row's n-step sum."""
        if (steps := self.overlapping) is None:
            return x
        time, dims = self.time_dim, self.data.batch_dims
        now = pad_right(torch.arange(x.shape[time], device=x.device), dims - time)
        last = (now + steps - 1).clamp(0, x.shape[time] - 1)
        return x.gather(time, pad_right(last, x.ndim).expand_as(x))

    # ---- N-step data

    @_once
    def lengths(self) -> Tensor | None:
        """How many steps lie between each state and its next one, if the batch says."""
        return self.data.get(getattr(self.keys, STEPS, STEPS), None)

    @_once
    def team_lengths(self) -> Tensor | None:
        """`[*batch]`: the longest of each step's `lengths`."""
        if self.lengths is None:
            return None
        lengths = self.valid.clear(self.lengths).unsqueeze(-1)
        return lengths.flatten(self.data.batch_dims).amax(-1).long()

    @_once
    def overlapping(self) -> Tensor | None:
        """The `team_lengths` of sums that `MultiStep` made. Other rows span steps of their own."""
        if self.lengths is None or all(
            self.data.get(x, None) is None for x in (OVERLAPS, DISCOUNT)
        ):
            return None
        return self.team_lengths

    def discount(self, gamma: Tensor | float, ndim: int) -> Tensor:
        """That of n-step data's next state, with `ndim` dimensions: its own, or `gamma` a step."""
        stored, valid = self.data.get(DISCOUNT, None), self.valid
        assert self.lengths is not None
        if stored is None or stored.shape[: self.data.batch_dims] != self.data.shape:
            return with_ndim(gamma ** valid.clear(self.lengths), ndim)
        return with_ndim(valid.clear(stored, 1), ndim)

    # ---- Where a return ends

    @_once
    def ends(self) -> Tensor:
        """Where each agent's own return does not go on into the following row."""
        gone = None if self.staying is self.valid else ~self.staying.spread_over(self.data)
        return either(*self._stops, self.gaps, gone)

    @_once
    def team_ends(self) -> Tensor:
        """`[*batch]`: where the return that the agents share does not go on."""
        return either(self.team_stops, self._edges(self.valid.of_steps(self.data).keep))

    @_once
    def gaps(self) -> Tensor | None:
        """The masked rows, those just before them, and those after which rows were skipped."""
        edges = self._edges(self.valid.keep)
        return self.seams if edges is None else either(edges, self.seams)

    @_once
    def team_stops(self) -> Tensor:
        """`[*batch]`: where the episode ends, or the following row is of another."""
        dims, episode = self.data.batch_dims, self.flag(("next", "done"))
        stops = [x for x in self._stops if x.ndim <= dims]
        if own := [x for x in self._stops if x.ndim > dims]:
            goes_on = self.valid.within(~either(*own)).spread_over(self.data)
            if self.valid.is_per_agent(self.data):  # the last may hand over to one who comes back
                alive = self.valid.spread_over(self.data)
                is_told = episode is not None and episode.ndim <= dims
                there = following(alive, self.time_dim) if is_told else self.next_mask
                goes_on = either(goes_on, None if there is None else there & ~alive)
            stops.append(~any_within(goes_on, dims))
        return either(stops[0], *stops[1:], self.seams)

    @_once
    def _stops(self) -> list[Tensor]:
        """Each flag that ends a return, whatever is masked."""
        key = self.key("done")
        flags = [self.flag(key), None if key == ("next", "done") else self.flag(("next", "done"))]
        flags = [self._where_it_happened(x) for x in flags if x is not None]
        if self.data.batch_dims:
            starts = self.flag(("is_init",))
            flags += [None if starts is None else following(starts, self.time_dim)]
            flags += [self._changes_of_trajectory()]
        return [x for x in flags if x is not None] or [self.valid.spread_over(self.data) & False]

    def _edges(self, keep: Tensor | None) -> Tensor | None:
        if keep is None or not 0 <= self.time_dim < keep.ndim:
            return None if keep is None else ~keep
        return ~(keep & following(keep, self.time_dim, True))

    def _where_it_happened(self, done: Tensor) -> Tensor:
        """`MultiStep` copies an end to each sum that reaches it, and those count down to 1.

        A buffer for one-step targets may have kept nothing of it but the lengths.
        """
        steps = self.overlapping if self.is_ordered else self.team_lengths
        if steps is None or not self.data.batch_dims:
            return done
        counts_down = following(steps, self.time_dim) == steps - 1
        return done & ~both(following(done, self.time_dim), counts_down & (steps > 1))

    def _changes_of_trajectory(self) -> Tensor | None:
        """A collector also changes the ids after an agent's own `done`. There the states tell."""
        data, time = self.data, self.time_dim
        found = (data.get(key, None) for key in TRAJECTORY_IDS)
        if (ids := next((x for x in found if x is not None), None)) is None:
            return None
        ids = ids.reshape(data.shape)
        changes = (ids != following(ids, time)) & following(torch.ones_like(ids).bool(), time)
        later = data.get("next", None)
        groups = [] if later is None else [x for x in later.values() if _is_group(x, data)]
        own = [x.tensor != 0 for group in groups for x in leaves(group, ["done"]) if not x.members]
        if not own:
            return changes
        # The `done` of one who is already dead is a masked position, so its mask speaks for it.
        masks = [data.get((*group, "mask")) for group in agents_groups(data)]
        dead = [~mask for mask in (self.valid.spread_over(data), *masks)]
        has_death = either(*[any_within(x, data.batch_dims) for x in own + dead])
        meets = self.meets(_observed(later))
        meets = meets if self.team_lengths is None else meets | (self.team_lengths > 1)
        return changes & ~(has_death & meets)

    def meets(self, keys: Iterable[Key]) -> Tensor:
        """`[*batch]`: where those entries of "next" are the following row's, for all who count."""
        data, dims, time = self.data, self.data.batch_dims, self.time_dim
        now = {(leaf.key, leaf.members): leaf for leaf in leaves(data, keys)}
        differs = self.steps.spread_over(data) & False
        for leaf in leaves(data.get("next"), [key for key, _ in now]):
            x, later = now.get((leaf.key, leaf.members)), leaf.tensor
            if x is None or later.is_nested or x.tensor.shape != later.shape or leaf.members:
                continue
            other = x.tensor.roll(-1, time)
            is_other = (other != later) & ((other == other) | (later == later))
            if (alive := self._mask_over(x)) is not None:
                is_other = both(is_other, alive & following(alive, time))
            differs = differs | any_within(is_other, dims)
        return ~differs

    def _mask_over(self, leaf: Leaf) -> Tensor | None:
        """Who is alive among the agents whose entry this is, be they ours or another team."""
        keep, group = self.valid.keep, leaf.key[:1]
        if keep is not None and keep.ndim > self.data.batch_dims:
            owners = self.valid.owners._replace(must_ask=False)
            if owners.is_per_agent(leaf, keep):
                return keep
        return self.data.get((*group, "mask")) if _has_agents_mask(self.data, group) else None


def priority_weight(loss: object, data: TensorDictBase) -> Tensor | None:
    """Prioritised replay's weights, if the loss takes them and `data` has them."""
    key = getattr(getattr(loss, "tensor_keys", None), "priority_weight", None)
    is_used = key is not None and getattr(loss, "use_prioritized_weights", None) in (True, "auto")
    return data.get(key, None) if is_used else None


def has_agents(x: Tensor, batch_dims: int, agents: int) -> bool:
    """Whether a reward or a value, `[*batch, ...]`, has a dimension for the `agents`."""
    is_as_long = x.shape[batch_dims:][:1] == (agents,)
    return is_as_long and (agents > 1 or x.ndim > batch_dims + 1)


def groups_of(keys: object) -> list[Key]:
    """The nested tensordicts in which `keys` puts the action, the value and the reward."""
    names = ("action", "value", "state_action_value", "reward")
    named = [getattr(keys, name, None) for name in names]
    nested = [path(key) for each in named if not isinstance(each, str) for key in listed(each)]
    return list(dict.fromkeys(key[:depth] for key in nested for depth in range(1, len(key))))


def agents_groups(data: TensorDictBase) -> list[Key]:
    """The nested tensordicts of `data` that have a mask for each of their agents."""
    names = [name for name in data.keys() if name != "next"]  # noqa: SIM118
    return [(name,) for name in names if _has_agents_mask(data, (name,))]


def not_absent(data: TensorDictBase, group: Key) -> Tensor | None:
    """Who of `group` is alive, or only waits for its turn; None if it has no agents' mask."""
    if not group or not _has_agents_mask(data, group):
        return None
    mask, done = data.get((*group, "mask")), data.get((*group, "done"), None)
    if done is None or done.numel() != mask.numel():
        return mask
    return mask | (done.reshape(mask.shape) == 0)


def _is_split_rollout(data: TensorDictBase) -> bool:
    """An environment's own entry would be under "next" too."""
    mask = data.get("mask", None)
    is_for_steps = isinstance(mask, Tensor) and (mask.dtype, mask.shape) == (torch.bool, data.shape)
    return is_for_steps and data.get(("next", "mask"), None) is None


def _has_agents_mask(data: TensorDictBase, group: Key) -> bool:
    """A single agent's `"mask"` may be for its actions, so the group must show its agents."""
    holder = data.get(group, None)
    mask = holder.get("mask", None) if isinstance(holder, TensorDictBase) else None
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        return False
    if holder.batch_dims > data.batch_dims:
        return mask.shape in (holder.shape, (*holder.shape, 1))
    signals = (data.get(("next", *group, name), None) for name in ("reward", "done"))
    is_finer = mask.ndim > data.batch_dims
    return is_finer and any(x is not None and x.shape == (*mask.shape, 1) for x in signals)


def _is_team_of_one(data: TensorDictBase, key: Key, mask: Tensor, keys: object) -> bool:
    """Outside a group, only the reward tells such a team's mask from one for the steps."""
    if len(key) > 1 or not isinstance(mask, Tensor) or mask.shape != (*data.shape, 1):
        return False
    reward = data.get(path("next", getattr(keys, "reward", "reward")), None)
    return reward is not None and reward.shape == (*data.shape, 1, 1)


def _own_entries(data: TensorDictBase, keys: object) -> tuple[Key, ...]:
    """What a loss combines with each agent's term, and the groups that hold it."""
    names = ["action", "reward", "done", "terminated", "value", "advantage", "value_target"]
    named = [x for name in [*names, "priority_weight"] for x in listed(getattr(keys, name, name))]
    groups = [key for key in groups_of(keys) if _is_group(data.get(key, None), data)]
    return (*map(path, named), (LOG_PROB,), *groups)


def _is_group(entry: object, data: TensorDictBase) -> bool:
    return isinstance(entry, TensorDictBase) and entry.batch_dims > data.batch_dims


def _observed(later: TensorDictBase) -> list[Key]:
    """The state in a step's "next": its observations, or else whatever is no signal or value."""
    keys = [leaf.key for leaf in leaves(later)]
    signals = ("reward", "done", "terminated", "truncated", "is_init", "value", "recurrent_state")
    others = [key for key in keys if not any(name in key[-1] for name in signals)]
    return [key for key in keys if "observation" in key] or others


def _refuse_turns(data: TensorDictBase, key: Key, steps: Validity) -> None:
    done = data.get((*key[:-1], "done"), None) if key[:-1] and key != VALID else None
    if done is not None and data.get(PREPARED, None) is None:
        mask = data.get(key)
        if done.numel() == mask.numel():
            assert_async(steps.clear(mask | (done.reshape(mask.shape) != 0), True), _WAITING)
