"""Policy-gradient objectives for language models, token by token."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.objectives import LossModule

from ..._public import public
from ...functional import approx_kl
from ...functional._aggregate import MODES, aggregate_under
from ...functional._checks import check_choice, check_non_negative
from ...functional._distributed import Group
from ...functional._kl import ESTIMATORS, weighted_by_ratio
from ...functional._logits import temperature_divisor
from ...functional._sampler import CORRECTIONS, LEVELS, log_bounds, sampler_weight
from ...functional._surrogates import (
    cispo_surrogate,
    clipped_surrogate,
    sequence_log_ratio,
    trust_region,
)
from ...masking._entries import path
from ...masking._reading import MaskKey
from ._token_batch import OTHER_POLICIES, TokenBatch
from ._token_loss import TokenLoss, without_masked_rows


@public
class TokenPPOLoss(TokenLoss, LossModule):
    """PPO, GSPO or CISPO over the tokens that count.

    It reads these entries, which `set_keys` renames. All are `[batch, T]` unless noted.

    | Key | Holds |
    |---|---|
    | `mask` | Which tokens count, or `[batch]` for whole rows; a float is also a weight. |
    | `logits` and `tokens` | `[batch, T, vocabulary]`, in which position `t` scores token `t`. |
    | `log_prob`, `entropy` | Read if there are no `logits`. `entropy` is optional. |
    | `old_log_prob` | The policy's log-probs before the update. |
    | `advantage` | For each token, or `[batch]`, `[batch, 1]` or `[batch, 1, 1]` for each row. |
    | `objective_weight` | Optional, shaped like `advantage`: a fixed factor on the objective. |
    | `ref_log_prob` | The reference policy's. Needed if `kl_coeff` is positive. |
    | `sampler_log_prob` | Optional: the inference engine's. Needed for `sampler_correction`. |
    | `sampler_mask` | Optional: non-zero for the tokens that the engine scored. |
    | `segment_ids` | Optional: packs several sequences into a row, as in `aggregate`. |

    It returns `loss_objective`; `loss_kl` and `loss_entropy` if their coefficients are positive;
    and means over the tokens: `probs_ratio`, `probs_ratio_clamped`, `clip_fraction`, `kl_approx`
    (old policy to current), `kl` (current to reference, if there is one), `entropy` (if it is
    read or computed), and `mult_prob_error`, which is `exp|sampler − old|`, or `exp|old − current|`
    without the sampler's log-probs. A `sampler_correction` adds `sampler_ratio`, from before the
    bounds, and `sampler_cut_fraction`. The sampler's metrics cover the tokens that it scored.

    `out_keys` lists what every call returns, so it has `kl` only if `kl_coeff` is positive, and
    `entropy` only with a bonus or `with_entropy`.

    Args:
        actor_network: Writes `logits`, or `log_prob`. Without one, the tensordict holds them.
            With one, `old_log_prob` may be stored under the key that it writes.
        objective: `"ppo"` is `min(r·A, clip(r)·A)` (Schulman et al. 2017). `"gspo"` takes for `r`
            its geometric mean over the sequence (Zheng et al. 2025). `"cispo"` is
            `stop_grad(clip(r))·A·log π` (MiniMax 2025).
        clip_epsilon: How far `r` may go from 1, or a `(below, above)` pair. A `below` of 1 or
            more sets no lower bound.
        dual_clip: Caps `r` where the advantage is negative (Ye et al. 2020). Above 1.
        kl_coeff: The weight of the KL penalty.
        kl_estimator: One of `approx_kl`'s.
        weight_kl_by_ratio: Multiplies each token's penalty by `exp(current − old)`, with its
            gradient (DeepSeek-AI 2025). The `kl` metric stays as it is.
        entropy_coeff: The weight of the entropy bonus.
        with_entropy: Computes the `entropy` metric from `logits` even without a bonus.
        aggregation: One of `aggregate`'s modes.
        normalize_advantage: `True` normalises over the tokens that count. Weights count as
            frequencies, as in `masked_var`, so they must sum to more than 1. `"sequence"` gives
            each sequence a weight of 1, as does `True` if there is an advantage for each row.
        temperature: The one that the tokens were sampled at. It applies to `logits`.
        sampler_correction: Weights the objective by `exp(old − sampler)`, without a gradient.
            `"truncate"` clamps that to `sampler_bounds`, and `"mask"` sets it to 0 outside them.
        sampler_bounds: `(low, high)`, both included.
        sampler_level: `"token"`, or `"sequence"` for the product of a sequence's ratios.
        loss_mask_key: A further mask, for padded rows; as in `PPOLoss`.
        fill: What the actor gets in a row that `loss_mask_key` masks whole: a `"copy"` of one that
            counts, or `"zeros"`, on which attention may give NaN. It gets every other row as it
            is, since a prompt is masked here and is still context.
        group: A process group. Losses, statistics and metrics then cover all ranks' data.
    """

    @dataclasses.dataclass
    class _AcceptedKeys:
        mask: NestedKey = "mask"
        logits: NestedKey = "logits"
        tokens: NestedKey = "tokens"
        log_prob: NestedKey = "log_prob"
        entropy: NestedKey = "entropy"
        old_log_prob: NestedKey = "old_log_prob"
        advantage: NestedKey = "advantage"
        ref_log_prob: NestedKey = "ref_log_prob"
        sampler_log_prob: NestedKey = "sampler_log_prob"
        sampler_mask: NestedKey = "sampler_mask"
        segment_ids: NestedKey = "segment_ids"
        objective_weight: NestedKey = "objective_weight"

    default_keys = _AcceptedKeys

    # Older pickles lack these.
    sampler_correction: str | None = None
    sampler_bounds: tuple[float, float] = (0.0, 2.0)
    sampler_level = "token"
    weight_kl_by_ratio = with_entropy = False
    _selected: tuple[str, ...] | None = None

    def __init__(
        self,
        actor_network: TensorDictModuleBase | None = None,
        *,
        objective: str = "ppo",
        clip_epsilon: float | tuple[float, float] = 0.2,
        dual_clip: float | None = None,
        kl_coeff: float = 0.0,
        kl_estimator: str = "k3",
        weight_kl_by_ratio: bool = False,
        entropy_coeff: float = 0.0,
        with_entropy: bool = False,
        aggregation: str = "token_mean",
        normalize_advantage: bool | Literal["sequence"] = False,
        temperature: float = 1.0,
        sampler_correction: str | None = None,
        sampler_bounds: tuple[float, float] = (0.0, 2.0),
        sampler_level: str = "token",
        loss_mask_key: MaskKey = "auto",
        fill: Literal["zeros", "copy"] = "copy",
        group: Group = None,
    ) -> None:
        check_choice("objective", objective, ("ppo", "gspo", "cispo"))
        check_choice("kl_estimator", kl_estimator, ESTIMATORS)
        check_choice("aggregation", aggregation, MODES)
        if sampler_correction is not None:
            check_choice("sampler_correction", sampler_correction, CORRECTIONS)
        check_choice("sampler_level", sampler_level, LEVELS)
        if isinstance(normalize_advantage, str) and normalize_advantage != "sequence":
            raise ValueError(
                f"`normalize_advantage` must be False, True or 'sequence', "
                f"found {normalize_advantage!r}."
            )
        check_non_negative("kl_coeff", kl_coeff)
        check_non_negative("entropy_coeff", entropy_coeff)
        temperature_divisor(temperature)
        _clip_region(clip_epsilon)
        log_bounds(sampler_bounds)
        if dual_clip is not None and (objective == "cispo" or not dual_clip > 1):
            raise ValueError(
                f"`dual_clip` must be above 1, and is for 'ppo' and 'gspo' only; "
                f"found {dual_clip} with {objective!r}."
            )
        super().__init__(loss_mask_key=loss_mask_key, fill=fill, group=group)
        self.actor_network = actor_network
        self.objective = objective
        self.clip_epsilon = clip_epsilon
        self.dual_clip = dual_clip
        self.kl_coeff = kl_coeff
        self.kl_estimator = kl_estimator
        self.weight_kl_by_ratio = weight_kl_by_ratio
        self.entropy_coeff = entropy_coeff
        self.with_entropy = with_entropy
        self.aggregation = aggregation
        self.normalize_advantage = normalize_advantage
        self.temperature = temperature
        self.sampler_correction = sampler_correction
        self.sampler_bounds = sampler_bounds
        self.sampler_level = sampler_level

    @property
    def functional(self) -> bool:
        return False

    def _data_keys(self) -> list[NestedKey]:
        """Every entry that may be read."""
        keys = [getattr(self.tensor_keys, name) for name in self._AcceptedKeys.__dataclass_fields__]
        return keys + [key for key in self._actor_keys() if key not in keys]

    @property
    def out_keys(self) -> list[str]:
        return self.out_keys_source if self._selected is None else list(self._selected)

    @property
    def out_keys_source(self) -> list[str]:
        keys = ["loss_objective"]
        keys += ["loss_kl", "kl"] if self.kl_coeff else []
        keys += ["loss_entropy", "entropy"] if self.entropy_coeff else []
        keys += ["entropy"] if self.with_entropy and not self.entropy_coeff else []
        keys += ["probs_ratio", "probs_ratio_clamped", "clip_fraction"]
        keys += ["kl_approx", "mult_prob_error"]
        return keys + (["sampler_ratio", "sampler_cut_fraction"] if self.sampler_correction else [])

    def select_out_keys(self, *out_keys: str) -> TokenPPOLoss:
        """Return only these outputs."""
        # tensordict's hook keeps an output that is also an input, and in 0.11 needs every input.
        for key in out_keys:
            check_choice("out_keys", key, self.out_keys)
        self._selected = out_keys
        return self

    def reset_out_keys(self) -> TokenPPOLoss:
        """Return every output again."""
        self._selected = None
        return self

    @dispatch
    def forward(
        self, tensordict: TensorDictBase, *, normalizer: float | Tensor | None = None
    ) -> TensorDictBase:
        """Compute the losses. `normalizer` is `aggregate`'s, and leaves the metrics as they are."""
        batch = self._read(tensordict)
        log_prob, entropy = batch.scores(
            self.temperature, self.with_entropy or self.entropy_coeff > 0
        )
        old = batch.fixed("old_log_prob")
        log_weight, sampler_metrics = self._compare_with_sampler(batch, log_prob, old)
        gain, metrics = self._gain(batch, log_prob, old, log_weight)
        losses = {"loss_objective": -gain}

        if self.kl_coeff or batch.has("ref_log_prob"):
            reference = batch.fixed("ref_log_prob")
            metrics["kl"] = approx_kl(log_prob, reference, estimator=self.kl_estimator)
        if self.kl_coeff:
            kl = metrics["kl"]
            penalty = weighted_by_ratio(kl, log_prob, old) if self.weight_kl_by_ratio else kl
            losses["loss_kl"] = self.kl_coeff * penalty
        if entropy is not None:
            metrics["entropy"] = entropy
        if self.entropy_coeff:
            losses["loss_entropy"] = -self.entropy_coeff * metrics["entropy"]

        for name, loss in losses.items():
            losses[name] = aggregate_under(batch.sequences, loss, self.aggregation, normalizer)
        out = TensorDict(losses | batch.mask.means(metrics) | sampler_metrics, [])
        return out if self._selected is None else out.select(*self._selected)

    def _gain(
        self, batch: TokenBatch, log_prob: Tensor, old: Tensor, log_weight: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        advantage, region = self._advantage(batch), _clip_region(self.clip_epsilon)
        log_ratio = log_prob - old
        if self.objective == "gspo":
            log_ratio = sequence_log_ratio(log_ratio, batch.sequences)
        weight = batch.spread("objective_weight") if batch.has("objective_weight") else None
        if weight is not None:
            otherwise = 0 if log_weight is None else log_weight
            log_weight = torch.where(weight == 0, -math.inf, otherwise)
        if log_weight is not None:  # so that a weight of 0 holds against an infinite ratio too
            log_ratio = log_ratio.clamp_max(torch.finfo(log_ratio.dtype).max)
        if self.objective == "cispo":
            clipped = cispo_surrogate(log_prob, log_ratio, advantage, region, log_weight)
        else:
            clipped = clipped_surrogate(log_ratio, advantage, region, log_weight, self.dual_clip)
        return clipped.gain if weight is None else weight * clipped.gain, {
            "probs_ratio": log_ratio.detach().exp(),
            "probs_ratio_clamped": clipped.log_ratio.exp(),
            "clip_fraction": clipped.is_outside,
            "kl_approx": old - log_prob,
        }

    def _advantage(self, batch: TokenBatch) -> Tensor:
        advantage = batch.spread("advantage")
        if not self.normalize_advantage:
            return advantage
        if batch.is_per_row("advantage") or self.normalize_advantage == "sequence":
            return batch.sequences.evenly_weighted(advantage).normalize(advantage, None, 1e-8)
        return batch.mask.normalize(advantage, None, 1e-8)

    def _compare_with_sampler(
        self, batch: TokenBatch, log_prob: Tensor, old: Tensor
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """The log of the objective's weights, if it has any, and the means of the mismatch."""
        scored, sampled = batch.mask, log_prob.detach()
        if self.sampler_correction or batch.has("sampler_log_prob"):
            scored, sampled = batch.scored_by_sampler(), batch.fixed("sampler_log_prob")
        log_ratio = scored.clear(old - sampled)
        metrics = {"mult_prob_error": log_ratio.abs().exp()}
        if not self.sampler_correction:
            return None, scored.means(metrics)
        if self.sampler_level == "sequence":
            log_ratio = batch.sequences.total(log_ratio)
        log_weight, is_cut = sampler_weight(
            log_ratio, scored, self.sampler_correction, self.sampler_bounds
        )
        metrics |= {"sampler_ratio": log_ratio.exp(), "sampler_cut_fraction": is_cut}
        return log_weight, scored.means(metrics)

    def _read(self, data: TensorDictBase) -> TokenBatch:
        stored: dict[str, Tensor] = {}
        if self.actor_network is not None:
            stored, data = self._stored(data), self._act(data)
        valid = self._validity(data)
        batch = TokenBatch(data, self.tensor_keys, valid, self._named_mask_keys(), stored)
        if len(batch.shape) > 2 and batch.shape[-1] == 1 and self._needs_sequences(batch):
            raise ValueError(
                f"The tokens have shape {tuple(batch.shape)}, which may be `[batch, T, 1]` or "
                "sequences of one token, and this loss must know which. Reshape the tokens, or "
                "`log_prob`, to `[sequences, T]`."
            )
        return batch

    def _needs_sequences(self, batch: TokenBatch) -> bool:
        """Whether any result depends on which tokens belong together."""
        return (
            self.objective == "gspo"
            or self.aggregation != "token_mean"
            or self.sampler_level == "sequence"
            or self.normalize_advantage == "sequence"
            or (self.normalize_advantage and batch.mask.weight is not None)
        )

    def _stored(self, data: TensorDictBase) -> dict[str, Tensor]:
        """Other policies' log-probs, safe from the actor's outputs. Its inputs it may rework."""
        read = [path(key) for key in self._actor_keys()]
        keys = {name: getattr(self.tensor_keys, name) for name in OTHER_POLICIES}
        found = {name: data.get(key, None) for name, key in keys.items() if path(key) not in read}
        return {name: entry for name, entry in found.items() if entry is not None}

    def _act(self, data: TensorDictBase) -> TensorDictBase:
        """Run the actor on a copy, without the rollout's scores and with padded rows filled."""
        assert self.actor_network is not None
        keys, mask_keys = self.tensor_keys, self._mask_keys(data)
        inputs = data.exclude(keys.logits, keys.log_prob).copy()
        # A mask that is not there yet is for the actor to write.
        if mask_keys and all(data.get(key, None) is not None for key in mask_keys):
            row_dims = _row_dims(data, keys)
            inputs = without_masked_rows(inputs, self._validity(data), row_dims, self._actor_keys())
            for key in mask_keys:  # a copied row must not come to count
                inputs.set(key, data.get(key))
        return self.actor_network(inputs)

    def _forward_value_estimator_keys(self, **kwargs: Any) -> None:
        """`set_keys` calls this; there is no value estimator to tell."""


def _row_dims(data: TensorDictBase, keys: Any) -> int:
    """How many dimensions come before the tokens', which may itself be a batch dimension."""
    old: Tensor | None = data.get(keys.old_log_prob, None)
    if old is None:  # the actor writes it
        return min(data.batch_dims, 1)
    return max(old.ndim - 1 - (old.ndim > 2 and old.shape[-1] == 1), 0)


def _clip_region(clip_epsilon: float | tuple[float, float]) -> tuple[float | Tensor, ...]:
    pair = clip_epsilon if isinstance(clip_epsilon, tuple | list) else (clip_epsilon,) * 2
    if len(pair) != 2 or not (pair[0] >= 0 and pair[1] >= 0):
        raise ValueError(
            f"`clip_epsilon` must be a number, 0 or more, or a pair of them; found {clip_epsilon}."
        )
    return trust_region(*pair)
