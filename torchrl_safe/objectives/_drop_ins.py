"""TorchRL's losses that need little more than `masked`. Each keeps TorchRL's own code."""

from __future__ import annotations

import copy
from dataclasses import replace

from tensordict import TensorDictBase
from tensordict.nn import dispatch
from tensordict.utils import NestedKey
from torch import Tensor
from torchrl import objectives
from torchrl.envs import ExplorationType
from torchrl.objectives.value import TD0Estimator

from .. import _compat
from ..estimators._estimator import Estimator
from ..masking._calls import networks_in, unmasked
from ..masking._inputs import samplers
from ..masking._memory import runs_along_time
from ..masking._pooling import refuse_group
from ..masking._reading import LOG_PROB, Reading
from ..masking._rules import refuse_to_skip
from ..masking._signatures import drop_in
from ..masking._validity import pad_right
from ..networks._calling import action_mask_keys, distribution
from ..networks._policy import Policy, is_discrete
from ._temperature import Tempered
from ._torchrl_loss import RULES, TorchRLLoss

Metrics = dict[str, Tensor]


class _SoftActor(TorchRLLoss, Tempered):
    """Reports as `"entropy"` a plain mean of the log-probs that its `actor_loss` gives."""

    def _without_masked_rows(self, out: TensorDictBase, data: TensorDictBase) -> TensorDictBase:
        """Those log-probs are 0 where masked, so only the divisor is wrong."""
        if "entropy" not in out or (keep := self._validity(data).keep) is None:
            return out
        return _with_entropy(out, out["entropy"] * keep.numel() / keep.sum().clamp_min(1))


@drop_in
class SACLoss(_SoftActor, objectives.SACLoss):
    """TorchRL's `SACLoss` for continuous actions, `masked`.

    Like each of these drop-ins, it takes TorchRL's arguments, and `loss_mask_key`, `fill`,
    `agent_keys` and `group` as `masked` does. With a `value_network` it cannot skip.
    """

    _takes_weights, _next_actor = True, "actor_network_params"

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """TorchRL's losses and metrics."""
        return self._without_masked_rows(super().forward(tensordict), tensordict)

    @unmasked
    def alpha_loss(self, log_prob: Tensor, tensordict: TensorDictBase | None = None) -> Tensor:
        """The temperature's loss in each state. Once anything is masked, pass the batch too."""
        if tensordict is not None:
            return self._on_rows(
                lambda rows: self._alpha_loss(rows[LOG_PROB]), log_prob, tensordict
            )
        self._check_nothing_was_masked()
        return self._alpha_loss(log_prob)

    def _can_skip(self) -> bool:
        return getattr(self, "value_network", None) is None  # each critic gets an equal share

    def _check_can_skip(self, data: TensorDictBase) -> None:
        super()._check_can_skip(data)
        if not self._can_skip():
            raise refuse_to_skip("value_network", type(self.value_network).__name__)

    def _hand_over_mask(self, batch: Reading, is_empty: bool) -> None:
        """`skip_done_states` would take a gap for an episode's end, and choose no action there."""
        super()._hand_over_mask(batch, is_empty)
        if self.skip_done_states and (batch.is_prepared or batch.gaps is not None):
            estimator, key = self.value_estimator, batch.key("done")
            if not isinstance(estimator, Estimator | TD0Estimator):
                raise ValueError(
                    f"With `skip_done_states`, {type(estimator).__name__} cannot stop at the "
                    "padding. Derive it from one of torchrl_safe's estimators."
                )
            batch.data.set(key, batch.done.reshape(batch.data.get(key).shape))


@drop_in
class TQCLoss(_SoftActor, _compat.TQCLoss):
    """TorchRL's `TQCLoss`, `masked`. Needs TorchRL 0.14."""

    _selects_for_estimator, _next_actor = True, "actor_network_params"
    alpha_loss = SACLoss.alpha_loss

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """TorchRL's losses and metrics."""
        return self._without_masked_rows(super().forward(tensordict), tensordict)


@drop_in
class CrossQLoss(TorchRLLoss, Tempered, objectives.CrossQLoss):
    """TorchRL's `CrossQLoss`, `masked`. It can only skip."""

    _next_actor = "actor_network_params"

    @unmasked
    def alpha_loss(self, log_prob: Tensor, tensordict: TensorDictBase | None = None) -> Tensor:
        """The temperature's loss. Once anything is masked, pass the batch too."""

        def term(log_prob: Tensor, rows: TensorDictBase | None) -> Tensor:
            return objectives.CrossQLoss.alpha_loss(self, log_prob, *_compat.alpha_batch(rows))

        if tensordict is not None:
            return self._on_rows(lambda rows: term(rows[LOG_PROB], rows), log_prob, tensordict)
        self._check_nothing_was_masked()
        return term(log_prob, None)

    def _batch_statistic(self) -> str:
        return "the batch normalisation in its critics"


