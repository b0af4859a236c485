"""Small actors, critics and batches, built alike for torchrl_safe and for stock TorchRL."""

import copy
import importlib
import math
import multiprocessing
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torchrl
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules, objectives
from torchrl.envs import ExplorationType

import torchrl_safe as safe

NAN, INF = math.nan, math.inf
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
MASK = ("collector", "mask")
FEATURES, ACTIONS = 5, 4
VERSION = int(torchrl.__version__.split(".")[1])
IS_OLD = VERSION < 15
# This TorchRL's REINFORCE scores an action that it draws anew, and is no reference.
DRAWS_ANEW = VERSION < 14 or torchrl.__version__.startswith("0.14.0")


def since(version):
    return pytest.mark.skipif(version > VERSION, reason=f"it came with TorchRL 0.{version}")


needs_new = since(15)

_HOMES = (modules, objectives, objectives.value, objectives.multiagent)
stock = SimpleNamespace(**{name: x for home in _HOMES for name, x in vars(home).items()})


def close(actual, expected, tol=1e-6):
    expected = torch.as_tensor(expected, dtype=torch.float64, device=actual.device)
    torch.testing.assert_close(actual.detach().double(), expected.detach(), rtol=tol, atol=tol)


def mlp(outputs, inputs=FEATURES):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def reads(net, source, target):
    return TensorDictModule(net, [source], [target])


def sampler(module, distribution, in_keys, **options):
    return modules.ProbabilisticActor(
        module,
        in_keys=in_keys,
        distribution_class=distribution,
        default_interaction_type=ExplorationType.RANDOM,
        return_log_prob=True,
        **options,
    )


def masked_actor(library, one_hot=False, group=(), module=None, **options):
    """Stock TorchRL gets a finite `neg_inf`, without which its SAC is NaN."""
    default = {"neg_inf": -1e9} if library is stock else {}
    return sampler(
        module or reads(mlp(ACTIONS), (*group, "observation"), (*group, "logits")),
        library.MaskedOneHotCategorical if one_hot else library.MaskedCategorical,
        {"logits": (*group, "logits"), "mask": (*group, "action_mask")},
        out_keys=[(*group, "action")],
        distribution_kwargs=default | options,
    )


def moved(x):
    return x + 0.1 * torch.randn_like(x) if x.is_floating_point() else x


def build_sac(library, actor=None, critic=None, **options):
    options = {"action_space": "categorical", "target_entropy": 0.5} | options
    actor = actor or masked_actor(library, one_hot=options["action_space"] == "one-hot")
    critic = critic or reads(mlp(ACTIONS), "observation", "action_value")
    loss = library.DiscreteSACLoss(actor, critic, num_actions=ACTIONS, **options)
    if loss.delay_qvalue:
        objectives.SoftUpdate(loss, eps=0.5)
        loss.target_qvalue_network_params.apply_(moved)
    loss.make_value_estimator(gamma=0.9)
    return loss


def action_mask(*shape, legal=0.6):
    mask = torch.rand(shape) < legal
    return mask.scatter(-1, torch.randint(shape[-1], (*shape[:-1], 1)), True)


def state(shape, legal=0.6):
    mask = action_mask(*shape, ACTIONS, legal=legal)
    return TensorDict({"observation": torch.randn(*shape, FEATURES), "action_mask": mask}, shape)


def outcome(shape):
    terminated = torch.rand(*shape, 1) < 0.2
    done = terminated | (torch.rand(*shape, 1) < 0.1)
    return {"reward": torch.randn(*shape, 1), "terminated": terminated, "done": done}


def estimates(shape):
    return {key: torch.randn(*shape, 1) for key in ("advantage", "value_target", "state_value")}


@torch.no_grad()
def act(actor, data):
    """Fill in the actions of a nearby policy, so that the ratios are not all 1."""
    older = copy.deepcopy(actor)
    for parameter in older.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    return older(data)


def batch(actor, shape=(8,), legal=0.6):
    data = state(shape, legal).update(estimates(shape))
    data["next"] = state(shape, legal).update(outcome(shape))
    return act(actor, data)


def padded(data, keep):
    return data.copy().set(MASK, torch.as_tensor(keep, dtype=torch.bool))


def twins(build):
    """`build(library)` for ours and for stock TorchRL, with the same weights."""
    built = []
    for library in (safe, stock):
        torch.manual_seed(1)
        built.append(build(library))
    return built


