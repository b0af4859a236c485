"""What a backward pass would reach."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

# The node of a sum over the ranks, which passes on the other ranks' gradients too.
OVER_RANKS = "_TotalBackward"


def graph_nodes(outputs: list[Tensor]) -> list[Any]:
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(x).node for x in outputs]
    seen: dict[Any, None] = {}
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen[node] = None
            pending += [child for child, _ in node.next_functions]
    return list(seen)


def graph_leaves(outputs: list[Tensor]) -> list[Tensor]:
    """Every tensor that a backward pass would reach, whoever owns it."""
    return [node.variable for node in graph_nodes(outputs) if hasattr(node, "variable")]


def keep_zero_gradients_zero(outputs: list[Tensor]) -> None:
    """Have each operation behind `outputs` pass zeros on as zeros, whatever NaN it has saved."""
    for node in graph_nodes([x for x in outputs if x.requires_grad]):
        if node.next_functions and node.name() != OVER_RANKS:
            node.register_hook(_zeros_for_zeros)


def _zeros_for_zeros(passed_on: tuple[Any, ...], received: tuple[Any, ...]) -> tuple[Any, ...]:
    is_live = sum(x.ne(0).sum() for x in received if x is not None) > 0
    return tuple(x if x is None or x.is_sparse else x.where(is_live, 0) for x in passed_on)
