"""Our configs against BenchMARL's, on Level-Based Foraging with its action masks."""

import pickle
from dataclasses import fields
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

pytest.importorskip("benchmarl")

from benchmarl.benchmark import Benchmark
from benchmarl.environments import VmasTask
from tensordict.nn import TensorDictSequential
from torchrl.envs import ExplorationType, set_exploration_type

import torchrl_safe as safe
from benchmarl_plugin.experiments import (
    CONTINUOUS_NAMES,
    NAMES,
    every_algorithm,
    experiment,
    loss_input,
    ours,
    theirs,
    trained,
    weights,
)
from support import assert_same, close, results

LOSSES = {"iql": safe.DQNLoss, "vdn": safe.QMixerLoss, "qmix": safe.QMixerLoss}
LOSSES |= {"masac": safe.DiscreteSACLoss, "isac": safe.DiscreteSACLoss}
LOSSES |= {"mappo": safe.ClipPPOLoss, "ippo": safe.ClipPPOLoss}
# Some settings hide others, so there are two sets.
UNUSUAL = {
    "share_param_critic": False,
    "clip_epsilon": 0.01,
    "entropy_coef": 0.1,
    "critic_coef": 0.3,
    "loss_critic_type": "smooth_l1",
    "lmbda": 0.5,
    "minibatch_advantage": True,
    "num_qvalue_nets": 3,
    "loss_function": "l1",
    "discrete_target_entropy_weight": 0.7,
    "alpha_init": 0.1,
    "min_alpha": 0.3,
    "coupled_discrete_values": False,
    "mixing_embed_dim": 5,
}
ALSO_UNUSUAL = {
    "critic_coef": 0,
    "loss_critic_type": "l1",
    "num_qvalue_nets": 1,
    "loss_function": "smooth_l1",
    "target_entropy": 0.4,
    "max_alpha": 0.5,
    "coupled_discrete_values": False,
}
CONTINUOUS = {"scale_mapping": "exp", "use_tanh_normal": False, "fixed_alpha": True}
CONTINUOUS |= {"use_tanh_mapping": False}
NO_TARGETS = {"delay_value": False, "delay_qvalue": False}


def those_of(name, settings):
    return {key: value for key, value in settings.items() if hasattr(theirs(name), key)}


def is_legal(batch):
    agents = batch["agents"]
    return agents["action_mask"].gather(-1, agents["action"].unsqueeze(-1))


@every_algorithm
def test_trains_with_finite_losses_and_legal_actions(name, tmp_path):
    run = experiment(ours(name), tmp_path)
    before, witness = weights(run), trained(run)
    assert isinstance(run.losses["agents"], LOSSES[name])
    assert len(witness.losses) == 2
    assert all(x.isfinite().all() for step in witness.losses for x in step.values())
    assert all(is_legal(batch).all() for batch in witness.batches)
    assert not witness.batches[0]["agents", "action_mask"].all()
    assert (weights(run) != before).any()


@every_algorithm
@pytest.mark.parametrize(
    ("settings", "model"),
    [({}, "mlp"), (UNUSUAL, "mlp"), (ALSO_UNUSUAL, "mlp"), ({}, "gru")],
    ids=["defaults", "unusual", "also unusual", "gru"],
)
def test_with_nothing_masked_a_seed_gives_benchmarls_numbers(name, settings, model, tmp_path):
    runs, states = [], []
    for config in (ours, theirs):
        algorithm = config(name, **those_of(name, settings))
        runs.append(experiment(algorithm, tmp_path, model=model))
        states.append(torch.get_rng_state())
    assert torch.equal(*states)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = runs[0].test_env.rollout(6, runs[0].policy, break_when_any_done=False)
    for step in (batch, batch["next"]):
        step["agents", "action_mask"] = torch.ones_like(step["agents", "action_mask"])
        step["agents"].exclude("_hidden_gru_0", inplace=True)  # as the collector does
    for flag in ("done", "terminated"):
        batch["next", flag][::2, 2] = True
    if "is_init" in batch:  # BenchMARL's memory of the next states would run into a new episode
        batch["is_init"][::2, 3] = True
        batch["next", "is_init"] = batch["is_init"]
    batch["next", "reward"].normal_()
    if "log_prob" in batch["agents"]:
        batch["agents", "log_prob"] += 0.1 * torch.randn(batch["agents"].shape)
    found = [results(run.losses["agents"], loss_input(run, batch)) for run in runs]
    assert_same(*found, tol=1e-5)


@pytest.mark.parametrize("name", CONTINUOUS_NAMES)
@pytest.mark.parametrize(
    ("settings", "model"), [(UNUSUAL, "mlp"), (CONTINUOUS, "gru")], ids=["unusual", "gru"]
)
def test_with_continuous_actions_a_seed_gives_benchmarls_run(name, settings, model, tmp_path):
    options = {"frames": 8, "prefer_continuous_actions": True, "model": model}
    found = []
    for config in (ours, theirs):
        algorithm = config(name, **those_of(name, settings))
        run = experiment(algorithm, tmp_path, VmasTask.BALANCE.get_from_yaml(), **options)
        assert isinstance(run.losses["agents"], safe.SACLoss | safe.DDPGLoss) == (config is ours)
        trained(run)
        found.append(weights(run))
    close(*found, 1e-5)


def test_every_setting_is_tried():
    tried = UNUSUAL | ALSO_UNUSUAL | CONTINUOUS | NO_TARGETS
    assert {
        field.name for name in NAMES + CONTINUOUS_NAMES for field in fields(theirs(name))
    } == tried.keys()


