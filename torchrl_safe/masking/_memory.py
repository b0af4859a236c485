"""Recurrent networks: telling them, through `"is_init"`, where each sequence starts.

There a module that runs along time takes up the state that is stored with the step.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from ..functional._checks import assert_async
from ._entries import Key, leaves, path
from ._reading import Reading
from ._time import previous
from ._validity import any_within, both, either

_KEEPS_ITS_STATE = (
    "An agent comes back, and would keep the state of its last life: a recurrent module here needs "
    "one 'is_init' for the team. Import each from torchrl_safe, keep its state in the agents' "
    "group, and run any other team's before the loss."
)


def is_recurrent(networks: Iterable[nn.Module | None]) -> bool:
    """Whether any has a recurrent layer, which `vmap` cannot run."""
    return any(isinstance(x, nn.RNNBase) or hasattr(x, "recurrent_mode") for x in _parts(networks))


def runs_along_time(networks: Iterable[nn.Module | None]) -> bool:
    """Only a sequence module says so. To another network, rows may be unrelated steps."""
    return bool(_sequence_modules(networks))


def state_keys(networks: Iterable[nn.Module | None]) -> list[Key]:
    """The states that their sequence modules read, and write under "next"."""
    written = [path(key) for x in _sequence_modules(networks) for key in getattr(x, "out_keys", ())]
    return list(dict.fromkeys(key[1:] for key in written if key[0] == "next"))


def restart(now: TensorDictBase, batch: Reading, networks: Sequence[nn.Module]) -> None:
    """Set `"is_init"` in the current states, after each end of a return and each gap."""
    now.set("is_init", _in_shape(_starts(batch, networks), batch.data.get("is_init"), batch))


def restart_next(later: TensorDictBase, batch: Reading, networks: Sequence[nn.Module]) -> None:
    """Start the sequences of next states where those of the current ones start.

    N-step transitions also skip or repeat next states wherever their number of steps changes.
    """
    jumps = None
    if batch.lengths is not None and batch.data.batch_dims:
        lengths = batch.valid.clear(batch.lengths)
        changes = lengths != previous(lengths, batch.data.batch_dims - 1)
        jumps = any_within(changes, batch.data.batch_dims)
    own = batch.flag(("next", "is_init"))
    starts = either(_starts(batch, networks), jumps, own if own is None else batch.valid.clear(own))
    if batch.taking_over is not None and starts.ndim > batch.data.batch_dims:
        starts = either(starts, batch.taking_over)
    later.set("is_init", _in_shape(starts, batch.data.get("is_init"), batch))


def stored_next(data: TensorDictBase, network: nn.Module) -> TensorDictBase | dict[str, Tensor]:
    """What to put back into `data` once `network` has run on it.

    Along time, a recurrent module blanks the next states of all steps but a sequence's last. The
    pass over the next states needs that of the first.
    """
    is_at_risk = all(data.get(key, None) is not None for key in ("is_init", "next"))
    return data.select("next").copy() if is_at_risk and runs_along_time([network]) else {}


def _starts(batch: Reading, networks: Sequence[nn.Module]) -> Tensor:
    """`[*batch]`, or `[*batch, agents]` if single agents start again."""
    data, valid, time = batch.data, batch.valid, batch.data.batch_dims - 1
    is_init = batch.flag(("is_init",))
    assert is_init is not None
    stored = valid.clear(is_init)  # a copied flag would start a sequence at each masked step
    if time < 0:
        return stored
    if batch.time_dim != time:
        raise ValueError(
            f"A recurrent module runs along the last batch dimension, but `time_dim` is "
            f"{batch.time_dim} in a batch of size {list(data.shape)}. Transpose the batch."
        )
    ends = either(batch.team_ends, _are_strangers(batch, networks))
    starts = either(stored, valid.of_steps(data).clear(previous(ends, time)))
    modules = _sequence_modules(networks)
    if not valid.is_per_agent(data) or not any(map(_is_ours, modules)):
        return starts
    comes_back = valid.clear(previous(batch.ends, time))
    if all(_is_ours(x) and not _is_another_teams(x, batch) for x in modules):
        return either(starts, comes_back)
    assert_async(~both(comes_back, ~starts), _KEEPS_ITS_STATE)
    return starts


def _are_strangers(batch: Reading, networks: Sequence[nn.Module]) -> Tensor | None:
    """In a shuffled batch, the stored next state is not the following row's."""
    data = batch.data
    if not batch.may_be_shuffled or batch.is_prepared or batch.lengths is not None:
        return None
    keys = [
        key
        for key in state_keys(networks)
        if all(data.get(each, None) is not None for each in (key, ("next", *key)))
    ]
    if not keys:
        return None
    # Along time a module writes zeros for most next states, and those say nothing.
    later = leaves(data.get("next"), keys)[0]
    is_stored = later.tensor.abs() > 0
    if batch.valid.keep is not None:
        is_stored = both(is_stored, batch.valid.keep_for_leaf(later, 1))
    return any_within(is_stored, 1) & ~batch.meets(keys)


def _in_shape(starts: Tensor, stored: Tensor, batch: Reading) -> Tensor:
    """With TorchRL's trailing dimension, unless the stored flags are the team's and lack it."""
    return starts if stored.ndim == starts.ndim == batch.data.batch_dims else starts.unsqueeze(-1)


def _is_another_teams(module: TensorDictModuleBase, batch: Reading) -> bool:
    """Whether its input or its states have several rows in a step, none of them an agent's."""
    data, valid = batch.data, batch.valid
    found = [(x, 1) for x in leaves(data, module.in_keys[:1])]
    found += [(x, 2) for x in leaves(data, module._state_keys)]
    teams = [x for x, own_dims in found if x.tensor.ndim > data.batch_dims + own_dims]
    alive = valid.spread_over(data)
    return bool(teams) and not any(valid.owners.is_per_agent(x, alive) for x in teams)


def _sequence_modules(networks: Iterable[nn.Module | None]) -> list[nn.Module]:
    return [x for x in _parts(networks) if getattr(x, "recurrent_mode", False)]


def _parts(networks: Iterable[nn.Module | None]) -> list[nn.Module]:
    return [part for network in networks if network is not None for part in network.modules()]


def _is_ours(module: nn.Module) -> bool:
    return hasattr(module, "_state_keys")
