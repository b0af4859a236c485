"""A module's terms, which are `forward` and its like, and `run`, which every call of one takes."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from tensordict import TensorDictBase, is_tensor_collection
from tensordict.nn import dispatch
from torchrl.objectives.value import ValueEstimatorBase

from ...data._keys import path
from ...data._selection import Selection, stacked
from ...data._time import AUTO_MASKS, time_dim_of
from ...data._validity import Validity
from . import foreign, loose_tensors
from .frames import Frame, entered, frame_of, running
from .rows import Call
from .rules import title, warn_once

Method = TypeVar("Method", bound=Callable[..., Any])


def unmasked(method: Method) -> Method:
    """Leave a method of a `masked` class as it is, though its name or argument suggests a term."""
    method.is_unmasked = True  # type: ignore[attr-defined]
    return method


def cover(cls: type, name: str, method: Any) -> None:
    """Send the calls of this attribute through `run`, if it is a term."""
    if name.startswith("_") or not inspect.isfunction(method) or hasattr(method, "is_unmasked"):
        return
    if name == "forward" or "loss" in name or "tensordict" in inspect.signature(method).parameters:

        @functools.wraps(method)
        def term(self: Any, *args: Any, **kwargs: Any) -> Any:
            return run(self, functools.partial(method, self), args, kwargs)

        setattr(cls, name, term)


def run(module: Any, term: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`term(*args, **kwargs)`, under the mask, the fill and the rules of `module`."""
    try:
        if not module._mask_rules.is_foreign and module.fill != "skip":
            return term(*args, **kwargs)
        data = _batch_among(module, [*args, *kwargs.values()])
        if data is None:
            return _run_without_batch(module, term, args, kwargs)
        if (frame := frame_of(module, data)) is None:
            return _run_on_rows(module, Call(term, args, kwargs, data))
        # One term has handed its batch to another, perhaps with only some of the entries.
        if frame.module is module:
            data.update({key: x for key, x in frame.handed_masks().items() if key not in data})
        with entered(frame, data):
            return term(*args, **kwargs)
    except RuntimeError as error:
        if module.fill != "zeros" or not re.fullmatch("TanhNormal high[^.]*", str(error)):
            raise
        raise RuntimeError(
            f'{error}. If they come from the state, fill="zeros" makes both 0 in a masked row. '
            f'Pass fill="copy" to {title(module)}.'
        ) from error


def _run_on_rows(module: Any, call: Call) -> Any:
    rules, valid, outer = module._mask_rules, module._validity(call.data), running(module)
    if valid.keep is None and not rules.is_foreign and outer is None:
        return call.run()
    if outer is not None and module.fill == "skip" and valid.keeps_all():
        valid = replace(valid, keep=None)  # a term may have shaped the skipped rows on purpose
    rows, time_dim = _select(module, call, valid)
    data, networks = stacked(call.data).copy(), foreign.networks_within(module)
    if outer is not None:
        rows.add_seams(outer.take_marks_out(data))
    inputs, valid = foreign.prepared(module, networks, data, rows, time_dim)
    frame = Frame(module, call.data, inputs, valid)
    inner = call.on(inputs, rows, module)
    with entered(frame, inputs):
        out = foreign.results(module, networks, inner, rows, outer is not None)
    return call.put_back(out, inputs, frame.news(inputs), rows, rules)


def _select(module: Any, call: Call, valid: Validity) -> tuple[Selection, int]:
    """The rows that the term gets, and the dimension along which their time runs."""
    data = call.data
    if isinstance(module, ValueEstimatorBase):
        time_dim = time_dim_of(data, call.arguments().get("time_dim"), module)
    else:
        time_dim = time_dim_of(data, None, module._value_estimator)
    if module.fill != "skip" or valid.keep is None:
        return Selection(valid, data.batch_size), time_dim
    module._check_can_skip(data)
    if module._fill is None and data.batch_dims > 1:
        warn_once(
            module,
            "fill",
            f"{title(module)} flattens a batch of size {list(data.batch_size)} to skip its masked "
            'rows, which is wrong for a network that attends along time. Pass fill="skip" if yours '
            'does not, or else fill="zeros" or "copy".',
        )
    return Selection.skipping(valid, data.batch_size, time_dim), 0


def _batch_among(module: Any, given: list[Any]) -> TensorDictBase | None:
    """The tensordict with a mask, or else the first."""
    batches = [x for x in given if is_tensor_collection(x)]
    if len(batches) == 1:
        return batches[0]
    keys = [*(AUTO_MASKS if module.loss_mask_key is not None else ()), *module._named_mask_keys()]
    dicts = [] if batches else [x for x in given if isinstance(x, dict)]
    if any(key in x or path(key)[0] in x for x in dicts for key in keys):
        cure = "Pass TensorDict(batch, batch_size=...)."
        found = f"{title(module)} got a dict that holds a mask, and can only mask a tensordict."
        _object(module, "dict", TypeError(f"{found} {cure}"))
    masked = [x for x in batches if any(x.get(key, None) is not None for key in keys)]
    if any(data is not masked[0] for data in masked):
        cure = "Give each a call of its own, or put them into one tensordict under one mask."
        found = f"A term can mask one batch, found {len(masked)} that have a mask."
        _object(module, "batches", ValueError(f"{found} {cure}"))
    return (masked or batches)[0] if batches else None


def _object(module: Any, topic: str, error: Exception) -> None:
    """One term may have made its arguments for another from rows that are prepared already."""
    if running(module) is None:
        raise error
    warn_once(module, topic, f"{error} As another term made the call, the rest passes as it is.")


def _run_without_batch(module: Any, term: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if module._mask_rules.function:
        found = [type(x).__name__ for x in (*args, *kwargs.values())]
        raise TypeError(f"{title(module)} needs a tensordict among its arguments, found {found}.")
    if (name := term.func.__name__) == "forward":
        return _forward_from_tensors(module, *args, **kwargs)
    if module._mask_rules.is_foreign and running(module) is None:
        loose_tensors.check(module, name, (args, kwargs))
    return term(*args, **kwargs)


@dispatch
def _forward_from_tensors(self: Any, tensordict: TensorDictBase, **options: Any) -> Any:
    return self.forward(tensordict, **options)