@drop_in
class REDQLoss(TorchRLLoss, objectives.REDQLoss):
    """TorchRL's `REDQLoss`, `masked`."""

    _mask_rules = replace(
        RULES,
        ensemble_outputs=("loss_actor", "loss_qvalue", "loss_alpha", "state_action_value_actor"),
    )
    _selects_for_estimator, _next_actor = True, "target_actor_network_params"

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """TorchRL's losses and metrics."""
        batch, log_probs = self._reading(tensordict), []

        def note(log_prob: Tensor) -> Tensor:
            log_probs.append(log_prob.detach())
            return self._loss_alpha(log_prob)

        # Only `_loss_alpha` sees the log-probs of both states, which "entropy" averages.
        twin = self if batch.valid.keep is None else copy.copy(self)
        if twin is not self:
            twin._loss_alpha = note
        out = super(REDQLoss, twin).forward(tensordict)
        if log_probs and "entropy" in out:
            out = _with_entropy(
                out, -replace(batch.valid, group=None).mean(log_probs[0].movedim(0, -1))
            )
        if tensordict.shape == (1,) and batch.seams is not None:
            # TorchRL has squeezed the one row that counts out of these.
            for name in ["action_log_prob_actor"] + ["loss_alpha"] * (self.reduction == "none"):
                out.set(name, out.get(name).unsqueeze(-1))
        return out


class _DeterministicActor(TorchRLLoss):
    """Trains its actor through the critic, by the gradient of the action that it chooses."""

    _next_actor: str | None = "target_actor_network_params"

    def _hand_over_mask(self, batch: Reading, is_empty: bool) -> None:
        for sampler in samplers(self.actor_network):
            kind = getattr(sampler.distribution_class, "func", sampler.distribution_class)
            is_drawn = self.deterministic_sampling_mode == ExplorationType.RANDOM
            if is_discrete(kind) and not (is_drawn and kind.has_rsample):
                raise TypeError(
                    f"`actor_network` ends in a {kind.__name__}, whose best action has no "
                    f"gradient, so {type(self).__name__} would never train it. For discrete "
                    "actions, use DiscreteSACLoss, DQNLoss or a PPO loss."
                )
        super()._hand_over_mask(batch, is_empty)


@drop_in
class TD3Loss(_DeterministicActor, objectives.TD3Loss):
    """TorchRL's `TD3Loss`, `masked`."""

    _mask_rules = replace(
        RULES, ensemble_outputs=("pred_value", "td_error", "state_action_value_actor")
    )
    _takes_weights = True


@drop_in
class TD3BCLoss(_DeterministicActor, objectives.TD3BCLoss):
    """TorchRL's `TD3BCLoss`, `masked`. It can only skip."""

    _mask_rules = replace(RULES, ensemble_outputs=("pred_value", "td_error"))

    def _batch_statistic(self) -> str:
        return "the weight of its Q-values, a mean over the batch"


@drop_in
class DDPGLoss(_DeterministicActor, objectives.DDPGLoss):
    """TorchRL's `DDPGLoss`, `masked`."""

    _takes_weights, _next_actor = True, None  # its estimator runs both networks

    def loss_value(
        self, tensordict: TensorDictBase, *args: Tensor, **kwargs: Tensor
    ) -> tuple[Tensor, Metrics]:
        """The critic's loss alone, and the metrics."""
        loss, metrics = super().loss_value(tensordict, *args, **kwargs)
        valid = replace(self._validity(tensordict), group=None)
        for name in ("target_value", "pred_value") if valid.keep is not None else ():
            metrics[f"{name}_max"] = valid.max(metrics[name])
        return loss, metrics


