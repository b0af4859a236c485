"""Preparing a batch for a term: skipping rows, and making them safe for code that ignores masks.

The prepared batch holds all that the call knows, as entries, and preparing it again changes
nothing. So a term may hand it, or anything that it makes from it, to another.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensordict import TensorDictBase, is_tensorclass
from torch import Tensor
from torchrl.modules import recurrent_mode

from ._entries import Key, leaves, path, stacked
from ._inputs import Network, bound_keys, filled, in_keys, next_inputs
from ._memory import restart, restart_next, runs_along_time
from ._reading import FOLLOWING, MARKS, NOTE, PREPARED, SEAMS, SKIPPED, Reading
from ._rows import Rows
from ._rules import Owner
from ._validity import Validity, any_within, either, fit, pad_right


def prepared(
    module: Owner, batch: Reading, rows: Rows, networks: Sequence[Network]
) -> TensorDictBase:
    """What a term of `module` gets of the batch: a shallow copy of `rows`, made safe."""
    rules, data = module._mask_rules, stacked(batch.data).copy()
    has_memory = data.get("is_init", None) is not None and (
        bool(recurrent_mode()) if rules.function else runs_along_time(networks)
    )
    if has_memory and (data.batch_dims == 1 or not rows.is_skipped):
        restart(data, batch, networks)
    if batch.valid.is_per_agent(data) and batch.at_following_step is not None:
        _note(data, FOLLOWING, batch.at_following_step)
    if batch.valid.keep is not None:
        _note(data, PREPARED, any_within(batch.valid.spread_over(data), data.batch_dims))
    batch = batch.on(data)
    if rows.is_skipped:
        batch = _skipped(module, batch, rows, networks)
        if has_memory:  # now at the seams too
            restart(batch.data, batch, networks)
    elif rows.keep is None:
        batch = batch.within(batch.valid.keeping(None))
    if rules.is_foreign:
        batch = _made_safe(batch, networks, rules.bootstraps, has_memory, _clamps_indices(module))
    if rules.is_foreign or rows.index is not None:
        mark_ends(batch.data, batch, batch.gaps)
    if rules.is_foreign:
        module._hand_over_mask(batch, rows.is_empty)
    return batch.data


def with_plain_flags(data: TensorDictBase, batch: Reading) -> TensorDictBase:
    """`data`, whose flags are now the booleans that TorchRL needs, with a `terminated` among them.

    An agent that has left is terminated there, if the flag has a place for it.
    """
    for name in ("done", "terminated", "truncated"):
        for key in dict.fromkeys([("next", name), batch.key(name)]):
            if (entry := data.get(key, None)) is not None:
                flag = batch.valid.as_flag(entry, key)
                data = data if flag is entry else data.set(key, flag)
    like = data.get(batch.key("terminated"), data.get(batch.key("done"), None))
    has_left = like is not None and not batch.is_team and batch.staying is not batch.valid
    if like is not None and (has_left or data.get(batch.key("terminated"), None) is None):
        ended = batch.valid.clear(~batch.bootstraps.spread_over(data))
        if not has_left or like.shape[: ended.ndim] != ended.shape:
            ended = batch.terminated
        data.set(batch.key("terminated"), pad_right(ended, like.ndim).expand_as(like))
    return data


def mark_ends(data: TensorDictBase, batch: Reading, ends: Tensor | None) -> None:
    """Mark `ends` as `done` and `truncated` in `data`, for code that knows only those flags.

    A note says where, so that our own reader still finds the flags as they were.
    """
    key = batch.key("done")
    if ends is None or (entry := data.get(key, None)) is None:
        return
    with_plain_flags(data, batch)
    done = pad_right(batch.done, entry.ndim)
    marks = ~(pad_right(fit(~ends, entry.shape), entry.ndim) | done)
    _note(data.set(key, done | marks), MARKS + "/".join(key), marks)
    if (truncated := data.get(batch.key("truncated"), None)) is not None:
        data.set(batch.key("truncated"), truncated | marks)


def _skipped(module: Owner, batch: Reading, rows: Rows, networks: Sequence[Network]) -> Reading:
    """The reading of a flat batch of those rows, which notes its seams."""
    data, valid = batch.data, batch.valid
    if rows.keep is None and not module._mask_rules.is_users:
        # The masks are all True now, and would only be applied again.
        data = data.exclude(*set(batch.masks).difference(map(path, in_keys(networks))))
    flat = rows.take(data)
    fill = "copy" if rows.is_empty else "zeros"
    found = batch.on(flat, Validity(rows.keep, None, valid.group, fill, valid.owners))
    found.steps, found.seams = Validity(), flat.get(SEAMS, None)
    if rows.seams is not None:
        found.seams = either(rows.seams, found.seams)
        _note(flat, SEAMS, found.seams)
    if (is_prepared := flat.get(PREPARED, None)) is not None:
        _note(flat, SKIPPED, is_prepared)
    return found


def _note(data: TensorDictBase, name: str, value: Tensor) -> None:
    """A tensorclass has no room for one. Our estimators then go by the marks in its flags."""
    if not is_tensorclass(data):
        data.set(name, value)


def _made_safe(
    batch: Reading, networks: Sequence[Network], bootstraps: bool, has_memory: bool, clamps: bool
) -> Reading:
    """The reading of a copy with every masked row filled, and with harmless terminal states."""
    data, valid = batch.data, batch.valid
    ends = [batch.key("done"), batch.key("terminated")]
    if valid.keep is not None:
        names = [name for name in data.keys() if not name.startswith(NOTE)]  # noqa: SIM118
        starts = data.select("is_init") if has_memory else {}
        flags = [*batch.masks, *ends, batch.key("truncated")]
        data = filled(data, valid, names, networks, flags).update(starts)
        batch = batch.on(data)
    if any(data.get(key, None) is not None for key in ends):
        with_plain_flags(data, batch)
        if bootstraps:
            _lend_bounds(batch, networks)
            later = next_inputs(batch, *networks, also=_float_states(batch), clamp_indices=clamps)
            data.set("next", later)
    if has_memory and not networks and data.get("next", None) is not None:
        restart_next(data.get("next"), batch, networks)
    return batch


def _clamps_indices(module: Owner) -> bool:
    """Without an estimator, a terminal state's integers may be there to be read."""
    names = ("default_value_estimator", "_value_estimator")
    return any(getattr(module, name, None) is not None for name in names)


def _lend_bounds(batch: Reading, networks: Sequence[Network]) -> None:
    """Where a terminal state has no bounds for its action, zeros would be none either."""
    for key in bound_keys(networks):
        if (x := batch.data.get(path("next", key), None)) is not None:
            lent = x.where(x.isfinite(), batch.data.get(key))
            batch.data.set(path("next", key), batch.bootstraps.clear(x, lent))


def _float_states(batch: Reading) -> list[Key]:
    """The floats that both steps have. A network that is no tensordict module may read any."""
    data, rewards = batch.data, ("reward", batch.key("reward")[-1])
    later = [leaf.key for leaf in leaves(data.get("next")) if leaf.tensor.is_floating_point()]
    return [leaf.key for leaf in leaves(data, later) if leaf.key[-1] not in rewards]
