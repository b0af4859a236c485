"""N-step transitions that stop at an episode's end and at padding."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase, pad
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl import data as stock
from torchrl import envs

from .._public import public
from ..functional._mask import Mask, widen
from ..functional._off_policy import n_step_sums
from ._alignment import any_within, pad_right
from ._entries import leaves
from ._keys import Key, path, require_tensor
from ._ownership import Ownership
from ._time import TRAJECTORY, VALID, at_steps, check_time, following
from ._validity import Validity

_USUAL_MASKS = (VALID, ("mask",))


@public
class MultiStep(stock.MultiStep):
    """TorchRL's `MultiStep`, a collector's `postproc`, which sums rewards over up to `n_steps`.

    A sum stops at an episode's end, before padding, where `("collector", "traj_ids")` changes, and
    at the batch's end. All of `"next"` is that of the last step summed. Unlike in TorchRL that
    includes `done` and `terminated`, so nothing bootstraps past a termination.

    A flag or a mask with an entry for each agent stops each agent's sum on its own, for all of
    the nested tensordict that holds it. What lies outside goes on as long as one agent does.

    Args:
        gamma: The discount, which must be the loss's.
        n_steps: The most rewards in one sum.
        reward_keys: The rewards, under `"next"`. `"steps_to_next_obs"` counts those of the first.
        done_key: The episode's end, under `"next"`.
        done_keys: More flags under `"next"` that stop a sum, if they are there.
        mask_key: A validity mask, which holds together with `("collector", "mask")`.
    """

    def __init__(
        self,
        gamma: float,
        n_steps: int,
        *,
        reward_keys: list[NestedKey] | None = None,
        done_key: NestedKey | None = None,
        done_keys: list[NestedKey] | None = None,
        mask_key: NestedKey | None = None,
    ) -> None:
        super().__init__(gamma, n_steps)
        self.reward_keys: Any = reward_keys or self.reward_keys
        self.done_key: Any = done_key or self.done_key
        self.done_keys: Any = self.done_keys if done_keys is None else done_keys
        self.mask_key: Any = mask_key or self.mask_key
        _check_options(self)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A copy with n-step transitions, and TorchRL's added entries. Masked rewards are 0."""
        return _look_ahead(tensordict, self)


