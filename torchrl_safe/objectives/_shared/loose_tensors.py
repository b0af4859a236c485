"""Tensors that one term returns and another takes without their batch, as `alpha_loss` does."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...data._containers import mapped
from ...functional._checks import assert_async
from .rules import warn_once

# For each tensor that a term has returned, whether nothing in it is masked.
_is_whole = WeakIdKeyDictionary()
_CURE = "Pass the batch as well, or put @unmasked on a method that needs none."


def vouch(x: Any, is_whole: Tensor, made_from: Any = None) -> Any:
    if isinstance(x, Tensor) and x.ndim and not torch.compiler.is_compiling():
        _is_whole[x] = is_whole & (True if made_from is None else _is_whole.get(made_from, True))
    return x


def check(module: Any, name: str, arguments: Any) -> None:
    """Refuse a tensor that has masked rows, and warn of one that may have."""
    blind = f"`{name}` got no tensordict, so it cannot tell what is masked"

    def look_up(x: Tensor, _: Any) -> None:
        if not torch.compiler.is_compiling() and x in _is_whole:
            assert_async(_is_whole[x], f"{blind}, and its argument has masked positions. {_CURE}")
        elif x.ndim:
            warn_once(module, name, f"{blind}, and takes every position to count. {_CURE}")

    mapped(look_up, arguments)
