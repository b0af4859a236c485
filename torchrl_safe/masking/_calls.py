"""A call of a term, which is `forward` or any other public method that is handed a batch."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor, nn
from torchrl.modules import BatchRenorm1d, recurrent_mode, set_recurrent_mode
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from ..functional._distributed import watching_ranks
from ..functional._graph import keep_zero_gradients_zero
from ..functional._mask import Mask
from ._containers import Place, each_tensor, mapped
from ._entries import leaves
from ._inputs import Network, layers
from ._memory import state_keys
from ._pooling import check_poolable, pooled
from ._preparing import prepared
from ._reading import NOTE, SKIPPED, VALID, Reading
from ._rows import Rows
from ._rules import Owner, Rules, title

Method = TypeVar("Method", bound=Callable[..., Any])
Term = Callable[[TensorDictBase], Any]
_BATCH_NORMS = (nn.modules.batchnorm._BatchNorm, BatchRenorm1d)


class Caller(NamedTuple):
    """A loss or an estimator that is at work, and the rows that its term got."""

    module: Owner
    rows: Rows | None = None  # None if it masks for itself, in the batch as it came


class _Thread(threading.local):
    """Who is at work. That decides refusals, and who pools over the ranks; never what is masked."""

    def __init__(self) -> None:  # a default on the class would fail torch.compile's guards
        self.callers: tuple[Caller, ...] = ()


_thread = _Thread()


def is_in_a_call() -> bool:
    """Whether one of our losses or estimators is at work in this thread."""
    return len(_thread.callers) > 0


def caller_of(module: Owner) -> Caller | None:
    """The innermost call of `module`, or of the loss whose estimator it is."""
    for caller in _thread.callers:
        if caller.module is module or getattr(caller.module, "_value_estimator", None) is module:
            return caller
    return None


def unmasked(method: Method) -> Method:
    """Leave a public method of a `masked` class as it is, though it is handed a tensordict."""
    method.is_unmasked = True  # type: ignore[attr-defined]
    return method


def cover(cls: type, name: str, method: object) -> None:
    """Send the calls of this attribute through `call`, if it is a public method."""
    if name.startswith("_") or not inspect.isfunction(method) or hasattr(method, "is_unmasked"):
        return

    @functools.wraps(method)
    def term(self: Owner, *args: Any, **kwargs: Any) -> Any:
        if name == "forward" and _is_in_tensors(self, [*args, *kwargs.values()]):
            return _forward_from_tensors(self, *args, **kwargs)
        return call(self, functools.partial(method, self), args, kwargs)

    setattr(cls, name, term)


def call(
    module: Owner, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`function(*args, **kwargs)` under the mask of `module`. Only the batch is changed."""
    data = _batch_among(module, [*args, *kwargs.values()])
    if data is None and module._mask_rules.function:
        found = [type(x).__name__ for x in (*args, *kwargs.values())]
        raise TypeError(f"{title(module)} needs a tensordict among its arguments, found {found}.")
    if data is None:
        return function(*args, **kwargs)

    def term(inputs: TensorDictBase) -> Any:
        given = {name: inputs if x is data else x for name, x in kwargs.items()}
        return function(*[inputs if x is data else x for x in args], **given)

    for alias, weight in vars(module).get("_borrowed", ()):  # which cuDNN may have moved
        alias.data = weight.data.expand_as(alias)
    if recurrent_mode() is None and data.get("is_init", None) is not None:
        with set_recurrent_mode(True):
            return _run(module, term, data, kwargs.get("time_dim"))
    return _run(module, term, data, kwargs.get("time_dim"))


def networks_in(module: nn.Module) -> list[Network]:
    """The outermost ones. An estimator's is no child, nor is one that has `<name>_params`."""
    parts = [module.value_network] if isinstance(module, ValueEstimatorBase) else []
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
            found += networks_in(part)
    return found


def has_batch_norm(module: nn.Module) -> bool:
    """Whether one of its networks normalises by the statistics of the batch that it gets."""
    held = [*module._modules.values(), *vars(module).values()]  # TorchRL hides functional ones
    plain = [x for x in held if isinstance(x, nn.Module) and not isinstance(x, TensorDictBase)]
    parts = layers([*networks_in(module), *plain])
    norms = [x for x in parts if isinstance(x, _BATCH_NORMS)]
    return any(x.training or x.running_mean is None for x in norms)


