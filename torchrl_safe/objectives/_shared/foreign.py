"""The promise for code that knows nothing of masks: safe data in, and clean results out."""

from __future__ import annotations

from collections import namedtuple
from dataclasses import replace
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from tensordict.utils import NestedKey
from torch import Tensor, nn
from torchrl.modules import recurrent_mode
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from ...data._containers import each_tensor
from ...data._entries import leaves
from ...data._keys import path
from ...data._recurrence import restart_next, run_along_time, under_vmap
from ...data._selection import Selection
from ...data._validity import Validity
from ...functional._distributed import is_pooled, watching_ranks
from ...functional._graph import keep_zero_gradients_zero
from ...functional._mask import Mask
from .policy import samplers
from .pooling import check_poolable, pooled
from .rows import Call

# The entries that a loss combines with each agent's term. No network decides whose they are.
_OF_THE_TERMS = ["action", "reward", "done", "terminated", "priority_weight"]
_OF_THE_TERMS += ["advantage", "value_target", "value"]
_Keys = namedtuple("_Keys", _OF_THE_TERMS)  # type: ignore[misc]


def prepared(
    module: Any, networks: list[Any], data: TensorDictBase, rows: Selection, time_dim: int
) -> tuple[TensorDictBase, Validity]:
    """What a term gets of `data`, which is a copy of its batch, and what counts in that."""
    rules, given = module._mask_rules, getattr(module, "tensor_keys", None)
    keys = _Keys(*[getattr(given, name, name) for name in _OF_THE_TERMS])
    inputs = rows.take_steps(data, lambda: bool(rules.function) or run_along_time(networks))
    valid = rows.valid
    if rules.is_foreign:
        valid = _with_terms_for_each_agent(valid, inputs, keys)
        inputs = _filled(module, networks, inputs, valid, keys)
    if rules.is_foreign or (valid.seams is not None and isinstance(module, LossModule)):
        valid.truncated_at_gaps(inputs, keys, time_dim)
    if rules.function and recurrent_mode() and inputs.get("next", None) is not None:
        valid.restart_after_truncations(inputs)
        restart_next(inputs.get("next"), inputs)
    if rules.is_foreign:
        module._hand_over_mask(inputs, valid, rows.is_empty)
    return inputs, valid


def results(module: Any, networks: list[Any], call: Call, rows: Selection, is_inner: bool) -> Any:
    """What the call gives: zeros if nothing counts, and under a `group` that of all the ranks."""
    rules, valid = module._mask_rules, rows.valid
    statistics = [(x, x.clone()) for x in module.buffers()] if rows.is_empty else []
    with watching_ranks(stands_in=rows.is_empty) as rank:
        out = under_vmap(networks, call.run) if rules.is_foreign else call.run()
    # They must not learn from stand-ins, but may from other ranks. An expanded one is read-only.
    for buffer, values in statistics:
        if not (rank.has_pooled or buffer.equal(values)):
            buffer.data.copy_(values)
    if not rules.is_foreign:
        return out
    if valid.group is not None:
        check_poolable(module, networks, out, call.data.numel(), is_inner)

    found: list[Tensor] = []

    def cleared(x: Tensor, _: Any) -> Tensor:
        assert valid.keep is not None
        found.append(x)
        return x if rank.has_pooled and is_pooled(x) else Mask(valid.keep.any()).clear(x)

    if valid.keep is not None and out is not call.data:
        out = each_tensor(cleared, out)
    if rows.is_empty:  # the backward pass still runs, since other ranks may wait for it
        keep_zero_gradients_zero(found)
    if valid.group is None or rules.pools:
        return out
    with watching_ranks(stands_in=False):  # whatever the rows of a call around this one are
        return pooled(module, out, call.data, module._validity(call.data))


def networks_within(module: nn.Module) -> list[TensorDictModuleBase]:
    """The outermost ones. An estimator's is no child, nor is one that has `<name>_params`."""
    parts: list[Any] = [module.value_network] if isinstance(module, ValueEstimatorBase) else []
    for name, child in module._modules.items():
        if not isinstance(child, TensorDictBase):
            parts.append(child)
        elif not name.startswith("target_"):
            parts.append(getattr(module, name.removesuffix("_params"), None))
    found = []
    for part in parts:
        is_holder = isinstance(part, LossModule | ValueEstimatorBase)
        if isinstance(part, TensorDictModuleBase) and not is_holder:
            found.append(part)
        elif isinstance(part, nn.Module) and not isinstance(part, TensorDictBase):
            found += networks_within(part)
    return found


def _filled(
    module: Any, networks: list[Any], data: TensorDictBase, valid: Validity, keys: Any
) -> TensorDictBase:
    """A copy with every masked row filled, and with harmless terminal states."""
    ends = [path("next", keys.done), path("next", keys.terminated)]
    inputs = valid.inputs(data, *networks, keys=list(data.keys()))
    if valid.fill == "copy":  # a copied row must not come to count, nor to end an episode
        inputs = replace(valid, fill="zeros").inputs(inputs, keys=module._mask_keys(data) + ends)
    if all(inputs.get(key, None) is None for key in ends):
        return inputs
    inputs = valid.with_boolean_ends(inputs, keys)
    if not module._mask_rules.bootstraps:
        return inputs
    _lend_bounds(inputs, valid, keys, networks)
    estimators = [getattr(module, x, None) for x in ("default_value_estimator", "_value_estimator")]
    options = {"clamp_indices": any(x is not None for x in estimators)}
    states = _float_states(inputs, keys.reward)
    return inputs.set("next", valid.next_inputs(inputs, keys, *networks, also=states, **options))


def _lend_bounds(data: TensorDictBase, valid: Validity, keys: Any, networks: list[Any]) -> None:
    """Where a terminal state has no bounds for its action, zeros would be none either."""
    for sampler in (sampler for network in networks for sampler in samplers(network)):
        for name, key in zip(sampler.dist_keys, sampler.in_keys, strict=True):
            if name in ("low", "high") and (x := data.get(path("next", key), None)) is not None:
                lent = x.where(x.isfinite(), data.get(key))
                data.set(path("next", key), valid.continuing(data, keys).clear(x, lent))


def _with_terms_for_each_agent(valid: Validity, data: TensorDictBase, keys: Any) -> Validity:
    if valid.keep is None or valid.keep.ndim <= data.batch_dims:
        return valid
    named = [key for key in keys if isinstance(key, str | tuple)]
    found = leaves(data, named) + leaves(data, [path("next", key) for key in named])
    own = [leaf.key for leaf in found if leaf.lines_up_with(valid.keep)]
    return replace(valid, owners=valid.owners.also_per_agent(own))


def _float_states(data: TensorDictBase, reward_key: NestedKey) -> list[NestedKey]:
    """The floats that both steps have. A network that is no tensordict module may read any."""
    later = [leaf.key for leaf in leaves(data.get("next")) if leaf.tensor.is_floating_point()]
    rewards = ("reward", path(reward_key)[-1])
    return [leaf.key for leaf in leaves(data, later) if leaf.key[-1] not in rewards]
