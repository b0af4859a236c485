"""A multilayer perceptron, or an ensemble of them, run straight from a loss's parameters.

TorchRL computes the same, but swaps the parameters in and out at every call, and its `vmap` splits
a layer into two slower kernels.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, skip_existing
from tensordict.utils import NestedKey
from torch import Tensor, nn
from torchrl.modules import MLP, SafeModule, ValueOperator

# These are matched by exact type, since a subclass may compute anything.
_WRAPPERS = (TensorDictModule, SafeModule, ValueOperator)
_ACTIVATIONS = (nn.ReLU, nn.Tanh, nn.ELU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Mish)


class Perceptron(NamedTuple):
    """A network that does nothing but pass one entry through these layers."""

    in_key: NestedKey
    layers: dict[str, nn.Module]

    @staticmethod
    def of(network: TensorDictModule, out_key: NestedKey) -> Perceptron | None:
        """None for another kind of network. A hook may be added later, so ask at every update."""
        layers = _layers(network, out_key)
        return Perceptron(network.in_keys[0], layers) if layers else None

    def run(self, params: TensorDictBase, inputs: TensorDictBase) -> Tensor | None:
        """The output, with an ensemble's members first. None for an input of another kind."""
        x, first = inputs.get(self.in_key, None), next(iter(self.layers.values()))
        if not isinstance(x, Tensor) or x.layout != torch.strided:
            return None
        if x.shape[-1:] != (getattr(first, "in_features", None),):
            return None  # calling the network gives the better error

        stacked, batch, is_ensemble = params.get("module"), x.shape[:-1], params.ndim > 0
        if is_ensemble:
            x = x.reshape(1, batch.numel(), x.shape[-1]).expand(len(params), -1, -1)
        for name, layer in self.layers.items():
            if isinstance(layer, nn.Linear):
                own = stacked.get(name)
                x = _linear(x, own.get("weight"), own.get("bias", None))
            else:
                x = layer.forward(x)
        return x.reshape(len(x), *batch, x.shape[-1]) if is_ensemble and len(batch) != 1 else x


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.ndim == 2:
        return nn.functional.linear(x, weight, bias)
    return torch.bmm(x, weight.mT) if bias is None else bias.unsqueeze(1).baddbmm(x, weight.mT)


def _layers(network: TensorDictModule, out_key: NestedKey) -> dict[str, nn.Module] | None:
    """The layers, if calling `network` does nothing but pass one entry through them."""
    if type(network) not in _WRAPPERS or len(network.in_keys) != 1 or network.out_keys != [out_key]:
        return None
    body = network.module
    if type(body) is not nn.Sequential and (type(body) is not MLP or body._reshape_out):
        return None
    layers: dict[str, nn.Module] = body._modules
    if network.method or network.method_kwargs or network._kwargs or _has_global_hook():
        return None
    if network.inplace is not True or skip_existing():
        return None
    linear = [layer for layer in layers.values() if isinstance(layer, nn.Linear)]
    is_tied = len({id(layer) for layer in linear}) < len(linear)  # TorchRL uses its last weights
    if is_tied or not all(map(_is_standard, layers.values())):
        return None
    return None if any(map(is_altered, [network, body, *layers.values()])) else layers


def _is_standard(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear:
        return type(layer) in _ACTIVATIONS
    own = layer._parameters
    if own.keys() != {"weight", "bias"} or own["weight"] is None or own["weight"].ndim != 2:
        return False
    return own["bias"] is None or own["bias"].ndim == 1


def is_altered(module: nn.Module) -> bool:
    """Pruning and spectral norm, for instance, work through hooks."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def _has_global_hook() -> bool:
    home = nn.modules.module
    return bool(
        home._global_forward_hooks
        or home._global_forward_pre_hooks
        or home._global_backward_hooks
        or home._global_backward_pre_hooks
    )
