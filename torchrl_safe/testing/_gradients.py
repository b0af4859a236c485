"""The gradients of whatever a function returned, for every tensor that they reach."""

from __future__ import annotations

import torch
from torch import Tensor

from ..functional._graph import graph_leaves
from ._containers import dense


def gradients(outputs: list[Tensor], known: dict[str, Tensor]) -> dict[str, Tensor]:
    outputs = [dense(x) for x in outputs if x.requires_grad]
    if not outputs:
        return {}
    # Uneven weights, because a plain sum can be constant, as that of a softmax is.
    generator = torch.Generator().manual_seed(0)
    weights = [(torch.rand(x.shape, generator=generator) + 0.5).to(x) for x in outputs]
    sources = graph_leaves(outputs)
    try:
        grads = torch.autograd.grad(outputs, sources, weights, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        # As a RuntimeError it would pass for an input that cannot be differentiated.
        if "use_reentrant" in str(error) or "a second time" in str(error):
            raise ValueError(
                "The audit cannot differentiate what `fn` returns. Checkpoint with "
                "use_reentrant=False, and if `fn` calls backward(), detach its outputs."
            ) from error
        raise
    names, named = {id(x): name for name, x in known.items()}, {}
    for index, (source, grad) in enumerate(zip(sources, grads, strict=True)):
        name = names.get(id(source), f"parameter {index}, of shape {tuple(dense(source).shape)}")
        named[f"the gradient of {name}"] = torch.zeros_like(source) if grad is None else grad
    return named
