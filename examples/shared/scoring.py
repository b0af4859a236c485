"""The log-probs that a Hugging Face model gives to the ends of its sequences."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from torchrl_safe import token_divergence_from_hidden, token_log_probs, token_log_probs_from_hidden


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
        score = self.from_hidden if self.can_skip_logits(*batch) else self.from_logits
        return score(*batch)

    def can_skip_logits(self, *batch: Tensor) -> bool:
        if self.skips_logits is None:
            self.skips_logits = self.has_plain_head() and self.agrees(*(x[:2] for x in batch))
            if not self.skips_logits:
                warnings.warn("Scoring from the model's logits, in more memory.", stacklevel=1)
        return self.skips_logits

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
        head = self.head(sequence, attention, tokens)
        return token_log_probs_from_hidden(**head, tokens=tokens, mask=mask, **self.options())

    def head(self, sequence: Tensor, attention: Tensor, tokens: Tensor) -> dict[str, Any]:
        """The output layer, and the hidden states that score `tokens`."""
        body = self.model.get_decoder()(
            sequence, attention_mask=attention, position_ids=positions(attention)
        )
        layer, config = self.model.get_output_embeddings(), self.model.config.get_text_config()
        return {
            "hidden": body.last_hidden_state[:, -tokens.shape[1] - 1 : -1],
            "weight": layer.weight,
            "bias": layer.bias,
            "softcap": getattr(config, "final_logit_softcapping", None),
        }

    def options(self) -> dict[str, Any]:
        """A half-precision model samples from rounded logits, so they are rounded here too."""
        dtype = self.model.get_output_embeddings().weight.dtype
        return {"temperature": self.temperature, "compute_dtype": dtype}


class Distiller(Scorer):
    """Also gives KL(model ‖ teacher) at each token, from the same pass over the model."""

    def __init__(self, model: Any, teacher: Any, temperature: float) -> None:
        super().__init__(model, temperature)
        self.teacher = Scorer(teacher.requires_grad_(False), temperature)

    def forward(
        self, sequence: Tensor, attention: Tensor, tokens: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        batch = sequence, attention, tokens
        if not all(each.can_skip_logits(*batch, mask) for each in (self, self.teacher)):
            raise ValueError(
                "To distil, both models must be scored from their hidden states. Choose models "
                "whose output layer is linear, with no scale and no adapter."
            )
        head, options = self.head(*batch), {"mask": mask, **self.options()}
        teacher = {f"teacher_{name}": x for name, x in self.teacher.head(*batch).items()}
        return (
            token_log_probs_from_hidden(**head, tokens=tokens, **options),
            token_divergence_from_hidden(**head, **teacher, **options),
        )
