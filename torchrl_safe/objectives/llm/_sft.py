"""Supervised fine-tuning on the assistant's turns of a conversation."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import Tensor
from torch.nn.functional import logsigmoid
from torchrl.modules.llm import TransformersWrapper
from torchrl.objectives import llm

from ... import _compat
from ...functional import approx_kl, token_log_probs
from ...functional._checks import check_choice
from ...functional._mask import Mask, as_bool, widen
from ...functional._sequences import Sequences
from ...masking._entries import require
from ...masking._signatures import drop_in
from ._token_batch import per_token
from ._token_loss import TokenLoss, without_masked_rows
from ._wrappers import ASSISTANT, ATTENTION, Padder, entry, predicted, run_actor


@drop_in
class SFTLoss(TokenLoss, llm.SFTLoss):
    """TorchRL's `SFTLoss`, with every term taken over the tokens that count.

    Those are the assistant's, as far as `loss_mask_key` keeps them. The reference's log-probs are
    read there alone, and the KL penalty is their mean, so the same coefficient is stronger than in
    TorchRL. A conversation with no such token is left out.

    It takes TorchRL's arguments, and `loss_mask_key`, `fill` and `group` as `TokenPPOLoss` does.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_choice("reduction", self.reduction, ("mean", "sum", "none"))
        check_choice("loss_function", self.loss_function, ("sft", "minor_sft"))

    def forward(self, tensordict: TensorDictBase) -> llm.SFTLossOutput:
        padder, is_minor = Padder(), self.loss_function == "minor_sft"
        with torch.device(_compat.tokenizing_device(self)):
            mask, log_prob = self._score(tensordict, padder)
        sequences = Sequences(mask, log_prob)
        total = sequences.mean if self.normalize_by_seq_length else sequences.sum

        if self._needs_reference():
            reference = padder.read(tensordict, self.tensor_keys.ref_log_prob, "ref_log_prob")
            reference = per_token("ref_log_prob", reference.detach(), log_prob.shape)
            reference = mask.clear(widen(reference).to(log_prob.device))
        # Xie et al. 2024: DPO's loss, with a chosen answer and no rejected one.
        gain = logsigmoid(self.beta * total(log_prob - reference)) if is_minor else total(log_prob)

        rows = sequences.once_each()
        reductions = {"mean": rows.mean, "sum": rows.sum, "none": lambda x: rows.clear(x)[..., 0]}
        out = {"loss_sft": reductions[self.reduction](-gain)}
        if self.kl_to_ref_coeff is not None:
            kl = mask.mean(approx_kl(log_prob.detach() if is_minor else log_prob, reference))
            out |= {"loss_kl_to_ref": self.kl_to_ref_coeff * kl, "kl_to_ref": kl.detach()}
        return llm.SFTLossOutput(**out)

    def _needs_reference(self) -> bool:
        return self.kl_to_ref_coeff is not None or self.loss_function == "minor_sft"

    def _data_keys(self) -> list[NestedKey]:
        keys = self.tensor_keys
        return [keys.history, keys.ref_log_prob] if self._needs_reference() else [keys.history]

    def _score(self, data: TensorDictBase, padder: Padder) -> tuple[Mask, Tensor]:
        """Which tokens count, and their log-probs."""
        keys, actor = self.tensor_keys, self.actor_network
        history = require(data, keys.history, "history")
        valid = self._validity(padder.masks(data, self._mask_keys(data)))
        attended, assistant = self._token_masks(data, history, padder)
        keep = attended & as_bool(valid.clear(assistant), "masks")
        inputs = without_masked_rows(data.select(keys.history), valid, data.ndim, [keys.history])

        if _gives_logits(actor):  # its own log-probs pass a masked NaN on to the gradient
            logits, tokens, *_ = run_actor(actor, inputs, "rlhf", ("tokens", "full"), padder)
            keep = per_token("masks", keep, tokens.shape)
            log_prob = token_log_probs(logits, tokens, keep & predicted(attended))
        else:
            log_prob = widen(padder.read(actor(inputs), keys.log_probs, "log_probs"))
            keep = per_token("masks", keep, log_prob.shape)
        mask = Mask(keep, group=self.group)
        return mask, mask.clear(log_prob)

    def _token_masks(
        self, data: TensorDictBase, history: Any, padder: Padder
    ) -> tuple[Tensor, Tensor]:
        """The attention mask and the assistant's: those that are stored, or the template's."""
        if entry(data, ASSISTANT) is not None:
            attended = padder.read(data, ATTENTION, "masks")
            assistant = padder.read(data, ASSISTANT, "masks")
        else:
            encoded = history.apply_chat_template(tokenizer=self.tokenizer, **self.tokenizer_kwargs)
            attended = padder.read(encoded, "attention_mask", "masks")
            assistant = padder.read(encoded, "assistant_masks", "masks")
            if not assistant.any():
                raise ValueError(
                    "The chat template marks no token of `history` as the assistant's. Include "
                    "the answers, and give `tokenizer_kwargs` and the actor a template with "
                    "{% generation %} blocks."
                )
        return attended.bool(), assistant


def _gives_logits(actor: Any) -> bool:
    """The wrapper's logits come with their tokens only under its default keys."""
    if not isinstance(actor, TransformersWrapper):
        return False
    return (actor.input_mode, actor.tokens_key, actor.masks_key) == ("history", "tokens", "masks")
