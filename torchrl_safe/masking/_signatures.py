"""The constructor of a class that stands in for one of TorchRL's."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from inspect import Parameter
from typing import Any

import torchrl

from .._public import Class, public

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def drop_in(cls: Class) -> Class:
    """Make the class `public`, and let `help` show the arguments that it passes on."""
    return public(show_arguments(cls))


def show_arguments(cls: Class) -> Class:
    """Give the constructor the signature of all those that it calls."""
    constructor = vars(cls).get("__init__")
    if constructor is None:

        def constructor(self: Any, *args: Any, **kwargs: Any) -> None:
            super(cls, self).__init__(*args, **kwargs)  # type: ignore[arg-type]

        constructor.__name__, constructor.__qualname__ = "__init__", f"{cls.__name__}.__init__"
    constructor.__signature__ = inspect.Signature(_parameters(cls), return_annotation=None)  # type: ignore[union-attr]
    cls.__init__ = constructor  # type: ignore[misc]
    return cls


def keywords(classes: Iterable[type]) -> set[str]:
    """The names that their constructors take."""
    named = {p.name for base in classes for p in _own(base) if p.kind not in _VARIADIC}
    return named - {"self"}


def refuse_unknown(cls: type, options: dict[str, Any]) -> None:
    """TorchRL's PPO losses take any keyword, and drop those that they do not know."""
    if unknown := sorted(options.keys() - (known := keywords(cls.__mro__))):
        raise TypeError(
            f"{cls.__name__} has no argument {unknown} under TorchRL {torchrl.__version__}. "
            f"It accepts {sorted(known)}."
        )


def _parameters(cls: type) -> list[Parameter]:
    """Those of each constructor that hands its keywords on: the loss's own, and then ours."""
    found: dict[str, Parameter] = {}
    takes_positions = True
    for base in cls.__mro__:
        if not _is_ours(base) and (own := _own(base)):
            for p in own:
                if p.kind not in _VARIADIC:
                    found.setdefault(p.name, p if takes_positions else _by_keyword(p))
            kinds = {p.kind for p in own}
            takes_positions &= Parameter.VAR_POSITIONAL in kinds
            if Parameter.VAR_KEYWORD not in kinds:
                break
    for base in cls.__mro__:
        # Our other drop-ins show TorchRL's arguments, which are in already.
        if base.__module__.startswith("torchrl_safe."):
            for p in _own(base):
                if p.kind is Parameter.KEYWORD_ONLY:
                    found.setdefault(p.name, p)
            if "loss_mask_key" in found:
                break
    found.setdefault("group", Parameter("group", Parameter.KEYWORD_ONLY, default=None))
    return sorted(found.values(), key=lambda p: p.kind)


def _is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "torchrl_safe"


def _own(cls: type) -> list[Parameter]:
    constructor = vars(cls).get("__init__")
    return [] if constructor is None else list(inspect.signature(constructor).parameters.values())


def _by_keyword(parameter: Parameter) -> Parameter:
    return parameter.replace(kind=Parameter.KEYWORD_ONLY)
