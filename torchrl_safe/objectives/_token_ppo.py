"""Policy-gradient objectives for language models, token by token."""

from __future__ import annotations

import dataclasses
from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl.objectives import LossModule

from .._public import public
from ..data._alignment import pad_right, with_ndim
from ..data._keys import require
from ..data._validity import Validity
from ..functional import approx_kl, token_log_probs
from ..functional._aggregate import MODES, aggregate_under
from ..functional._checks import check_choice, check_non_negative
from ..functional._distributed import Group
from ..functional._kl import ESTIMATORS
from ..functional._logits import temperature_divisor
from ..functional._mask import Mask, widen
from ..functional._surrogates import (
    cispo_surrogate,
    clipped_surrogate,
    sequence_log_ratio,
    trust_region,
)
from ..functional._tokens import check_aligned, check_token_mask
from ._shared.mask_options import MaskKey, MaskOptions


@public
class TokenPPOLoss(MaskOptions, LossModule):
    """PPO, GSPO or CISPO over the tokens that count.

    It reads these entries, which `set_keys` renames. All are `[batch, T]` unless noted.

    | Key | Holds |
    |---|---|
    | `mask` | Which tokens count, or `[batch]` for whole sequences; a float is also a weight. |
    | `logits` and `tokens` | `[batch, T, vocabulary]`, in which position `t` scores token `t`. |
    | `log_prob`, `entropy` | Read if there are no `logits`; `entropy` only for a bonus. |
    | `old_log_prob` | The policy's log-probs before the update. |
    | `advantage` | For each token, or `[batch]` or `[batch, 1]` for each sequence. |
    | `ref_log_prob` | The reference policy's. Needed if `kl_coeff` is positive. |
    | `sampler_log_prob` | Optional: the inference engine's, for `mult_prob_error`. |

    It returns `loss_objective`; `loss_kl` and `loss_entropy` if their coefficients are positive;
    and means over the tokens: `probs_ratio`, `probs_ratio_clamped`, `clip_fraction`, `kl_approx`
    (old policy to current), `kl` (current to reference, if there is one), `entropy` (with a
    bonus), and `mult_prob_error`, which is `exp|sampler − old|`, or `exp|old − current|` without
    the sampler's log-probs.

    Args:
        actor_network: Writes `logits`, or `log_prob`. Without one, the tensordict holds them. Its
            inputs are not cleared, since a prompt is masked here and is still context.
        objective: `"ppo"` is `min(r·A, clip(r)·A)` (Schulman et al. 2017). `"gspo"` takes for `r`
            its geometric mean over the sequence (Zheng et al. 2025). `"cispo"` is
            `stop_grad(clip(r))·A·log π` (MiniMax 2025).
        clip_epsilon: How far `r` may go from 1, or a `(below, above)` pair. A `below` of 1 or
            more sets no lower bound.
        dual_clip: Caps `r` where the advantage is negative (Ye et al. 2020). Above 1.
        kl_coeff: The weight of the KL penalty.
        kl_estimator: One of `approx_kl`'s.
        entropy_coeff: The weight of the entropy bonus.
        aggregation: One of `aggregate`'s modes.
        normalize_advantage: Normalise over the tokens that count, or over the sequences that have
            one if there is an advantage for each sequence. Weights count as frequencies, as in
            `masked_var`, so they must sum to more than 1.
        temperature: The one that the tokens were sampled at. It applies to `logits`.
        loss_mask_key: A further mask, for padded sequences; as in `PPOLoss`.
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

    default_keys = _AcceptedKeys

    def __init__(
        self,
        actor_network: TensorDictModuleBase | None = None,
        *,
        objective: str = "ppo",
        clip_epsilon: float | tuple[float, float] = 0.2,
        dual_clip: float | None = None,
        kl_coeff: float = 0.0,
        kl_estimator: str = "k3",
        entropy_coeff: float = 0.0,
        aggregation: str = "token_mean",
        normalize_advantage: bool = False,
        temperature: float = 1.0,
        loss_mask_key: MaskKey = "auto",
        group: Group = None,
    ) -> None:
        check_choice("objective", objective, ("ppo", "gspo", "cispo"))
        check_choice("kl_estimator", kl_estimator, ESTIMATORS)
        check_choice("aggregation", aggregation, MODES)
        check_non_negative("kl_coeff", kl_coeff)
        check_non_negative("entropy_coeff", entropy_coeff)
        temperature_divisor(temperature)
        _log_bounds(clip_epsilon)
        if dual_clip is not None and (objective == "cispo" or not dual_clip > 1):
            raise ValueError(
                f"`dual_clip` must be above 1, and is for 'ppo' and 'gspo' only; "
                f"found {dual_clip} with {objective!r}."
            )
        super().__init__(loss_mask_key=loss_mask_key, group=group)
        self.actor_network = actor_network
        self.objective = objective
        self.clip_epsilon = clip_epsilon
        self.dual_clip = dual_clip
        self.kl_coeff = kl_coeff
        self.kl_estimator = kl_estimator
        self.entropy_coeff = entropy_coeff
        self.aggregation = aggregation
        self.normalize_advantage = normalize_advantage
        self.temperature = temperature

    @property
    def functional(self) -> bool:
        return False

    def _data_keys(self) -> list[NestedKey]:
        """Every entry that may be read."""
        keys = list(vars(self.tensor_keys).values())
        return keys + [key for key in getattr(self.actor_network, "in_keys", ()) if key not in keys]

    _out_keys: list[str] | None = None

    @property
    def out_keys(self) -> list[str]:
        if self._out_keys is not None:
            return self._out_keys
        keys = ["loss_objective"]
        keys += ["loss_kl", "kl"] if self.kl_coeff else []
        keys += ["loss_entropy", "entropy"] if self.entropy_coeff else []
        ratios = ["probs_ratio", "probs_ratio_clamped", "clip_fraction"]
        return [*keys, *ratios, "kl_approx", "mult_prob_error"]

    @out_keys.setter
    def out_keys(self, keys: list[str]) -> None:
        self._out_keys = keys

    @dispatch
    def forward(
        self, tensordict: TensorDictBase, *, normalizer: float | Tensor | None = None
    ) -> TensorDictBase:
        """Compute the losses. `normalizer` is `aggregate`'s, and leaves the metrics as they are."""
        log_prob, entropy, mask = self._score(tensordict)
        old = self._fixed(tensordict, "old_log_prob", log_prob, mask)
        gain, metrics = self._gain(log_prob, old, self._advantage(tensordict, old, mask), mask)
        losses = {"loss_objective": -gain}

        if self.kl_coeff or self._has(tensordict, "ref_log_prob"):
            reference = self._fixed(tensordict, "ref_log_prob", log_prob, mask)
            metrics["kl"] = approx_kl(log_prob, reference, estimator=self.kl_estimator)
        if self.kl_coeff:
            losses["loss_kl"] = self.kl_coeff * metrics["kl"]
        if entropy is not None:
            losses["loss_entropy"], metrics["entropy"] = -self.entropy_coeff * entropy, entropy
        other = log_prob
        if self._has(tensordict, "sampler_log_prob"):
            other = self._fixed(tensordict, "sampler_log_prob", log_prob, mask)
        metrics["mult_prob_error"] = (other - old).abs().exp()
        metrics["kl_approx"] = old - log_prob

        out = {k: aggregate_under(mask, v, self.aggregation, normalizer) for k, v in losses.items()}
        return TensorDict(out | mask.means(metrics), [])

    def _gain(
        self, log_prob: Tensor, old: Tensor, advantage: Tensor, mask: Mask
    ) -> tuple[Tensor, dict[str, Tensor]]:
        region, log_ratio = _log_bounds(self.clip_epsilon), log_prob - old
        if self.objective == "gspo":
            log_ratio = sequence_log_ratio(log_ratio, mask)
        if self.objective == "cispo":
            clipped = cispo_surrogate(log_prob, log_ratio, advantage, region)
        else:
            clipped = clipped_surrogate(log_ratio, advantage, region, dual_clip=self.dual_clip)
        return clipped.gain, {
            "probs_ratio": log_ratio.detach().exp(),
            "probs_ratio_clamped": clipped.log_ratio.exp(),
            "clip_fraction": clipped.is_outside,
        }

    def _score(self, data: TensorDictBase) -> tuple[Tensor, Tensor | None, Mask]:
        """The current policy's log-probs, its entropy if that earns a bonus, and the mask."""
        keys = self.tensor_keys
        if self.actor_network is not None:
            data = self.actor_network(data.exclude(keys.logits, keys.log_prob).copy())
        entropy = None
        if self._has(data, "logits"):
            logits, tokens = data.get(keys.logits), require(data, keys.tokens, "tokens")
            check_aligned("logits", logits, tokens)
            _check_live(logits, data.get(keys.log_prob, None))
            given = self._token_mask(data, tokens)
            scores = token_log_probs(
                logits,
                tokens,
                given,
                temperature=self.temperature,
                with_entropy=self.entropy_coeff > 0,
            )
            log_prob, entropy = scores if self.entropy_coeff else (scores, None)
        else:
            remedy = f"Add it, or add {keys.logits!r} and {keys.tokens!r}."
            log_prob = require(data, keys.log_prob, "log_prob", remedy)
            given = self._token_mask(data, log_prob)
            if self.entropy_coeff:
                entropy = self._per_token(data, "entropy", log_prob)
        mask = Mask.parse(given, log_prob, "log_prob", self.group)
        return mask.clear(log_prob), entropy, mask

    def _token_mask(self, data: TensorDictBase, tokens: Tensor) -> Tensor:
        """The `mask` entry, times that of `loss_mask_key`."""
        mask = require(data, self.tensor_keys.mask, "mask")
        if mask.shape == (*tokens.shape, 1):
            mask = mask.squeeze(-1)
        if data.batch_dims and mask.ndim < tokens.ndim:
            mask = pad_right(mask, tokens.ndim)
        check_token_mask(mask, tokens.shape)
        mask = self._validity(data).clear(mask.expand_as(tokens))
        for key in self._named_mask_keys():
            if (weight := data.get(key)).is_floating_point():
                mask = mask * with_ndim(weight, mask.ndim)
        return mask

    def _advantage(self, data: TensorDictBase, like: Tensor, mask: Mask) -> Tensor:
        advantage = require(data, self.tensor_keys.advantage, "advantage").detach()
        sequences = like.shape[:-1]
        if advantage.shape in (sequences, (*sequences, 1)):
            advantage = advantage.reshape(*sequences, 1)
            assert mask.keep is not None
            mask = Validity(mask.keep.expand_as(like), group=self.group)
        else:
            advantage = self._per_token(data, "advantage", like).detach()
        return (
            mask.normalize(advantage, None, 1e-8)
            if self.normalize_advantage
            else mask.clear(advantage)
        )

    def _fixed(self, data: TensorDictBase, name: str, like: Tensor, mask: Mask) -> Tensor:
        return mask.clear(widen(self._per_token(data, name, like).detach()))

    def _per_token(self, data: TensorDictBase, name: str, like: Tensor) -> Tensor:
        entry = require(data, getattr(self.tensor_keys, name), name)
        if entry.shape not in (like.shape, (*like.shape, 1)):
            raise ValueError(
                f"`{name}` has shape {tuple(entry.shape)}, but the tokens have shape "
                f"{tuple(like.shape)}. If they are off by one, shift both alike."
            )
        return entry.reshape(like.shape)

    def _has(self, data: TensorDictBase, name: str) -> bool:
        return data.get(getattr(self.tensor_keys, name), None) is not None

    def _forward_value_estimator_keys(self, **kwargs: Any) -> None:
        """`set_keys` calls this; there is no value estimator to tell."""


def _check_live(logits: Tensor, log_prob: Tensor | None) -> None:
    if log_prob is not None and log_prob.requires_grad and not logits.requires_grad:
        raise ValueError(
            "`logits` is read in place of `log_prob`, but only `log_prob` requires grad. "
            "Drop the rollout's `logits`, or point set_keys(logits=...) elsewhere."
        )


def _log_bounds(clip_epsilon: float | tuple[float, float]) -> tuple[float | Tensor, ...]:
    pair = clip_epsilon if isinstance(clip_epsilon, tuple | list) else (clip_epsilon,) * 2
    if len(pair) != 2 or not (pair[0] >= 0 and pair[1] >= 0):
        raise ValueError(
            f"`clip_epsilon` must be a number, 0 or more, or a pair of them; found {clip_epsilon}."
        )
    return trust_region(*pair)
