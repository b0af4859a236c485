"""The log-probs that a Hugging Face model gives to the ends of its sequences."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from torchrl_safe import token_log_probs, token_log_probs_from_hidden


def positions(attention: Tensor) -> Tensor:
    return (attention.cumsum(-1) - 1).clamp_min(0)


class Scorer(nn.Module):
    """Scores from hidden states, which saves the logits' memory, if that gives the model's numbers.

    The first batch decides. Any other model is scored from its own logits.
    """

    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        self.model, self.temperature = model, temperature
        self.skips_logits: bool | None = None

    def forward(self, sequence: Tensor, attention: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
        batch = sequence, attention, tokens, mask
        if self.skips_logits is None:
            self.skips_logits = self.has_plain_head() and self.agrees(*(x[:2] for x in batch))
            if not self.skips_logits:
                warnings.warn("Scoring from the model's logits, in more memory.", stacklevel=1)
        return self.from_hidden(*batch) if self.skips_logits else self.from_logits(*batch)

    def has_plain_head(self) -> bool:
        """No comparison finds a new adapter, which adds 0. A sharded model must be called whole."""
        is_linear = type(self.model.get_output_embeddings()) is nn.Linear
        return is_linear and not isinstance(self.model, FSDPModule)

    @torch.no_grad()
    def agrees(self, *batch: Tensor) -> bool:
        return torch.allclose(self.from_hidden(*batch), self.from_logits(*batch), 0, 1e-3)

    def from_logits(
        self, sequence: Tensor, attention: Tensor, tokens: Tensor, mask: Tensor
    ) -> Tensor:
        kept = tokens.shape[1] + 1
        out = self.model(
            sequence,
            attention_mask=attention,
            position_ids=positions(attention),
            logits_to_keep=kept,
        )
        return token_log_probs(out.logits[:, -kept:-1], tokens, mask, temperature=self.temperature)

    def from_hidden(
        self, sequence: Tensor, attention: Tensor, tokens: Tensor, mask: Tensor
    ) -> Tensor:
        body = self.model.get_decoder()(
            sequence, attention_mask=attention, position_ids=positions(attention)
        )
        hidden = body.last_hidden_state[:, -tokens.shape[1] - 1 : -1]  # each scores the next token
        head, config = self.model.get_output_embeddings(), self.model.config.get_text_config()
        return token_log_probs_from_hidden(
            hidden,
            head.weight,
            tokens,
            mask,
            bias=head.bias,
            temperature=self.temperature,
            softcap=getattr(config, "final_logit_softcapping", None),
        )
