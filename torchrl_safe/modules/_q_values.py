"""Acting greedily on Q-values, among the legal actions."""

from __future__ import annotations

import functools
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl import modules

from .._public import public
from ..functional._checks import assert_async, check_broadcast
from ..functional._mask import Mask, as_bool, widen
from ..functional._q_values import best_legal
from ..masking._entries import require

_REMEDY = "The module that chooses from the Q-values reads it."


@public
class QValueModule(modules.QValueModule):
    """TorchRL's `QValueModule`, which chooses one legal action whatever the values.

    The action mask is `[..., actions]`, of any dtype. A row with no legal action gets action 0,
    which is worth 0. It takes TorchRL's arguments.
    """

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write the action, the values with the lowest float where illegal, and the chosen one."""
        q = require(tensordict, self.action_value_key, "action_value", _REMEDY)
        legal = read_legal(tensordict, self.action_mask_key, q.shape)
        is_chosen = _choose(self, q, legal)
        # TorchRL's code gives the choice the form and the shape of the spec.
        choice = tensordict.empty().update(dict.fromkeys(self.in_keys[1:], is_chosen))
        choice = super().forward(choice.set(self.action_value_key, is_chosen.to(q.dtype)))
        value = Mask(is_chosen if legal is None else is_chosen & legal).clear(q).sum(-1, True)
        written = (
            choice.get(self.out_keys[0]),
            Mask(legal).clear(q, torch.finfo(q.dtype).min),
            value,
        )
        return tensordict.update(dict(zip(self.out_keys, written, strict=False)))


@public
class DistributionalQValueModule(modules.DistributionalQValueModule):
    """TorchRL's `DistributionalQValueModule`, which chooses a legal action whatever the support.

    The values are `[..., atoms, actions]` log-probs, and the action mask is `[..., actions]`, of
    any dtype. A row with no legal action gets action 0. It takes TorchRL's arguments.
    """

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write the action of the best mean, and the values with the lowest float where illegal."""
        log_probs = require(tensordict, self.action_value_key, "action_value", _REMEDY)
        if log_probs.shape[-2:-1] != self.support.shape:
            raise ValueError(
                f"`action_value` has shape {tuple(log_probs.shape)}, but must be "
                f"[..., atoms, actions] for a support of shape {tuple(self.support.shape)}."
            )
        legal = read_legal_atoms(tensordict, self.action_mask_key, log_probs)
        log_probs = Mask(legal).clear(log_probs, torch.finfo(log_probs.dtype).min)
        assert_async(
            ~(log_probs > 0),
            "`action_value` must hold log-probs. Apply log_softmax over the atoms.",
        )
        means = (widen(log_probs).exp() * self.support.unsqueeze(-1)).sum(-2)
        action = _choose(self, means, None if legal is None else legal.squeeze(-2)).long()
        written = action.argmax(-1) if self.action_space == "categorical" else action, log_probs
        return tensordict.update(dict(zip(self.out_keys, written, strict=False)))


@public
class QValueActor(modules.QValueActor):
    """TorchRL's `QValueActor`, ending in our `QValueModule`. It takes TorchRL's arguments."""

    @functools.wraps(modules.QValueActor.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.module[-1].__class__ = QValueModule


@public
class DistributionalQValueActor(modules.DistributionalQValueActor):
    """TorchRL's `DistributionalQValueActor`, ending in our `DistributionalQValueModule`.

    What the network gives for an illegal action is left out of the softmax too. It takes
    TorchRL's arguments.
    """

    @functools.wraps(modules.DistributionalQValueActor.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        network, *softmax, chooser = self.module
        chooser.__class__ = DistributionalQValueModule
        if softmax and chooser.action_mask_key is not None:  # TorchRL's would take the mask's too
            softmax = [self._LogSoftmax(*chooser.in_keys)]
            modules.SafeSequential.__init__(self, network, *softmax, chooser)
            self.register_buffer("support", chooser.support)

    class _LogSoftmax(TensorDictModuleBase):
        """Over the atoms. Its backward pass would keep the NaN of an illegal action."""

        def __init__(self, key: NestedKey, mask_key: NestedKey) -> None:
            super().__init__()
            self.in_keys, self.out_keys = [key, mask_key], [key]

        def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
            key, mask_key = self.in_keys
            logits = tensordict.get(key)
            legal = read_legal_atoms(tensordict, mask_key, logits)
            return tensordict.set(key, Mask(legal).clear(logits).log_softmax(-2))


def read_legal(data: TensorDictBase, key: NestedKey | None, shape: torch.Size) -> Tensor | None:
    """The action mask as booleans of `shape`, if there is a key."""
    if key is None:
        return None
    mask = require(data, key, "action mask", _REMEDY)
    check_broadcast("action mask", mask, shape, "the actions to choose from")
    return as_bool(mask, "action mask").expand(shape)


def read_legal_atoms(data: TensorDictBase, key: NestedKey | None, values: Tensor) -> Tensor | None:
    """`[..., 1, actions]`. TorchRL's module needs a dimension for the atoms, so one is allowed."""
    if key is None:
        return None
    has_atoms = require(data, key, "action mask", _REMEDY).ndim == values.ndim
    legal: Any = read_legal(data, key, values.shape if has_atoms else values[..., 0, :].shape)
    return legal[..., :1, :] if has_atoms else legal.unsqueeze(-2)


def _choose(module: Any, q: Tensor, legal: Tensor | None) -> Tensor:
    """One-hot booleans: the best legal action of each head."""
    if module.action_space == "binary":
        raise NotImplementedError("Q-values cannot choose in action_space='binary'. Use 'one-hot'.")
    sizes = module.var_nums if module.action_space == "mult_one_hot" else q.shape[-1]
    if sizes is None:
        raise ValueError("action_space='mult_one_hot' needs `var_nums`, the size of each head.")
    heads = q.split(sizes, -1)
    masks = [None] * len(heads) if legal is None else legal.split(sizes, -1)
    chosen = [
        best_legal(head, mask).unsqueeze(-1) == torch.arange(head.shape[-1], device=q.device)
        for head, mask in zip(heads, masks, strict=True)
    ]
    return torch.cat(chosen, -1)
