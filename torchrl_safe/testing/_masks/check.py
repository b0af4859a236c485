"""`check_masks`, and the symptoms that lie between a batch and its loss."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection, is_tensorclass, unravel_key
from torch import Tensor
from torchrl.objectives import DistributionalDQNLoss, default_value_kwargs
from torchrl.objectives.multiagent import QMixerLoss

from ...masking._entries import Key, listed
from ...masking._validity import any_within, pad_right
from .actions import action_findings
from .batch import Batch, FoundMask, Part, per, quoted
from .readers import Readers
from .report import Finding, MaskReport, finding
from .validity import validity_findings

_TRAINED_ON = re.compile(
    "^next/.*reward$|^(?!next/).*(action|advantage|value_target|log_prob|objective_weight)$"
)


def check_masks(batch: TensorDictBase, loss: Any = None) -> MaskReport:
    """Look in one batch for masks that are stale, inverted, a step off or never read.

    It runs no network, and changes neither argument. What it cannot judge is in the report.

    Args:
        batch: A rollout, padded episodes, slices, a replay sample or tokens. Steps in order show
            the most. Time is the dimension of that name, or else the last batch dimension.
        loss: A loss or an estimator, ours or TorchRL's, which tells what reads each mask. Without
            one, masks are known by their names, and are all taken to be read.
    """
    if not is_tensor_collection(batch):
        raise TypeError(
            f"`batch` must be a tensordict, found {type(batch).__name__}. For a dict of tensors, "
            "pass TensorDict(batch, batch_size=...)."
        )
    if loss is not None and (is_tensor_collection(loss) or not callable(loss)):
        raise TypeError(
            f"`loss` must be a loss, an estimator or None, found {type(loss).__name__}."
        )
    if min(batch.batch_size, default=0) < 1:  # a ragged dimension has size -1
        return MaskReport([], [f"Anything, as the batch size is {list(batch.shape)}."], [], {})
    data = batch.to_tensordict(retain_none=False) if is_tensorclass(batch) else batch
    with torch.device("cpu"):
        view = Batch(data, Readers(loss, data))
        symptoms = (missing, unread, validity_findings, action_findings, not_finite, settings)
        found = [each for symptom in symptoms for each in symptom(view) if each]
        table = [_row(view, mask) for mask in view.masks]
        return MaskReport(found, list(dict.fromkeys(view.unjudged)), table, _layers(view, found))


def missing(batch: Batch) -> Iterator[Finding]:
    for key in batch.readers.needed():
        if key not in batch.data.keys(True):
            text = (
                f"is missing at {{}}. {batch.readers.name} was told to read it. Correct the key, "
                "or keep the entry, in a replay buffer too."
            )
            yield finding(key, batch.steps, batch.steps.real, text, is_certain=True)


def unread(batch: Batch) -> Iterator[Finding]:
    """A mask that would remove some of what the loss counts, and turns that pass for lives."""
    readers = batch.readers
    if not readers.is_known:
        reason = "no loss was given" if readers.loss is None else f"{readers.name} does not say"
        batch.unjudged.append(f"Which masks are read: {reason}.")
        for mask in batch.masks_of("other"):
            if mask.key[-1] == "mask":
                batch.unjudged.append(f"Whether {quoted(mask.key)} is for actions. A loss tells.")
        return
    groups = readers.groups()
    own = [x for x in batch.masks if x.key[:1] in groups or batch.depths[x.key] == batch.ndim]
    for mask in own if groups else batch.masks:
        part = batch.part_of(mask.key)
        if mask.kind == "turns":
            text = (
                "is False at {}. Just one agent counts at each step, so it is a turn mask, and no "
                "validity mask. Give the loss what `own_turns` makes of each player's steps."
            )
            yield finding(mask.key, part, part.real & ~part.counts, text)
            return
        if cure := _cure_for_unread(batch, mask):
            counted = _counted_by_loss(part) if mask in part.masks else part.counts
            keep = per(mask.keep, part.ndim)
            # One that keeps none of what counts is another mask's inverse, or another player's.
            if (where := counted & ~keep.all(-1)).any() and (counted & keep.any(-1)).any():
                text = f"masks something at {{}}. {readers.name} does not read it. {cure}"
                yield finding(mask.key, part, where, text)


def _cure_for_unread(batch: Batch, mask: FoundMask) -> str | None:
    readers, key = batch.readers, quoted(mask.key)
    is_for_steps = mask.kind != "other" or mask.keep.ndim == batch.ndim
    if mask.kind == "actions" or not is_for_steps:
        is_context = re.search("attention|prompt", mask.key[-1])
        cure = "If it is for actions, make it the distribution's 'mask', or the `action_mask_key`."
        return cure if readers.actions and not (readers.of(mask.key) or is_context) else None
    if mask.key in readers.validity or (readers.of(mask.key) and mask.kind in ("tokens", "other")):
        return None
    named = listed(getattr(readers.loss, "loss_mask_key", None)) if readers.validity else []
    cure = f"pass loss_mask_key={[*named, unravel_key(mask.key)] if named else key}."
    return f"To have it read, {cure}" if readers.is_ours else f"Use torchrl_safe's, and {cure}"


def _counted_by_loss(part: Part) -> Tensor:
    batch, counted = part.batch, pad_right(part.batch.steps.real, part.ndim)
    for mask in batch.masks:
        if mask.key in batch.readers.validity:
            ndim = part.ndim if mask.keep.shape[: part.ndim] == part.real.shape else batch.ndim
            counted = counted & pad_right(any_within(mask.keep, ndim), part.ndim)
    return counted


def not_finite(batch: Batch) -> Iterator[Finding]:
    """One finding for all entries, since a NaN spreads from one to the next."""
    if "mask" not in batch.readers.keys and ("tokens", "full") in batch.entries:
        batch.unjudged.append("NaN, since the model's wrapper picks the tokens that count.")
        return
    states = [*batch.observations, *[("next", *key) for key in batch.observations]]
    results = [key for key in batch.entries if _TRAINED_ON.search("/".join(key))]
    broken = {}
    for key in states + results:
        if (x := batch.entries.get(key)) is None or not x.is_floating_point() or x.isfinite().all():
            continue
        part = batch.part_of(key)
        if key in results and part is batch.steps:  # MAPPO's advantage lies outside the group
            part = next(each for each in batch.parts if x.shape[: each.ndim] == each.counts.shape)
        where = part.counts & per(_unexcused(part, key, x), part.ndim).any(-1)
        if key[0] == "next" and key in states:
            where = where & ~part.terminated & (part.stays | part.done)
            if part is not batch.steps and getattr(batch.readers.estimator, "cooperative", None):
                where = where & ~part.following(part.real & ~part.counts)
        if where.any():
            broken[key] = part, where
    if broken:
        first, *others = broken
        text = (
            f"is NaN or infinite at {{}}{''.join(f'; so is {quoted(key)}' for key in others[:3])}. "
            "No mask covers that. Fix its source, or if it is padding or a dead agent's, the mask."
        )
        yield finding(first, *broken[first], text, is_certain=True)


def _unexcused(part: Part, key: Key, x: Tensor) -> Tensor:
    """A network may have a mask of its own, and a state with no legal action trains no policy."""
    batch, keeps = part.batch, []
    is_for_policy = batch.readers.is_greedy or re.search("^action$|log_prob|advantage", key[-1])
    for mask in () if part.unit == "token" else batch.masks_of("other", "actions"):
        later = batch.entries.get(("next", *mask.key)) if key[1:] in batch.observations else None
        keep = mask.keep if later is None else later != 0
        if mask.kind == "other":
            keeps.append(keep)
        elif is_for_policy:
            keeps += [keep.any(-1), any_within(keep, batch.ndim)]
    is_broken = ~x.isfinite()
    for keep in keeps:
        if x.shape[: keep.ndim] == keep.shape:
            is_broken = is_broken & pad_right(keep, x.ndim)
    return is_broken


def settings(batch: Batch) -> Iterator[Finding | None]:
    if batch.readers.bootstraps(batch.data):
        yield two_gammas(batch)
        yield uncredited(batch)


def two_gammas(batch: Batch) -> Finding | None:
    readers, steps = batch.readers, batch.entries.get(("steps_to_next_obs",))
    if steps is None:
        return None
    if isinstance(readers.loss, DistributionalDQNLoss):
        gamma = readers.loss.gamma
    elif readers.estimator is None:
        gamma = default_value_kwargs(readers.loss.default_value_estimator)["gamma"]
    else:
        gamma = getattr(readers.estimator, "gamma", torch.nan)
    gamma, stored = torch.as_tensor(gamma).cpu(), batch.entries.get(("gamma",))
    if (
        stored is None
        or stored.shape != steps.shape
        or stored.element_size() < 4
        or gamma.numel() > 1
    ):
        batch.unjudged.append("The discount of the n-step sums, which takes their 'gamma' entry.")
        return None
    used, part = stored ** (1 / steps), batch.part_of(("gamma",))
    if not (where := part.counts & per((used - gamma).abs() > 1e-5, part.ndim).all(-1)).any():
        return None
    text = (
        f"is not the loss's at {{}}. The n-step sums used {used[where].flatten()[0]:.6g}, but "
        f"{readers.name} uses {float(gamma):.6g}. Give MultiStep and the loss one gamma."
    )
    return finding(("gamma",), part, where, text, is_certain=True)


def uncredited(batch: Batch) -> Finding | None:
    """A mixer has one return for the team anyway."""
    readers, key = batch.readers, ("next", *batch.readers.key("reward"))
    is_set = getattr(readers.estimator, "cooperative", None) is not None
    if not readers.is_ours or is_set or isinstance(readers.loss, QMixerLoss):
        return None
    for mask in batch.masks_of("agents"):
        part = batch.part_of(mask.key)
        if mask.key not in readers.validity or key not in batch.entries or not part.deaths.any():
            continue
        alive = per(part.counts, batch.ndim)
        reward = per(batch.entries[key], batch.ndim).float()
        if reward.shape[-1] not in (1, alive.shape[-1]):
            continue
        low = reward.where(alive, torch.inf).amin(-1)
        high, several = reward.where(alive, -torch.inf).amax(-1), alive.sum(-1) > 1
        # A bonus for staying alive is equal too, but constant.
        is_equal = (low == high)[several].all() and (high[several].diff() != 0).sum() >= 3
        where = alive.any(-1) & ~alive.all(-1) & (high != 0)
        if (reward.shape[-1] == 1 or is_equal) and where.any():
            text = (
                "is shared, and goes on after a death at {}. Nobody is credited for a sacrifice, "
                "as `cooperative` is not set. Pass cooperative=True to the estimator if the agents "
                "share one return, and False if each has its own."
            )
            return finding(key, batch.steps, where, text)
    return None


def _row(batch: Batch, mask: FoundMask) -> tuple[str, str, str, str]:
    part = batch.part_of(mask.key)
    among = part.counts if mask.kind in ("actions", "other") else part.real
    kept = per(mask.keep, part.ndim)[among]
    reader = batch.readers.of(mask.key) or ("nothing" if batch.readers.is_known else "unknown")
    return quoted(mask.key), mask.kind, f"{kept.sum() / max(kept.numel(), 1):.1%}", reader


def _layers(batch: Batch, findings: list[Finding]) -> dict[str, Tensor]:
    """What the picture shows. For tokens, its columns are those."""
    base = next((part for part in batch.parts if part.unit == "token"), batch.steps)
    teams = [part for part in batch.parts if part.masks and part.masks[0].kind == "agents"]
    marks = {
        "counts": [base.counts],
        "some agents masked": [team.real & ~team.counts for team in teams],
        "episode's end": [base.counts & base.done],
        "death": [team.deaths for team in teams],
        "finding": [each.where for each in findings if each.where is not None],
    }
    layers = {}
    for name, parts in marks.items():
        layer = torch.zeros_like(base.counts)
        for x in parts:
            layer = layer | pad_right(any_within(x, base.ndim), base.ndim)
        layer = layer & base.counts if name == "some agents masked" else layer
        layer = layer.movedim(batch.time if base is batch.steps else -1, -1)
        layers[name] = layer.reshape(-1, layer.shape[-1])
    return layers