def results(loss, data, parameters=None):
    """Every output, every gradient and every buffer after one step."""
    torch.manual_seed(2)
    out = dict(loss(data.copy()).items(True, True))
    total = sum(x.sum() for name, x in out.items() if str(name).startswith("loss"))
    parameters = parameters or {name: p for name, p in loss.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(total, list(parameters.values()), materialize_grads=True)
    named = {f"grad {name}": grad for name, grad in zip(parameters, grads, strict=True)}
    return out | named | {f"buffer {name}": x.clone() for name, x in loss.named_buffers()}


def results_when_swapped(loss, data):
    """Outputs and gradients at parameters that are not the loss's own, as in meta-learning."""
    names = [name for name, _ in loss.named_children() if name.endswith("_params")]
    params = TensorDict.from_module(loss).select(*names)
    params = params.apply(lambda x: (x.detach() + 0.1).requires_grad_())
    with params.to_module(loss):
        return results(loss, data, dict(params.items(True, True)))


def assert_ignores_poison(loss, data, keep, results=results):
    """Every entry at once, for a sweep over options that would take the audit a minute."""

    def spoiled(value):
        def spoil(x):
            poison = value if x.is_floating_point() else True if x.dtype == torch.bool else 10**6
            return x.masked_fill(~keep.view(keep.shape + (1,) * (x.ndim - keep.ndim)), poison)

        return padded(data.apply(spoil), keep)

    expected = results(copy.deepcopy(loss), padded(data, keep))
    for value in (NAN, INF, -INF, 1e30, -1e30, 1.5):
        assert_same(results(copy.deepcopy(loss), spoiled(value)), expected, tol=0)


def assert_no_nan_in_backward(loss, data, keep):
    """Even a NaN that is masked further on would stop a user who debugs with anomaly detection."""
    for key, x in list(data.items(True, True)):
        if x.is_floating_point():
            where = ~keep.reshape(keep.shape + (1,) * (x.ndim - keep.ndim))
            data = data.copy().set(key, x.masked_fill(where, NAN))
    with torch.autograd.set_detect_anomaly(True):
        sum(x.sum() for name, x in loss(data).items() if name.startswith("loss")).backward()


def assert_same(ours, theirs, skip=(), tol=1e-9):
    assert ours.keys() == theirs.keys()
    kept = [{k: v.detach() for k, v in side.items() if k not in skip} for side in (ours, theirs)]
    torch.testing.assert_close(*kept, rtol=tol, atol=tol, check_dtype=False)


def q_network(net=None, one_hot=False, group=()):
    """TorchRL's `QValueModule` on an MLP, with the action mask."""
    value, mask = (*group, "action_value"), (*group, "action_mask")
    value, mask = (key if group else key[0] for key in (value, mask))
    chooser = modules.QValueModule(
        "one-hot" if one_hot else "categorical",
        action_value_key=value,
        action_mask_key=mask,
        out_keys=[(*group, "action"), value, (*group, "chosen_action_value")],
    )
    return TensorDictSequential(net or reads(mlp(ACTIONS), (*group, "observation"), value), chooser)


def with_moved_targets(loss):
    if loss.delay_value:
        objectives.SoftUpdate(loss, eps=0.5)
        for name, params in loss.named_children():
            if name.startswith("target_"):
                params.apply_(moved)
    loss.make_value_estimator(gamma=0.9)
    return loss


def build_dqn(library, network=None, action_space="categorical", **options):
    network = network or q_network(one_hot=action_space == "one-hot")
    return with_moved_targets(library.DQNLoss(network, action_space=action_space, **options))


def build_qmix(library, mixer="qmix", action_space="categorical", agents=3, **options):
    each = ("agents", "chosen_action_value")
    device = torch.get_default_device()
    if mixer == "vdn":
        mixer = reads(modules.VDNMixer(agents, device), each, "chosen_action_value")
    else:
        net = modules.QMixer((agents,), 4, agents, device)
        mixer = TensorDictModule(net, [each, "state"], ["chosen_action_value"])
    local = q_network(one_hot=action_space == "one-hot", group=("agents",))
    return with_moved_targets(
        library.QMixerLoss(local, mixer, action_space=action_space, **options)
    )


def q_batch(shape=(8,), legal=0.6, one_hot=False):
    """Transitions whose actions are legal and random."""
    data = state(shape, legal).set("next", state(shape, legal).update(outcome(shape)))
    action = torch.rand(*shape, ACTIONS).masked_fill(~data["action_mask"], -1).argmax(-1)
    return data.set("action", nn.functional.one_hot(action, ACTIONS) if one_hot else action)


def team_q_batch(shape=(8,), legal=0.6, one_hot=False, agents=3):
    """The global state has as many features as there are agents."""
    each = q_batch((*shape, agents), legal, one_hot)
    later = {"agents": each["next"].exclude("reward", "done", "terminated"), **outcome(shape)}
    data = TensorDict({"agents": each.exclude("next"), "next": later}, shape)
    for step in (data, data["next"]):
        step["state"] = torch.randn(*shape, agents)
    return data


def on_two_ranks(module, folder):
    """What `run_rank(rank)` of that test module returns in each of two gloo processes."""
    multiprocessing.set_forkserver_preload(["torchrl_safe"])  # one import serves every rank
    torch.multiprocessing.start_processes(_as_rank, (module, folder), 2, start_method="forkserver")
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


def _as_rank(rank, module, folder):
    torch.set_num_threads(1)
    options = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=120)}
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", **options)
    torch.save(importlib.import_module(module).run_rank(rank), f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()
