"""What a network gets: its entries of the batch, with a stand-in for whatever it must not see."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import TypeAlias

import torch
from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from tensordict.utils import NestedKey
from torch import Tensor, nn

from ..functional._mask import Mask
from ._entries import Key, Leaf, leaves, require
from ._memory import restart, restart_next, runs_along_time
from ._reading import Reading
from ._validity import Validity, any_within, fit, pad_right

Network: TypeAlias = TensorDictModuleBase


def inputs(batch: Reading, *networks: Network) -> TensorDictBase:
    """A shallow copy of the batch, in which what `networks` read is filled where masked.

    A recurrent network among them starts again wherever a return ends.
    """
    now = filled(batch.data, batch.valid, in_keys(networks), networks, batch.masks)
    if now.get("is_init", None) is not None and runs_along_time(networks):
        restart(now, batch, networks)
    return now


def next_inputs(
    batch: Reading,
    *networks: Network,
    source: TensorDictBase | None = None,
    clamp_indices: bool = True,
    also: Iterable[NestedKey] = (),
) -> TensorDictBase:
    """`inputs` for the next state, in which neither the departed nor a terminal state do harm.

    A terminal state is real data, which a network that mixes rows may need. So it loses only its
    NaN and ±inf, and any index beyond those of the other states.

    Args:
        batch: The transitions.
        networks: What will read the result.
        source: Whose "next" to start from, if a network may have written into it.
        clamp_indices: Whether a terminal state's integers are brought into range.
        also: Further entries that are made finite in a terminal state.
    """
    data, keys = batch.data, in_keys(networks)
    later = require(data if source is None else source, "next", "next", "Pass whole transitions.")
    going_on = batch.bootstraps
    is_absent_when_terminated = going_on.is_per_agent(data) and batch.is_team
    there = going_on if is_absent_when_terminated else batch.staying
    later = filled(later, there, keys, networks, batch.masks)
    if data.get("is_init", None) is not None and runs_along_time(networks):
        restart_next(later, batch, networks)
    for leaf in leaves(later, [*keys, *also]):
        x = leaf.tensor
        if x.is_floating_point():
            change = partial(made_finite, fill=going_on.fill)
        elif clamp_indices and x.dtype not in (torch.bool, torch.uint8):
            change = partial(_made_in_range, known=_counterpart(leaf, batch))
        else:
            continue
        leaf.replace(by_row(change, x, going_on.keep_for_leaf(leaf, data.batch_dims)))
    return later


def filled(
    data: TensorDictBase,
    valid: Validity,
    keys: Iterable[NestedKey],
    networks: Iterable[Network] = (),
    flags: Container[Key] = (),
) -> TensorDictBase:
    """A shallow copy of `data`, with the fill in the masked rows of the entries at `keys`.

    The bounds of an action that `networks` draw are always copied, since 0 to 0 is no range.
    Those in `flags` never are: a copied row must not come to count, nor to end an episode.
    """
    data = data.copy()
    if valid.keep is None:
        return data
    bounds = [x.key for x in leaves(data, bound_keys(networks))] if valid.fill == "zeros" else []
    for leaf in leaves(data, keys):
        fill = "copy" if leaf.key in bounds else "zeros" if leaf.key in flags else valid.fill
        keep = valid.keep_for_leaf(leaf, data.batch_dims)
        leaf.replace(by_row(partial(replaced, fill=fill), leaf.tensor, keep))
    return data


def make_finite(data: TensorDictBase, valid: Validity, keys: Iterable[NestedKey]) -> None:
    """Replace NaN and ±inf, and nothing else, in the masked rows of the entries at `keys`."""
    for leaf in leaves(data, keys) if valid.keep is not None else ():
        if leaf.tensor.is_floating_point():
            keep = valid.keep_for_leaf(leaf, data.batch_dims)
            leaf.replace(by_row(partial(made_finite, fill=valid.fill), leaf.tensor, keep))


def in_keys(networks: Iterable[Network | None]) -> list[NestedKey]:
    """All that they read."""
    return [key for network in networks if network is not None for key in network.in_keys]


def layers(networks: Iterable[nn.Module | None]) -> list[nn.Module]:
    """They and every module within them. `Module.modules` takes thrice as long to name each."""
    found = [network for network in networks if network is not None]
    for module in found:
        found += [child for child in module._modules.values() if child is not None]
    return found


def samplers(actor: nn.Module) -> list[ProbabilisticTensorDictModule]:
    """The modules of `actor` that build a distribution, in the order in which they run."""
    return [part for part in actor.modules() if isinstance(part, ProbabilisticTensorDictModule)]


def bound_keys(networks: Iterable[Network]) -> list[NestedKey]:
    """The entries that `networks` take as the lowest and the highest action."""
    return [
        key
        for part in layers(networks)
        if isinstance(part, ProbabilisticTensorDictModule)
        for name, key in zip(part.dist_keys, part.in_keys, strict=True)
        if name in ("low", "high")
    ]


def by_row(change: Callable[[Tensor, Tensor], Tensor], x: Tensor, keep: Tensor) -> Tensor:
    """`change(x, keep)` on a dense `x` and its fitted mask, or on the entries of a nested one."""
    if not x.is_nested:
        return change(x, fit(keep, x.shape))
    keep = any_within(keep, 1)
    if x.layout != torch.jagged:
        rows = [change(row, kept) for row, kept in zip(x.unbind(), keep, strict=True)]
        return torch.nested.as_nested_tensor(rows)
    values, offsets = x.values(), x.offsets()  # type: ignore[attr-defined]
    places = torch.arange(len(values), device=x.device)
    owners = torch.searchsorted(offsets[1:-1], places, right=True)
    values = change(values, keep[owners])
    return torch.nested.nested_tensor_from_jagged(values, offsets, x.lengths())  # type: ignore[attr-defined]


def replaced(x: Tensor, keep: Tensor, fill: str) -> Tensor:
    """`x` with the fill in its masked rows. `keep` covers its leading dimensions, the rows."""
    return Mask(pad_right(keep, x.ndim)).clear(x, _stand_in(x, keep, fill))


def made_finite(x: Tensor, keep: Tensor, fill: str) -> Tensor:
    """`x` with the fill for each NaN and ±inf in its masked rows."""
    if fill == "zeros":
        finite = x.nan_to_num(0, 0, 0)
    else:
        finite = Mask(x.isfinite()).clear(x, _stand_in(x, keep, fill))
    return torch.where(pad_right(keep, x.ndim), x, finite)


def _made_in_range(x: Tensor, keep: Tensor, known: Tensor | None) -> Tensor:
    """Clamp indices to the range that each feature spans in the rows that count, and in `known`.

    No more is known of the sizes of the tables that they look up.
    """
    if not x.numel():
        return x
    seen = _rows(replaced(x, keep, "zeros"), keep)
    if known is not None and known.shape == x.shape:
        seen = torch.cat([seen, _rows(known, keep)])
    return x.clamp(seen.amin(0), seen.amax(0))


def _counterpart(later: Leaf, batch: Reading) -> Tensor | None:
    """The current state's version of an entry of the next state, with 0 where masked."""
    for leaf in leaves(batch.data, [later.key]):
        if leaf.members == later.members and not leaf.tensor.is_nested:
            if batch.valid.keep is None:
                return leaf.tensor
            keep = batch.valid.keep_for_leaf(leaf, batch.data.batch_dims)
            return by_row(partial(replaced, fill="zeros"), leaf.tensor, keep)
    return None


def _stand_in(x: Tensor, keep: Tensor, fill: str) -> float | Tensor:
    """0, or a copy of the first row that counts."""
    if fill == "zeros" or not x.numel():
        return 0
    # Inductor's kernel for the maximum of booleans does not compile on the CPU.
    most, first = keep.expand(x.shape[: keep.ndim]).flatten().int().max(0, keepdim=True)
    row = _rows(x, keep).index_select(0, first)[0]
    # With no row to copy, ones are the other input that any network should take; 0 is any index.
    return Mask(most[0] > 0).clear(row, int(x.is_floating_point() or x.dtype == torch.bool))


def _rows(x: Tensor, keep: Tensor) -> Tensor:
    return x.reshape(-1, *x.shape[keep.ndim :])
