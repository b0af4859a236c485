"""Real, short BenchMARL experiments with action masks."""

import pickle

import pytest
import torch

pytest.importorskip("benchmarl")

from benchmarl import algorithms
from benchmarl.benchmark import Benchmark
from benchmarl.environments import VmasTask
from benchmarl.experiment import Callback
from torchrl.envs import ExplorationType, set_exploration_type

import torchrl_safe as safe
from benchmarl_experiment import Settings, build
from support import assert_same, close, results
from torchrl_safe import benchmarl as plug_in

every_algorithm = pytest.mark.parametrize("name", ["masac", "isac", "mappo", "ippo"])


def experiment(name, folder, impl="safe", **options):
    settings = Settings(
        algorithm=name, impl=impl, frames=600, envs=4, frames_per_batch=200, **options
    )
    return build(settings, str(folder))


def is_legal(batch):
    agents = batch["agents"]
    return agents["action_mask"].gather(-1, agents["action"].unsqueeze(-1))


class Witness(Callback):
    def __init__(self):
        super().__init__()
        self.batches, self.losses = [], []

    def on_batch_collected(self, batch):
        self.batches.append(batch.clone())

    def on_train_end(self, training_td, group):
        self.losses.append(training_td)


@every_algorithm
def test_trains_with_finite_losses_and_legal_actions(name, tmp_path):
    run, witness = experiment(name, tmp_path), Witness()
    run.callbacks.append(witness)
    loss = run.losses["agents"]
    before = loss.actor_network_params.clone()
    run.run()
    assert isinstance(loss, safe.DiscreteSACLoss if "sac" in name else safe.ClipPPOLoss)
    assert isinstance(loss.actor_network.get_dist(witness.batches[0]), safe.MaskedCategorical)
    assert len(witness.losses) == 3
    assert all(x.isfinite().all() for step in witness.losses for x in step.values())
    assert all(is_legal(batch).all() for batch in witness.batches)
    assert not witness.batches[0]["agents", "action_mask"].all()
    assert (loss.actor_network_params != before).any()


@every_algorithm
def test_the_same_seed_gives_benchmarls_weights_and_numbers(name, tmp_path):
    runs, states = [], []
    for impl in ("safe", "torchrl"):
        runs.append(experiment(name, tmp_path, impl))
        states.append(torch.get_rng_state())
    assert torch.equal(*states)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = runs[0].test_env.rollout(20, runs[0].policy, break_when_any_done=False)
    for step in (batch, batch["next"]):
        step["agents", "action_mask"] = torch.ones_like(step["agents", "action_mask"])
    found = [
        results(
            run.losses["agents"], run.algorithm.process_batch("agents", batch.clone()).flatten()
        )
        for run in runs
    ]
    assert_same(*found, tol=1e-5)


@pytest.mark.parametrize("name", ["masac", "isac"])
@pytest.mark.parametrize("impl", ["safe", "torchrl"])
@torch.no_grad()
def test_low_logits_make_only_benchmarls_policy_illegal(name, impl, tmp_path):
    run = experiment(name, tmp_path, impl)
    actor, state = run.losses["agents"].actor_network, run.test_env.reset()
    before = actor.get_dist(state.copy()).probs
    (bias,) = [p for p in actor.parameters() if p.shape == (6,)]
    bias -= 25
    with set_exploration_type(ExplorationType.RANDOM):
        assert is_legal(actor(state.copy())).all() == (impl == "safe")
    if impl == "safe":
        close(actor.get_dist(state).probs, before, 1e-5)


@every_algorithm
def test_configs_have_benchmarls_defaults(name, tmp_path):
    config = getattr(plug_in, f"Safe{name.capitalize()}Config")
    stock = getattr(algorithms, f"{name.capitalize()}Config").get_from_yaml()
    assert vars(pickle.loads(pickle.dumps(config.get_from_yaml()))) == vars(stock)
    path = tmp_path / "own.yaml"
    path.write_text("".join(f"{key}: 1\n" for key in vars(stock)))
    assert set(vars(config.get_from_yaml(str(path))).values()) == {1}


def test_a_benchmark_with_continuous_actions(tmp_path):
    template = experiment("mappo", tmp_path)
    config = template.config
    config.prefer_continuous_actions, config.max_n_frames = True, 200
    configs = [plug_in.SafeMappoConfig.get_from_yaml(), plug_in.SafeIsacConfig.get_from_yaml()]
    benchmark = Benchmark(
        configs, template.model_config, [VmasTask.BALANCE.get_from_yaml()], {0}, config
    )
    for run in benchmark.get_experiments():
        witness = Witness()
        run.callbacks.append(witness)
        run.run()
        assert all(x.isfinite().all() for x in witness.losses[0].values())
