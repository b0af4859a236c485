"""`check_masks`, and the symptoms that lie between a batch and its loss."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial

import torch
from tensordict import TensorDictBase, is_tensor_collection, is_tensorclass, unravel_key
from torch import Tensor

from ...masking._entries import Key, listed
from ...masking._validity import any_within, pad_right
from .actions import action_findings
from .batch import FoundMask, by_row, count, per, quoted
from .episodes import episode_findings
from .parts import Part, View
from .readers import Readers
from .report import Finding, MaskReport
from .validity import validity_findings

_REFUSALS = (KeyError, RuntimeError, TypeError, ValueError)
_TRAINED_ON = re.compile(
    "^next/.*reward$|^(?!next/).*(action|advantage|value_target|log_prob|objective_weight)$"
)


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
        raise TypeError(
            f"`batch` must be a tensordict, found {type(batch).__name__}. For a dict of tensors, "
            "pass TensorDict(batch, batch_size=...)."
        )
    if loss is not None and (is_tensor_collection(loss) or not callable(loss)):
        raise TypeError(
            f"`loss` must be a loss, an estimator or None, found {type(loss).__name__}."
        )
    if min(batch.batch_size, default=0) < 1:  # a ragged dimension has size -1
        return MaskReport.of([], {f"a batch of size {list(batch.shape)}": ["rows of steps"]})
    data = batch.to_tensordict(retain_none=False) if is_tensorclass(batch) else batch
    with torch.device("cpu"):
        view = View(data, Readers(loss, data))
        if refused := missing(view) or refusal(view, view.read):
            return MaskReport.of(
                refused, {"what the masks hold": ["a batch that the loss can read"]}
            )
        symptoms = (unread, validity_findings, action_findings, episode_findings, not_finite)
        found = [each for symptom in symptoms for each in symptom(view) if each]
        found = found or refusal(view, partial(view.readers.read, view.whole))
        table = [_row(view, mask) for mask in view.masks]
        return MaskReport.of(found, view.checks, table, _layers(view, found))


def missing(view: View) -> list[Finding]:
    text = (
        f"is missing, though {view.readers.name} was told to read it. Correct the key, or keep the "
        "entry, in a replay buffer too."
    )
    keys = [key for key in view.readers.needed(view.data) if key not in view.data.keys(True)]
    return [Finding(unravel_key(key), True, f"{quoted(key)} {text}") for key in keys]


def refusal(view: View, read: Callable[[], object]) -> list[Finding]:
    """What the reader says of a batch that it refuses. A mask below 0 is the one at fault."""
    try:
        read()
    except _REFUSALS as error:
        keys = [mask.key for mask in view.masks_of("agents", "tokens", "padding")]
        key = max(keys, key=lambda key: bool(view.entries[key].min() < 0), default=("next", "done"))
        return [Finding(unravel_key(key), True, f"{quoted(key)} is refused by a loss. {error}")]
    return []


def unread(view: View) -> Iterator[Finding]:
    """A mask that would remove some of what the loss counts, and turns that pass for lives."""
    readers = view.readers
    need = "a loss" if readers.loss is None else "a loss of ours or TorchRL's"
    if not view.can_tell("whether each mask is read", {need: readers.is_known}):
        return
    for mask in view.masks:
        if (part := view.part_of(mask.key)) not in view.parts:
            continue
        if mask.kind == "turns" and (mask.key in readers.validity or mask.key[-1] != "turn"):
            cause = "it is a turn mask, and no validity mask. Pass each player's `own_turns`."
            yield part.finding(
                mask.key, part.real & ~mask.keep, "keeps one agent at a time, and drops {}", cause
            )
            return
        if mask.kind != "turns" and (cure := _cure_for_unread(view, mask)):
            by_loss = part.spread(view.by_loss.valid.spread_over(view.by_loss.data))
            counted, keep = (
                by_loss if mask in part.masks else part.counts,
                per(mask.keep, part.ndim),
            )
            # One that keeps none of what counts is another mask's inverse, or another player's.
            if (where := counted & ~keep.all(-1)).any() and (counted & keep.any(-1)).any():
                symptom = f"masks something at {{}}, and {readers.name} does not read it"
                yield part.finding(mask.key, where, symptom, f"a wrong or missing key. {cure}")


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


def not_finite(view: View) -> Iterator[Finding]:
    """One finding for all entries, since a NaN spreads from one to the next."""
    is_picked = "mask" not in view.readers.keys and ("tokens", "full") in view.entries
    if not view.can_tell("whether a NaN counts", {"a mask for the tokens": not is_picked}):
        return
    states = [*view.observations, *[("next", *key) for key in view.observations]]
    results = [key for key in view.entries if _TRAINED_ON.search("/".join(key))]
    broken = {}
    for key in states + results:
        x = view.entries.get(key)
        if x is None or not x.is_floating_point() or torch.stack(x.aminmax()).isfinite().all():
            continue
        if (part := view.part_of(key)) not in view.parts:
            continue
        if key in results and part is view.steps:  # MAPPO's advantage lies outside the group
            part = next(each for each in view.parts if x.shape[: each.ndim] == each.shape)
        among = part.bootstraps if key[0] == "next" and key in states else part.counts
        if (where := among & by_row(_is_broken, part.ndim, x, *_excuses(part, key, x))).any():
            broken[key] = part, where
    for key, (part, where) in list(broken.items())[:1]:
        others = "".join(f"; so is {quoted(other)}" for other in list(broken)[1:4])
        cause = "a bug in the data. If it is padding, or a dead agent's, mask it."
        yield part.finding(key, where, f"is NaN or infinite at {{}}{others}", cause, True)


def _is_broken(x: Tensor, *keeps: Tensor) -> Tensor:
    is_broken = ~x.isfinite()
    for keep in keeps:
        is_broken = is_broken & pad_right(keep, x.ndim)
    return per(is_broken, 1).any(-1)


def _excuses(part: Part, key: Key, x: Tensor) -> list[Tensor]:
    """A network may have a mask of its own, and a state with no legal action trains no policy."""
    view, keeps = part.view, []
    is_for_policy = view.readers.is_greedy or re.search("^action$|log_prob|advantage", key[-1])
    for mask in () if part.unit == "token" else view.masks_of("other", "actions"):
        later = part.later(mask) if key[1:] in view.observations else None
        keep = mask.keep if later is None else later.bool()
        if mask.kind == "other":
            keeps.append(keep)
        elif is_for_policy:
            keeps += [keep.any(-1), any_within(keep, view.ndim)]
    fitting = [keep for keep in keeps if x.shape[: keep.ndim] == keep.shape]
    return [keep if keep.ndim > part.ndim else part.spread(keep) for keep in fitting]


def _row(view: View, mask: FoundMask) -> tuple[str, str, str, str]:
    part = view.part_of(mask.key)
    among = part.counts if mask.kind in ("actions", "other") else part.real
    if mask.kind == "actions" and part.turns is not None:
        among = among & part.turns.keep
    elif mask.kind == "padding":
        among = torch.ones_like(among)
    keep = per(mask.keep, part.ndim)
    share = count(keep & among[..., None]) / max(count(among) * keep.shape[-1], 1)
    reader = view.readers.of(mask.key) or ("nothing" if view.readers.is_known else "unknown")
    return quoted(mask.key), mask.kind, f"{share:.1%}", reader


def _layers(view: View, findings: list[Finding]) -> dict[str, Tensor]:
    """What the picture shows. For tokens, its columns are those."""
    base = next((part for part in view.parts if part.unit == "token"), view.steps)
    teams = [part for part in view.parts if part.unit == "position" and part.masks]
    marks = {
        "counts": [base.counts],
        "some agents masked": [x.real & ~x.counts & x.spread(view.steps.counts) for x in teams],
        "episode's end": [base.counts & base.done],
        "death": [x.counts & ~x.bootstraps & ~x.spread(view.steps.done) for x in teams],
        "finding": [each.where for each in findings if each.where is not None],
    }
    layers = {}
    for name, flags in marks.items():
        layer = torch.zeros(base.shape, dtype=torch.bool)
        for flag in flags:
            layer |= base.spread(flag)
        layer = layer.movedim(view.time if base is view.steps else -1, -1)
        layers[name] = layer.reshape(-1, layer.shape[-1])
    return layers
