"""TorchRL's `PPOTrainer`, with our estimator in place of the one that it builds."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torchrl.envs import EnvBase
from torchrl.trainers import algorithms

from .. import _compat
from .._public import public
from ..estimators import GAE
from ..estimators._adopting import adopted
from ._objective import Objective, brief
from ._ppo import ClipPPOLoss

_OPTIONS = ("loss_mask_key", "fill", "agent_keys", "group")


@public
class PPOTrainer(algorithms.PPOTrainer):
    """TorchRL's `PPOTrainer`, whose `GAE` is ours and masks as the loss does.

    It takes TorchRL's arguments. A `gae` of TorchRL's class is masked too.
    """

    @functools.wraps(algorithms.PPOTrainer.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, **kwargs: Any) -> None:
        given = inspect.signature(super().__init__).bind(**kwargs)
        given.apply_defaults()
        loss, gae = kwargs["loss_module"], kwargs.get("gae")
        if given.arguments["add_gae"] and gae is None:
            rates = {name: given.arguments[name] for name in ("gamma", "lmbda")}
            kwargs["gae"] = GAE(value_network=loss.critic_network, average_gae=True, **rates)
            kwargs["gae"].set_keys(value=loss.tensor_keys.value)
        else:
            kwargs["gae"] = adopted(gae)
        if kwargs["gae"] is not gae and isinstance(loss, Objective):
            brief(kwargs["gae"], loss)
        super().__init__(**kwargs)
        _compat.register_gae(self, kwargs["gae"])

    @classmethod
    def from_env(cls, env: EnvBase, **kwargs: Any) -> PPOTrainer:
        """As in TorchRL 0.15, with our `ClipPPOLoss`, whose options `loss_kwargs` takes too."""
        options = dict(kwargs.pop("loss_kwargs", None) or {})

        def build(*, loss_module: Any, gae: Any, **others: Any) -> PPOTrainer:
            # The same networks have the same parameters, which the optimiser already holds.
            options.setdefault("normalize_advantage", loss_module.normalize_advantage)
            ours = ClipPPOLoss(kwargs["actor"], kwargs["critic"], **options)
            ours.set_keys(**vars(loss_module.tensor_keys))
            return cls(loss_module=ours, gae=inspect.unwrap(gae), **others)

        theirs = {name: x for name, x in options.items() if name not in _OPTIONS}
        return _compat.trainer_from_env(build, env, loss_kwargs=theirs, **kwargs)
