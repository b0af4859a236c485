"""What a backward pass would reach."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def graph_leaves(outputs: list[Tensor]) -> list[Tensor]:
    """Every tensor that a backward pass would reach, whoever owns it."""
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(x).node for x in outputs]
    seen, found = set(), []
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            pending += [child for child, _ in node.next_functions]
    return found