@drop_in
class CQLLoss(_SoftActor, objectives.CQLLoss):
    """TorchRL's `CQLLoss` for continuous actions, `masked`."""

    _mask_rules = replace(RULES, ensemble_outputs=("td_error",))
    _masks_since = (0, 15)  # 0.14 averages the conservative term before it masks

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """TorchRL's losses and metrics."""
        return self._without_masked_rows(super().forward(tensordict), tensordict)

    @unmasked
    def alpha_loss(
        self,
        tensordict: TensorDictBase | dict[NestedKey, Tensor],
        mask_tensordict: TensorDictBase | None = None,
    ) -> tuple[Tensor, Metrics]:
        """The temperature's loss, from the metrics of `actor_loss` and the batch that it got."""
        key = self.tensor_keys.log_prob

        def term(log_prob: Tensor, rows: TensorDictBase | None) -> tuple[Tensor, Metrics]:
            return objectives.CQLLoss.alpha_loss(self, {key: log_prob}, *_compat.alpha_batch(rows))

        is_batch = isinstance(tensordict, TensorDictBase) and self._mask_keys(tensordict)
        data = tensordict if mask_tensordict is None and is_batch else mask_tensordict
        if data is not None:
            return self._on_rows(lambda rows: term(rows[LOG_PROB], rows), tensordict[key], data)
        self._check_nothing_was_masked()
        return term(tensordict[key], tensordict if isinstance(tensordict, TensorDictBase) else None)

    def _hand_over_mask(self, batch: Reading, is_empty: bool) -> None:
        if batch.valid.group is not None and self.with_lagrange and self.reduction == "sum":
            raise refuse_group(self, "`with_lagrange`, whose threshold is no sum over the rows")
        if runs_along_time(networks_in(self)):
            raise ValueError(
                "CQLLoss repeats each step for its sampled actions, and a recurrent module would "
                "take the repeats for further steps. Run that module before the loss, and give the "
                "loss networks that read its features."
            )
        super()._hand_over_mask(batch, is_empty)


@drop_in
class IQLLoss(TorchRLLoss, objectives.IQLLoss):
    """TorchRL's `IQLLoss` (implicit Q-learning) for continuous actions, `masked`."""

    _mask_rules = replace(RULES, ensemble_outputs=("td_error",))
    _masks_since = (0, 15)  # 0.14 drops the mask in the critics' term
    _selects_for_estimator = True

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """TorchRL's losses and its metric."""
        out, valid = super().forward(tensordict), replace(self._validity(tensordict), group=None)
        if "entropy" not in out or valid.keep is None:
            return out
        return _with_entropy(out, -valid.mean(tensordict.get(self.tensor_keys.log_prob)))

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, Metrics]:
        """The actor's loss alone."""
        later = tensordict.get("next", None)
        stored = None if later is None else later.copy()
        result = super().actor_loss(tensordict)
        if stored is not None:  # a recurrent actor has blanked its next states, or added blank ones
            tensordict.set("next", stored)
        return result


@drop_in
class ReinforceLoss(TorchRLLoss, objectives.ReinforceLoss):
    """TorchRL's `ReinforceLoss`, `masked`."""

    # Its estimator bootstraps, and writes the terminal states' values.
    _mask_rules = replace(RULES, bootstraps=False)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """TorchRL's losses, for the stored action on every version."""
        keys, actor = self.tensor_keys, self.actor_network
        if not _compat.REINFORCE_DRAWS_ANEW or keys.action not in tensordict:
            return super().forward(tensordict)
        stored, valid = tensordict.select(*actor.out_keys, strict=False), self._validity(tensordict)
        out = super().forward(tensordict)
        params = self.actor_network_params if self.functional else None
        inputs, scored = tensordict.update(stored).copy(), (keys.action, valid)
        dist = distribution(actor, params, inputs, action_mask_keys(actor), scored)
        advantage = tensordict.get(keys.advantage).detach()
        log_prob = Policy(dist, keys.action, valid, advantage.ndim - 1).log_prob(tensordict)
        counted = replace(self._validity(tensordict), group=None)
        loss = counted.reduce(-pad_right(log_prob, advantage.ndim) * advantage, self.reduction)
        return out.set("loss_actor", loss.squeeze(-1))


@drop_in
class GAILLoss(TorchRLLoss, objectives.GAILLoss):
    """TorchRL's `GAILLoss`, `masked`. One mask covers a row's expert and collected step alike."""

    def _batch_statistic(self) -> str | None:
        return "its gradient penalty, a mean over the batch" if self.use_grad_penalty else None


@drop_in
class RNDLoss(TorchRLLoss, _compat.RNDLoss):
    """TorchRL's `RNDLoss`, `masked`. A terminal observation counts. Needs TorchRL 0.14."""

    _mask_rules = replace(RULES, bootstraps=False)

    def _hand_over_mask(self, batch: Reading, is_empty: bool) -> None:
        if batch.valid.group is not None and self.update_fraction < 1:
            raise refuse_group(self, "`update_fraction`, which picks a share of each rank's rows")
        super()._hand_over_mask(batch, is_empty)


def _with_entropy(out: TensorDictBase, entropy: Tensor) -> TensorDictBase:
    """Beside unreduced losses, TorchRL keeps a scalar as data that is no tensor."""
    is_tensor = isinstance(out.get("entropy"), Tensor)
    return out.set("entropy", entropy) if is_tensor else out.set_non_tensor("entropy", entropy)
