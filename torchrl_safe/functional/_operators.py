"""Loops that a compiler sees as one operator. Traced, they would tie a graph to one length."""

from collections.abc import Callable
from typing import Any

import torch


def opaque(
    blank: Callable, backward: Callable | None = None, setup_context: Callable | None = None
) -> Callable[[Callable], Callable]:
    """Run a function as it is, but under compilation as `torch.ops.torchrl_safe.<its name>`.

    Args:
        blank: Takes the same arguments, and returns tensors laid out like the results.
        backward: The operator's, if it has a gradient.
        setup_context: Saves what `backward` needs.
    """

    def decorate(function: Callable) -> Callable:
        name = f"torchrl_safe::{function.__name__.lstrip('_')}"
        operator = torch.library.custom_op(name, function, mutates_args=())
        operator.register_fake(blank)
        if backward is not None:
            operator.register_autograd(backward, setup_context=setup_context)

        def call(*arguments: Any) -> Any:
            return (operator if torch.compiler.is_compiling() else function)(*arguments)

        return call

    return decorate