@public
class MultiStepTransform(envs.MultiStepTransform):
    """TorchRL's `MultiStepTransform`, for a replay buffer, with the sums of our `MultiStep`.

    It holds the last `n_steps` of each batch back until the next, so no sum stops at a batch's
    end, and its `state_dict` has them. Padded episodes pass whole: those are masked rows of which
    one ends in padding or all are done, or whose number is not that of the last batch.

    It takes TorchRL's arguments.
    """

    _buffer: Any

    @functools.wraps(envs.MultiStepTransform.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _check_options(self)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase | None:
        if self.parent is not None:
            raise ValueError(self.ENV_ERR)
        held = self._buffer
        if held is not None and held.shape[:-1] == tensordict.shape[:-1]:
            tensordict = torch.cat([held, tensordict], -1)
        elif self._are_episodes(tensordict):
            self._buffer = None
            return _in_rows([_look_ahead(x, self) for x in (held, tensordict) if x is not None])
        elif held is not None:
            raise ValueError(
                f"Each row of a batch must continue one of the last, but the size went from "
                f"{list(held.shape[:-1])} to {list(tensordict.shape[:-1])}. Give padded episodes "
                f"the mask {VALID}, or use MultiStep on each batch."
            )
        # A collector may write its next batch into the same tensors.
        self._buffer = tensordict[..., -self.n_steps :].clone()
        if tensordict.shape[-1] <= self.n_steps:
            return None
        return _look_ahead(tensordict, self)[..., : -self.n_steps]

    def _are_episodes(self, data: TensorDictBase) -> bool:
        """Whether rows that have a mask end in padding, all end, or continue no earlier ones."""
        if data.batch_dims < 2 or not any(key in data for key in (VALID, self.mask_key)):
            return False
        counts = any_within(_links(data, self)[()].counts, data.batch_dims)[..., -1]
        done = data.get(path("next", self.done_key)).select(data.batch_dims - 1, -1)
        return self._buffer is not None or bool(~counts.all() | done.all())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._buffer is not None:  # as plain containers, which `torch.load` takes by default
            destination[prefix + "held_back"] = list(self._buffer.shape), self._buffer.to_dict()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        held = state.pop(prefix + "held_back", None)
        self._buffer = None if held is None else TensorDict(held[1], held[0])
        super()._load_from_state_dict(state, prefix, *args)


def _in_rows(batches: list[TensorDictBase]) -> TensorDictBase:
    if len(batches) == 1:
        return batches[0]
    length = max(x.shape[-1] for x in batches)
    rows = [x.reshape(-1, x.shape[-1]) for x in batches]
    return torch.cat([pad(x, [0, 0, 0, length - x.shape[-1]]) for x in rows])


def _check_options(options: Any) -> None:
    if not 0 <= options.gamma <= 1:
        raise ValueError(f"`gamma` must be between 0 and 1, found {options.gamma}.")
    if isinstance(options.reward_keys, str):
        key = options.reward_keys
        raise TypeError(f"`reward_keys` must be a list of keys, found {key!r}. Pass [{key!r}].")


class _Links(NamedTuple):
    """For each step, or each step and agent: whether it counts, and a sum goes on after it."""

    counts: Tensor
    goes_on: Tensor


def _look_ahead(data: TensorDictBase, options: Any) -> TensorDictBase:
    check_time(data)
    done = require_tensor(data, key := path("next", options.done_key), "done_key")
    if len(key) == 2 and done.shape[data.batch_dims :].numel() > 1:
        return _with_agents_as_rows(data, done.squeeze(-1).shape, options)
    time, links = data.batch_dims - 1, _links(data, options)

    def sums(x: Tensor, link: _Links, gamma: float) -> Tensor:
        x = Mask(pad_right(link.counts, x.ndim)).clear(x)
        return n_step_sums(x, pad_right(link.goes_on, x.ndim), gamma, options.n_steps, time)

    out, lengths = data.copy(), {}
    now = torch.arange(data.shape[-1], device=links[()].counts.device)
    for group, link in links.items():  # the whole team comes first
        lengths[group] = sums(link.counts.long(), link, 1).clamp_min(1)
        last = pad_right(now, link.counts.ndim - time) + lengths[group] - 1
        out.set(key := path("next", group), _at_last_steps(data, key, last))

    for key in map(path, options.reward_keys):
        reward = require_tensor(data, path("next", key), "reward_keys")
        total = sums(widen(reward), links.get(key[:1], links[()]), options.gamma)
        out.set(path("next", key), total.to(reward.dtype) if reward.is_floating_point() else total)
        out.set(("next", "original_reward"), reward)
    steps = lengths.get(path(options.reward_keys[0])[:1], lengths[()])
    added = {"steps_to_next_obs": steps, "gamma": options.gamma**steps, "nonterminal": steps > 1}
    return out.update(added)


def _with_agents_as_rows(data: TensorDictBase, shape: torch.Size, options: Any) -> TensorDictBase:
    """For a `done` at the root that has the agents, which all other entries must then have too."""
    if shared := [leaf.key for leaf in leaves(data) if leaf.tensor.shape[: len(shape)] != shape]:
        raise ValueError(
            f"`done_key` has an entry for each agent, {tuple(shape)}, but {shared} have not. Put "
            "the agents' entries into a nested tensordict, such as 'agents'."
        )
    rows, time = data.copy(), data.batch_dims - 1
    rows.names, rows.batch_size = None, shape
    out = _look_ahead(rows.transpose(time, -1), options).transpose(time, -1).copy()
    out.batch_size = out.get("next").batch_size = data.shape
    return out.refine_names(*data.names)


def _links(data: TensorDictBase, options: Any) -> dict[Key, _Links]:
    """The team's under `()`, and then those of each group that has flags or a mask of its own."""
    done = require_tensor(data, path("next", options.done_key), "done_key")
    if (mask_key := path(options.mask_key or VALID)) not in _USUAL_MASKS:
        require_tensor(data, mask_key, "mask_key")
    masks = _groups(data, [VALID, mask_key])
    others = [options.done_keys] if isinstance(options.done_keys, str) else options.done_keys
    flags = _groups(data, [path("next", key) for key in (options.done_key, *others)])
    ids = data.get(TRAJECTORY, done.new_zeros(data.shape)).reshape(data.shape)

    def of(group: Key) -> _Links:
        valid: Any = Validity(torch.ones_like(ids, dtype=torch.bool), owners=Ownership())
        for key in (key for key, owner in masks.items() if owner in ((), group)):
            valid = valid.within_entry(data, key)
        going = valid.within(following(valid.keep, data.ndim - 1)).within(ids == following(ids))
        for key in (key for key, owner in flags.items() if owner in ((), group)):
            going = going.within_entry(data, key, invert=True)
        return _Links(pad_right(valid.keep, going.keep.ndim).expand_as(going.keep), going.keep)

    groups = {
        group: of(group) for group in dict.fromkeys([*masks.values(), *flags.values()]) if group
    }
    if not groups:
        return {(): of(())}
    team = [
        functools.reduce(operator.or_, [any_within(x, data.ndim) for x in each])
        for each in zip(*groups.values(), strict=True)
    ]
    return {(): _Links(*team), **groups}


def _groups(data: TensorDictBase, keys: list[Key]) -> dict[Key, Key]:
    """For each of `keys` that is there, its agents' tensordict, or `()` if the team shares it."""
    groups: dict[Key, Key] = {}
    for key in keys:
        if (entry := data.get(key, None)) is None:
            continue
        is_shared = entry.shape[data.batch_dims :].numel() == 1
        groups[key] = () if is_shared else key[key[0] == "next" : -1][:1]
        if not is_shared and not groups[key]:
            raise ValueError(
                f"{key} has shape {tuple(entry.shape)}, but needs one entry for each step of the "
                f"batch, {tuple(data.shape)}. Put one that is for each agent into a nested "
                "tensordict with the agents' other entries, such as 'agents'."
            )
    return groups


def _at_last_steps(data: TensorDictBase, key: Key, last: Tensor) -> TensorDictBase:
    outcome = data.get(key)
    shape = outcome.batch_size
    if len(shape) < last.ndim:  # the batch size omits the agents
        outcome = outcome.copy()
        outcome.batch_size = last.shape
    outcome = at_steps(outcome, last, data.batch_dims - 1)
    if outcome.batch_size != shape:
        outcome.batch_size = shape
    return outcome