def _run(module: Owner, term: Term, data: TensorDictBase, time_dim: int | None) -> Any:
    """Run the term on the batch as it is, if it masks for itself or the batch is prepared."""
    rules = module._mask_rules
    if not rules.is_foreign and not _skips(module, data):
        return _as_caller(Caller(module), term, data)
    if (rows := _rows_if_prepared(module, data)) is not None:
        out = _as_caller(Caller(module, rows), term, data)
        in_place = Rows(data.batch_size, rows.keep)
        return out if rows.keep is None else _put_back(out, in_place, rules, data, data)

    return _run_prepared(module, term, data, time_dim)


def _run_prepared(module: Owner, term: Term, data: TensorDictBase, time_dim: int | None) -> Any:
    """Prepare the batch, run the term on that, and put what it made back in its rows' places."""
    rules = module._mask_rules
    batch, networks = module._reading(data, time_dim), networks_in(module)  # type: ignore[arg-type]
    rows = _choose_rows(module, batch)
    inputs = prepared(module, batch, rows, networks)
    before = {(leaf.key, leaf.members): leaf.tensor for leaf in leaves(inputs)}
    priority = getattr(getattr(module, "tensor_keys", None), "priority", None)
    for leaf in leaves(inputs, [] if priority is None else [priority]):
        leaf.replace(leaf.tensor.clone())  # TorchRL overwrites it in place
    out = _results(module, term, inputs, rows)
    if rules.is_foreign and batch.valid.group is not None:
        out = _over_ranks(module, out, batch, inputs, rows)

    written = [x.key for x in leaves(inputs) if x.tensor is not before.get((x.key, x.members))]
    # Along time a module writes blank next states, which a later call would take for stored ones.
    has_memory = inputs.get("is_init", None) is not None
    blanked = [("next", *key) for key in state_keys(networks)] if has_memory else []
    for key in dict.fromkeys(written):
        if key not in blanked and not any(name.startswith(NOTE) for name in key):
            data.set(key, rows.put(inputs.get(key), rules.is_foreign), inplace=data.is_locked)
    return _put_back(out, rows, rules, inputs, data)


def _put_back(
    out: Any, rows: Rows, rules: Rules, inputs: TensorDictBase, data: TensorDictBase
) -> Any:
    """`out` with each row in its place, and with the caller's `data` for the term's `inputs`."""

    def put(x: Any, place: Place) -> Any:
        return data if x is inputs else rows.put_result(x, place[-1] if place else None, rules)

    return mapped(put, out)


def _skips(module: Owner, data: TensorDictBase) -> bool:
    """For code that masks for itself. What is left of a batch that was skipped, it masks."""
    if module.fill in ("zeros", "copy") or not module._mask_keys(data):
        return False
    is_due = module.fill == "skip" or has_batch_norm(module)  # type: ignore[arg-type]
    return is_due and data.get(SKIPPED, None) is None


def _choose_rows(module: Owner, batch: Reading) -> Rows:
    """Those that the term gets, under the fill that was chosen or else the default."""
    data, valid, outer = batch.data, batch.valid, caller_of(module)
    if module._mask_rules.is_foreign and not data.shape.numel():
        return Rows.standing_in(data.batch_size, valid.spread_over(data))
    if valid.keep is None:
        if outer and outer.rows and outer.rows.keep is not None and not outer.rows.is_empty:
            raise ValueError(
                f"A term of {title(module)} got a batch without a mask, while its caller's has "
                f"masked rows. Keep {VALID} in it, give it one that is all True, or put @unmasked "
                "on the term."
            )
        return Rows(data.batch_size, None)
    keep = valid.spread_over(data)
    if module._fill_for(batch) != "skip":
        return Rows(data.batch_size, keep)
    if data.get(SKIPPED, None) is not None and torch.func.debug_unwrap(keep).all():
        return Rows(data.batch_size, None)  # its caller may have shaped the skipped rows on purpose
    module._check_can_skip(data)
    return Rows.that_count(keep, data.batch_size, batch.time_dim)


def _as_caller(caller: Caller, term: Term, data: TensorDictBase) -> Any:
    """`term(data)`, during which this thread knows who is at work."""
    outer = _thread.callers
    _thread.callers = (caller, *outer)
    try:
        return term(data)
    finally:
        _thread.callers = outer


def _rows_if_prepared(module: Owner, data: TensorDictBase) -> Rows | None:
    """Spares a term that is handed its caller's very batch the work of preparing it again."""
    if torch.compiler.is_compiling() or (memo := vars(data).get("_prepared_for")) is None:
        return None
    owner, rows, masks = memo
    same = owner is module and [*map(id, masks)] == [*map(id, _masks(module, data))]
    return rows if same else None


