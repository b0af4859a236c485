"""Settings that suit a family of tasks, for Hydra's `+preset=<name>`."""

from __future__ import annotations

from typing import Any

from hydra.core.config_store import ConfigStore

_EXPERIMENT = {
    "max_n_frames": 1_000_000,
    "prefer_continuous_actions": False,
    "loggers": [],
    "render": False,
    "evaluation_interval": 100_000,
    "evaluation_episodes": 128,
    "checkpoint_interval": 100_000,
    "checkpoint_at_end": True,
    "keep_checkpoints_num": 1,
    "exclude_buffer_from_checkpoint": True,  # gigabytes, on a large map
    "on_policy_n_envs_per_worker": 125,
    "on_policy_collected_frames_per_batch": 5000,
    "on_policy_minibatch_size": 1000,
    "on_policy_n_minibatch_iters": 4,
    "off_policy_n_envs_per_worker": 125,
    "off_policy_collected_frames_per_batch": 2500,
    "off_policy_train_batch_size": 256,
    "off_policy_n_optimizer_steps": 30,
    "off_policy_memory_size": 50_000,
    "exploration_eps_init": 1.0,
    "exploration_eps_end": 0.05,
    "exploration_anneal_frames": 80_000,
    "polyak_tau": 0.03,
    "lr": 0.001,
    "clip_grad_val": 0.5,
}
_MLP = {"num_cells": [128, 128], "activation_class": "torch.nn.ReLU"}
# Advantages are small and not normalised, so a larger entropy bonus drowns them.
_PPO = {"algorithm": {"lmbda": 0.95, "entropy_coef": 0.0001}}
# One-step targets carry a reward back slowly, unless they move quickly and look less far ahead.
_Q_LEARNING = {"experiment": {"gamma": 0.97, "polyak_tau": 0.15}}
# Such targets make a plain MLP's policy swing from one evaluation to the next.
_Q_MLP = {
    "norm_class": "torch.nn.LayerNorm",
    "norm_kwargs": {"normalized_shape": "${model.num_cells.0}"},
}
# Each part of a preset, and the choices that pick it, in the order in which they are merged.
_PARTS = {
    "experiment": ["preset"],
    "algorithm": ["preset", "algorithm"],
    "model": ["preset", "model"],
    "critic_model": ["preset", "model@critic_model"],
    "q_model": ["preset", "algorithm", "model"],
}


def config_with_presets() -> str:
    """Give Hydra BenchMARL's main config with the presets added, and return its name.

    An algorithm or a model refuses another's settings, so a preset has a part for each. Only a main
    config can pick those, since Hydra reads `+preset` before it knows the other choices.
    """
    _store("preset", "smax", {})  # it is merged last, and would undo its parts
    _store("preset_experiment", "smax", {"experiment": _EXPERIMENT})
    for part in ("model", "critic_model"):
        _store(f"preset_{part}/smax/layers", "mlp", {part: _MLP})
    for name in _both("mappo", "ippo"):
        _store("preset_algorithm/smax", name, _PPO)
    for name in _both("qmix", "vdn", "iql"):
        _store("preset_algorithm/smax", name, _Q_LEARNING)
        _store(f"preset_q_model/smax/{name}/layers", "mlp", {"model": _Q_MLP})
    # A choice is missing while Hydra reads a sweep's command, if the sweep runs over it.
    chosen = "${{oc.select:{},none}}".format
    parts = [{f"optional preset_{x}": "/".join(map(chosen, by))} for x, by in _PARTS.items()]
    _store(None, "config_with_presets", {"defaults": ["config", *parts, "_self_"]})
    return "config_with_presets"


def _both(*algorithms: str) -> list[str]:
    """BenchMARL's and ours, which get the same settings so that a comparison is fair."""
    return [*algorithms, *(f"safe_{name}" for name in algorithms)]


def _store(group: str | None, name: str, node: dict[str, Any]) -> None:
    ConfigStore.instance().store(name, node, group, package="_global_")
