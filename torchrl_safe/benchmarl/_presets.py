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
    "off_policy_train_batch_size": 512,
    "off_policy_n_optimizer_steps": 20,
    "off_policy_memory_size": 50_000,
    "exploration_eps_init": 1.0,
    "exploration_eps_end": 0.03,
    "exploration_anneal_frames": 150_000,
    "polyak_tau": 0.03,
    "lr": 0.001,
    "clip_grad_val": 0.5,
}
_MLP = {"num_cells": [128, 128], "activation_class": "torch.nn.ReLU"}
_PPO = {"lmbda": 0.95, "entropy_coef": 0.002}
_SAFE_PPO = _PPO | {"normalize_advantage": True}
_SAFE_Q = {"double_dqn": True, "n_steps": 5}
_ALGORITHMS = {
    **dict.fromkeys(["mappo", "ippo"], _PPO),
    **dict.fromkeys(["safe_mappo", "safe_ippo"], _SAFE_PPO),
    **dict.fromkeys(["safe_qmix", "safe_vdn", "safe_iql"], _SAFE_Q),
}


def config_with_presets() -> str:
    """Give Hydra BenchMARL's main config with the presets added, and return its name.

    An algorithm or a model refuses another's settings, so a preset has a part for each. Only a main
    config can pick those, since Hydra reads `+preset` before it knows the other choices.
    """

    def store(group: str | None, name: str, node: dict[str, Any]) -> None:
        ConfigStore.instance().store(name, node, group, package="_global_")

    store("preset", "smax", {"experiment": _EXPERIMENT})
    for name, settings in _ALGORITHMS.items():
        store("preset_algorithm/smax", name, {"algorithm": settings})
    for part in ("model", "critic_model"):
        store(f"preset_{part}/smax/layers", "mlp", {part: _MLP})
    choices = {"algorithm": "algorithm", "model": "model", "critic_model": "model@critic_model"}
    # A choice is missing while Hydra reads a sweep's command, if the sweep runs over it.
    chosen = "${{oc.select:{},none}}".format
    parts = [
        {f"optional preset_{part}": f"{chosen('preset')}/{chosen(choice)}"}
        for part, choice in choices.items()
    ]
    store(None, "config_with_presets", {"defaults": ["config", *parts, "_self_"]})
    return "config_with_presets"
