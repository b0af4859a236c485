"""GRPO and DAPO, on the batches of TorchRL's language-model wrappers."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import llm

from ... import _compat
from ...functional import approx_kl, token_log_probs
from ...functional._checks import check_choice
from ...functional._mask import Mask, as_bool, widen
from ...functional._sequences import Sequences
from ...functional._surrogates import clipped_surrogate, effective_sample_size, trust_region
from ...masking._signatures import drop_in
from ._token_batch import per_row_or_token, per_token
from ._token_loss import TokenLoss, without_masked_rows
from ._wrappers import ATTENTION, STRATEGIES, Padder, run_actor, unpads


@drop_in
class GRPOLoss(TokenLoss, llm.GRPOLoss):
    """TorchRL's `GRPOLoss` (Shao et al. 2024), with every term taken over the tokens that count.

    Those are the ones that `masking_strategy` and `loss_mask_key` both keep. TorchRL divides its
    KL penalties by the padded size instead, so the same coefficient is stronger here. A stored NaN
    at a token that counts gives a NaN loss.

    It takes TorchRL's arguments, and `loss_mask_key`, `fill` and `group` as `TokenPPOLoss` does.
    The entropy is exact, so `samples_mc_entropy` is never needed.

    Args:
        masking_strategy: TorchRL's `"sft"`, `"rlhf"` or `"generic"`. The default, None, keeps the
            tokens that the model produced: the assistant's that follow the prompt, and a
            response's end token even where it is also the pad token.
    """

    def __init__(self, *args: Any, masking_strategy: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.masking_strategy = masking_strategy
        _compat.add_missing_options(
            self, ref_log_prob_padding_side="left", ref_log_prob_padding_value=0.0
        )
        check_choice("aggregation", self.aggregation, ("token_mean", "prompt_mean", "none"))
        check_choice("reduction", self.reduction, ("mean", "sum", "none"))
        if masking_strategy is not None:
            check_choice("masking_strategy", masking_strategy, STRATEGIES)
        idle = [name for name in ("gamma", "clip_value") if kwargs.get(name)]
        for name in idle + ["reduction"] * (self.reduction == "sum"):
            warnings.warn(
                f"`{name}={kwargs[name]!r}` has no effect, here or in TorchRL. Leave it out.",
                stacklevel=2,
            )

    def forward(self, tensordict: TensorDictBase) -> llm.LLMLossOutput:
        keys, padder = self.tensor_keys, Padder()
        mask, log_prob, entropy, hidden = self._score(tensordict, padder)

        def stored(name: str, *padding: Any) -> Tensor:
            found = padder.read(tensordict, getattr(keys, name), name, *padding)
            found = mask.clear(widen(per_token(name, found, log_prob.shape).detach()))
            if hidden is None:
                return found
            # With no stored score to compare with, a token's ratio is 1 and its KL penalty 0.
            return torch.where(hidden & (found == 0), log_prob.detach(), found)

        old = stored("sample_log_prob")
        advantage = padder.read(tensordict, keys.advantage, "advantage").detach()
        advantage = mask.clear(widen(per_row_or_token("advantage", advantage, log_prob.shape)))
        log_ratio = log_prob - old
        trusted = self._trusted(mask, log_ratio)
        region = trust_region(self.clip_epsilon_low, self.clip_epsilon_high)
        # A ratio that is not trusted may overflow. It is counted as clipped, and has no gradient.
        clipped = clipped_surrogate(trusted.clear(log_ratio, log_ratio.detach()), advantage, region)

        out = {"loss_objective": self._aggregate(-clipped.gain, mask, trusted)}
        metrics = {"clip_fraction": clipped.is_outside, "kl_approx": -log_ratio}
        if entropy is not None:
            out["loss_entropy"] = self._aggregate(-self.entropy_coeff * entropy, mask, trusted)
            metrics["entropy"] = entropy

        anchors = {} if self.kl_to_inference_coeff is None else {"kl_to_inference": old}
        if self.kl_to_ref_coeff is not None and self.kl_to_ref_coeff > 0:
            padding = self.ref_log_prob_padding_side, self.ref_log_prob_padding_value
            anchors["kl_to_ref"] = stored("ref_log_probs", *padding)
        for name, anchor in anchors.items():
            kl = mask.mean(approx_kl(log_prob, anchor, trusted.keep))
            out |= {f"loss_{name}": getattr(self, f"{name}_coeff") * kl, name: kl.detach()}

        assert trusted.keep is not None
        flat = Mask(trusted.keep.flatten(), group=self.group)
        out["ESS"] = effective_sample_size(log_ratio.detach().flatten(), flat)
        return self.output_type(**out, **mask.means(metrics))

    def _score(
        self, data: TensorDictBase, padder: Padder
    ) -> tuple[Mask, Tensor, Tensor | None, Tensor | None]:
        """Which tokens count, their log-probs, their entropy for a bonus, and `Scored.hidden`."""
        valid = self._validity(padder.masks(data, self._mask_keys(data)))
        if unpads(self.actor_network):  # it would take a row of zeros for padding, and drop it
            valid = replace(valid, fill="copy")
        inputs = without_masked_rows(data, valid, data.batch_dims, [*self._actor_keys(), ATTENTION])
        logits, tokens, chosen, hidden = run_actor(
            self.actor_network, inputs, self.masking_strategy, self.tensor_keys.action, padder
        )
        keep = as_bool(valid.clear(chosen))
        scores = token_log_probs(logits, tokens, keep, with_entropy=self.entropy_bonus)
        log_prob, entropy = scores if self.entropy_bonus else (scores, None)
        return Mask(keep, group=self.group), log_prob, entropy, hidden

    def _trusted(self, mask: Mask, log_ratio: Tensor) -> Mask:
        """The tokens that count and are within `kl_mask_threshold`. A NaN stays among them."""
        if self.kl_mask_threshold is None or self.kl_mask_threshold <= 0:
            return mask
        is_far = log_ratio.detach().square() / 2 > self.kl_mask_threshold
        return Mask(mask.clear(~is_far), group=self.group)

    def _aggregate(self, loss: Tensor, mask: Mask, trusted: Mask) -> Tensor:
        """In TorchRL's shapes: `[..., T, 1]`, `[1]` for a mean over the rows, or a scalar."""
        if "none" in (self.aggregation, self.reduction):
            return trusted.clear(loss).unsqueeze(-1)
        if self.aggregation == "prompt_mean":
            return Sequences(mask, loss).once_each().mean(Sequences(trusted, loss).mean(loss), 0)
        return trusted.mean(loss)


@drop_in
class DAPO(GRPOLoss):
    """TorchRL's `DAPO` (Yu et al. 2025): `GRPOLoss`, usually with `clip_epsilon=(0.2, 0.28)`."""

    output_type = llm.DAPOLossOutput