@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        ("ippo", {"critic_coef": 0}, {}),
        ("masac", {"coupled_discrete_values": False}, {}),
        ("masac", {"fixed_alpha": True}, {"soft_target_update": False}),
        ("iql", {}, {"buffer_device": "disk"}),
        ("iql", {}, {"off_policy_init_random_frames": 40}),
        ("vdn", {}, {"off_policy_init_random_frames": 40}),
    ],
)
def test_trains_away_from_the_defaults(name, settings, options, tmp_path):
    run = experiment(ours(name, **settings), tmp_path, **options)
    before, witness = weights(run), trained(run)
    assert all(x.isfinite().all() for step in witness.losses for x in step.values())
    assert (weights(run) != before).any()
    assert is_legal(witness.batches[0]).all()


def test_masacs_default_critic_can_be_on_another_device_than_the_cpu(tmp_path):
    """The meta device stands for a GPU. BenchMARL's models cannot be built on it."""
    algorithm = experiment(ours("masac"), tmp_path).algorithm
    get_model = Mock(return_value=TensorDictSequential())
    algorithm.device, algorithm.critic_model_config = "meta", Mock(get_model=get_model)
    algorithm.get_discrete_value_module_coupled("agents")
    assert get_model.call_args.kwargs["output_spec"]["action_value"].device.type == "meta"


@pytest.mark.parametrize("name", ["iql", "vdn"])
def test_an_illegal_move_among_the_random_frames_is_learnt_as_played(name, tmp_path):
    """TorchRL's own wrappers draw such frames without a look at the action mask."""
    run = experiment(ours(name), tmp_path, off_policy_init_random_frames=20)
    batch = run.test_env.rollout(3, run.policy).detach()
    forbidden, agents = batch.clone(), batch["agents"]
    forbidden["agents", "action_mask"] = torch.ones_like(agents["action_mask"]).scatter(
        -1, agents["action"].unsqueeze(-1), False
    )
    assert_same(*(results(run.losses["agents"], loss_input(run, x)) for x in (forbidden, batch)))


@pytest.mark.parametrize("name", ["masac", "isac", "iql", "vdn", "qmix"])
@pytest.mark.parametrize("config", [ours, theirs])
def test_benchmarl_cannot_do_without_target_networks_either(name, config, tmp_path):
    with pytest.raises(RuntimeError, match="target parameters"):
        experiment(config(name, **those_of(name, NO_TARGETS)), tmp_path)


@pytest.mark.parametrize("name", ["masac", "isac"])
@pytest.mark.parametrize("config", [ours, theirs])
@torch.no_grad()
def test_low_logits_make_only_benchmarls_policy_illegal(name, config, tmp_path):
    run = experiment(config(name), tmp_path)
    actor, state = run.losses["agents"].actor_network, run.test_env.reset()
    before = actor.get_dist(state.copy()).probs
    (bias,) = [p for p in actor.parameters() if p.shape == (6,)]
    bias -= 25
    with set_exploration_type(ExplorationType.RANDOM):
        assert is_legal(actor(state.copy())).all() == (config is ours)
    if config is ours:
        close(actor.get_dist(state).probs, before, 1e-5)


@pytest.mark.parametrize("name", ["iql", "vdn", "qmix"])
def test_exploration_gives_action_0_where_none_is_legal(name, tmp_path):
    run = experiment(ours(name), tmp_path)
    state = run.test_env.reset()
    state["agents", "action_mask"][:, 0] = False
    with set_exploration_type(ExplorationType.RANDOM):
        assert not run.policy(state)["agents", "action"][:, 0].any()


@every_algorithm
def test_configs_have_benchmarls_defaults_and_pickle_by_their_public_names(name, tmp_path):
    config, stock = ours(name), vars(theirs(name))
    added = {"agent_mask_key": "mask", "cooperative": None}
    added |= {"normalize_advantage": False} if name.endswith("ppo") else {}
    added |= {"double_dqn": False, "n_steps": 1} if name in ("iql", "vdn", "qmix") else {}
    assert vars(pickle.loads(pickle.dumps(config))) == stock | added
    for kind in (type(config), config.associated_class()):
        assert pickle.dumps(kind, 0).startswith(b"ctorchrl_safe.benchmarl\nSafe")
    path = tmp_path / "own.yaml"
    path.write_text("".join(f"{key}: 1\n" for key in vars(config)))
    assert set(vars(config.get_from_yaml(str(path))).values()) == {1}


def test_the_first_releases_pickles_load_and_train(tmp_path):
    stored = pickle.loads(Path(__file__).with_name("configs-0.1.0.pkl").read_bytes())
    for name, (config, kind) in zip(NAMES[:4], stored, strict=True):
        assert config == ours(name, share_param_critic=False)
        assert type(experiment(config, tmp_path).algorithm) is kind
    assert trained(experiment(config, tmp_path)).losses[0].isfinite().all()


def test_a_benchmark_with_continuous_actions(tmp_path):
    template = experiment(ours("mappo"), tmp_path, frames=8, prefer_continuous_actions=True)
    configs = [ours(name, **those_of(name, CONTINUOUS)) for name in NAMES[:4]]
    benchmark = Benchmark(
        configs, template.model_config, [VmasTask.BALANCE.get_from_yaml()], {0}, template.config
    )
    for run in benchmark.get_experiments():
        assert run.continuous_actions
        assert all(x.isfinite().all() for x in trained(run).losses[0].values())


@pytest.mark.parametrize("name", ["mappo", "qmix"])
def test_multi_discrete_actions_are_refused_by_name(name, tmp_path):
    task = VmasTask.BALANCE.get_from_yaml()
    task.config["multidiscrete_actions"] = True
    with pytest.raises(NotImplementedError, match="'agents' has MultiDiscrete actions"):
        experiment(ours(name), tmp_path, task)
