# The arguments that each constructor passes on to TorchRL 0.15, for editors and type checkers.
# Written by `python test/test_editor_stub.py`.
# fmt: off
# isort: skip_file

from typing import TYPE_CHECKING, Any, Literal

from ..functional._distributed import Group
from ._shared.mask_options import MaskKey
from ._a2c import A2CLoss as _A2CLoss
from ._dqn import DQNLoss as _DQNLoss
from ._ppo import ClipPPOLoss as _ClipPPOLoss
from ._ppo import IPPOLoss as _IPPOLoss
from ._ppo import KLPENPPOLoss as _KLPENPPOLoss
from ._ppo import MAPPOLoss as _MAPPOLoss
from ._ppo import PPOLoss as _PPOLoss
from ._qmix import QMixerLoss as _QMixerLoss
from ._sac import DiscreteSACLoss as _DiscreteSACLoss
from .llm import TokenPPOLoss as TokenPPOLoss
from .value import GAE as _GAE
from .value import MultiAgentGAE as _MultiAgentGAE
from .value import TD0Estimator as _TD0Estimator
from .value import TD1Estimator as _TD1Estimator
from .value import TDLambdaEstimator as _TDLambdaEstimator

if TYPE_CHECKING:
    class GAE(_GAE):
        def __init__(
            self, *, gamma: Any, lmbda: Any, value_network: Any, average_gae: Any = False,
            differentiable: Any = False, vectorized: Any = None, skip_existing: Any = None,
            advantage_key: Any = None, value_target_key: Any = None, value_key: Any = None,
            shifted: Any = False, device: Any = None, time_dim: Any = None,
            auto_reset_env: Any = False, deactivate_vmap: Any = False, value_chunk_size: Any = None,
            num_chunks: Any = None, num_chunk: Any = None, value_chunk_dim: Any = 0,
            shifted_budget: Any = 1, group_key: Any = None, loss_mask_key: MaskKey = "auto",
            fill: Literal["zeros", "copy"] = "zeros", group: Group = None,
        ) -> None: ...

    class A2CLoss(_A2CLoss):
        def __init__(
            self, actor_network: Any = None, critic_network: Any = None, *,
            entropy_bonus: Any = True, samples_mc_entropy: Any = 1, entropy_coeff: Any = None,
            critic_coeff: Any = 1.0, loss_critic_type: Any = "smooth_l1",
            advantage_norm: Any = None, gamma: Any = None, separate_losses: Any = False,
            advantage_key: Any = None, value_target_key: Any = None, functional: Any = True,
            actor: Any = None, critic: Any = None, reduction: Any = None, clip_value: Any = None,
            loss_mask_key: MaskKey = "auto", fill: Literal["zeros", "copy"] = "zeros",
            group: Group = None,
        ) -> None: ...

    class DQNLoss(_DQNLoss):
        def __init__(
            self, value_network: Any, *, loss_function: Any = "l2", delay_value: Any = True,
            double_dqn: Any = False, gamma: Any = None, action_space: Any = None,
            priority_key: Any = None, reduction: Any = None, use_prioritized_weights: Any = "auto",
            loss_mask_key: MaskKey = "auto", fill: Literal["zeros", "copy"] = "zeros",
            group: Group = None,
        ) -> None: ...

    class DiscreteSACLoss(_DiscreteSACLoss):
        def __init__(
            self, actor_network: Any, qvalue_network: Any, *, action_space: Any = None,
            num_actions: Any = None, num_qvalue_nets: Any = 2, loss_function: Any = "smooth_l1",
            alpha_init: Any = 1.0, min_alpha: Any = None, max_alpha: Any = None,
            fixed_alpha: Any = False, target_entropy_weight: Any = 0.98,
            target_entropy: Any = "auto", delay_qvalue: Any = True, priority_key: Any = None,
            separate_losses: Any = False, reduction: Any = None, skip_done_states: Any = False,
            deactivate_vmap: Any = False, use_prioritized_weights: Any = "auto",
            scalar_output_mode: Any = None, loss_mask_key: MaskKey = "auto",
            fill: Literal["zeros", "copy"] = "zeros", group: Group = None,
        ) -> None: ...

    class PPOLoss(_PPOLoss):
        def __init__(
            self, actor_network: Any = None, critic_network: Any = None, *,
            entropy_bonus: Any = True, samples_mc_entropy: Any = 1, entropy_coeff: Any = None,
            log_explained_variance: Any = True, critic_coeff: Any = None,
            loss_critic_type: Any = "smooth_l1", normalize_advantage: Any = False,
            normalize_advantage_exclude_dims: Any = (), advantage_norm: Any = None,
            gamma: Any = None, separate_losses: Any = False, advantage_key: Any = None,
            value_target_key: Any = None, value_key: Any = None, functional: Any = True,
            actor: Any = None, critic: Any = None, reduction: Any = None, clip_value: Any = None,
            delay_actor: Any = False, max_importance_ratio: Any = None, device: Any = None,
            loss_mask_key: MaskKey = "auto", fill: Literal["zeros", "copy"] = "zeros",
            group: Group = None,
        ) -> None: ...

    class QMixerLoss(_QMixerLoss):
        def __init__(
            self, local_value_network: Any, mixer_network: Any, *, loss_function: Any = "l2",
            delay_value: Any = True, gamma: Any = None, action_space: Any = None,
            priority_key: Any = None, use_prioritized_weights: Any = "auto",
            loss_mask_key: MaskKey = "auto", fill: Literal["zeros", "copy"] = "zeros",
            group: Group = None,
        ) -> None: ...

    class TD0Estimator(_TD0Estimator):
        def __init__(
            self, *, gamma: Any, value_network: Any, shifted: Any = False,
            average_rewards: Any = False, differentiable: Any = False, advantage_key: Any = None,
            value_target_key: Any = None, value_key: Any = None, skip_existing: Any = None,
            device: Any = None, deactivate_vmap: Any = False, value_chunk_size: Any = None,
            num_chunks: Any = None, num_chunk: Any = None, value_chunk_dim: Any = 0,
            shifted_budget: Any = 1, group_key: Any = None, loss_mask_key: MaskKey = "auto",
            fill: Literal["zeros", "copy"] = "zeros", group: Group = None,
        ) -> None: ...

    class TD1Estimator(_TD1Estimator):
        def __init__(
            self, *, gamma: Any, value_network: Any, average_rewards: Any = False,
            differentiable: Any = False, skip_existing: Any = None, advantage_key: Any = None,
            value_target_key: Any = None, value_key: Any = None, shifted: Any = False,
            device: Any = None, time_dim: Any = None, deactivate_vmap: Any = False,
            value_chunk_size: Any = None, num_chunks: Any = None, num_chunk: Any = None,
            value_chunk_dim: Any = 0, shifted_budget: Any = 1, group_key: Any = None,
            loss_mask_key: MaskKey = "auto", fill: Literal["zeros", "copy"] = "zeros",
            group: Group = None,
        ) -> None: ...

    class TDLambdaEstimator(_TDLambdaEstimator):
        def __init__(
            self, *, gamma: Any, lmbda: Any, value_network: Any, average_rewards: Any = False,
            differentiable: Any = False, vectorized: Any = True, skip_existing: Any = None,
            advantage_key: Any = None, value_target_key: Any = None, value_key: Any = None,
            shifted: Any = False, device: Any = None, time_dim: Any = None,
            deactivate_vmap: Any = False, value_chunk_size: Any = None, num_chunks: Any = None,
            num_chunk: Any = None, value_chunk_dim: Any = 0, shifted_budget: Any = 1,
            group_key: Any = None, loss_mask_key: MaskKey = "auto",
            fill: Literal["zeros", "copy"] = "zeros", group: Group = None,
        ) -> None: ...

    class ClipPPOLoss(_ClipPPOLoss, PPOLoss):
        def __init__(
            self, actor_network: Any = None, critic_network: Any = None, *, clip_epsilon: Any = 0.2,
            entropy_bonus: Any = True, samples_mc_entropy: Any = 1, entropy_coeff: Any = None,
            critic_coeff: Any = None, loss_critic_type: Any = "smooth_l1",
            normalize_advantage: Any = False, normalize_advantage_exclude_dims: Any = (),
            advantage_norm: Any = None, gamma: Any = None, separate_losses: Any = False,
            reduction: Any = None, clip_value: Any = None, delay_actor: Any = False,
            max_importance_ratio: Any = None, device: Any = None,
            log_explained_variance: Any = True, advantage_key: Any = None,
            value_target_key: Any = None, value_key: Any = None, functional: Any = True,
            actor: Any = None, critic: Any = None, loss_mask_key: MaskKey = "auto",
            fill: Literal["zeros", "copy"] = "zeros", group: Group = None,
        ) -> None: ...

    class KLPENPPOLoss(_KLPENPPOLoss, PPOLoss):
        def __init__(
            self, actor_network: Any = None, critic_network: Any = None, *, dtarg: Any = 0.01,
            beta: Any = 1.0, increment: Any = 2, decrement: Any = 0.5, samples_mc_kl: Any = 1,
            entropy_bonus: Any = True, samples_mc_entropy: Any = 1, entropy_coeff: Any = None,
            critic_coeff: Any = None, loss_critic_type: Any = "smooth_l1",
            normalize_advantage: Any = False, normalize_advantage_exclude_dims: Any = (),
            advantage_norm: Any = None, gamma: Any = None, separate_losses: Any = False,
            reduction: Any = None, clip_value: Any = None, delay_actor: Any = False,
            max_importance_ratio: Any = None, device: Any = None,
            log_explained_variance: Any = True, advantage_key: Any = None,
            value_target_key: Any = None, value_key: Any = None, functional: Any = True,
            actor: Any = None, critic: Any = None, loss_mask_key: MaskKey = "auto",
            fill: Literal["zeros", "copy"] = "zeros", group: Group = None,
        ) -> None: ...

    class MultiAgentGAE(_MultiAgentGAE, GAE):
        def __init__(
            self, *, agent_dim: Any = -2, gamma: Any, lmbda: Any, value_network: Any,
            average_gae: Any = False, differentiable: Any = False, vectorized: Any = None,
            skip_existing: Any = None, advantage_key: Any = None, value_target_key: Any = None,
            value_key: Any = None, shifted: Any = False, device: Any = None, time_dim: Any = None,
            auto_reset_env: Any = False, deactivate_vmap: Any = False, value_chunk_size: Any = None,
            num_chunks: Any = None, num_chunk: Any = None, value_chunk_dim: Any = 0,
            shifted_budget: Any = 1, group_key: Any = None, loss_mask_key: MaskKey = "auto",
            fill: Literal["zeros", "copy"] = "zeros", group: Group = None,
        ) -> None: ...

    class MAPPOLoss(_MAPPOLoss, ClipPPOLoss):
        def __init__(
            self, actor_network: Any = None, critic_network: Any = None, *, value_norm: Any = None,
            entropy_coeff: Any = 0.01, normalize_advantage: Any = True,
            normalize_advantage_exclude_dims: Any = (-2,), clip_epsilon: Any = 0.2,
            entropy_bonus: Any = True, samples_mc_entropy: Any = 1, critic_coeff: Any = None,
            loss_critic_type: Any = "smooth_l1", advantage_norm: Any = None, gamma: Any = None,
            separate_losses: Any = False, reduction: Any = None, clip_value: Any = None,
            delay_actor: Any = False, max_importance_ratio: Any = None, device: Any = None,
            log_explained_variance: Any = True, advantage_key: Any = None,
            value_target_key: Any = None, value_key: Any = None, functional: Any = True,
            actor: Any = None, critic: Any = None, loss_mask_key: MaskKey = "auto",
            fill: Literal["zeros", "copy"] = "zeros", group: Group = None,
        ) -> None: ...

    class IPPOLoss(_IPPOLoss, MAPPOLoss):
        def __init__(
            self, actor_network: Any = None, critic_network: Any = None, *, value_norm: Any = None,
            entropy_coeff: Any = 0.01, normalize_advantage: Any = True,
            normalize_advantage_exclude_dims: Any = (-2,), clip_epsilon: Any = 0.2,
            entropy_bonus: Any = True, samples_mc_entropy: Any = 1, critic_coeff: Any = None,
            loss_critic_type: Any = "smooth_l1", advantage_norm: Any = None, gamma: Any = None,
            separate_losses: Any = False, reduction: Any = None, clip_value: Any = None,
            delay_actor: Any = False, max_importance_ratio: Any = None, device: Any = None,
            log_explained_variance: Any = True, advantage_key: Any = None,
            value_target_key: Any = None, value_key: Any = None, functional: Any = True,
            actor: Any = None, critic: Any = None, loss_mask_key: MaskKey = "auto",
            fill: Literal["zeros", "copy"] = "zeros", group: Group = None,
        ) -> None: ...

else:  # mkdocstrings takes a name's last definition, and needs the docstrings
    from .value import GAE as GAE
    from ._a2c import A2CLoss as A2CLoss
    from ._ppo import ClipPPOLoss as ClipPPOLoss
    from ._dqn import DQNLoss as DQNLoss
    from ._sac import DiscreteSACLoss as DiscreteSACLoss
    from ._ppo import IPPOLoss as IPPOLoss
    from ._ppo import KLPENPPOLoss as KLPENPPOLoss
    from ._ppo import MAPPOLoss as MAPPOLoss
    from .value import MultiAgentGAE as MultiAgentGAE
    from ._ppo import PPOLoss as PPOLoss
    from ._qmix import QMixerLoss as QMixerLoss
    from .value import TD0Estimator as TD0Estimator
    from .value import TD1Estimator as TD1Estimator
    from .value import TDLambdaEstimator as TDLambdaEstimator