def _masks(module: Owner, data: TensorDictBase) -> list[Tensor | None]:
    return [data.get(key, None) for key in module._mask_keys(data)]


def _results(module: Owner, term: Term, inputs: TensorDictBase, rows: Rows) -> Any:
    """What the term gives. If no row counts, nothing learns from the stand-ins or reports them."""
    if not torch.compiler.is_compiling():
        vars(inputs)["_prepared_for"] = module, rows, _masks(module, inputs)
    buffers = module.buffers() if rows.is_empty else ()  # type: ignore[attr-defined]
    statistics = [(x, x.clone()) for x in buffers]
    outer = caller_of(module)
    stands_in = rows.is_empty or (rows.keep is None and _has_stand_ins(outer, inputs))
    with watching_ranks(stands_in) as rank:
        out = _as_caller(Caller(module, rows), term, inputs)
    for buffer, values in statistics:
        if not buffer.equal(values):  # an expanded one is read-only
            buffer.data.copy_(values)
    if rows.keep is None or out is inputs or not module._mask_rules.is_foreign or rank.has_pooled:
        return out
    anything, found = Mask(rows.keep.any()), []

    def cleared(x: Tensor, _: Place) -> Tensor:
        found.append(x)
        return anything.clear(x)

    out = each_tensor(cleared, out)
    if rows.is_empty:  # the backward pass still runs, since other ranks may wait for it
        keep_zero_gradients_zero(found)
    return out


def _has_stand_ins(outer: Caller | None, inputs: TensorDictBase) -> bool:
    """Whether `inputs` may have been made from rows that only stand in."""
    return bool(outer and outer.rows and outer.rows.is_empty and inputs.get(SKIPPED, None) is None)


def _over_ranks(module: Owner, out: Any, batch: Reading, inputs: TensorDictBase, rows: Rows) -> Any:
    """A term on rows that its caller has prepared leaves the pooling to that."""
    is_inner = caller_of(module) is not None
    if is_inner and (batch.is_prepared or batch.valid.keep is None):
        return out
    check_poolable(module, out, inputs.numel(), is_inner, has_batch_norm(module))  # type: ignore[arg-type]
    if module._mask_rules.pools:
        return out
    with watching_ranks(stands_in=False):  # whatever the rows of a call around this one are
        return pooled(module, out, inputs, batch.valid.keeping(rows.keep))


def _batch_among(module: Owner, given: list[object]) -> TensorDictBase | None:
    """The tensordict with a mask, or else the first."""
    batches: list[TensorDictBase] = [x for x in given if is_tensor_collection(x)]
    if len(batches) == 1 or not module._mask_rules.is_foreign:
        return batches[0] if batches else None
    if not batches:
        _refuse_dicts(module, (x for x in given if isinstance(x, dict)))
        return None
    masked = [x for x in batches if any(mask is not None for mask in _masks(module, x))]
    if any(data is not masked[0] for data in masked):
        raise ValueError(
            f"A term of {title(module)} can mask one batch, found {len(masked)} that have a mask. "
            "Give each a call of its own, put them into one tensordict under one mask, or put "
            "@unmasked on a term whose batches all come from its caller's."
        )
    return (masked or batches)[0]


def _refuse_dicts(module: Owner, dicts: Iterable[dict[Any, Any]]) -> None:
    """A caller that has skipped the masked rows may pass them on in any form."""
    outer, names = caller_of(module), {VALID, *module._mask_keys(TensorDict())}
    if outer is not None and (outer.rows is None or outer.rows.keep is None or outer.rows.is_empty):
        return
    if any(key in x or key[0] in x for x in dicts for key in names):
        raise TypeError(
            f"{title(module)} got a dict that holds a mask, and can only mask a tensordict. Pass "
            "TensorDict(batch, batch_size=...)."
        )


def _is_in_tensors(module: Owner, given: list[object]) -> bool:
    """Whether the batch's entries were passed one by one, as TorchRL's `dispatch` allows."""
    has_batch = any(is_tensor_collection(x) or isinstance(x, dict) for x in given)
    return not (has_batch or module._mask_rules.has_tokens)


@dispatch
def _forward_from_tensors(self: nn.Module, tensordict: TensorDictBase, **options: Any) -> Any:
    return self.forward(tensordict, **options)
